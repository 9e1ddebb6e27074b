"""Each result is of the elements up to it along one axis. `cumsum` is with the reductions."""

import math
from typing import TYPE_CHECKING

from ...ir.ops.base import broadcast
from ..arguments import as_axis, as_flag
from ..recorder import Recorder, operator
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


class Cumulative(Recorder):
    def _accumulated(self: "Graph", x: Tensor, axis: int, reduction: str, *restarts: Tensor) -> Tensor:
        y = self._emit("running", x, *restarts, axis=as_axis(axis, x), reduction=reduction)
        if reduction != "prod" or x.dtype != "float32":
            return y
        # The primitive takes zero times an infinity for zero, which is right only if that is an overflow.
        infinite = self.cast(self.equal(self.abs(x), math.inf), "int32")
        met = self._accumulated(infinite, axis, "max", *restarts) > 0
        return y + self.where(met & self.equal(y, 0.0), math.nan, 0.0)

    def _records(self: "Graph", x: Operand, axis: int, reduction: str) -> list[Tensor]:
        given = self._tensor(x)
        x = self._countable(given)
        best = self._accumulated(x, axis, reduction)
        places = self.where(self.equal(x, best) | ~self.equal(x, x), self._counter(x.shape, axis), 0)
        return [self.cast(best, given.dtype), self._accumulated(places, axis, "max")]

    @operator
    def cumprod(self: "Graph", x: Operand, axis: int) -> Tensor:
        """Running products, with exact gradients at zeros."""
        return self._accumulated(self._countable(x), axis, "prod")

    @operator
    def cummax(self: "Graph", x: Operand, axis: int) -> list[Tensor]:
        """Running maxima, and the latest position of each, which gets its gradient."""
        return self._records(x, axis, "max")

    @operator
    def cummin(self: "Graph", x: Operand, axis: int) -> list[Tensor]:
        """Running minima, and the latest position of each, which gets its gradient."""
        return self._records(x, axis, "min")

    @operator
    def logcumsumexp(self: "Graph", x: Operand, axis: int) -> Tensor:
        """`log(cumsum(exp(x)))`, without overflow or underflow."""
        return self._accumulated(self._float(x), axis, "logsumexp")

    @operator
    def linear_recurrence(self, a: Operand, b: Operand, axis: int, reverse: bool = False) -> Tensor:
        """Every `h` of `h = a * h + b`, from zero. They broadcast, and an `a` of zero starts afresh."""
        a, b = self._float(a), self._float(b)
        shape = broadcast("linear_recurrence", a.shape, b.shape)
        a, b = self._broadcast(a, shape), self._broadcast(b, shape)
        return self._emit("recurrence", a, b, axis=as_axis(axis, b), reverse=as_flag(reverse, "reverse"))
