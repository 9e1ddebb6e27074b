"""Lowering a node at the bounds, so that its true elements are those of the exact sizes."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ...ir.ops.axes import APART
from ...ir.ops.base import with_size
from ...ir.ops.ordering import LAST_KEY
from ...ir.ops.running import identity
from ...ir.program import Builder, Value
from ...ir.types import Shape
from ..sizes import Dim, Size
from ..tensor import Tensor
from .layouts import Layout, plain, varies, varying_axes
from .masks import Masks
from .places import Places
from .survey import Survey

# Lowers the node as it would be at fixed sizes, on these operands.
Fixed = Callable[[list[Value]], Value]


class _Call(NamedTuple):
    """`layouts` are those of `args`. `attrs` may hold run-time sizes."""

    node: Tensor
    args: list[Value]
    layouts: list[Layout]
    attrs: dict[str, Any]
    fixed: Fixed


class Rules:
    def __init__(self, b: Builder, survey: Survey, trained: Collection[Tensor]) -> None:
        self._b, self.survey = b, survey
        self.places, self.masks = Places(b, survey), Masks(survey, trained)

    def lowered(self, node: Tensor, args: list[Value], fixed: Fixed) -> Value:
        b, survey, places = self._b, self.survey, self.places
        given, wanted, layout = survey.operands[node], survey.wanted[node], survey.layouts[node]
        args = [places.moved(x, survey.layouts[y], to) for x, y, to in zip(args, given, wanted, strict=False)]
        for place in self.masks.spread.get(node, ()):
            args[place] = places.masked(b.broadcast_to(args[place], survey.padded(node.shape)), layout)
        rule = getattr(self, f"_{node._op}", None)
        value = rule(_Call(node, args, wanted, survey.attrs(node), fixed)) if rule else fixed(args)
        return places.masked(value, layout) if node in self.masks.masked else value

    def packed(self, node: Tensor, x: Value) -> Value:
        """As an output is stored: the true elements first, with nothing between them."""
        layout = self.survey.layouts[node]
        # The mask tells planning that nobody reads the rest.
        x = self.places.masked(x, layout) if x.dtype == "float32" else x
        return self._b.reshape(self.places.reshaped(x, layout, self._flat(node)), x.shape)

    def _flat(self, node: Tensor) -> Layout:
        shape = self.survey.shape(node)
        fixed = max(varying_axes(plain(shape)), default=-1) + 1
        return plain((math.prod(shape[:fixed]), *shape[fixed:]))

    def _input(self, c: _Call) -> Value:
        x, shape, flat = c.fixed([]), self.survey.shape(c.node), self._flat(c.node)
        if not varies(shape[1:]):
            return x
        rows = self._b.reshape(x, (*(self.survey.padded(size) for (size,) in flat), *x.shape[len(shape) :]))
        return self.places.reshaped(rows, flat, plain(shape))

    def _full(self, c: _Call) -> Value:
        b, value = self._b, c.attrs["value"]
        if not isinstance(value, Size):
            return c.fixed([])
        return b.broadcast_to(b.cast(self.places.size(value), c.node.dtype), self.survey.padded(c.node.shape))

    def _iota(self, c: _Call) -> Value:
        c.fixed([])
        return self.places.positions(self.survey.layouts[c.node])

    def _random(self, c: _Call) -> Value:
        return c.fixed([self.places.positions(self.survey.layouts[c.node])])

    def _loop_start(self, c: _Call) -> Value:
        return c.fixed(self._with_masks(c, self.masks.carried[c.node]))

    def _loop_end(self, c: _Call) -> Value:
        return c.fixed(self._with_masks(c, {place + 1 for place in self.masks.carried[c.node._args[0]]}))

    def _with_masks(self, c: _Call, places: Collection[int]) -> list[Value]:
        return [self.places.masked(x, c.layouts[n]) if n in places else x for n, x in enumerate(c.args)]

    def _required(self, c: _Call) -> Value:
        return c.args[0]

    def _quotient(self, c: _Call) -> Value:
        """A processor may trap on a division by zero, though nothing reads the result."""
        return c.fixed([c.args[0], self.places.masked(c.args[1], c.layouts[1], 1)])

    _remainder = _quotient

    def _reshape(self, c: _Call) -> Value:
        return self.places.reshaped(c.args[0], c.layouts[0], self.survey.layouts[c.node])

    def _hidden(self, c: _Call, place: int, fill: float) -> Value:
        """The operand, with `fill` beyond the true sizes along the axes that the node does not keep."""
        fates = self.survey.fates[c.node][place] if c.node in self.survey.fates else ()
        axes = [axis for axis, fate in enumerate(fates) if fate.role not in APART]
        return self.places.masked(c.args[place], c.layouts[place], fill, axes)

    def _sum(self, c: _Call) -> Value:
        reduction = c.attrs.get("reduction", c.node._op.removeprefix("cum"))
        return c.fixed([self._hidden(c, 0, identity(reduction, c.args[0].dtype)), *c.args[1:]])

    _max = _min = _cumsum = _running = _sum

    def _recurrence(self, c: _Call) -> Value:
        return c.fixed([self._hidden(c, 0, 0), self._hidden(c, 1, 0)])

    def _windows(self, c: _Call) -> Value:
        return c.fixed([self._hidden(c, 0, c.attrs["fill"])])

    def _sort(self, c: _Call) -> Value:
        """It is stable, so true keys come before the others even when they are the last key too."""
        return c.fixed([self._hidden(c, 0, LAST_KEY), c.args[1]])

    def _search(self, c: _Call) -> Value:
        found, (length,) = self._sort(c), c.layouts[0][-1]
        return self._b.emit("minimum", found, self.places.size(length)) if varies([length]) else found

    def _take(self, c: _Call) -> Value:
        b, (table, ids, *updates), (length,) = self._b, c.args, c.layouts[0][c.attrs["axis"]]
        if isinstance(length, Size):
            ids = b.emit("where", b.emit("less", ids, self.places.size(length)), ids, -1)
        return c.fixed([table, self.places.masked(ids, c.layouts[1], -1), *updates])

    _gather = _scatter_add = _take

    def _attention(self, c: _Call) -> Value:
        b, (q, k, v, *extras), keys = self._b, c.args, c.layouts[1][2]
        # No true query sees a later key.
        if not varies(keys) or (c.attrs["causal"] and c.layouts[0][2] == keys):
            return c.fixed(c.args)
        inside = self.places.inside(((1,), (1,), (1,), keys))
        assert inside
        visible = b.emit("within", inside)
        if extras and extras[0].dtype == "bool":
            visible = b.emit("and", extras.pop(0), visible)
        return c.fixed([q, k, v, visible, *extras])

    def _fits(self, start: Dim, step: int, count: Dim, length: Dim) -> bool:
        """Whether a span lies at the same places whatever the true sizes are, and within the bounds."""
        if isinstance(start, Size):
            return False
        last, end = start + step * (self.survey.padded(count) - 1), self.survey.padded(length)
        return 0 <= start < end and 0 <= last < end

    def _line(self, length: Dim) -> Value:
        return self._b.emit("iota", shape=(self.survey.padded(length),))

    def _slice(self, c: _Call) -> Value:
        x, whole = c.args[0], self.survey.shape(self.survey.operands[c.node][0])
        spans = list(zip(c.attrs["starts"], c.attrs["steps"], c.attrs["shape"], whole, strict=True))
        late = {axis: span for axis, span in enumerate(spans) if not self._fits(*span)}
        fixed = [(0, 1, span[3]) if axis in late else span[:3] for axis, span in enumerate(spans)]
        if len(late) < len(spans):
            starts, steps, counts = zip(*fixed, strict=True)
            if self.survey.padded(counts) != x.shape or set(steps) != {1}:
                x = self._b.emit("slice", x, starts=starts, steps=steps, shape=self.survey.padded(counts))
        for axis, (start, step, count, _) in late.items():
            x = self.places.taken(x, axis, self._line(count) * step + self.places.size(start), ((count,),))
        return x

    def _place(self, c: _Call) -> Value:
        b, fill, counts = self._b, c.attrs["fill"], self.survey.shape(self.survey.operands[c.node][0])
        x = self._hidden(c, 0, fill)
        spans = list(zip(c.attrs["starts"], c.attrs["steps"], counts, c.attrs["shape"], strict=True))
        late = {axis: span for axis, span in enumerate(spans) if not self._fits(*span)}
        fixed = [(0, 1, span[2]) if axis in late else (*span[:2], span[3]) for axis, span in enumerate(spans)]
        starts, steps, lengths = zip(*fixed, strict=True)
        shape: Shape = self.survey.padded(lengths)
        if shape != x.shape or set(steps) != {1}:
            x = b.emit("place", x, starts=starts, steps=steps, shape=shape, fill=fill)
        for axis, (start, step, count, length) in late.items():
            ahead = (self._line(length) - self.places.size(start)) * (1 if step > 0 else -1)
            index = b.emit("quotient", b.emit("maximum", ahead, 0), abs(step))
            holds = b.emit("equal", index * abs(step), ahead)
            holds = b.emit("and", holds, b.emit("less", index, self.places.size(count)))
            x = b.emit("take", x, b.emit("where", holds, index, -1), axis=axis)
            if fill:
                holds = b.reshape(holds, with_size((1,) * len(spans), axis, *holds.shape))
                x = b.emit("where", holds, x, b.full(fill, dtype=x.dtype))
        return x

    def _concat(self, c: _Call) -> Value:
        b, axis, x = self._b, c.attrs["axis"], c.fixed(c.args)
        *leading, _ = lengths = [math.prod(layout[axis]) for layout in c.layouts]
        if not varies(leading):
            return x
        places = line = self._line(sum(lengths))
        end = 0
        for length in leading:
            end += length
            if isinstance(length, Size):
                gap = self.places.size(self.survey.padded(length) - length)
                places = places + b.emit(
                    "where", b.emit("less", line, self.places.size(end)), b.full(0, dtype="int32"), gap
                )
        return self.places.taken(x, axis, places, ((sum(lengths),),))
