"""Bringing [batch, channels, *axes] to another size. `size` is one for all axes, or one for each."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...ir.ops.base import with_size
from ...ir.types import TensorType
from ..arguments import as_flag, as_shape, need
from ..recorder import Recorder, operator
from ..resampling import Resampling
from ..sizes import Dim, Dims, Size, names_in
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

_FILTERS = {
    **dict.fromkeys(("nearest", "nearest-exact"), "nearest"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    "bicubic": "cubic",
    "lanczos": "lanczos",
}
# So many taps are written out, which keeps a resizing pointwise.
_MOST_UNROLLED = 4


def pytorch_resampling(mode: str, align_corners: bool, antialias: bool) -> Resampling:
    how = Resampling(_FILTERS[mode], "half_pixel", keeps_equal_size=antialias or mode != "bicubic")
    if how.mode == "nearest":
        return how._replace(coordinates="pytorch_nearest" if mode == "nearest" else "pytorch_nearest_exact")
    if align_corners:
        how = how._replace(coordinates="pytorch_antialiased_corners" if antialias else "align_corners")
    return how._replace(cubic_slope=-0.5, antialias=True, excludes_outside=True) if antialias else how


def _counts(x: Tensor, size: Any) -> Dims:
    counts, rank = as_shape(size), len(x.shape) - 2
    fits = rank > 0 and len(counts) in (1, rank)
    need(fits, "[batch, channels, *axes] and one size, or one for each of those axes", x, size)
    return counts * (rank // len(counts))


class Resizing(Recorder):
    def _resized(self: "Graph", x: Tensor, axis: int, count: Dim, scale: Any, how: Resampling) -> Tensor:
        """To `count` elements along the axis. A `scale` of None stands for `count / size`."""
        size, after = x.shape[axis], (1,) * (len(x.shape) - axis - 1)
        if scale is None and count % size == 0 and not names_in(count // size):
            scale = count // size
        whole = how.crop is None or how.crop[:2] == (0, 1)
        if count == size and (scale == 1 or how.keeps_equal_size) and whole:
            return x
        if scale is not None and how.repeats(scale):
            column = self._reshape(x, with_size(x.shape, axis, size, 1))
            repeated = self._broadcast(column, with_size(x.shape, axis, size, int(scale)))
            return self._reshape(repeated, with_size(x.shape, axis, count))
        taps = how.taps(size, count, scale)

        def table(part: str, dtype: str, rows: Dim) -> Tensor:
            attrs = {"part": part, "fields": tuple(how), "size": size, "count": count, "scale": scale}
            return self._node("resampling_table", (), TensorType((rows, count), dtype), taps=taps, **attrs)

        positions = table("positions", "int32", taps)
        if how.mode == "nearest":
            y = self._emit("take", x, positions[0], axis=axis)
        else:
            x = self._float(x)
            weights = self._reshape(table("weights", "float32", taps), (taps, count, *after))
            if isinstance(taps, Size) or taps > _MOST_UNROLLED:
                y = self.sum(self._emit("take", x, positions, axis=axis) * weights, axis)
            else:
                terms = (self._emit("take", x, positions[n], axis=axis) * weights[n] for n in range(taps))
                y = functools.reduce(self.add, terms)
        if how.crop is None:
            return y
        return self.where(self._reshape(table("outside", "bool", 1), (count, *after)), how.crop.beyond, y)

    @operator
    def interpolate(
        self: "Graph",
        x: Operand,
        size: Any,
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
    ) -> Tensor:
        """`mode` is "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" or "lanczos".

        The three linear ones are the same, for any number of axes.
        """
        need(isinstance(mode, str) and mode in _FILTERS, f"a mode among {', '.join(_FILTERS)}", mode)
        flags = as_flag(align_corners, "align_corners"), as_flag(antialias, "antialias")
        how = pytorch_resampling(mode, *flags)
        need(how.mode != "nearest" or not any(flags), "another mode for align_corners or antialias", mode)
        x = self._tensor(x, None if how.mode == "nearest" else "float32")
        for axis, count in enumerate(_counts(x, size), 2):
            x = self._resized(x, axis, count, None, how)
        return x

    def _bins(self: "Graph", x: Tensor, axis: int, count: Dim, fill: float) -> tuple[Tensor, Operand]:
        """Adaptive pooling's windows, along a new last axis and filled up alike, and their lengths."""
        size = x.shape[axis]
        if size % count == 0:
            x, lengths = self._reshape(x, with_size(x.shape, axis, count, size // count)), size // count
        else:
            longest = size // count + 2
            if not names_in((size, count)):
                longest = -(-(size + count - math.gcd(size, count)) // count)
            after, parts = (1,) * (len(x.shape) - axis - 1), self._full(count, "int32")
            bins = self._iota(count, 1)
            starts = self._emit("quotient", bins * size, parts)
            spans = self._emit("quotient", (bins + 1) * size + (count - 1), parts) - starts
            used = self._reshape(self._iota(longest) < spans, (count, longest, *after))
            x = self._emit("take", x, starts + self._iota(longest), axis=axis)
            x = self.where(used, x, fill)
            lengths = self.cast(self._reshape(spans, (count, *after)), "float32")
        return self.transpose(x, [*range(axis + 1), *range(axis + 2, len(x.shape)), axis + 1]), lengths

    def _all_bins(self: "Graph", x: Tensor, counts: Sequence[Dim], fill: float) -> Tensor:
        for axis, count in enumerate(counts, len(x.shape) - len(counts)):
            x, _ = self._bins(x, axis, count, fill)
        return x

    def _bin_means(self: "Graph", x: Tensor, counts: Sequence[Dim]) -> Tensor:
        """Along the last axes."""
        for axis, count in enumerate(counts, len(x.shape) - len(counts)):
            if count == 1:
                x = self.mean(x, axis, True)
            elif count != x.shape[axis]:
                bins, lengths = self._bins(x, axis, count, 0.0)
                x = self.sum(bins, -1) / lengths
        return x

    @operator
    def adaptive_avg_pool(self: "Graph", x: Operand, size: Any) -> Tensor:
        """The means of windows that cover each axis evenly."""
        x = self._float(x)
        return self._bin_means(x, _counts(x, size))

    @operator
    def adaptive_max_pool(self: "Graph", x: Operand, size: Any) -> Tensor:
        """The largest of each such window. The first gets the gradient."""
        x = self._float(x)
        bins = self._all_bins(x, _counts(x, size), -math.inf)
        return self._first_largest(bins, tuple(range(len(x.shape), len(bins.shape))))
