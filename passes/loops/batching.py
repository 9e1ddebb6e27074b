"""An operator of a loop's body, for all trips at once: they are a new first axis of its result."""

from collections.abc import Mapping

from ...ir.ops import Kind
from ...ir.program import Builder, Value
from ...ir.types import with_rank

_OTHERS = ("reshape", "broadcast_to", "transpose", "slice", "place", "concat", "matmul")


def can_batch(value: Value, varies: Mapping[Value, None]) -> bool:
    if value.op == "take":
        return value.attrs["axis"] == 0 and value.args[0] not in varies
    return value.kind in (Kind.POINTWISE, Kind.REDUCE) or value.op in _OTHERS


def batched(b: Builder, value: Value, stacks: Mapping[Value, Value], trips: int) -> Value:
    """`stacks` has those of its operands that vary."""
    op, attrs, shape = value.op, dict(value.attrs), (trips, *value.shape)
    if value.kind is Kind.POINTWISE or op == "broadcast_to":
        args = [
            b.reshape(stacks[x], (trips, *with_rank(x.shape, len(value.shape)))) if x in stacks else x
            for x in value.args
        ]
    elif op == "take":
        args = [stacks.get(x, x) for x in value.args]
    elif op == "matmul" and len(value.shape) == 2 and not all(x in stacks for x in value.args):
        return _product_with_shared(b, value, stacks, trips)
    else:
        args = [stacks.get(x) or b.broadcast_to(x, (trips, *x.shape)) for x in value.args]
    if "shape" in attrs:
        attrs["shape"] = shape
    if "axes" in attrs:
        attrs["axes"] = (0,) * (op == "transpose") + tuple(axis + 1 for axis in attrs["axes"])
    if "starts" in attrs:
        attrs |= {"starts": (0, *attrs["starts"]), "steps": (1, *attrs["steps"])}
    if op == "concat":
        attrs["axis"] += 1
    return b.emit(op, *args, **attrs)


def _product_with_shared(b: Builder, value: Value, stacks: Mapping[Value, Value], trips: int) -> Value:
    """The trips join the rows or the columns, so that it stays one product of two matrices."""
    (left, right), (rows, columns) = value.args, value.shape
    if left in stacks:
        product = b.emit("matmul", _rows(b, stacks[left]), right, **value.attrs)
        return b.reshape(product, (trips, rows, columns))
    product = b.emit("matmul", _rows(b, transposed(b, stacks[right])), transposed(b, left), **value.attrs)
    return transposed(b, b.reshape(product, (trips, columns, rows)))


def summed_product(b: Builder, value: Value, left: Value, right: Value) -> Value:
    """The sum over the trips of a product of two matrices, from their stacks: the trips join the terms."""
    return b.emit("matmul", transposed(b, _rows(b, transposed(b, left))), _rows(b, right), **value.attrs)


def _rows(b: Builder, x: Value) -> Value:
    return b.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))


def transposed(b: Builder, x: Value) -> Value:
    *others, rows, columns = range(len(x.shape))
    axes = (*others, columns, rows)
    return x.args[0] if x.op == "transpose" and x.attrs["axes"] == axes else b.emit("transpose", x, axes=axes)
