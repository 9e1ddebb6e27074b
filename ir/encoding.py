"""How each primitive is spelt in Relax: as Relax's own operator where one fits, else as `gradkiln.*`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import ir, relax, runtime

from .ops import OPS
from .support.errors import CompileError
from .types import Constant, Origin, TensorType

Attrs = dict[str, Any]


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values[:]))


def _reduction(name: str) -> tuple[Callable[..., Any], Callable[[Any], Attrs]]:
    write = getattr(relax.op, name)
    return lambda x, axes: write(x, axes, keepdims=True), lambda call: {"axes": _ints(call.attrs.axis)}


def _shape_attr(call: Any) -> Attrs:
    return {"shape": _ints(call.args[1].values)}


# Relax's own operators that have attributes: how to write a call, and how to read the attributes back.
_NATIVE: dict[str, tuple[Callable[..., Any], Callable[[Any], Attrs]]] = {
    "cast": (relax.op.astype, lambda call: {"dtype": str(call.attrs.dtype)}),
    "reshape": (relax.op.reshape, _shape_attr),
    "broadcast_to": (relax.op.broadcast_to, _shape_attr),
    "transpose": (relax.op.permute_dims, lambda call: {"axes": _ints(call.attrs.axes)}),
    "concat": (
        lambda *parts, axis: relax.op.concat(parts, axis),
        lambda call: {"axis": int(call.attrs.axis)},
    ),
    "matmul": (functools.partial(relax.op.matmul, out_dtype="float32"), lambda call: {}),
    **{name: _reduction(name) for name in ("sum", "max", "min")},
}


def _given_type(call: Any, _: Any) -> Any:
    """The Builder has worked it out from the operator table, and the verifier checks it."""
    return call.ty_args[0]


def _register(name: str) -> Any:
    if name not in ir.Op.list_op_names():
        ir.register_op_attr(name, "FPurity", True)
        ir.Op.get(name).set_num_inputs(-1)
        ir.Op.get(name).set_attr("FInferType", _given_type)
    return ir.Op.get(name)


_RELAX_OPS = {
    name: ir.Op.get(f"relax.{op.relax}") if op.relax else _register(f"gradkiln.{name}")
    for name, op in OPS.items()
    if name not in ("slot", "constant")
}
# Relax's own has no room for attributes.
_FULL_MATMUL = _register("gradkiln.matmul")
_PRIMITIVES = {op.__chandle__(): name for name, op in (*_RELAX_OPS.items(), ("matmul", _FULL_MATMUL))}


@functools.lru_cache(maxsize=4096)
def relax_type(type: TensorType) -> Any:
    return relax.TensorType(type.shape, type.dtype)


def tuple_type(types: Iterable[TensorType]) -> Any:
    return ir.TupleType([relax_type(type) for type in types])


def read_type(expr: Any) -> TensorType:
    return TensorType(_ints(expr.ty.shape.values), str(expr.ty.dtype))


@functools.lru_cache(maxsize=4096)
def _span(origin: Origin) -> Any:
    return ir.Span(ir.SourceName(origin.file), origin.line, origin.line, 0, 0)


def span(origin: Origin | None) -> Any:
    return _span(origin) if origin else None


@functools.lru_cache(maxsize=4096)
def origin_of(found: Any) -> Origin:
    return Origin(str(found.source_name.name), found.line)


def read_origin(expr: Any) -> Origin | None:
    found = expr.span
    return None if found is None else origin_of(found)


def encode(op: str, operands: Sequence[Any], attrs: Attrs, type: Any, origin: Origin | None) -> Any:
    """`type` is Relax's, and a tuple's where the operator has several results."""
    if op == "constant":
        # `relax.const` would import ml_dtypes, which takes a second.
        return ir.GenericConst(runtime.tensor(attrs["data"].array.copy()), type)
    if op == "matmul" and attrs:
        return _typed_call(_FULL_MATMUL, operands, attrs, type, origin)
    if op in _NATIVE:
        call = _NATIVE[op][0](*operands, **attrs)
        return ir.Call(call.op, call.args, call.attrs, span=span(origin))
    if OPS[op].relax:
        return ir.Call(_RELAX_OPS[op], operands, span=span(origin))
    return _typed_call(_RELAX_OPS[op], operands, attrs, type, origin)


def _typed_call(op: Any, operands: Sequence[Any], attrs: Attrs, type: Any, origin: Origin | None) -> Any:
    # With its type given, TVM never calls back to Python for it. Ctrl-C in a callback corrupts TVM's heap.
    return ir.Call(op, operands, attrs or None, [type], span(origin), type)


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    return value if isinstance(value, int | float) else _ints(value)


def decode(expr: Any) -> tuple[str, list[Any], Attrs]:
    """A binding's right-hand side as (primitive, operands, attributes)."""
    op = _PRIMITIVES.get(expr.op.__chandle__()) if isinstance(expr, ir.Call) else None
    if op is None:
        if isinstance(expr, ir.GenericConst):
            return "constant", [], {"data": Constant(expr.value.numpy())}
        raise CompileError(f"not in gradkiln's dialect: {expr}")
    # A slice asks TVM for the length once, where iterating asks for each element.
    operands = expr.args[:]
    ours = not OPS[op].relax or (op == "matmul" and expr.op.same_as(_FULL_MATMUL))
    if op in _NATIVE and not ours:
        tensors = operands[0].fields[:] if op == "concat" else operands[: 2 if op == "matmul" else 1]
        return op, tensors, _NATIVE[op][1](expr)
    attrs = expr.attrs if ours else None
    return op, operands, {} if attrs is None else {str(key): _plain(value) for key, value in attrs.items()}
