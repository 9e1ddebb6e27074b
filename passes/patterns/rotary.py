"""Rotary embeddings that cut their operand in two, in the form of Graph's own, which only reverses an axis.

Its gradient is of the same form, where that of the slices pads each half with zeros.
"""

import numpy as np

from ...ir.program import Value
from ...ir.types import Constant, with_rank
from .known import compact
from .search import Search, either_way

_HEADS_FIRST = 0, 2, 1, 3


def _is_half(part: Value, x: Value, which: int) -> bool:
    if part.op != "slice" or part.args[0] is not x or x.shape != (*part.shape[:-1], 2 * part.shape[-1]):
        return False
    starts = (*(0,) * (len(x.shape) - 1), which * part.shape[-1])
    return bool(part.attrs["starts"] == starts) and all(step == 1 for step in part.attrs["steps"])


def _two_parts(x: Value) -> bool:
    return x.op == "concat" and len(x.args) == 2 and x.attrs["axis"] == len(x.shape) - 1


def rotary_by_turning(s: Search, y: Value) -> Value | None:
    """`x * cos + concat(-second, first) * sin`."""
    for straight, crossed in either_way(y, "add"):
        for turned, sin in either_way(crossed, "mul"):
            if not _two_parts(turned) or turned.args[0].op != "neg":
                continue
            for x, cos in either_way(straight, "mul"):
                fits = x.shape == y.shape and cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]
                if fits and _is_half(turned.args[0].args[0], x, 1) and _is_half(turned.args[1], x, 0):
                    return _rotated(s, x, cos, sin)
    return None


def rotary_by_halves(s: Search, y: Value) -> Value | None:
    """`concat(first * cos - second * sin, second * cos + first * sin)`."""
    if not _two_parts(y) or y.args[0].op != "sub":
        return None
    left, right = y.args
    products = [{*each.args} for each in right.args if right.op == "add" and each.op == "mul"]
    for first, cos in either_way(left.args[0], "mul"):
        for second, sin in either_way(left.args[1], "mul"):
            x = first.args[0] if first.op == "slice" else first
            fits = x.shape == y.shape and cos.shape[-1:] == sin.shape[-1:] == first.shape[-1:]
            crossed = {second, cos} in products and {first, sin} in products
            if fits and crossed and _is_half(first, x, 0) and _is_half(second, x, 1):
                return _rotated(s, x, cos, sin)
    return None


def _rotated(s: Search, x: Value, cos: Value, sin: Value) -> Value | None:
    if x.dtype != "float32":
        return None
    s.fired["rotary"] += 1
    b, rank, half = s.b, len(x.shape), x.shape[-1] // 2
    # Heads that were just split off lie side by side. Turned in that order, they share a row of angles.
    side_by_side = x.op == "transpose" and x.attrs["axes"] == _HEADS_FIRST

    def table(given: Value, signs: list[list[float]]) -> Value:
        given = b.reshape(given, with_rank(given.shape, rank))
        given = b.emit("transpose", given, axes=_HEADS_FIRST) if side_by_side else given
        given = b.reshape(given, (*given.shape[:-1], given.shape[-1] // half, half))
        if (array := s.known(given)) is not None:
            return b.emit("constant", data=Constant(compact(array * np.array(signs, "float32"))))
        return given * b.emit("constant", data=Constant(np.array(signs, "float32"))) if signs[1:] else given

    x = x.args[0] if side_by_side else x
    halves = b.reshape(x, (*x.shape[:-1], 2, half))
    starts, steps = (*(0,) * (rank - 1), 1, 0), (*(1,) * (rank - 1), -1, 1)
    swapped = b.emit("slice", halves, starts=starts, steps=steps, shape=halves.shape)
    turned = b.reshape(b.emit("mul", halves, table(cos, [[1]])) + swapped * table(sin, [[-1], [1]]), x.shape)
    return b.emit("transpose", turned, axes=_HEADS_FIRST) if side_by_side else turned
