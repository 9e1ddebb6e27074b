"""A running reduction or a recurrence over an axis that is cut in parts: each starts where the last ends."""

from ...ir.ops.base import with_size
from ...ir.ops.running import identity, preceding
from ...ir.program import Builder, Value

SCANS = ("running", "recurrence")


def compact_operands(value: Value) -> list[Value]:
    """Marks that many columns share are followed only once."""
    axis, (first, *others) = value.attrs["axis"], value.args

    def compact(x: Value) -> Value:
        shared = x.op == "broadcast_to" and x.dtype == "bool" and len(x.args[0].shape) == len(x.shape)
        return x.args[0] if shared and x.args[0].shape[axis] == x.shape[axis] else x

    return [first, *map(compact, others)]


def fills(value: Value) -> list[float]:
    """For each operand, a padding that changes no result."""
    if value.op == "recurrence":
        return [0.0, 0.0]
    return [identity(value.attrs["reduction"], value.dtype), 0][: len(value.args)]


def scanned_in_parts(b: Builder, value: Value, parts: list[Value]) -> Value:
    """`parts` are its operands, with its axis as [parts, length]. Marks may be yet to broadcast."""
    axis, reverse, shape = value.attrs["axis"], value.attrs.get("reverse", False), parts[0].shape

    def running(x: Value, reduction: str) -> Value:
        if reverse:
            return _flipped(
                b, b.emit("running", _flipped(b, x, axis + 1), axis=axis + 1, reduction=reduction), axis + 1
            )
        return b.emit("running", x, axis=axis + 1, reduction=reduction)

    def starts(*operands: Value, fill: float) -> Value:
        end = with_size((0,) * len(shape), axis + 1, 0 if reverse else shape[axis + 1] - 1)
        totals = (b.crop(x, with_size(shape, axis + 1, 1), end) for x in operands)
        return b.broadcast_to(
            preceding(b, b.emit(value.op, *totals, **value.attrs), axis, fill, reverse), shape
        )

    own = b.emit(value.op, *(b.broadcast_to(x, shape) for x in parts), **{**value.attrs, "axis": axis + 1})
    if value.op == "recurrence":
        # One more step of a recurrence, in which a zero also wins over NaN.
        cut = b.emit("equal", running(b.cast(b.emit("equal", parts[0], 0.0), "int32"), "max"), 1)
        factors = b.emit("where", cut, 0.0, running(parts[0], "prod"))
        start = starts(factors, own, fill=0.0)
        return own + b.emit("where", _either_zero(b, factors, start), 0.0, factors * start)
    reduction = value.attrs["reduction"]
    marked = (b.emit("equal", running(b.cast(x, "int32"), "max"), 1) for x in parts[1:])
    restarted = [b.broadcast_to(x, shape) for x in marked]
    joined = _joined(b, reduction, starts(own, *restarted, fill=fills(value)[0]), own)
    return b.emit("where", restarted[0], own, joined) if restarted else joined


def _flipped(b: Builder, x: Value, axis: int) -> Value:
    rank = len(x.shape)
    starts, steps = with_size((0,) * rank, axis, x.shape[axis] - 1), with_size((1,) * rank, axis, -1)
    return b.emit("slice", x, starts=starts, steps=steps, shape=x.shape)


def _either_zero(b: Builder, x: Value, y: Value) -> Value:
    return b.emit("or", b.emit("equal", x, 0.0), b.emit("equal", y, 0.0))


def _joined(b: Builder, reduction: str, x: Value, y: Value) -> Value:
    if reduction == "logsumexp":
        gap = b.emit("where", b.emit("equal", x, y), 0.0, b.emit("abs", x - y))
        return b.emit("maximum", x, y) + b.emit("softplus", -gap)
    if reduction == "prod" and x.dtype == "float32":
        infinite = b.emit("equal", b.emit("abs", x) + b.emit("abs", y), float("inf"))
        return b.emit("where", b.emit("and", _either_zero(b, x, y), infinite), 0.0, x * y)
    return b.emit({"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}[reduction], x, y)
