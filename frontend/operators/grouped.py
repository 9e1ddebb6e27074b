"""Products of groups of rows, each group with a matrix of its own."""

from typing import TYPE_CHECKING

from ..arguments import need
from ..recorder import Recorder, known_values, operator
from ..sizes import Size
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


class Grouped(Recorder):
    def _group_ends(self: "Graph", sizes: Tensor, x: Tensor) -> Tensor:
        """They never fall, and pass no row of `x`, even where the sizes are a fault."""
        rows, known = x.shape[0], known_values(sizes)
        if known is not None and not isinstance(rows, Size):
            fits = known.min() >= 0 and known.sum(dtype="int64") == rows
            need(fits, f"group sizes that are not negative and add up to the {rows} rows", known.tolist())
            return self._constant(known.cumsum(), "int32")
        count = self._full(rows, "int32")
        totals = self.cumsum(self.minimum(self.maximum(sizes, 0), count + 1), 0)
        holds = self.min((sizes >= 0) & (totals <= count)) & self.equal(totals[-1], count)
        problem = "the group sizes of grouped_matmul are negative or do not add up to the rows"
        return self._asserted(self.where(holds, totals, 0), holds, problem)

    @operator
    def _permuted_rows(self: "Graph", x: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
        """Each row `copies` times, and those in `order`. The inverse makes the gradient a gather."""
        (rows, width), shape = x.shape, (*order.shape, x.shape[1])
        sources = self._emit("quotient", order, self._full(copies, "int32"))
        repeated = self._reshape(self._broadcast(x[:, None], (rows, copies, width)), shape)
        written = self._emit("scatter_add", self._full(0.0, shape=shape), inverse, repeated, axis=0)
        return self._emit("surrogate", self._emit("take", x, sources, axis=0), written)

    @operator
    def grouped_matmul(self: "Graph", x: Operand, weights: Operand, group_sizes: Operand) -> Tensor:
        """The first `group_sizes[0]` rows of `x` times `weights[0]`, the next times `weights[1]`, and so on.

        `x` is [rows, inner] and `weights` [groups, inner, columns]. The sizes may be computed, and may be 0.
        It is an error if one is negative or they do not add up to the rows.
        """
        x, weights, sizes = self._float(x), self._float(weights), self._tensor(group_sizes, "int32")
        fits = (
            len(x.shape) == 2 and len(weights.shape) == 3 and weights.shape[:2] == (*sizes.shape, x.shape[1])
        )
        need(fits, "[rows, inner], [groups, inner, columns] and [groups]", x, weights, sizes)
        need(sizes.dtype == "int32", "integers as group sizes", sizes)
        return self._emit("grouped_matmul", x, weights, self._group_ends(sizes, x))
