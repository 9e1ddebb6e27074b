"""Operators that rearrange elements, with NumPy's meaning."""

import builtins
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...ir.ops.base import with_size
from ...ir.types import show
from ..arguments import Needs, as_axis, as_int, as_list, as_shape, as_size, need
from ..recorder import Recorder, is_number, known_values, number_as, operator
from ..sizes import Dim, Size, is_negative, is_size, names_in
from ..tensor import Operand, Tensor

if TYPE_CHECKING:
    from ..graph import Graph


def _span(part: slice, size: Dim) -> tuple[Dim, int, Dim]:
    """Start, step and count. Bounds cannot be clamped to a named size, so lowering checks those."""
    step = 1 if part.step is None else as_int(part.step, "a step")
    need(step != 0, "a step other than zero", step)
    bounds = [None if end is None else as_size(end, "int bounds") for end in (part.start, part.stop)]
    if not any(isinstance(each, Size) for each in (*bounds, size)):
        chosen = range(*slice(bounds[0], bounds[1], step).indices(size))
        return chosen.start, step, len(chosen)
    defaults = (0, size) if step > 0 else (size - 1, -1)
    start, stop = (
        default if end is None else end + size if is_negative(end) else end
        for end, default in zip(bounds, defaults, strict=True)
    )
    return start, step, ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)


def _pad_pairs(pads: Any, x: Tensor) -> list[list[Dim]]:
    rows = as_list(pads)
    pairs = [rows] if all(map(is_size, rows)) else [as_list(row) for row in rows]
    fits = len(pairs) in (1, len(x.shape)) and all(len(pair) in (1, 2) for pair in pairs)
    need(fits, f"one (before, after) pair, or one for each axis of {x._type}", pads)
    pairs = [[as_size(pair[0]), as_size(pair[-1])] for pair in pairs]
    need(not any(is_negative(n) for pair in pairs for n in pair), "pads that are not negative", pads)
    return pairs * len(x.shape) if len(pairs) == 1 else pairs


