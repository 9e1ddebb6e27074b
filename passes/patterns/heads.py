"""Keys and values whose heads were repeated to match the queries'."""

import math

import numpy as np

from ...ir.ops import Kind
from ...ir.ops.base import with_size
from ...ir.program import Value
from .search import Search

_DEEPEST = 8


def unrepeated(s: Search, x: Value, axis: int, depth: int = 0) -> Value | None:
    """The shorter tensor that gives `x` if each of its entries along `axis` is repeated in place."""
    if depth == _DEEPEST or not x.args or x.shape[axis] == 1:
        return None
    b, source, size = s.b, x.args[0], x.shape[axis]
    if x.op == "transpose":
        inner = unrepeated(s, source, x.attrs["axes"][axis], depth + 1)
        return inner and b.emit("transpose", inner, **x.attrs)
    if x.op == "reshape":
        stride = math.prod(x.shape[axis + 1 :])
        same = [n for n, m in enumerate(source.shape) if m > 1 and math.prod(source.shape[n + 1 :]) == stride]
        inner = unrepeated(s, source, same[0], depth + 1) if same else None
        if inner is None or size % (times := source.type.size // inner.type.size):
            return None
        return b.reshape(inner, with_size(x.shape, axis, size // times))
    if x.op == "take" and x.attrs["axis"] == axis and len(x.args[1].shape) == 1:
        ids, count = s.known(x.args[1]), source.shape[axis]
        repeats = ids is not None and count < size and size % count == 0
        return source if repeats and np.all(ids == np.arange(size) // (size // count)) else None
    if x.op == "broadcast_to" or x.kind is Kind.POINTWISE:
        return _operands_unrepeated(s, x, axis, depth)
    return None


def _operands_unrepeated(s: Search, x: Value, axis: int, depth: int) -> Value | None:
    operands, counts, back = [], set(), axis - len(x.shape)
    for arg in x.args:
        if len(arg.shape) >= -back and arg.shape[back] > 1:
            if (inner := unrepeated(s, arg, len(arg.shape) + back, depth + 1)) is None:
                return None
            arg = inner
            counts.add(arg.shape[back])
        operands.append(arg)
    if x.op == "broadcast_to":
        return s.b.broadcast_to(operands[0], with_size(x.shape, axis, max(counts, default=1)))
    return s.b.emit(x.op, *operands, **x.attrs) if len(counts) == 1 else None
