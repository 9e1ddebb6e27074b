"""One block's way through attention's scores, which live only in registers, a tile at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from ...gpu.block import Block
from ...tir.index import ALWAYS, Guard, Index, at_least, below, flatten, within
from ...tir.writer import Array, Expr, integer
from .attention_feeds import EngineFeed, ThreadFeed
from .attention_products import GroupProducts, WarpProducts, Weighted
from .attention_tiling import Geometry, Route, Step
from .instructions import address, do, get
from .panels import Panels

_LOG2_E = math.log2(math.e)
# Where a running maximum starts. Being finite, it can be subtracted from itself.
_LOWEST = float(np.finfo("float32").min)
# Which of the two streamed tiles each result is a weighted sum of.
_SUMMED = {"attention": 1, "attention_dv": 1, "attention_dq": 0, "attention_dk": 0}


class Sweep:
    """A thread has two of the owned rows. Its values alternate between them in pairs."""

    def __init__(self, geometry: Geometry, block: Block) -> None:
        self.geometry, self.view, self.settings = geometry, geometry.view, geometry.settings
        self.writer, self.math, self.e = block.writer, block.math, block.evaluator
        self.panels = panels = Panels(block, geometry.shared_bytes, self.settings.resident)
        self.route = route = Route(geometry, self.writer, block.number)
        warp = Index.variable(get(self.writer, "int32", "warp_number"), self.settings.rows // 16)
        wgmma, tma = self.settings.wgmma, self.settings.tma
        self.products = (
            GroupProducts(geometry, panels, warp // 4) if wgmma else WarpProducts(geometry, panels)
        )
        self.feed = EngineFeed(route, panels, warp) if tma else ThreadFeed(route, panels)
        self.rows = [route.first + panels.warp * 16 + panels.lane // 4 + i for i in (0, 8)]
        self.cells = range(self.settings.width // 2)
        self.sums = {name: panels.zeros(geometry.dim // 2) for name in _SUMMED if name in self.view.anchors}

    def of_query(self, n: int, head: Index, query: Index) -> Expr:
        query, guard = within(query, self.view.queries)
        return self.e.at(n, (self.route.batch, head, query, 0), guard)

    @contextmanager
    def steps(self, products: int) -> Iterator[tuple[Index, Step, list[Array]]]:
        """The main loop. Each trip has started the dots of the first so many owned and streamed tiles."""
        with self.feed.loop() as trip:
            step = self.route.step(trip)
            dots = self.products.dots(step.offsets[:products])
            self.feed.refill(trip)
            yield trip, step, dots

    def add(self, step: Step, weights: dict[str, Array]) -> None:
        parts = [
            Weighted(sums, weights[name], step.offsets[_SUMMED[name]]) for name, sums in self.sums.items()
        ]
        self.products.accumulate(parts)
        self.products.wait(list(self.sums.values()))

    def hide(self, scores: Array, step: Step, value: float) -> None:
        """Puts `value` in place of this thread's scores whose key the query does not see."""
        view, writer, own = self.view, self.writer, self.route.first + self.panels.warp * 16
        start = step.start + self.panels.lane % 4 * 2

        def seen(row: Index, column: int) -> Expr:
            if view.mask is not None:
                query, key = (start + column, row) if self.geometry.keys_own else (row, start + column)
                query, guard = within(query, view.queries)
                key, guard = within(key, view.keys, guard)
                return view.visible(self.e, self.route.batch, step.query_head, query, key, guard)
            lows, highs = ([writer.index(each - start) for each in side] for side in self._limits(row))
            tests = [functools.reduce(tirx.Max, lows) <= column] if lows else []
            tests += [functools.reduce(tirx.Min, highs) >= column] if highs else []
            return functools.reduce(tirx.And, tests)

        clear = ALWAYS.union(
            *(at_least(step.start, low) for low in self._limits(own + 15)[0]),
            *(at_least(high, step.start + self.settings.width - 1) for high in self._limits(own)[1]),
        )
        if clear or view.mask is not None:
            with writer.when(tirx.Not(writer.holds(clear)) if view.mask is None else ALWAYS):
                for i in self.cells:
                    visible = seen(self.rows[i // 2 % 2], i // 4 * 8 + i % 2)
                    scores[i] = self.math.select(visible, scores[i], self.math.real(value))

    def _limits(self, row: Index) -> tuple[list[Index], list[Index]]:
        """Lower and upper bounds, both inclusive, on the streamed rows that an owned one sees."""
        view, geometry = self.view, self.geometry
        lows, highs = ([row - view.window + 1], [row + view.window - 1]) if view.window else ([], [])
        if view.causal:
            lows, highs = ([row], highs) if geometry.keys_own else (lows, [row])
        return lows, highs + [Index.of(geometry.length - 1)] * bool(geometry.length % self.settings.width)

    def exp2(self, x: Expr) -> Expr:
        return get(self.writer, "float32", "fast_exp2", x)

    def across_lanes(self, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
        """Four neighbouring lanes hold a row between them."""
        for flip in (1, 2):
            other = get(self.writer, "float32", "from_lane", value, integer(flip))
            value = self.writer.let(combine(value, other))
        return value

    def finish(self, name: str, factors: Sequence[Expr]) -> None:
        """Runs an operator's epilogue on its sums, times a factor for each of the thread's rows."""
        anchor, sums, route = self.view.anchors[name], self.sums[name], self.route
        shape = self.geometry.kernel.nodes[anchor].type.shape

        def place(row: Index, column: Index) -> tuple[Index, Guard]:
            row, guard = within(route.first + row, shape[2])
            column, guard = within(column, shape[3], guard)
            return flatten((route.batch, route.head, row, column), shape), guard

        scaled = [self.math.mul(sums[i], factors[i // 2 % 2]) for i in range(self.geometry.dim // 2)]
        patches = [
            (self.panels.warp * 16, Index.of(n), scaled[n // 2 : n // 2 + 4])
            for n in range(0, self.geometry.dim, 8)
        ]
        self.panels.finish(
            (self.settings.rows, self.geometry.dim), patches, anchor, self.view.outputs[name], place
        )


def _combined(sweep: Sweep, combine: Callable[[Expr, Expr], Expr], values: list[Expr]) -> Expr:
    """In two chains, so that a step need not wait for the one before."""
    return sweep.writer.let(combine(*(functools.reduce(combine, values[i::2]) for i in (0, 1))))


def forward(sweep: Sweep) -> None:
    view, writer, m, real = sweep.view, sweep.writer, sweep.math, sweep.math.real
    total, peak, larger = sweep.panels.zeros(2), writer.array(2), functools.partial(m.call, "fmax")
    peak[0] = peak[1] = real(_LOWEST)
    # A positive scale keeps the order of the scores, so it can wait for the exponent.
    scale = view.scale * _LOG2_E
    early, late = (1.0, scale) if scale > 1e-30 else (scale, 1.0)
    with sweep.steps(1) as (_, step, (scores,)):
        sweep.products.wait([scores])
        for i in sweep.cells if early != 1 else ():
            scores[i] = m.mul(scores[i], real(early))
        sweep.hide(scores, step, -math.inf)
        for half in (0, 1):
            cells = [i for i in sweep.cells if i // 2 % 2 == half]
            highest = sweep.across_lanes(larger, _combined(sweep, larger, [scores[i] for i in cells]))
            highest = writer.let(larger(peak[half], highest * real(late)))
            shrink = sweep.exp2(peak[half] - highest)
            for i in cells:
                scores[i] = sweep.exp2(m.fma(scores[i], real(late), -highest))
            added = _combined(sweep, tirx.Add, [scores[i] for i in cells])
            peak[half], total[half] = highest, m.fma(total[half], shrink, added)
            for sums, i in itertools.product(sweep.sums.values(), range(sweep.geometry.dim // 2)):
                if i // 2 % 2 == half:
                    sums[i] = sums[i] * shrink
        sweep.add(step, {"attention": scores})
    totals = [sweep.across_lanes(tirx.Add, total[half]) for half in (0, 1)]
    empty = [writer.let(m.equal(each, real(0))) for each in totals]
    for half, row in enumerate(sweep.rows if "attention_lse" in view.anchors else ()):
        row, guard = within(row, view.queries, below(sweep.panels.lane % 4, 1))
        lse = peak[half] * real(1 / _LOG2_E) + m.log(totals[half])
        sweep.e.hold({view.anchors["attention_lse"]: m.select(empty[half], real(0), lse)})
        position = flatten((sweep.route.batch, sweep.route.head, row), (view.batch, view.heads, view.queries))
        sweep.e.queue(view.outputs["attention_lse"], position, guard)
        sweep.e.flush()
    for name in sweep.sums:
        sweep.finish(
            name, [writer.let(m.select(empty[i], real(0), m.div(real(1), totals[i]))) for i in (0, 1)]
        )


class _OwnStatistics:
    """The log-sum-exp in base two (number 0) and the delta (1) of each score's query, where queries own."""

    def __init__(self, sweep: Sweep) -> None:
        self._cells, head, real = sweep.cells, sweep.route.head, sweep.math.real
        self._values = [
            [sweep.writer.let(sweep.of_query(n, head, row) * real(unit)) for row in sweep.rows]
            for n, unit in ((sweep.view.lse, _LOG2_E), (sweep.view.delta, 1))
        ]

    def advance(self, trip: Index) -> None:
        pass

    def read(self, which: int) -> list[Expr]:
        return [self._values[which][i // 2 % 2] for i in self._cells]


class _StreamedStatistics:
    """Where queries stream, a warp loads them a trip early, and shares them out through memory of its own."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.writer, self.lane, self.width = (
            sweep,
            sweep.writer,
            sweep.panels.lane,
            sweep.settings.width,
        )
        self._places = list(itertools.product(range(0, self.width, 32), (0, 1)))
        self._loaded = self.writer.array(len(self._places))
        self._load(Index())

    def _load(self, trip: Index) -> None:
        sweep, nodes = self.sweep, (self.sweep.view.lse, self.sweep.view.delta)
        with self.writer.when(below(trip, sweep.feed.trips)):
            step = sweep.route.step(trip)
            for i, (first, which) in enumerate(self._places):
                self._loaded[i] = sweep.of_query(
                    nodes[which], step.query_head, step.start + first + self.lane
                )

    def _at(self, which: int, place: Index) -> Expr:
        row = self.sweep.panels.warp * 2 + which
        return self.sweep.panels.at((row * self.width + place) * 4 + self.sweep.geometry.statistics_at)

    def advance(self, trip: Index) -> None:
        """They are stored so that each lane's come in runs of four."""
        lane, real = self.lane, self.sweep.math.real
        place = lane // 16 * 16 + lane % 8 // 2 * 4 + lane // 8 % 2 * 2 + lane % 2
        do(self.writer, "sync_warp")
        for i, (first, which) in enumerate(self._places):
            value = self._loaded[i] if which else self._loaded[i] * real(_LOG2_E)
            do(self.writer, "store_single", self._at(which, place + first), value)
        do(self.writer, "sync_warp")
        self._load(trip + 1)

    def read(self, which: int) -> list[Expr]:
        values = self.writer.array(self.width // 4)
        for first in range(0, self.width, 16):
            do(
                self.writer,
                "load_quad",
                address(values, first // 4),
                self._at(which, self.lane % 4 * 4 + first),
            )
        return [values[i // 4 * 2 + i % 2] for i in self.sweep.cells]


def backward(sweep: Sweep) -> None:
    view, real = sweep.view, sweep.math.real
    statistics = _StreamedStatistics(sweep) if sweep.geometry.keys_own else _OwnStatistics(sweep)
    with sweep.steps(1 if list(sweep.sums) == ["attention_dv"] else 2) as (trip, step, (weights, *others)):
        statistics.advance(trip)
        lse = statistics.read(0)
        sweep.products.wait([weights], len(others))
        for i in sweep.cells:
            weights[i] = sweep.exp2(sweep.math.fma(weights[i], real(view.scale * _LOG2_E), -lse[i]))
        sweep.hide(weights, step, 0)
        for slopes in others:
            delta = statistics.read(1)
            sweep.products.wait([slopes])
            for i in sweep.cells:
                slopes[i] = weights[i] * (slopes[i] - delta[i])
        sweep.add(step, {name: weights if name == "attention_dv" else others[0] for name in sweep.sums})
    for name in sweep.sums:
        sweep.finish(name, [real(1 if name == "attention_dv" else view.scale)] * 2)
