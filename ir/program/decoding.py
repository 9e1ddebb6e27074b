"""From Relax's objects to Values."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tvm import ir

from .. import encoding
from ..kernel import Kernel
from ..ops import OPS
from ..ops.base import for_result
from ..types import Origin, TensorType
from .values import IRModule, Program, Value, fused_values, kernel_of

_PROGRAM = "gradkiln_program"  # the attribute in which an IRModule keeps it


def remember(ir_module: IRModule, program: Program) -> None:
    """`program` must be what decoding would give."""
    setattr(ir_module, _PROGRAM, program)


def read(ir_module: IRModule) -> Program:
    """Every caller gets the same Program, so none may change it."""
    if not hasattr(ir_module, _PROGRAM):
        remember(ir_module, decode(ir_module))
    return getattr(ir_module, _PROGRAM)


def decode(ir_module: IRModule) -> Program:
    """From Relax's objects alone."""
    values, results = _read_function(ir_module["main"], ir_module)
    return Program(values, dict(zip(map(str, ir_module["main"].attrs["results"]), results, strict=True)))


def _read_function(function: Any, ir_module: Any) -> tuple[list[Value], list[Value]]:
    # By address, since TVM compares two variables in Python. `function` keeps them all alive.
    by_var: dict[int, Value] = {}
    calls: dict[int, list[Value]] = {}
    kernels: dict[str, Kernel] = {}
    decoder, types = encoding.Decoder(), dict[Hashable, TensorType]()

    def values_of(variables: Sequence[Any]) -> list[Value]:
        return [by_var[var.__chandle__()] for var in variables]

    for var in encoding.items(function.params):
        held = decoder.read_type(var)
        attrs = {"slot": str(var.name), "shape": held.shape, "dtype": held.dtype}
        by_var[var.__chandle__()] = Value(var, "slot", (), attrs, held)
    *bindings, last = encoding.items(function.body.blocks[0].bindings)
    for binding in bindings:
        var, expr = binding.var, binding.value
        # By class alone, since TVM makes `isinstance` slow.
        if type(expr) is ir.TupleGetItem:
            value = by_var[var.__chandle__()] = calls[expr.tuple_value.__chandle__()][expr.index]
            value.var = var
        elif type(expr) is ir.Call and type(expr.op) is ir.GlobalVar:
            name = expr.op.name_hint
            if name not in kernels:
                kernels[name] = _read_kernel(ir_module[name])
            origins = tuple(map(encoding.origin_of, encoding.items(expr.span.spans)))
            args = values_of(encoding.items(expr.args))
            calls[var.__chandle__()] = fused_values(kernels[name], args, origins)
        else:
            op, operands, attrs, key = decoder.decode(expr)
            args, origin = values_of(operands), encoding.read_origin(expr)
            if OPS[op].results:
                calls[var.__chandle__()] = _results(op, args, attrs, origin)
            else:
                signature = key, *[arg.type for arg in args]
                if (inferred := types.get(signature)) is None:
                    inferred = types[signature] = OPS[op].infer(*signature[1:], **attrs)
                by_var[var.__chandle__()] = Value(var, op, args, attrs, inferred, origin, None, binding)
    return list(by_var.values()), values_of(encoding.items(last.value.fields))


def _read_kernel(function: Any) -> Kernel:
    values, results = _read_function(function, None)
    inputs = len(function.params)
    return kernel_of(values[:inputs], values[inputs:], results)


def _results(
    op: str, args: Sequence[Value], attrs: Mapping[str, Any], origin: Origin | None = None
) -> list[Value]:
    types = encoding.result_types(op, [arg.type for arg in args], attrs)
    return [Value(None, op, args, for_result(attrs, n), type, origin) for n, type in enumerate(types)]
