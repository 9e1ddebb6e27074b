"""Sliding windows and diagonals. Kernels read through them, as through a slice."""

import math
from typing import TYPE_CHECKING

from ...ir.ops.base import with_size
from ..arguments import as_axis, as_int, need
from ..recorder import Recorder, number_as, operator
from ..sizes import Dim, Size, smaller
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


def _last_two(x: Tensor, axis1: int, axis2: int) -> list[int]:
    """The order of axes that puts these two last."""
    pair = [as_axis(axis1, x), as_axis(axis2, x)]
    need(pair[0] != pair[1], "two different axes", axis1, axis2)
    return [axis for axis in range(len(x.shape)) if axis not in pair] + pair


class Views(Recorder):
    def _unfolded(self: "Graph", x: Tensor, axis: int, size: Dim, step: Dim, dilation: int = 1) -> Tensor:
        """The windows take the place of the axis, and their elements lie along a new last one."""
        reach, length = dilation * (size - 1) + 1, x.shape[axis]
        count = (length - reach) // step + 1
        need(isinstance(count, Size) or count > 0, f"a window of {reach} that fits axis {axis}", x)
        if reach == step and length == count * step:
            x = self._reshape(x, with_size(x.shape, axis, count, reach))
            x = self.transpose(x, [*range(axis + 1), *range(axis + 2, len(x.shape)), axis + 1])
        else:
            planes = self._reshape(x, (math.prod(x.shape[:axis]), 1, length, math.prod(x.shape[axis + 1 :])))
            attrs = {"window": (reach, 1), "stride": (step, 1), "padding": (0, 0)}
            windows = self._emit("windows", planes, fill=number_as(0, x.dtype), **attrs)
            x = self._reshape(windows, (*with_size(x.shape, axis, count), reach))
        return x[..., ::dilation]

    def _folded(self: "Graph", x: Tensor, axis: int, step: int, dilation: int = 1) -> Tensor:
        """The transpose of `_unfolded`: each element is the sum of its entries in the windows."""
        x = self._spaced(x, dilation)
        *outer, reach = x.shape
        count, before, after = outer[axis], math.prod(outer[:axis]), math.prod(outer[axis + 1 :])
        length = (count - 1) * step + reach
        windows = self._reshape(x, (before, 1, count, after, reach, 1))
        shares = self._emit("overlaps", windows, size=(length, after), stride=(step, 1), padding=(0, 0))
        return self._reshape(self.sum(shares, (4, 5)), with_size(tuple(outer), axis, length))

    def _spaced(self, x: Tensor, step: Dim) -> Tensor:
        """With zeros between the elements of the last axis, which then lie `step` apart."""
        shape, others = (*x.shape[:-1], (x.shape[-1] - 1) * step + 1), len(x.shape) - 1
        if shape == x.shape:
            return x
        attrs = {"starts": (0,) * len(shape), "steps": (*(1,) * others, step), "shape": shape}
        return self._emit("place", x, fill=number_as(0, x.dtype), **attrs)

    @operator
    def unfold(self: "Graph", x: Operand, axis: int, size: int, step: int = 1) -> Tensor:
        """Windows of `size` elements, `step` apart along `axis`. Their elements lie along a new last axis."""
        x = self._tensor(x)
        return self._unfolded(x, as_axis(axis, x), as_int(size, "size", 1), as_int(step, "step", 1))

    @operator
    def diagonal(self: "Graph", x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """The elements at `i` on `axis1` and `i + offset` on `axis2`, along a new last axis."""
        x, offset = self._tensor(x), as_int(offset, "offset")
        matrices = self.transpose(x, _last_two(x, axis1, axis2))
        *batch, rows, columns = matrices.shape
        row, column = max(-offset, 0), max(offset, 0)
        count = smaller(rows - row, columns - column)
        need(isinstance(count, Size) or count > 0, f"a diagonal at offset={offset}", x)
        flat = self._reshape(matrices, (*batch, rows * columns))
        starts, steps = (*(0 for _ in batch), row * columns + column), (*(1 for _ in batch), columns + 1)
        return self._emit("slice", flat, starts=starts, steps=steps, shape=(*batch, count))

    @operator
    def diag_embed(self: "Graph", x: Operand, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Tensor:
        """Square matrices on `axis1` and `axis2` of the result: zero, but for `x` on a diagonal."""
        x, offset = self._tensor(x), as_int(offset, "offset")
        need(x.shape != (), "a tensor with an axis", x)
        *batch, count = x.shape
        row, column = max(-offset, 0), max(offset, 0)
        square = self._reshape(self._spaced(x, count + 1), (*batch, count, count))
        square = self.pad(square, [*((0, 0) for _ in batch), (row, column), (column, row)])
        order = _last_two(square, axis1, axis2)
        return self.transpose(square, [order.index(axis) for axis in range(len(order))])
