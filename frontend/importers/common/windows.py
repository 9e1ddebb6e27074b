"""Convolution and pooling with any padding. The usual cases are one of Graph's own operators."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...graph import Graph
from ...sizes import Dim, Size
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
    return x[:, :, None] if len(x.shape) == 3 else x


def _fields(windows: Sequence[Window]) -> list[tuple[int, ...]]:
    refuse_unless(1 <= len(windows) <= 3, f"a convolution over {len(windows)} axes is not supported")
    return list(zip(*([_POINT, *windows] if len(windows) == 1 else windows), strict=True))


def convolution(g: Graph, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    image, weights = _planar(x), _planar(w)
    _, stride, dilation, before, after = _fields(windows)
    if before != after:
        image, before = g.pad(image, [*_UNPADDED, *zip(before, after, strict=True)]), (0,)
    result = (g.conv3d if len(windows) == 3 else g.conv2d)(image, weights, stride, before, dilation, groups)
    return result[:, :, 0] if len(windows) == 1 else result


def transposed_convolution(
    g: Graph, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int, extra: Sequence[int]
) -> Tensor:
    _, stride, dilation, before, after = _fields(windows)
    image, weights, extra = _planar(x), _planar(w), [0, *extra][-len(stride) :]
    transposed = g.conv_transpose3d if len(windows) == 3 else g.conv_transpose2d
    if before == after and min(before) >= 0:
        result = transposed(image, weights, stride, before, extra, groups, dilation)
    else:
        whole = transposed(image, weights, stride, 0, extra, groups, dilation)
        result = padded(
            g, whole, _UNPADDED + [(-a, -b) for a, b in zip(before, after, strict=True)], "constant"
        )
    return result[:, :, 0] if len(windows) == 1 else result


def overhang(window: Window, size: Dim) -> int:
    """The further padding with which the count of windows rounds up. None may start beyond the input."""
    if isinstance(size, Size):
        return max(min(window.stride, window.reach - window.after) - 1, 0)
    room = size + window.before + window.after - window.reach
    last = -(-room // window.stride) * window.stride
    return max(last - room, 0) if last < size + window.before else 0


def _unfolded(g: Graph, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Of an input that is padded already, as [batch, channels, *counts, *window]."""
    for axis, window in enumerate(windows, 2):
        x = g._unfolded(x, axis, window.size, window.stride, window.dilation)
    return x


def _pooled(g: Graph, x: Tensor, windows: Sequence[Window], largest: bool) -> Tensor:
    """Over an input that is padded already."""
    if len(windows) <= 2 and all(window.dilation == 1 for window in windows):
        size, stride, *_ = _fields(windows)
        result = (g.max_pool_2d if largest else g.avg_pool_2d)(_planar(x), size, stride)
        return result if len(windows) == 2 else result[:, :, 0]
    taps = tuple(range(len(x.shape), len(x.shape) + len(windows)))
    return (g._first_largest if largest else g.mean)(_unfolded(g, x, windows), taps)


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


def _places_of_largest(g: Graph, x: Tensor, windows_of: Callable[[Tensor, float], Tensor]) -> Tensor:
    """The first of a tie, or the last NaN. `windows_of` takes a tensor and what to pad it with."""
    windows = windows_of(g.stop_gradient(x), -math.inf)
    places = windows_of(g._iota(1, 1, *x.shape[2:]), -1)
    taps = tuple(range(len(x.shape), len(windows.shape)))
    found = g.equal(windows, g.max(windows, taps, True)) & (places > -1)
    first = g.min(g.where(found, places, math.prod(x.shape[2:]) - 1), taps)
    last_nan = g.max(g.where(g.equal(windows, windows), -1, places), taps)
    return g.where(last_nan < 0, first, last_nan)


def pool_places(g: Graph, x: Tensor, windows: Sequence[Window], rounds_up: bool) -> Tensor:
    """Where each maximum of `pool` lies in its own channel, counted in row-major order."""
    axes = zip(windows, x.shape[2:], strict=True)
    pads = _UNPADDED + [(w.before, w.after + (overhang(w, size) if rounds_up else 0)) for w, size in axes]
    return _places_of_largest(g, x, lambda each, fill: _unfolded(g, g.pad(each, pads, fill), windows))


def adaptive_places(g: Graph, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """The same for `g.adaptive_max_pool`."""
    return _places_of_largest(g, x, lambda each, fill: g._all_bins(each, sizes, fill))


def columns(g: Graph, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Each window of [batch, channels, *axes] as a column of [batch, channels * window, count]."""
    rank = len(x.shape)
    x = _unfolded(g, g.pad(x, _UNPADDED + [(w.before, w.after) for w in windows]), windows)
    height, count = x.shape[1] * math.prod(x.shape[rank:]), math.prod(x.shape[2:rank])
    return g._reshape(
        g.transpose(x, [0, 1, *range(rank, len(x.shape)), *range(2, rank)]), (x.shape[0], height, count)
    )


def from_columns(g: Graph, x: Tensor, windows: Sequence[Window], sizes: Sequence[Dim]) -> Tensor:
    """The transpose of `columns`, to axes of these sizes."""
    rank, taps = len(windows), [window.size for window in windows]
    counts = [(n + w.before + w.after - w.reach) // w.stride + 1 for w, n in zip(windows, sizes, strict=True)]
    x = g.reshape(x, (x.shape[0], x.shape[1] // math.prod(taps), *taps, *counts))
    x = g.transpose(x, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
    for axis, window in reversed(list(enumerate(windows, 2))):
        x = g._folded(x, axis, window.stride, window.dilation)
    # The last window may end short of the input, by less than a stride.
    x = g.pad(x, _UNPADDED + [(0, window.stride - 1) for window in windows])
    return x[(..., *(slice(w.before, w.before + n) for w, n in zip(windows, sizes, strict=True)))]
