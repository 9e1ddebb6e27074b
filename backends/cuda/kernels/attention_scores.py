"""What is done to a tile of dot products before the softmax: the cap, the bias and the masks."""

import functools
import itertools
import math
from collections.abc import Sequence

from tvm import tirx

from ....ir.ops.packed_masks import WORD_BITS
from ...tir.index import ALWAYS, Guard, Index, at_least, below, flatten, within
from ...tir.writer import Array, Expr, integer
from .attention_sweep import Sweep
from .attention_tiling import Step
from .instructions import do, get

LOG2_E = math.log2(math.e)


class Scores:
    """After `adjust`, a score is `unit` times what the array holds."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.view, self.writer, self.math = sweep, sweep.view, sweep.writer, sweep.math
        self.unit = 1.0 if self.view.bias is not None else self.view.softcap or self.view.scale
        self._packed = None if self.view.words is None else _PackedMask(sweep)

    def _pair(self, step: Step, i: int, sizes: Sequence[int] | None = None) -> tuple[Index, Index, Guard]:
        """The query and the key of a cell, or its place in an operand of these `sizes`, which may be one."""
        sweep = self.sweep
        row, column = sweep.rows[i // 2 % 2], step.start + sweep.panels.lane % 4 * 2 + (i // 4 * 8 + i % 2)
        query, key = (column, row) if sweep.geometry.keys_own else (row, column)
        if sizes:
            query, key = (x if size > 1 else Index() for x, size in zip((query, key), sizes, strict=True))
        query, guard = within(query, self.view.queries)
        return query, *within(key, self.view.keys, guard)

    def biases(self, step: Step) -> list[Expr]:
        """To be loaded while the products run."""
        sweep, bias = self.sweep, self.view.bias
        if bias is None:
            return []
        pairs = (self._pair(step, i, sweep.geometry.bias_sizes) for i in sweep.cells)
        return [
            self.view.of_pair(sweep.e, bias, (sweep.route.batch, step.query_head, query, key), guard)
            for query, key, guard in pairs
        ]

    def adjust(self, dots: Array, biases: list[Expr]) -> list[Expr]:
        """Gives the cap's hyperbolic tangents, if there is one."""
        view, m, real, tangents = self.view, self.math, self.math.real, list[Expr]()
        for i in self.sweep.cells if view.softcap else ():
            grown = self.sweep.exp2(m.mul(dots[i], real(2 * LOG2_E * view.scale / view.softcap)))
            shrunk = get(self.writer, "float32", "fast_reciprocal", grown + real(1))
            tangents.append(self.writer.let(m.fma(shrunk, real(-2), real(1))))
            dots[i] = tangents[i]
        for i, bias in enumerate(biases):
            dots[i] = m.fma(dots[i], real(view.softcap or view.scale), bias)
        return tangents

    def hide(self, scores: Array, trip: Index, step: Step, value: float) -> None:
        """Puts `value` in place of this thread's scores whose key the query does not see."""
        sweep, view, writer = self.sweep, self.view, self.writer
        own, start = sweep.route.first + sweep.panels.warp * 16, step.start + sweep.panels.lane % 4 * 2

        def seen(i: int) -> Expr:
            if view.mask is not None:
                return view.visible(sweep.e, sweep.route.batch, step.query_head, *self._pair(step, i))
            row, column = sweep.rows[i // 2 % 2], i // 4 * 8 + i % 2
            lows, highs = ([writer.index(each - start) for each in side] for side in self._limits(row))
            tests = [functools.reduce(tirx.Max, lows) <= column] if lows else []
            tests += [functools.reduce(tirx.Min, highs) >= column] if highs else []
            return functools.reduce(tirx.And, tests)

        clear = ALWAYS.union(
            *(at_least(step.start, low) for low in self._limits(own + 15)[0]),
            *(at_least(high, step.start + sweep.settings.width - 1) for high in self._limits(own)[1]),
        )
        if clear or view.mask is not None:
            with writer.when(tirx.Not(writer.holds(clear)) if view.mask is None else ALWAYS):
                for i in sweep.cells:
                    scores[i] = self.math.select(seen(i), scores[i], self.math.real(value))
        if self._packed:
            self._packed.hide(scores, trip, value)

    def _limits(self, row: Index) -> tuple[list[Index], list[Index]]:
        """Lower and upper bounds, both inclusive, on the streamed rows that an owned one sees."""
        view, geometry = self.view, self.sweep.geometry
        lows, highs = ([row - view.window + 1], [row + view.window - 1]) if view.window else ([], [])
        if view.causal:
            lows, highs = ([row], highs) if geometry.keys_own else (lows, [row])
        return lows, highs + [Index.of(geometry.length - 1)] * bool(geometry.length % geometry.settings.width)


class _PackedMask:
    """The words of the thread's two rows, which are loaded a trip early."""

    def __init__(self, sweep: Sweep) -> None:
        assert sweep.view.words is not None
        self.sweep, self.writer, self._node = sweep, sweep.writer, sweep.view.words
        self._shape = sweep.geometry.kernel.nodes[self._node].type.shape
        self._rows = [Index()] if self._shape[2] == 1 else sweep.rows
        self._places = list(itertools.product(range(sweep.settings.width // WORD_BITS), self._rows))
        self._words = self.writer.array(len(self._places), "int32")
        self._load(Index())

    def _load(self, trip: Index) -> None:
        sweep, route, shape = self.sweep, self.sweep.route, self._shape
        with self.writer.when(below(trip, sweep.feed.trips)):
            step = route.step(trip)
            for i, (number, row) in enumerate(self._places):
                row, guard = within(row, shape[2])
                place, guard = within(step.start // WORD_BITS + number, shape[3], guard)
                guard |= at_least(place, route.first_word) | below(place, route.end_word)
                position = flatten((route.batch, step.query_head, row, place), shape)
                self._words[i] = sweep.e.masked(self._node, position, guard, -1)

    def hide(self, scores: Array, trip: Index, value: float) -> None:
        m, writer, rows = self.sweep.math, self.writer, len(self._rows)
        words = [self._words[i] for i in range(len(self._places))]
        with writer.when(tirx.NE(functools.reduce(lambda a, b: a | b, words), integer(0))):
            own = [writer.let(word >> writer.index(self.sweep.panels.lane % 4 * 2)) for word in words]
            for i in self.sweep.cells:
                number, bit = divmod(i // 4 * 8 + i % 2, WORD_BITS)
                hidden = own[number * rows + i // 2 % rows] & integer(1 << bit)
                scores[i] = m.select(m.equal(hidden, integer(0)), scores[i], m.real(value))
        do(writer, "sync_warp")
        self._load(trip + 1)