class Shaping(Recorder):
    @operator
    def reshape(self, x: Operand, shape: Any) -> Tensor:
        """The same elements in row-major order. One size may be -1, which stands for the rest."""
        x, sizes = self._tensor(x), [as_size(size) for size in as_list(shape)]
        need(sizes.count(-1) <= 1, "at most one -1", sizes)
        rest, total = math.prod(as_shape([size for size in sizes if size != -1])), x._type.size
        fits = rest == total if -1 not in sizes else bool(names_in((total, rest))) or total % rest == 0
        need(fits, f"a tensor that fills {show(tuple(sizes))}", x)
        return self._reshape(x, tuple(total // rest if size == -1 else size for size in sizes))

    @operator
    def transpose(self, x: Operand, axes: Sequence[int] | None = None) -> Tensor:
        """Axis `i` of the result is axis `axes[i]` of `x`. By default the axes are reversed."""
        x = self._tensor(x)
        same = tuple(range(len(x.shape)))
        order = same[::-1] if axes is None else tuple(as_axis(axis, x) for axis in as_list(axes))
        return x if order == same else self._emit("transpose", x, axes=order)

    @operator
    def concat(self, tensors: Sequence[Operand], axis: int = 0) -> Tensor:
        """Joins tensors along an axis that they already have."""
        need(isinstance(tensors, list | tuple) and len(tensors) > 0, "a list of tensors", tensors)
        parts = self._alike(*tensors)
        axis = as_axis(axis, parts[0])
        return parts[0] if len(parts) == 1 else self._emit("concat", *parts, axis=axis)

    @operator
    def stack(self, tensors: Sequence[Operand], axis: int = 0) -> Tensor:
        """Joins tensors of one shape along a new axis."""
        need(isinstance(tensors, list | tuple) and len(tensors) > 0, "a list of tensors", tensors)
        parts = self._alike(*tensors)
        need(len({part._type for part in parts}) == 1, "tensors of one shape and dtype", *parts)
        shape = parts[0].shape
        axis = as_axis(axis, self._reshape(parts[0], (*shape, 1)))
        return self.concat([self._reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)

    @operator
    def split(self: "Graph", x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        """A list of `sections` equal parts, or of the parts between the positions in a list."""
        x = self._tensor(x)
        size = x.shape[as_axis(axis, x)]
        if is_size(sections):
            count = as_int(sections, "sections", 1)
            need(isinstance(size, Size) or size % count == 0, f"{count} equal parts along axis {axis}", x)
            if size % count != 0:
                # Lowering refuses this reshape for a named size that does not divide.
                x = self._reshape(x, with_size(x.shape, as_axis(axis, x), size // count * count))
            cuts = [size // count * part for part in range(1, count)]
        else:
            cuts = as_list(sections)
        return [self.slice(x, axis, start, stop) for start, stop in itertools.pairwise([None, *cuts, None])]

    @operator
    def _slice(self: "Graph", x: Tensor, index: Any) -> Tensor:
        if isinstance(index, Tensor | list) or getattr(index, "ndim", 0) > 0:
            index = self._tensor(index, "int32")
            need(index.dtype != "bool", "integers (choose by a mask with g.where)", index)
            return self.take(x, index, 0)
        parts = list(index) if isinstance(index, tuple) else [index]
        dots = [n for n, part in enumerate(parts) if part is Ellipsis] or [len(parts)]
        spare = len(x.shape) - sum(part is not None and part is not Ellipsis for part in parts)
        need(
            len(dots) == 1 and spare >= 0, f"at most one ... and one index for each axis of {x._type}", index
        )
        parts[dots[0] : dots[0] + 1] = [builtins.slice(None)] * spare
        spans: list[tuple[Dim, int, Dim]] = []
        shape = []
        for part in parts:
            if part is None:
                shape.append(1)
            elif isinstance(part, builtins.slice):
                spans.append(_span(part, x.shape[len(spans)]))
                shape.append(spans[-1][2])
            else:
                size, at = x.shape[len(spans)], as_size(part, "ints, slices, None or ... (g.take takes ids)")
                if not names_in((size, at)) and not -size <= at < size:
                    raise Needs(f"an index within axis {len(spans)} of {x._type}", at)
                spans.append((at + size if is_negative(at) else at, 1, 1))
        if spans != [(0, 1, size) for size in x.shape]:
            starts, steps, counts = zip(*spans, strict=True)
            steps = tuple(1 if count == 1 else step for step, count in zip(steps, counts, strict=True))
            x = self._emit("slice", x, starts=starts, steps=steps, shape=counts)
        return self._reshape(x, tuple(shape))

    @operator
    def slice(
        self: "Graph", x: Operand, axis: int, start: Any = None, stop: Any = None, step: int = 1
    ) -> Tensor:
        """`start:stop:step` along one axis. `x[...]` also takes ints, None and an ellipsis, or ids alone."""
        x = self._tensor(x)
        return self._slice(
            x, (builtins.slice(None),) * as_axis(axis, x) + (builtins.slice(start, stop, step),)
        )

    @operator
    def pad(self, x: Operand, pads: Any, value: float = 0) -> Tensor:
        """Surrounds `x` with `value`. `pads` is an int, a (before, after) pair, or a pair for each axis."""
        x = self._tensor(x)
        need(is_number(value), "value to be a number", value)
        pairs, fill = _pad_pairs(pads, x), number_as(value, x.dtype)
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True))
        if shape == x.shape:
            return x
        for amount in (n for pair in pairs for n in pair if isinstance(n, Size)):
            x = self._required(x, amount + 1, f"needs a pad of {amount} that is not negative")
        starts = tuple(before for before, _ in pairs)
        return self._emit("place", x, starts=starts, steps=(1,) * len(shape), shape=shape, fill=fill)

    @operator
    def broadcast_to(self, x: Operand, shape: Any) -> Tensor:
        """Repeats `x` along new leading axes and along its axes of size 1."""
        return self._broadcast(self._tensor(x), as_shape(shape))

    @operator
    def tile(self, x: Operand, reps: Any) -> Tensor:
        """Repeats the whole of `x`, `reps[i]` times along axis `i`."""
        x, reps = self._tensor(x), as_shape(reps)
        rank = max(len(x.shape), len(reps))
        pairs = list(zip(*((1,) * (rank - len(each)) + each for each in (reps, x.shape)), strict=True))
        x = self._reshape(x, tuple(n for _, size in pairs for n in (1, size)))
        x = self._broadcast(x, tuple(n for pair in pairs for n in pair))
        return self._reshape(x, tuple(count * size for count, size in pairs))

    def _positions(self: "Graph", indices: Operand, size: Dim) -> Tensor:
        """Checked indices, with the negative ones counted from the end."""
        indices = self._ids(indices, "index", -size, size)
        known = known_values(indices._args[0])
        if known is not None and known.min() >= 0:
            return indices
        return self.where(indices < 0, indices + size, indices)

    @operator
    def take(self: "Graph", x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
        """The entries at `indices` along `axis`, or of the flattened `x`. Negatives count from the end."""
        x = self._tensor(x)
        if axis is None:
            x, axis = self._reshape(x, (x._type.size,)), 0
        axis = as_axis(axis, x)
        return self._emit("take", x, self._positions(indices, x.shape[axis]), axis=axis)

    @operator
    def embedding(self, ids: Operand, table: Operand) -> Tensor:
        """The rows of the [count, width] `table` at `ids`, each of which must be from 0 to count - 1."""
        ids, table = self._tensor(ids, "int32"), self._tensor(table, "float32")
        need(ids.dtype == "int32" and len(table.shape) == 2, "integer ids and a 2-D table", ids, table)
        return self._emit("take", table, self._ids(ids, "id", 0, table.shape[0]), axis=0)

    @operator
    def scatter_add(self: "Graph", x: Operand, indices: Operand, updates: Operand, axis: int = 0) -> Tensor:
        """`x` with `updates` added at `indices` along `axis`, as `numpy.add.at`: repeats add up.

        `updates` broadcasts to the shape of `take(x, indices, axis)`.
        """
        x = self._float(x)
        axis = as_axis(axis, x)
        indices = self._positions(indices, x.shape[axis])
        updates = self._broadcast(self._float(updates), with_size(x.shape, axis, *indices.shape))
        return self._emit("scatter_add", x, indices, updates, axis=axis)
