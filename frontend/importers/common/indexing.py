"""Slices, pads, gathers and scatters as other frameworks have them, in terms of Graph's."""

import math
from collections.abc import Sequence

import numpy as np

from ....ir.ops.base import with_size
from ...arguments import INT_MAX
from ...graph import Graph
from ...recorder import operator
from ...sizes import Dim, Size, is_negative, names_in
from ...tensor import Tensor
from .refusals import refuse_unless
from .values import Value, dtype_of, is_empty, tensor

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "mean": "mean", "max": "amax", "min": "amin"}


def sliced(g: Graph, x: Value, axis: int, start: Dim, stop: Dim, step: int) -> Value:
    """A bound too large for any tensor stands for the end. The result may be an empty array."""
    far = INT_MAX // 2
    if not isinstance(start, Size) and start is not None and start * math.copysign(1, step) < -far:
        start = None
    if not isinstance(stop, Size) and stop is not None and stop * math.copysign(1, step) > far:
        stop = None
    if not names_in((start, stop)):
        part = slice(start, stop, step)
        if isinstance(x, np.ndarray):
            return x[(slice(None),) * (axis % x.ndim) + (part,)]
        if not names_in(x.shape) and not range(x.shape[axis])[part]:
            return np.zeros(with_size(x.shape, axis % len(x.shape), 0), x.dtype)
    return g.slice(tensor(g, x), axis, start, stop, step)


def joined(g: Graph, parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if not is_empty(part)] or parts[:1]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, axis)
    return g.concat([tensor(g, part) for part in parts], axis)


def filled(g: Graph, shape: Sequence[Dim], value: Value) -> Value:
    if 0 in shape and not names_in(tuple(shape)):
        return np.zeros(shape, dtype_of(value))
    return g.broadcast_to(tensor(g, value), shape)


def counted(g: Graph, start: Dim, stop: Dim, step: Dim, dtype: str) -> Value:
    """`numpy.arange`."""
    if not names_in((start, stop, step)):
        count = max(math.ceil((stop - start) / step), 0)
        refuse_unless(count <= INT_MAX, f"a range of {count} elements is too long")
        if dtype == "float32" or count == 0:
            return (np.arange(count) * step + start).astype(dtype)
    else:
        whole = isinstance(step, int) and not any(isinstance(each, float) for each in (start, stop))
        refuse_unless(whole, "a range over a named size needs whole bounds and a fixed step")
        count = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    positions = g._iota(count) if step == 1 else g._iota(count) * step
    return g.cast(positions if start == 0 else positions + start, dtype)


def _cropped(g: Graph, x: Tensor, pairs: Sequence[Sequence[Dim]]) -> Tensor:
    for axis, (before, after) in enumerate(pairs):
        if is_negative(before) or is_negative(after):
            x = g.slice(x, axis, -before if is_negative(before) else 0, after if is_negative(after) else None)
    return x


def padded(
    g: Graph, x: Tensor, pairs: Sequence[Sequence[Dim]], mode: str, value: float = 0, crops_first: bool = True
) -> Tensor:
    """`mode` is one of NumPy's constant, edge, reflect and wrap.

    A negative pad crops. With `crops_first`, the other pads cannot copy from what it removes.
    """
    grown = [[0 if is_negative(amount) else amount for amount in pair] for pair in pairs]
    if mode == "constant":
        return _cropped(g, g.pad(x, grown, value), pairs)
    if not crops_first:
        return _cropped(g, padded(g, x, grown, mode), pairs)
    x = _cropped(g, x, pairs)
    refuse_unless(mode in ("edge", "reflect", "wrap"), f"the mode {mode!r} is not supported")
    for axis, (before, after) in enumerate(grown):
        if (before, after) == (0, 0):
            continue
        size = x.shape[axis]
        positions = g._iota(size + before + after) - before
        if mode == "edge" or size == 1:
            positions = g.clip(positions, 0, size - 1)
        else:
            period = size if mode == "wrap" else 2 * size - 2
            positions = g._emit("remainder", positions + period * before, g.scalar(period, "int32"))
            positions = positions if mode == "wrap" else g.minimum(positions, g.sub(period, positions))
        x = g._emit("take", x, positions, axis=axis)
    return x


def along(g: Graph, shape: Sequence[Dim], axis: int) -> Tensor:
    """Each element's position on one axis, in a shape that broadcasts to `shape`."""
    return g._iota(*(size if n == axis else 1 for n, size in enumerate(shape)))


@operator
def _indexing(g: Graph, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    return g._emit("take", *g._rows_at(x, coordinates), axis=0)


def gathered(g: Graph, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """`x[*coordinates]` as in NumPy."""
    return _indexing(g, x, coordinates)


def scattered(g: Graph, x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    """`x` with `x[*coordinates]` replaced or combined."""
    refuse_unless(reduction in _REDUCTIONS, f"the reduction {reduction!r} is not supported")
    return g.index_put(x, coordinates, updates, _REDUCTIONS[reduction])


def element_coordinates(g: Graph, indices: Tensor, axis: int) -> list[Tensor]:
    """For the gathers and scatters in which each element has an index of its own along one axis."""
    rank = len(indices.shape)
    return [indices if n == axis % rank else along(g, indices.shape, n) for n in range(rank)]


def last_axis_coordinates(g: Graph, indices: Tensor, batch_axes: int) -> list[Tensor]:
    batches = [along(g, indices.shape[:-1], axis) for axis in range(batch_axes)]
    return batches + [indices[..., n] for n in range(indices.shape[-1])]


def triangle(g: Graph, x: Tensor, diagonal: Tensor | Dim, upper: bool) -> Tensor:
    beyond = g._iota(x.shape[-1]) - g._iota(x.shape[-2], 1) - diagonal
    return g.where(beyond > -1 if upper else beyond < 1, x, g.scalar(0, x.dtype))
