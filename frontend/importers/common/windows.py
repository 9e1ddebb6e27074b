"""Convolution and pooling with any padding. The usual cases are one of Graph's own operators."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....ir.ops.base import with_size
from ...graph import Graph
from ...sizes import Dim, Size, names_in
from ...tensor import Tensor
from .indexing import padded
from .refusals import refuse_unless


class Window(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1


_POINT = Window(1, 1, 1, 0, 0)
_UNPADDED = [(0, 0), (0, 0)]


def _planar(x: Tensor) -> Tensor:
    refuse_unless(len(x.shape) in (3, 4), "a convolution over more than two axes is not supported")
    return x if len(x.shape) == 4 else x[:, :, None]


def _fields(windows: Sequence[Window]) -> list[tuple[int, ...]]:
    return list(zip(*[_POINT, *windows][-2:], strict=True))


def convolution(g: Graph, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    image, weights = _planar(x), _planar(w)
    _, stride, dilation, before, after = _fields(windows)
    if before != after:
        image, before = g.pad(image, [*_UNPADDED, *zip(before, after, strict=True)]), (0, 0)
    result = g.conv2d(image, weights, stride, before, dilation, groups)
    return result if len(windows) == 2 else result[:, :, 0]


def transposed_convolution(
    g: Graph, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, extra: Sequence[int]
) -> Tensor:
    image, weights, extra = _planar(x), _planar(w), [0, *extra][-2:]
    _, stride, dilation, before, after = _fields(windows)
    if before == after and min(before) >= 0:
        result = g.conv_transpose2d(image, weights, stride, before, extra, groups, dilation)
    else:
        whole = g.conv_transpose2d(image, weights, stride, 0, extra, groups, dilation)
        result = padded(
            g, whole, _UNPADDED + [(-a, -b) for a, b in zip(before, after, strict=True)], "constant"
        )
    return result if len(windows) == 2 else result[:, :, 0]


def overhang(window: Window, size: Dim) -> int:
    """The further padding with which the count of windows rounds up. None may start beyond the input."""
    if window.stride == 1:
        return 0
    refuse_unless(not isinstance(size, Size), "ceil_mode along a named size is not supported")
    room = size + window.before + window.after - window.reach
    last = -(-room // window.stride) * window.stride
    return max(last - room, 0) if last < size + window.before else 0


def _first_largest(g: Graph, taps: Sequence[Tensor]) -> Tensor:
    best = taps[0]
    for tap in taps[1:]:
        best = g._emit("surrogate", g.maximum(best, tap), g.where(tap > best, tap, best))
    return best


def _pooled(g: Graph, x: Tensor, windows: Sequence[Window], largest: bool) -> Tensor:
    """Over an input that is padded already."""
    if len(windows) <= 2 and all(window.dilation == 1 for window in windows):
        size, stride, *_ = _fields(windows)
        result = (g.max_pool_2d if largest else g.avg_pool_2d)(_planar(x), size, stride)
        return result if len(windows) == 2 else result[:, :, 0]
    # From the last axis, so that a tie goes to the first in row-major order.
    for axis, window in reversed(list(enumerate(windows, 2))):
        starts = range(0, window.reach, window.dilation)
        taps = [g.slice(x, axis, at, at + 1 - window.reach or None, window.stride) for at in starts]
        x = _first_largest(g, taps) if largest else functools.reduce(g.add, taps) / len(taps)
    return x


def pool(
    g: Graph, x: Tensor, windows: Sequence[Window], largest: bool, rounds_up: bool, counts_padding: bool
) -> Tensor:
    overhangs = [overhang(*each) if rounds_up else 0 for each in zip(windows, x.shape[2:], strict=True)]
    pads = [(window.before, window.after) for window in windows]
    usual = all(w.dilation == 1 and w.before == w.after and 2 * w.before <= w.size for w in windows)
    beyond = _UNPADDED + [(0, more) for more in overhangs]

    def over(x: Tensor, fill: float) -> Tensor:
        if usual and len(windows) == 2 and not any(overhangs) and not fill > 0:
            size, stride, _, before, _ = _fields(windows)
            return (g.max_pool_2d if largest else g.avg_pool_2d)(x, size, stride, before)
        return _pooled(g, g.pad(g.pad(x, _UNPADDED + pads, fill), beyond, min(fill, 0)), windows, largest)

    if largest:
        return over(x, -math.inf)
    if not any(overhangs) and (counts_padding or not any(map(any, pads))):
        return over(x, 0.0)
    return over(x, 0.0) / over(g.broadcast_to(1.0, (1, 1, *x.shape[2:])), float(counts_padding))


def adaptive_mean(g: Graph, x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Pools the last axes down to `sizes`, with PyTorch's windows."""
    for axis, count in enumerate(sizes, len(x.shape) - len(sizes)):
        size = x.shape[axis]
        if count == 1:
            x = g.mean(x, axis, True)
        elif size % count == 0:
            x = g.mean(g.reshape(x, with_size(x.shape, axis, count, size // count)), axis + 1)
        else:
            refuse_unless(not names_in((size, count)), "adaptive pooling of a named size is not supported")
            starts, stops = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
            means = [g.mean(g.slice(x, axis, *span), axis, True) for span in zip(starts, stops, strict=True)]
            x = g.concat(means, axis)
    return x
