"""Attention's softmax and dropout on a tile of scores, forwards and backwards."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from tvm import tirx

from ....ir.ops.pair_dropout import COLUMN, ROW, is_kept, survivor_factor, word
from ...gpu.attention_blocks import LOWEST
from ...tir.index import ALWAYS, Index, below, flatten, within
from ...tir.writer import Expr
from .attention_rows import OwnRows, Source, StreamedRows
from .attention_scores import LOG2_E, Scores
from .attention_sweep import Sweep


class _Rows:
    """What the scores need of their queries, and dropout's words of both sides."""

    def __init__(self, sweep: Sweep, of_queries: dict[str, Source]) -> None:
        self.sweep, view, keys_own = sweep, sweep.view, sweep.geometry.keys_own
        own, streamed = ({}, of_queries) if keys_own else (of_queries, {})
        if view.dropout:
            streamed["word"] = functools.partial(self._word, ROW if keys_own else COLUMN), 1
            self._own_words(sweep.route.head * sweep.route.repeats)
        self.streamed = StreamedRows(sweep, streamed)
        self.of_queries = self.streamed if keys_own else OwnRows(sweep, own)

    def _word(self, side: int, head: Index, row: Index) -> Expr:
        """As the bits of a float."""
        sweep, view, m = self.sweep, self.sweep.view, self.sweep.math
        seed = view.of_pair(sweep.e, view.seeds, (sweep.route.batch, head, 0, 0), ALWAYS)
        return m.from_bits(word(m, seed, sweep.writer.index(row), side))

    def _own_words(self, head: Index) -> list[Expr]:
        """They change in the loop only where several query heads share the block's keys."""
        sweep, side = self.sweep, COLUMN if self.sweep.geometry.keys_own else ROW
        return sweep.writer.once(
            (self, head),
            lambda: [sweep.writer.let(sweep.math.to_bits(self._word(side, head, row))) for row in sweep.rows],
        )

    def kept(self, head: Index) -> Iterator[tuple[int, Expr]]:
        """Each cell, and whether dropout keeps it. Words are read as they are needed, to save registers."""
        m, own = self.sweep.math, self._own_words(head)
        for first in self.sweep.cells[::8]:
            for i, other in enumerate(self.streamed.read("word", range(first, first + 8)), first):
                yield i, is_kept(m, own[i // 2 % 2], m.to_bits(other), self.sweep.view.dropout)


def _combined(sweep: Sweep, combine: Callable[[Expr, Expr], Expr], values: list[Expr]) -> Expr:
    """In two chains, so that a step need not wait for the one before."""
    return sweep.writer.let(combine(*(functools.reduce(combine, values[i::2]) for i in (0, 1))))


def forward(sweep: Sweep) -> None:
    view, writer, m, real = sweep.view, sweep.writer, sweep.math, sweep.math.real
    total, peak, larger = sweep.panels.zeros(2), writer.array(2), functools.partial(m.call, "fmax")
    peak[0] = peak[1] = real(LOWEST)
    rules, rows, biased = Scores(sweep), _Rows(sweep, {}), view.bias is not None
    # A positive scale keeps the order of the scores, so it can wait for the exponent. Biased scores may be
    # too large for any factor, so theirs waits until the peak has been subtracted.
    scale = 1.0 if biased else rules.unit * LOG2_E
    early, late = (1.0, scale) if scale > 1e-30 else (scale, 1.0)

    def exponential(x: Expr) -> Expr:
        return sweep.exp2(m.mul(x, real(LOG2_E)) if biased else x)

    with sweep.steps(1) as (trip, step, (scores,)):
        biases = rules.biases(step)
        rows.streamed.advance(trip)
        sweep.products.wait([scores])
        rules.adjust(scores, biases)
        for i in sweep.cells if early != 1 else ():
            scores[i] = m.mul(scores[i], real(early))
        rules.hide(scores, trip, step, -math.inf)
        for half in (0, 1):
            cells = [i for i in sweep.cells if i // 2 % 2 == half]
            highest = sweep.across_lanes(larger, _combined(sweep, larger, [scores[i] for i in cells]))
            highest = writer.let(larger(peak[half], highest * real(late)))
            shrink = exponential(peak[half] - highest)
            for i in cells:
                scores[i] = exponential(m.fma(scores[i], real(late), -highest))
            added = _combined(sweep, tirx.Add, [scores[i] for i in cells])
            peak[half], total[half] = highest, m.fma(total[half], shrink, added)
            for sums, i in itertools.product(sweep.sums.values(), range(sweep.geometry.columns // 2)):
                if i // 2 % 2 == half:
                    sums[i] = sums[i] * shrink
        for i, kept in rows.kept(step.query_head) if view.dropout else ():
            scores[i] = m.select(kept, scores[i], real(0))
        sweep.add(step, {"attention": scores})
    totals = [sweep.across_lanes(tirx.Add, total[half]) for half in (0, 1)]
    empty = [writer.let(m.equal(each, real(0))) for each in totals]
    for half, row in enumerate(sweep.rows if "attention_lse" in view.anchors else ()):
        row, guard = within(row, view.queries, below(sweep.panels.lane % 4, 1))
        above = m.log(totals[half])
        parts = [peak[half], above] if biased else [peak[half] * real(1 / LOG2_E) + above]
        position = flatten((sweep.route.batch, sweep.route.head, row), (view.batch, view.heads, view.queries))
        for number, part in enumerate(parts):
            sweep.e.hold({view.anchors["attention_lse"]: m.select(empty[half], real(0), part)})
            sweep.e.queue(view.outputs["attention_lse"], position * len(parts) + number, guard)
        sweep.e.flush()
    factor = real(survivor_factor(view.dropout))
    for name in sweep.sums:
        sweep.finish(
            name, [writer.let(m.select(empty[i], real(0), m.div(factor, totals[i]))) for i in (0, 1)]
        )


def backward(sweep: Sweep) -> None:
    """Dropout's factor waits for the end, so the deltas, which it does not apply to, are divided by it."""
    view, m, real, biased = sweep.view, sweep.math, sweep.math.real, sweep.view.bias is not None
    sources: dict[str, Source] = {
        "lse": (functools.partial(sweep.of_query, view.lse, int(biased)), LOG2_E),
        "delta": (functools.partial(sweep.of_query, view.delta, 0), 1 - view.dropout),
    }
    if biased:
        sources["peak"] = functools.partial(sweep.of_query, view.lse, 0), 1
    rules, rows = Scores(sweep), _Rows(sweep, sources)
    with sweep.steps(1 if list(sweep.sums) == ["attention_dv"] else 2) as (trip, step, (weights, *others)):
        biases = rules.biases(step)
        rows.streamed.advance(trip)
        lse = rows.of_queries.read("lse")
        sweep.products.wait([weights], len(others))
        tangents = rules.adjust(weights, biases)
        for i, peak in enumerate(rows.of_queries.read("peak") if biased else ()):
            weights[i] = weights[i] - peak
        for i in sweep.cells:
            weights[i] = sweep.exp2(m.fma(weights[i], real(rules.unit * LOG2_E), -lse[i]))
        rules.hide(weights, trip, step, 0)
        for slopes in others:
            delta = rows.of_queries.read("delta")
            sweep.products.wait([slopes])
        for i, kept in rows.kept(step.query_head) if view.dropout else ():
            whole = sweep.writer.let(weights[i])
            weights[i] = m.select(kept, whole, real(0))
            for slopes in others:
                slopes[i] = m.fma(weights[i], slopes[i], -m.mul(whole, delta[i]))
        for slopes in others:
            for i in () if view.dropout else sweep.cells:
                slopes[i] = weights[i] * (slopes[i] - delta[i])
            for i, tangent in enumerate(tangents):
                slopes[i] = slopes[i] * m.fma(-tangent, tangent, real(1))
        sweep.add(step, {name: weights if name == "attention_dv" else others[0] for name in sweep.sums})
    factor = survivor_factor(view.dropout)
    for name in sweep.sums:
        sweep.finish(name, [real(factor * (1 if name == "attention_dv" else view.scale))] * 2)
