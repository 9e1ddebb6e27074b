"""Sorts are stable, and NaN counts as the largest. Positions are int32, and pairs come as a list."""

from typing import TYPE_CHECKING, Any

from ...ir.ops.base import with_size
from ..arguments import as_axis, as_flag, as_size, need
from ..recorder import Recorder, known_values, operator
from ..sizes import Dim, Size, names_in
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph

_INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


class Ordering(Recorder):
    def _moved(self: "Graph", x: Tensor, axis: int, to: int) -> Tensor:
        order = [n for n in range(len(x.shape)) if n != axis % len(x.shape)]
        order.insert(to % len(x.shape), axis)
        return self.transpose(x, order)

    def _counter(self, shape: tuple[Dim, ...], axis: int) -> Tensor:
        """Each element's position on one axis, in a shape that broadcasts to `shape`."""
        return self._iota(*with_size((1,) * len(shape), axis % len(shape), shape[axis]))

    def _keys(self: "Graph", x: Tensor) -> Tensor:
        return self._emit("sort_key", x) if x.dtype == "float32" else self.cast(x, "int32")

    def _sorted_keys(self: "Graph", keys: Tensor, axis: int, count: Dim) -> list[Tensor]:
        """The least `count` along an axis, and where they were."""
        rows = self._moved(keys, axis, -1)
        places = self._broadcast(self._counter(rows.shape, -1), rows.shape)
        results = (self._emit("sort", rows, places, count=count, **which) for which in ({}, {"result": 1}))
        return [self._moved(each, -1, axis) for each in results]

    def _least(self: "Graph", x: Tensor, axis: int, count: Dim, descending: bool = False) -> list[Tensor]:
        keys = -1 - self._keys(x) if descending else self._keys(x)
        places = self._sorted_keys(keys, axis, count)[1]
        return [self._emit("gather", x, places, axis=axis), places]

    def _counted(self, x: Tensor, k: Any, axis: int) -> tuple[Tensor, Dim]:
        k, size = as_size(k, "k to be an int"), x.shape[axis]
        what = f"k to be from 1 to the size of axis {axis}"
        need(isinstance(k, Size) or k > 0, what, k)
        if names_in((k, size)):
            return self._required(x, size - k + 1, f"needs {k} elements along axis {axis}"), k
        need(k <= size, what, x, k)
        return x, k

    def _picked(self: "Graph", x: Tensor, places: Tensor, axis: int, keepdims: bool) -> list[Tensor]:
        """The elements at one position in each line, and those positions."""
        shape = places.shape if as_flag(keepdims, "keepdims") else with_size(x.shape, axis)
        return [self._reshape(each, shape) for each in (self._emit("gather", x, places, axis=axis), places)]

    @operator
    def sort(self: "Graph", x: Operand, axis: int = -1, descending: bool = False) -> list[Tensor]:
        """The values in order along an axis, and the positions that they came from."""
        x = self._tensor(x)
        axis = as_axis(axis, x)
        return self._least(x, axis, x.shape[axis], as_flag(descending, "descending"))

    @operator
    def argsort(self: "Graph", x: Operand, axis: int = -1, descending: bool = False) -> Tensor:
        """The positions that `sort` gives."""
        return self.sort(x, axis, descending)[1]

    @operator
    def topk(self: "Graph", x: Operand, k: int, axis: int = -1, largest: bool = True) -> list[Tensor]:
        """The `k` largest along an axis, or smallest, and their positions: the first `k` of a sort."""
        x = self._tensor(x)
        axis = as_axis(axis, x)
        x, k = self._counted(x, k, axis)
        return self._least(x, axis, k, as_flag(largest, "largest"))

    @operator
    def kthvalue(self: "Graph", x: Operand, k: int, axis: int = -1, keepdims: bool = False) -> list[Tensor]:
        """The `k`th smallest along an axis, counting from 1, and its position."""
        x = self._tensor(x)
        axis = as_axis(axis, x)
        places = self.slice(self.topk(x, k, axis, largest=False)[1], axis, -1)
        return self._picked(x, places, axis, keepdims)

    def _numbers(self: "Graph", x: Tensor, axis: int) -> Tensor:
        """How many elements of each line are not NaN."""
        return self.sum(self.equal(x, x), axis, True)

    @operator
    def median(
        self: "Graph", x: Operand, axis: int | None = None, keepdims: bool = False, skip_nan: bool = False
    ) -> Any:
        """The lower median and its position, or those of the first NaN unless `skip_nan`.

        With no axis it gives only the median of all elements, whose gradient its equals share.
        """
        x = self._tensor(x)
        if axis is None:
            value = self.median(self._reshape(x, (x._type.size,)), 0, skip_nan=skip_nan)[0]
            if x.dtype == "float32":
                nan = ~self.equal(x, x) & ~self.equal(value, value)
                ties = self.equal(x, value) | nan
                shared = self.sum(self.where(ties, x, 0.0)) / self.sum(self.cast(ties, "float32"))
                value = self._emit("surrogate", value, shared)
            return self._reshape(value, (1,) * len(x.shape)) if as_flag(keepdims, "keepdims") else value
        axis = as_axis(axis, x)
        count = self._numbers(x, axis)
        rank = self._emit("quotient", self.maximum(count - 1, 0), self._full(2, "int32"))
        if not as_flag(skip_nan, "skip_nan"):
            rank = self.where(count < x.shape[axis], count, rank)
        return self._picked(x, self._emit("gather", self.argsort(x, axis), rank, axis=axis), axis, keepdims)

    def _run_starts(self: "Graph", keys: Tensor, axis: int) -> Tensor:
        """Whether each element is the first of its line or differs from the one before."""
        counter = self._counter(keys.shape, axis)
        before = self._emit("take", keys, self._iota(keys.shape[axis]) - 1, axis=axis)
        return self.equal(counter, 0) | ~self.equal(keys, before)

    @operator
    def mode(self: "Graph", x: Operand, axis: int = -1, keepdims: bool = False) -> list[Tensor]:
        """The smallest of the commonest values along an axis, and its last position."""
        x = self._tensor(x)
        axis = as_axis(axis, x)
        keys, places = self._sorted_keys(self._keys(x), axis, x.shape[axis])
        counter = self._counter(x.shape, axis)
        marks = self.where(self._run_starts(keys, axis), counter, 0)
        end = self.argmax(counter - self._emit("running", marks, axis=axis, reduction="max"), axis, True)
        return self._picked(x, self._emit("gather", places, end, axis=axis), axis, keepdims)

    @operator
    def quantile(
        self: "Graph",
        x: Operand,
        q: Operand,
        axis: int | None = None,
        keepdims: bool = False,
        interpolation: str = "linear",
        skip_nan: bool = False,
    ) -> Tensor:
        """The quantiles `q`, from 0 to 1, along an axis or of all elements. A 1-D `q` adds a first axis.

        `interpolation` is "linear", "lower", "higher", "nearest" or "midpoint".
        """
        x, q = self._float(x), self._float(q)
        need(interpolation in _INTERPOLATIONS, f"one of the interpolations {_INTERPOLATIONS}", interpolation)
        need(len(q.shape) < 2, "q to be a number or 1-D", q)
        known = known_values(q)
        need(known is None or bool(((known >= 0) & (known <= 1)).all()), "q to be from 0 to 1", known)
        if axis is None:
            rows, kept = self._reshape(x, (x._type.size,)), (1,) * len(x.shape)
        else:
            rows, kept = self._moved(x, as_axis(axis, x), -1), with_size(x.shape, as_axis(axis, x), 1)
        last, length = len(rows.shape) - 1, rows.shape[-1]
        ordered, count = self.sort(rows)[0], self._numbers(rows, last)
        fractions = self._reshape(q, (q._type.size,))
        ranks = fractions * self.cast(self.maximum(count - 1, 0), "float32")
        if not as_flag(skip_nan, "skip_nan"):
            ranks = self.where(count < length, self._full(length - 1), ranks)
        valid = (fractions >= 0.0) & (fractions <= 1.0)
        below = self.where(
            valid, self.minimum(self.cast(self.where(valid, ranks, 0.0), "int32"), length - 1), -1
        )
        below = self._ids(below, "quantile's rank", 0, length) if known is None else below
        share = ranks - self.cast(below, "float32")
        above = self.minimum(below + self.cast(share > 0.0, "int32"), length - 1)
        low, high = (self._emit("gather", ordered, each, axis=last) for each in (below, above))
        if interpolation in ("linear", "midpoint"):
            share = share if interpolation == "linear" else self._full(0.5)
            result = self.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1.0 - share))
        elif interpolation == "nearest":
            odd = self._emit("remainder", self.maximum(below, 0), self._full(2, "int32")) > 0
            result = self.where((share > 0.5) | (self.equal(share, 0.5) & odd), high, low)
        else:
            result = low if interpolation == "lower" else high
        rest = kept if as_flag(keepdims, "keepdims") else rows.shape[:-1]
        return self._reshape(self._moved(result, last, 0), (*q.shape, *rest))

    @operator
    def searchsorted(self: "Graph", sequence: Operand, values: Operand, right: bool = False) -> Tensor:
        """For each value, how many of the sorted `sequence` are less than it, or with `right` not greater.

        `sequence` is 1-D, or has a row for each row of `values`.
        """
        sequence, values = self._alike(sequence, values)
        need(sequence.dtype == values.dtype, "operands of one dtype (convert with g.cast)", sequence, values)
        return self._emit("search", self._keys(sequence), self._keys(values), right=as_flag(right, "right"))

    @operator
    def bucketize(self: "Graph", x: Operand, boundaries: Operand, right: bool = False) -> Tensor:
        """The bucket of each element among sorted 1-D `boundaries`: `searchsorted(boundaries, x, right)`."""
        x, boundaries = self._alike(x, boundaries)
        need(len(boundaries.shape) == 1, "1-D boundaries", boundaries)
        return self.searchsorted(boundaries, x, right)
