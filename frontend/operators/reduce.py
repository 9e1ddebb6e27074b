"""Reductions, with NumPy's meaning. `axis` is an int, several of them, or None for all."""

import math
from typing import TYPE_CHECKING, Any

from ...ir.types import Shape
from ..arguments import as_axes, as_axis, as_flag, as_int, need
from ..recorder import Recorder, operator
from ..sizes import Dim, Size
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


def count_along(x: Tensor, axes: Shape) -> Dim:
    return math.prod(x.shape[axis] for axis in axes)


def _may_be_product(x: Tensor) -> bool:
    """Whether a kernel may end its elements with a multiplication, once scale factors have merged."""
    while x._op in ("alias", "stop_gradient", "neg", "reshape", "transpose", "slice", "broadcast_to"):
        x = x._args[0]
    return x._op in ("mul", "div", "by_mode")


class Reduce(Recorder):
    def _reduce(self, op: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
        axes = as_axes(axis, x)
        if count_along(x, axes) != 1:
            x = self._emit(op, x, axes=axes)
        if as_flag(keepdims, "keepdims"):
            return x
        return self._reshape(x, tuple(size for n, size in enumerate(x.shape) if n not in axes))

    def _countable(self: "Graph", x: Operand) -> Tensor:
        x = self._tensor(x)
        return self.cast(x, "int32") if x.dtype == "bool" else x

    @operator
    def sum(self: "Graph", x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The sum. Bools are counted, as int32."""
        return self._reduce("sum", self._countable(x), axis, keepdims)

    @operator
    def prod(self: "Graph", x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The product. Its gradient is right where factors are zero."""
        x = self._countable(x)
        axes = as_axes(axis, x)
        for each in axes:
            if isinstance(x.shape[each], Size):
                x = self.slice(self.cumprod(x, each), each, -1)
            while (size := x.shape[each]) > 1:
                pairs = self.slice(x, each, 0, size // 2) * self.slice(x, each, size // 2, size // 2 * 2)
                x = self.concat([pairs, self.slice(x, each, -1)], each) if size % 2 else pairs
        return self._reduce("sum", x, axes, keepdims)

    @operator
    def mean(self: "Graph", x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The mean, as float32."""
        x = self.cast(x, "float32")
        return self.sum(x, axis, keepdims) / count_along(x, as_axes(axis, x))

    @operator
    def max(self: "Graph", x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The largest, or NaN if there is one. Ties share the gradient evenly."""
        x = self._tensor(x)
        return self.cast(self._reduce("max", self._countable(x), axis, keepdims), x.dtype)

    @operator
    def min(self: "Graph", x: Operand, axis: Any = None, keepdims: bool = False) -> Tensor:
        """The smallest, or NaN if there is one. Ties share the gradient evenly."""
        x = self._tensor(x)
        return self.cast(self._reduce("min", self._countable(x), axis, keepdims), x.dtype)

    @operator
    def var(self: "Graph", x: Operand, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The variance: the squared distances from the mean, over their count less `ddof`."""
        x = self.cast(x, "float32")
        count = count_along(x, as_axes(axis, x)) - as_int(ddof, "ddof", 0)
        need(isinstance(count, Size) or count > 0, f"more than ddof={ddof} values", x)
        if isinstance(count, Size):
            x = self._required(x, count, f"needs more than ddof={ddof} values")
        centred = x - self.mean(x, axis, True)
        return self.sum(centred * centred, axis, keepdims) / count

    def _first_max(self: "Graph", x: Tensor, axes: Shape, dtype: str = "int32") -> tuple[Tensor, Tensor]:
        """Each element's row-major position within `axes`, and that of the first maximum or NaN."""
        positions = self._iota(*(size if n in axes else 1 for n, size in enumerate(x.shape)))
        positions = self.cast(positions, dtype)
        found = self.equal(x, self.max(x, axes, True))
        if x.dtype == "float32":
            found = self._emit("or", found, self._emit("not", self.equal(x, x)))
        return positions, self.min(self.where(found, positions, count_along(x, axes) - 1), axes, True)

    @operator
    def argmax(self: "Graph", x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The int32 position of the first maximum along one axis, or in the flattened `x`."""
        x = self._countable(x)
        axes = as_axes(axis if axis is None else as_axis(axis, x), x)
        return self._reduce("min", self._first_max(x, axes)[1], axes, keepdims)

    @operator
    def cumsum(self, x: Operand, axis: int, reverse: bool = False, exclusive: bool = False) -> Tensor:
        """Running sums along one axis. Bools are counted, as int32.

        `reverse` sums from the far end, and `exclusive` leaves each element out of its own sum.
        """
        x = self._countable(x)
        flags = {"reverse": as_flag(reverse, "reverse"), "exclusive": as_flag(exclusive, "exclusive")}
        return self._emit("cumsum", x, axis=as_axis(axis, x), **flags)

    @operator
    def sum_all(self: "Graph", x: Operand) -> Tensor:
        """The sum of all elements, of shape []."""
        return self.sum(x)

    @operator
    def mean_all(self: "Graph", x: Operand) -> Tensor:
        """The mean of all elements, of shape []."""
        return self.mean(x)

    def _shifted(self: "Graph", x: Operand, axis: Any) -> Tensor:
        """`x` less its maximum. Softmax is the same under any shift, so no gradient need go through it."""
        x = self._float(x)
        largest = self.stop_gradient(self.max(x, axis, True))
        if _may_be_product(x):
            # A fused multiply-add would take the rounded maximum from the unrounded product. Past 2^31 what
            # is left of that is enough to overflow the exponential. The minimum makes it round the product.
            x = self._emit("surrogate", self.minimum(x, largest), x)
        return x - largest

    @operator
    def softmax(self: "Graph", x: Operand, axis: Any = -1) -> Tensor:
        """`exp(x)` over its sum along `axis`, without overflow."""
        powers = self.exp(self._shifted(x, axis))
        return powers / self.sum(powers, axis, True)

    @operator
    def log_softmax(self: "Graph", x: Operand, axis: Any = -1) -> Tensor:
        """The logarithm of softmax, without overflow or underflow."""
        shifted = self._shifted(x, axis)
        return shifted - self.log(self.sum(self.exp(shifted), axis, True))
