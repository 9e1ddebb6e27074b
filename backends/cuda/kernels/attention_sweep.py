"""One block's way through attention's scores, which live only in registers, a tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...gpu.block import Block
from ...tir.index import Guard, Index, flatten, within
from ...tir.writer import Array, Expr, integer
from .attention_feeds import EngineFeed, ThreadFeed
from .attention_products import GroupProducts, WarpProducts, Weighted
from .attention_tiling import Geometry, Route, Step
from .instructions import get
from .panels import Panels

# Which of the two streamed tiles each result is a weighted sum of.
_SUMMED = {"attention": 1, "attention_dv": 1, "attention_dq": 0, "attention_dk": 0}


class Sweep:
    """A thread has two of the owned rows. Its values alternate between them in pairs."""

    def __init__(self, geometry: Geometry, block: Block) -> None:
        self.geometry, self.view, self.settings = geometry, geometry.view, geometry.settings
        self.writer, self.math, self.e = block.writer, block.math, block.evaluator
        self.panels = panels = Panels(block, geometry.shared_bytes, self.settings.resident)
        self.route = route = Route(geometry, block)
        warp = Index.variable(get(self.writer, "int32", "warp_number"), self.settings.rows // 16)
        wgmma, tma = self.settings.wgmma, self.settings.tma
        self.products = (
            GroupProducts(geometry, panels, warp // 4) if wgmma else WarpProducts(geometry, panels)
        )
        self.feed = EngineFeed(route, panels, warp) if tma else ThreadFeed(route, panels)
        self.rows = [route.first + panels.warp * 16 + panels.lane // 4 + i for i in (0, 8)]
        self.cells = range(self.settings.width // 2)
        self.sums = {
            name: panels.zeros(geometry.columns // 2) for name in _SUMMED if name in self.view.anchors
        }

    def of_query(self, n: int, part: int, head: Index, query: Index) -> Expr:
        query, guard = within(query, self.view.queries)
        return self.e.at(n, (self.route.batch, head, query, part), guard)

    @contextmanager
    def steps(self, products: int) -> Iterator[tuple[Index, Step, list[Array]]]:
        """The main loop. Each trip has started the dots of the first so many owned and streamed tiles."""
        with self.feed.loop() as trip:
            step = self.route.step(trip)
            dots = self.products.dots(step.offsets[:products])
            self.feed.refill(trip)
            yield trip, step, dots

    def add(self, step: Step, weights: dict[str, Array]) -> None:
        past = self.route.part * (self.geometry.streamed.nbytes // self.geometry.parts)
        parts = [
            Weighted(sums, weights[name], step.offsets[_SUMMED[name]] + past)
            for name, sums in self.sums.items()
        ]
        self.products.accumulate(parts)
        self.products.wait(list(self.sums.values()))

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
            column, guard = within(route.part * self.geometry.columns + column, shape[3], guard)
            return flatten((route.batch, route.head, row, column), shape), guard

        scaled = [self.math.mul(sums[i], factors[i // 2 % 2]) for i in range(self.geometry.columns // 2)]
        patches = [
            (self.panels.warp * 16, Index.of(n), scaled[n // 2 : n // 2 + 4])
            for n in range(0, self.geometry.columns, 8)
        ]
        self.panels.finish(
            (self.settings.rows, self.geometry.columns), patches, anchor, self.view.outputs[name], place
        )
