"""How each primitive is spelt in Relax: as Relax's own operator where one fits, else as `gradkiln.*`."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import get_global_func, ir, relax, runtime

from .body import Body
from .ops import OPS
from .ops.base import for_result
from .support.errors import CompileError
from .types import Constant, Origin, TensorType

Attrs = dict[str, Any]


# TVM's Python wrappers of these take several times as long as the functions do, and run for every value.
_call, _dataflow_var, _binding, _array_item, _array_size = map(
    get_global_func, ("ir.Call", "relax.DataflowVar", "relax.VarBinding", "ffi.ArrayGetItem", "ffi.ArraySize")
)
_new_block_builder, _normalize = map(
    get_global_func, ("relax.BlockBuilderCreate", "relax.BlockBuilderNormalize")
)
_TO_INFER = ir.Type.missing()


def items(array: Any) -> list[Any]:
    return [_array_item(array, n) for n in range(_array_size(array))]


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, items(values)))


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


def variable(name: str, type: TensorType) -> Any:
    return _dataflow_var(name, relax_type(type), None)


def binding(var: Any, expr: Any) -> Any:
    return _binding(var, expr, None)


def item(whole: Any, number: int) -> Any:
    return ir.TupleGetItem(whole, number)


def kernel_call(name: Any, function: Any, operands: Sequence[Any], origins: Iterable[Origin]) -> Any:
    return _call(function.ret_ty, name, operands, None, (), ir.SequentialSpan(list(map(_span, origins))))


def tuple_type(types: Iterable[TensorType]) -> Any:
    return ir.TupleType([relax_type(type) for type in types])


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


def spelling(attrs: Mapping[str, Any]) -> str:
    """Equal only for attributes that mean the same: 0.0 is not -0.0."""
    return repr(sorted(attrs.items())) if attrs else ""


def constant(data: Constant) -> Any:
    # `relax.const` would import ml_dtypes, which takes a second.
    return ir.GenericConst(runtime.tensor(data.array.copy()), relax_type(data.type))


class Form(NamedTuple):
    """What the calls of one primitive share, where their attributes and their operands' types are equal.

    `attrs` are as Relax gives them back, and `types` are what the operator table says of the results.
    """

    attrs: Attrs
    spelling: str
    types: list[TensorType]
    call: Callable[[Sequence[Any], Origin | None], Any]


def form_of(op: str, operands: Sequence[Any], types: Sequence[TensorType], attrs: Attrs) -> Form:
    """Writes one call and reads it back. `operands` are its variables."""
    relax_op, shape, relax_attrs, is_ours = _spell(op, operands, attrs)
    type, given_types = _TO_INFER, tuple[Any, ...]()

    def call(operands: Sequence[Any], origin: Origin | None) -> Any:
        args = [ir.Tuple(operands)] if op == "concat" else [*operands, *shape]
        return _call(type, relax_op, args, relax_attrs, given_types, span(origin))

    attrs = Decoder().decode(first := call(operands, None))[2]
    results = result_types(op, types, attrs)
    if is_ours:
        # Given its type, TVM never calls back to Python for it. Ctrl-C in a callback corrupts TVM's heap.
        type = tuple_type(results) if OPS[op].results else relax_type(results[0])
        given_types = (type,)
    else:
        type = _normalize(_new_block_builder(None), first).ty
    return Form(attrs, spelling(attrs), results, call)


def result_types(op: str, operands: Sequence[TensorType], attrs: Mapping[str, Any]) -> list[TensorType]:
    if not OPS[op].results:
        return [OPS[op].infer(*operands, **attrs)]
    return [OPS[op].infer(*operands, **for_result(attrs, n)) for n in range(OPS[op].result_count(attrs))]


def _spell(op: str, operands: Sequence[Any], attrs: Attrs) -> tuple[Any, list[Any], Any, bool]:
    """The operator, the shape that may follow its operands, its attributes, and whether it is ours."""
    if not OPS[op].relax or (op == "matmul" and attrs):
        relax_op = _FULL_MATMUL if op == "matmul" else _RELAX_OPS[op]
        attrs = {key: x.module if isinstance(x, Body) else x for key, x in attrs.items()}
        return relax_op, [], ir.DictAttrs(attrs) if attrs else None, True
    if op not in _NATIVE:
        return _RELAX_OPS[op], [], None, False
    call = _NATIVE[op][0](*operands, **attrs)
    return call.op, items(call.args)[len(operands) :], call.attrs, False


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, ir.IRModule):
        return Body(value)
    return value if isinstance(value, int | float) else _ints(value)


class Decoder:
    """Knows types and attributes by their address, so it must not outlive the function that it reads."""

    def __init__(self) -> None:
        self._read: dict[Hashable, Attrs] = {}
        self._types: dict[int, TensorType] = {}

    def read_type(self, var: Any) -> TensorType:
        found = var.ty
        if (address := found.__chandle__()) not in self._types:
            self._types[address] = TensorType(_ints(found.shape.values), str(found.dtype))
        return self._types[address]

    def decode(self, expr: Any) -> tuple[str, list[Any], Attrs, Hashable]:
        """A binding's right-hand side as (primitive, operands, attributes, key).

        Where keys are equal, so are the primitives and the attributes.
        """
        relax_op = expr.op.__chandle__() if isinstance(expr, ir.Call) else None
        if relax_op not in _PRIMITIVES:
            if isinstance(expr, ir.GenericConst):
                data = Constant(expr.value.numpy())
                return "constant", [], {"data": data}, data
            raise CompileError(f"not in gradkiln's dialect: {expr}")
        op, operands = _PRIMITIVES[relax_op], items(expr.args)
        holder = operands.pop() if op in ("reshape", "broadcast_to") else expr.attrs
        if op == "concat":
            operands = items(operands[0].fields)
        if holder is None:
            return op, operands, {}, op
        key = relax_op, holder.__chandle__()
        if key not in self._read:
            self._read[key] = _attributes(op, expr)
        return op, operands, self._read[key].copy(), key


def _attributes(op: str, call: Any) -> Attrs:
    if not OPS[op].relax or call.op.same_as(_FULL_MATMUL):
        return {str(key): _plain(value) for key, value in call.attrs.items()}
    return _NATIVE[op][1](call) if op in _NATIVE else {}
