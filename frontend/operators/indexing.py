"""Gathers and scatters. Where a scatter writes one place twice, the later write stays.

`reduce` is None to replace, or "sum", "prod", "mean", "amax" or "amin". Without `include_self`, a place that
is written leaves its old value out. Only `index_put` counts negative indices from the end.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...ir.ops.base import broadcast, with_size
from ..arguments import as_axis, as_flag, as_int, as_shape, as_size, need
from ..recorder import Recorder, operator
from ..sizes import Dim, Dims, names_in
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

# Each one's running reduction, and the operator that joins its result with the old value.
_REDUCTIONS = {
    "sum": ("sum", "add"),
    "mean": ("sum", "add"),
    "prod": ("prod", "mul"),
    "amax": ("max", "maximum"),
    "amin": ("min", "minimum"),
}


class _Writes:
    """`ids` has the rank of the tensor of shape `shape`, and names places along `axis`.

    On each other axis it has that tensor's size, or else on all of them it has size 1.
    """

    def __init__(self, g: "Graph", ids: Tensor, shape: Dims, axis: int) -> None:
        self.g, self.ids, self.shape, self.axis = g, ids, shape, axis
        self.count, self.places = ids.shape[axis], with_size(ids.shape, axis, shape[axis])
        # Equal ids become neighbours, and a place finds the last of its own by a search.
        self.keys, self.order = g._sorted_keys(ids, axis, self.count)
        places = g._broadcast(g._counter(self.places, axis), self.places)
        found = g._emit("search", *(g._moved(each, axis, -1) for each in (self.keys, places)), right=True)
        self.last = g._moved(found, -1, axis) - 1
        self.written = (self.last > -1) & g.equal(self.read(self.keys, self.last), places)

    def read(self, x: Tensor, ids: Tensor) -> Tensor:
        ids = self.g._broadcast(ids, with_size(x.shape, self.axis, ids.shape[self.axis]))
        return self.g._emit("gather", x, ids, axis=self.axis)

    def latest(self, updates: Tensor) -> Tensor:
        return self.read(updates, self.read(self.order, self.last))

    def reduced(self, updates: Tensor, reduction: str) -> Tensor:
        g = self.g
        restarts = g._broadcast(g._run_starts(self.keys, self.axis), updates.shape)
        return self.read(
            g._accumulated(self.read(updates, self.order), self.axis, reduction, restarts), self.last
        )

    def added(self, x: Tensor, updates: Tensor) -> Tensor:
        """It needs no sort. `x` has the shape of the whole tensor, or of its places."""
        g, axis, shape = self.g, self.axis, x.shape
        if x.dtype != "float32":
            return x + g.where(self.written, self.reduced(updates, "sum"), 0)
        if self.ids._type.size == self.count:
            return g._emit("scatter_add", x, g._reshape(self.ids, (self.count,)), updates, axis=axis)
        ones = (1,) * len(shape)
        slabs, columns = g._iota(*shape[:axis], *ones[axis:]), g._iota(*ones[: axis + 1], *shape[axis + 1 :])
        flat = (slabs * shape[axis] + self.ids) * math.prod(shape[axis + 1 :]) + columns
        sums = g._emit("scatter_add", g._reshape(x, (x._type.size,)), flat, updates, axis=0)
        return g._reshape(sums, shape)

    def tally(self) -> Tensor:
        """The writes to each place, as floats."""
        return self.added(self.g._full(0.0, shape=self.places), self.g._full(1.0, shape=self.ids.shape))


class Indexing(Recorder):
    def _leading(self: "Graph", x: Tensor, shape: Dims, what: str, *got: Tensor) -> Tensor:
        """The block of that shape at the start of `x`."""
        fits = len(shape) == len(x.shape) and all(
            names_in(pair) or pair[0] <= pair[1] for pair in zip(shape, x.shape, strict=True)
        )
        need(fits, what, *got)
        if shape == x.shape:
            return x
        return self._emit("slice", x, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)

    def _lines_of(self: "Graph", x: Tensor, indices: Operand, axis: int) -> tuple[Tensor, Tensor]:
        """The part of `x` that indices of its own rank reach, and those indices, checked."""
        ids = self._ids(indices, "index", 0, x.shape[axis])
        what = f"indices of the same rank that are no larger, apart from axis {axis}"
        need(len(ids.shape) == len(x.shape), what, x, ids)
        return self._leading(x, with_size(ids.shape, axis, x.shape[axis]), what, x, ids), ids

    def _operands(self, x: Operand, updates: Operand) -> list[Tensor]:
        pair = self._alike(x, updates)
        need(pair[0].dtype == pair[1].dtype, "updates of the tensor's dtype (convert with g.cast)", *pair)
        return pair

    def _scattered(
        self: "Graph", x: Tensor, ids: Tensor, updates: Tensor, axis: int, reduce: Any, include_self: bool
    ) -> Tensor:
        need(reduce in (None, *_REDUCTIONS), f"reduce to be None or one of {tuple(_REDUCTIONS)}", reduce)
        if x.dtype == "bool":
            x, updates = self._countable(x), self._countable(updates)
            return self.cast(self._scattered(x, ids, updates, axis, reduce, include_self), "bool")
        writes, keeps = _Writes(self, ids, x.shape, axis), as_flag(include_self, "include_self") and reduce
        is_float = x.dtype == "float32"
        # Sums of floats have their own template, which takes less time than a sort.
        written = writes.tally() > 0.0 if is_float and reduce in ("sum", "mean") else writes.written
        rest = x if keeps else self.where(written, 0, x)
        if reduce is None:
            result = self.where(written, writes.latest(updates), x)
            # Every write gets its place's gradient, as in PyTorch.
            return self._emit("surrogate", result, writes.added(rest, updates)) if is_float else result
        if reduce == "sum":
            return writes.added(rest, updates)
        if reduce == "mean":
            total, count = writes.added(rest, updates), self.maximum(writes.tally() + float(bool(keeps)), 1.0)
            return total / count if is_float else self._floor_quotient(total, self.cast(count, "int32"))
        reduction, pairwise = _REDUCTIONS[reduce]
        offer = writes.reduced(updates, reduction)
        result = self.where(written, self._emit(pairwise, x, offer) if keeps else offer, x)
        if reduce == "prod" or not is_float:
            return result
        # Ties share the gradient. PyTorch counts an equal old value among them even where it is left out.
        beats: Callable[[Tensor, Tensor], Tensor] = self.greater if reduce == "amax" else self.less
        holds = ~written | (~beats(offer, x) if keeps else self.equal(offer, x))
        wins = ~beats(x, offer) if keeps else written
        tied = self.equal(updates, writes.read(offer, ids)) & writes.read(self._broadcast(wins, x.shape), ids)
        shares = writes.added(self.cast(holds, "float32"), self.cast(tied, "float32"))
        chosen = writes.added(self.where(holds, rest, 0.0), self.where(tied, updates, 0.0))
        return self._emit("surrogate", result, chosen / self.maximum(shares, 1.0))

    def _floor_quotient(self: "Graph", x: Tensor, positive: Tensor) -> Tensor:
        whole = self._emit("quotient", self.where(x < 0, -1 - x, x), positive)
        return self.where(x < 0, -1 - whole, whole)

    def _scattered_rows(
        self: "Graph", x: Tensor, ids: Tensor, updates: Tensor, axis: int, reduce: Any, include_self: bool
    ) -> Tensor:
        count = ids._type.size
        updates = self._broadcast(updates, with_size(x.shape, axis, *ids.shape))
        updates = self._reshape(updates, with_size(x.shape, axis, count))
        ids = self._reshape(ids, with_size((1,) * len(x.shape), axis, count))
        return self._scattered(x, ids, updates, axis, reduce, include_self)

    def _rows_at(self: "Graph", x: Tensor, coordinates: Sequence[Operand]) -> tuple[Tensor, Tensor]:
        """`x` with its first axes merged into one, and the rows of that at the coordinates on those axes."""
        count = len(coordinates)
        rows = self._positions(coordinates[0], x.shape[0])
        for size, each in zip(x.shape[1:], coordinates[1:], strict=False):
            rows = rows * size + self._positions(each, size)
        return self._reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])), rows

    @operator
    def gather(self: "Graph", x: Operand, indices: Operand, axis: int) -> Tensor:
        """Each element has its own index along `axis`: for axis 1, `result[i, j] = x[i, indices[i, j]]`."""
        x = self._tensor(x)
        axis = as_axis(axis, x)
        return self._emit("gather", *self._lines_of(x, indices, axis), axis=axis)

    @operator
    def one_hot(self: "Graph", indices: Operand, num_classes: Dim) -> Tensor:
        """int32, with a last axis of `num_classes` that is 1 at each index and 0 elsewhere."""
        (count,) = as_shape([as_size(num_classes, "num_classes to be an int")])
        ids = self._ids(indices, "class", 0, count)
        return self.cast(self.equal(self._reshape(ids, (*ids.shape, 1)), self._iota(count)), "int32")

    @operator
    def scatter(
        self: "Graph",
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int,
        reduce: str | None = None,
        include_self: bool = True,
    ) -> Tensor:
        """`x` with each update written where `gather` would read it. `updates` may be one number."""
        x, updates = self._operands(x, updates)
        axis = as_axis(axis, x)
        part, ids = self._lines_of(x, indices, axis)
        if updates.shape:
            updates = self._leading(updates, ids.shape, "an update for each index", ids, updates)
        result = self._scattered(part, ids, self._broadcast(updates, ids.shape), axis, reduce, include_self)
        if part is x:
            return result
        pads = [(0, size - used) for size, used in zip(x.shape, part.shape, strict=True)]
        return self.where(self.pad(self._full(1, "bool", part.shape), pads), self.pad(result, pads), x)

    @operator
    def index_reduce(
        self: "Graph",
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int,
        reduce: str | None,
        include_self: bool = True,
    ) -> Tensor:
        """`x` with whole slices written where `take` would read them. With None it is `index_copy`."""
        x, updates = self._operands(x, updates)
        axis = as_axis(axis, x)
        ids = self._ids(indices, "index", 0, x.shape[axis])
        return self._scattered_rows(x, ids, updates, axis, reduce, include_self)

    @operator
    def index_put(
        self: "Graph", x: Operand, indices: Sequence[Operand], updates: Operand, reduce: str | None = None
    ) -> Tensor:
        """`x` after `x[*indices] = updates`, for integer tensors that index its first axes and broadcast."""
        x, updates = self._operands(x, updates)
        fits = isinstance(indices, list | tuple) and 0 < len(indices) <= len(x.shape)
        need(fits, f"a list of indices for the first axes of {x._type}", indices)
        flat, rows = self._rows_at(x, indices)
        return self._reshape(self._scattered_rows(flat, rows, updates, 0, reduce, True), x.shape)

    @operator
    def masked_scatter(self: "Graph", x: Operand, mask: Operand, source: Operand) -> Tensor:
        """`x` with the elements of `source`, one after another, wherever the bool `mask` holds."""
        (x, source), mask = self._operands(x, source), self._tensor(mask, "bool")
        need(mask.dtype == "bool", "a bool mask", mask)
        shape, supply = broadcast("masked_scatter", x.shape, mask.shape), source._type.size
        flat = self._reshape(self._broadcast(mask, shape), (math.prod(shape),))
        ranks = self.where(flat, self.cumsum(flat, 0, exclusive=True), 0)
        ranks = self._reshape(self._ids(ranks, "position in the source", 0, supply), shape)
        return self.where(mask, self._emit("take", self._reshape(source, (supply,)), ranks, axis=0), x)

    @operator
    def embedding_bag(
        self: "Graph",
        ids: Operand,
        table: Operand,
        offsets: Operand | None = None,
        mode: str = "mean",
        weights: Operand | None = None,
        padding_idx: int | None = None,
    ) -> Tensor:
        """The "sum", "mean" or "max" of each bag's rows of `table`, each times its entry of `weights`.

        A bag is a row of 2-D `ids`, or the 1-D `ids` from one of the rising `offsets` to the next. An id
        that equals `padding_idx` is left out, and an empty bag gives zeros.
        """
        need(mode in ("sum", "mean", "max"), 'mode to be "sum", "mean" or "max"', mode)
        ids = self._tensor(ids, "int32")
        need(len(ids.shape) == 1 + (offsets is None), "2-D ids, or 1-D ids and offsets", ids)
        rows, count = self.embedding(ids, table), ids._type.size
        if weights is not None:
            rows = rows * self._reshape(self._broadcast(self._float(weights), ids.shape), (*ids.shape, 1))
        counts = self._full(1, "bool", ids.shape)
        if padding_idx is not None:
            padding = as_int(padding_idx, "padding_idx")
            counts = ~self.equal(ids, padding + self._tensor(table).shape[0] if padding < 0 else padding)
        counts = self._reshape(counts, (*ids.shape, 1))
        if offsets is None:
            size = self.sum(self.cast(counts, "float32"), 1)
            if mode == "max":
                first = self.argmax(self.where(counts, rows, -math.inf), 1, True)
                return self.where(size > 0.0, self._emit("gather", rows, first, axis=1)[:, 0], 0.0)
            total = self.sum(self.where(counts, rows, 0.0), 1)
            return total if mode == "sum" else total / self.maximum(size, 1.0)
        offsets = self._ids(offsets, "offset", 0, count + 1)
        need(len(offsets.shape) == 1, "1-D offsets", offsets)
        bags = self._reshape(self._emit("search", offsets, self._iota(count), right=True) - 1, (count, 1))
        # A write to bag -1 goes nowhere.
        writes = _Writes(self, self.where(counts, bags, -1), (*offsets.shape, rows.shape[1]), 0)
        if mode == "max":
            best = self.equal(rows, writes.read(writes.reduced(rows, "max"), bags)) | ~self.equal(rows, rows)
            first = writes.reduced(self.where(best, self._iota(count, 1), count - 1), "min")
            return self.where(writes.written, writes.read(rows, first), 0.0)
        total = writes.added(self._full(0.0, shape=writes.shape), rows)
        return total if mode == "sum" else total / self.maximum(writes.tally(), 1.0)
