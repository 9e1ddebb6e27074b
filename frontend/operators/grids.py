"""Reading images and volumes at places that are computed. Coordinates run from -1 to 1 along each axis."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from ..arguments import as_flag, as_shape, need
from ..recorder import Recorder, operator
from ..resampling import cubic_far, cubic_near
from ..sizes import Dim
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

# From here on float32 cannot tell neighbouring pixels apart.
_FARTHEST = 2.0**24
_CUBIC_SLOPE = -0.75


class _Axis(NamedTuple):
    """One axis of an image, with positions in pixels."""

    g: "Graph"
    size: Dim
    padding: str
    corners: bool

    def position(self, coordinate: Tensor) -> Tensor:
        if self.corners:
            return (coordinate + 1.0) * 0.5 * (self.size - 1)
        return ((coordinate + 1.0) * self.size - 1.0) * 0.5

    def pixel(self, whole: Tensor) -> Tensor:
        """As int32. A NaN counts as far away."""
        g = self.g
        return g.cast(g.where(whole > -_FARTHEST, g.minimum(whole, _FARTHEST), -_FARTHEST), "int32")

    def inside(self, at: Tensor) -> Tensor:
        """Where the padding reads. A position on the border has no gradient, as in PyTorch."""
        g, last = self.g, self.size - 1
        if self.padding == "zeros":
            return g.clip(at, -_FARTHEST, _FARTHEST)
        if self.padding == "reflection":
            edge, span = (0.0, g.maximum(last, 1.0)) if self.corners else (-0.5, g.scalar(self.size))
            period = span * 2.0
            at = at - edge
            at = at - g.floor(at / period) * period
            at = g.where(at < span, at, period - at) + edge
        return g.where(at <= 0.0, 0.0, g.where(at >= last, last, at))

    def taps(self, coordinate: Tensor, mode: str) -> tuple[Tensor, Tensor | None]:
        """The pixels that each point reads and their weights, along a last axis that has size 1 so far."""
        g, at = self.g, self.position(coordinate)
        if mode != "bicubic":
            at = self.inside(at)
        if mode == "nearest":
            return self.pixel(g.round(at)), None
        below = g.floor(at)
        beyond = at - below
        if mode == "bilinear":
            return self.pixel(below) + g._iota(2), g.where(g._iota(2) > 0, beyond, 1.0 - beyond)
        offsets = g.cast(g._iota(4), "float32") - 1.0
        signed = offsets - beyond
        distance, near = g.where(offsets > 0, signed, -signed), (offsets > -1) & (offsets < 2)
        weights = g.where(near, cubic_near(distance, _CUBIC_SLOPE), cubic_far(distance, _CUBIC_SLOPE))
        return self.pixel(g.round(self.inside(below + offsets))), weights


class Grids(Recorder):
    @operator
    def grid_sample(
        self: "Graph",
        x: Operand,
        grid: Operand,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
    ) -> Tensor:
        """`x` [batch, channels, *axes] at the points of `grid` [batch, *any, coordinates], last axis first.

        `mode` is "bilinear", "nearest" or "bicubic", and `padding_mode` "zeros", "border" or "reflection".
        """
        x, grid, corners = self._float(x), self._float(grid), as_flag(align_corners, "align_corners")
        need(mode in ("bilinear", "nearest", "bicubic"), 'the mode "bilinear", "nearest" or "bicubic"', mode)
        known = padding_mode in ("zeros", "border", "reflection")
        need(known, 'the padding_mode "zeros", "border" or "reflection"', padding_mode)
        rank = len(x.shape) - 2
        fits = rank > 0 and len(grid.shape) > 1 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
        need(fits, "[batch, channels, *axes] and a grid [batch, ..., a coordinate for each axis]", x, grid)
        batch, channels, *sizes = x.shape
        points = self._reshape(grid, (batch, math.prod(grid.shape[1:-1]), rank))

        def crossed(op: str, earlier: Tensor, later: Tensor) -> Tensor:
            pairs = self._emit(op, earlier[..., None], later[..., None, :])
            return self._reshape(pairs, (*pairs.shape[:2], pairs.shape[2] * pairs.shape[3]))

        with self.full_precision():
            rows, weights = self._iota(batch, 1, 1), self._full(1.0, shape=(1, 1, 1))
            within = self._full(True, "bool", (1, 1, 1))
            for n, size in enumerate(sizes):
                coordinate = points[:, :, rank - 1 - n, None]
                pixels, shares = _Axis(self, size, padding_mode, corners).taps(coordinate, mode)
                rows = crossed("add", rows * size, self.clip(pixels, 0, size - 1))
                within = crossed("and", within, (pixels > -1) & (pixels < size))
                weights = weights if shares is None else crossed("mul", weights, shares)
        # With the channels last, a pixel is one row. The row -1 reads as zeros, and takes no gradient.
        table = self.transpose(x, (0, *range(2, rank + 2), 1))
        table = self._reshape(table, (batch * math.prod(sizes), channels))
        read = self._emit("take", table, self.where(within, rows, -1), axis=0)
        y = self.transpose(self.sum(read * weights[..., None], 2), (0, 2, 1))
        return self._reshape(y, (batch, channels, *grid.shape[1:-1]))

    @operator
    def affine_grid(self: "Graph", theta: Operand, size: Any, align_corners: bool = False) -> Tensor:
        """The grid for a result of shape `size`, from matrices [batch, 2, 3] or [batch, 3, 4]."""
        theta, size, corners = self._float(theta), as_shape(size), as_flag(align_corners, "align_corners")
        rank = len(size) - 2
        fits = rank in (2, 3) and theta.shape == (size[0], rank, rank + 1)
        need(fits, "[batch, 2, 3] for a size of four axes, or [batch, 3, 4] for five", theta, list(size))
        with self.full_precision():
            columns = self._reshape(theta, (size[0], *(1,) * rank, rank, rank + 1))
            grid = columns[..., rank]
            for n, count in enumerate(reversed(size[2:])):
                steps = self.cast(self._iota(count, *(1,) * (n + 1)), "float32") * 2.0 - (count - 1)
                grid = grid + steps / self.maximum(count - int(corners), 1.0) * columns[..., n]
            return grid
