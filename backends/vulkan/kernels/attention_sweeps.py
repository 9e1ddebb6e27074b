"""Attention and its gradients on cooperative matrices, as sweeps over the other side's tiles.

The forward sweep keeps a running maximum and total for each query. The backward ones make the weights again
from the saved log-sum-exp. One subgroup makes all of a result row, so nothing is summed across them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ....ir.types import ceil_div
from ...gpu.attention_blocks import LOWEST, other_length, rows_of, tiles_in_reach
from ...gpu.block import Block
from ...gpu.chunks import is_copied
from ...shaders.scalar import LOG2_E
from ...tir.attention_pairs import Pair
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, below, flatten, within
from ...tir.views import Attention
from ...tir.writer import Array, Expr
from .attention_products import Patch, Products
from .attention_tiling import Tiling, padded
from .tiles import Cargo, Tile


class Sweeps:
    def __init__(self, tiling: Tiling, view: Attention, block: Block) -> None:
        self.tiling, self.view, self.block = tiling, view, block
        self.writer, self.math, self.evaluator = block.writer, block.math, block.evaluator
        self.products, self.tiles = Products(tiling, view, block), tiling.others(view)
        self.batch, self.head, self.block_start = rows_of(block.number, view, tiling.own)
        self.start = self.block_start + self.products.matrices.subgroup * tiling.rows

    def emit(self) -> None:
        if self.view.forward:
            self._forward()
        elif self.view.owns_keys:
            self._key_gradients()
        else:
            self._query_gradient()

    def _forward(self) -> None:
        view, products, math, let = self.view, self.products, self.math, self.writer.let
        own, rows = self._own_rows(view.q), range(len(products.queries))
        tops, totals = self.writer.array(len(rows)), self.writer.array(len(rows))
        for i in rows:
            tops[i], totals[i] = math.real(LOWEST), math.real(0)
        sums = products.zeros(view.value_dim) if "attention" in view.anchors else None
        nodes = [view.k] if sums is None else [view.k, view.v]
        with self._steps(nodes, self.head // view.sharing) as (first, key):
            (dots,) = products.dots([(own, self.tiles[0])], first)
            weights, fades = [], []
            for i, pairs in enumerate(self._pairs(self.head, self.start, key)):
                scores = [pair.score(dot)[0] for pair, dot in zip(pairs, dots[i], strict=True)]
                # Should max drop a NaN, that score's own weight still carries it.
                top = products.across_team(functools.reduce(tirx.Max, scores, tops[i]), tirx.Max)
                fades.append(self._exp(tirx.Sub(tops[i], top)))
                row = [self._exp(tirx.Sub(score, top)) for score in scores]
                tops[i], totals[i] = top, math.fma(totals[i], fades[i], math.combine_all("sum", row))
                weights.append([pair.dropped(x) for pair, x in zip(pairs, row, strict=True)])
            if sums is not None:
                products.publish([weights], fades)
                products.scale(sums, view.value_dim)
                products.accumulate(sums, 0, self.tiles[1], first)
        found = [products.across_team(totals[i], tirx.Add) for i in rows]
        if sums is not None:
            products.publish(
                [], [self._unless_blind(total, math.div(math.real(1), total)) for total in found]
            )
            products.scale(sums, view.value_dim)
            self._store("attention", sums)
        if "attention_lse" in view.anchors:
            self._store_lse([let(tops[i]) for i in rows], found)

    def _unless_blind(self, total: Expr, x: Expr) -> Expr:
        """A query that saw no key gets zeros."""
        math = self.math
        return self.writer.let(math.select(math.equal(total, math.real(0)), math.real(0), x))

    def _store_lse(self, tops: Sequence[Expr], totals: Sequence[Expr]) -> None:
        view, anchor = self.view, self.view.anchors["attention_lse"]
        shape, leads = self.evaluator.kernel.nodes[anchor].type.shape, below(self.products.member, 1)
        for row, top, total in zip(self.products.queries, tops, totals, strict=True):
            query, guard = within(self.start + row, view.queries, leads)
            above = self.math.log(total)
            for number, part in enumerate([tirx.Add(top, above)] if view.lse_parts == 1 else [top, above]):
                self.evaluator.hold({anchor: self._unless_blind(total, part)})
                position = flatten((self.batch, self.head, query, number), shape)
                self.evaluator.queue(view.outputs["attention_lse"], position, guard)
        self.evaluator.flush()

    def _query_gradient(self) -> None:
        view, products = self.view, self.products
        own, sums = [self._own_rows(view.q), self._own_rows(view.gradient)], products.zeros(view.dim)
        statistics = self._statistics(self.head, self.start)
        with self._steps([view.k, view.v], self.head // view.sharing) as (first, key):
            dots = products.dots(list(zip(own, self.tiles, strict=True)), first)
            made = self._gradients(self._pairs(self.head, self.start, key), statistics, *dots)
            products.publish([made["attention_dk"]])
            products.accumulate(sums, 0, self.tiles[0], first)
        self._store("attention_dq", sums)

    def _key_gradients(self) -> None:
        view, products = self.view, self.products
        own = [self._own_rows(node) for node in [view.k, view.v][: 1 + ("attention_dk" in view.anchors)]]
        factors = dict(zip(("attention_dk", "attention_dv"), self.tiles, strict=True))
        sums = {name: products.zeros(factors[name].columns) for name in view.anchors}
        with self.writer.loop(view.sharing, kind="rolled") as member:
            head = self.head * view.sharing + member
            with self._steps([view.q, view.gradient], head) as (first, query):
                statistics = self._statistics(head, query)
                dots = products.dots(list(zip(own, self.tiles, strict=False)), first)
                made = self._gradients(self._pairs(head, query, self.start), statistics, *dots)
                products.publish([made[name] for name in sums])
                for number, name in enumerate(sums):
                    products.accumulate(sums[name], number, factors[name], first)
        for name in sums:
            self._store(name, sums[name])

    def _statistics(self, head: Index, first: Index) -> list[list[Expr]]:
        """For each of the thread's queries, its delta and then the parts of its log-sum-exp."""
        view, found = self.view, []
        places = [(view.delta, 0), *((view.lse, part) for part in range(view.lse_parts))]
        for row in self.products.queries:
            query, guard = within(first + row, view.queries)
            found.append(
                [self.evaluator.at(node, (self.batch, head, query, part), guard) for node, part in places]
            )
        return found

    def _gradients(
        self, pairs: list[list[Pair]], statistics: list[list[Expr]], dots: Patch, slopes: Patch | None = None
    ) -> dict[str, Patch]:
        """What multiplies the other side for each result. `slopes` are the loss's by the dropped weights."""
        math, dropped, gradients = self.math, [list(row) for row in dots], [list(row) for row in dots]
        for i, j in itertools.product(range(len(dots)), range(len(dots[0]))):
            (delta, *lse), (score, by_dot) = statistics[i], pairs[i][j].score(dots[i][j])
            weight = self._exp(functools.reduce(tirx.Sub, lse, score))
            if "attention_dv" in self.view.anchors:
                dropped[i][j] = pairs[i][j].dropped(weight)
            if slopes:
                centred = tirx.Sub(pairs[i][j].dropped(slopes[i][j]), delta)
                gradients[i][j] = self.writer.let(math.mul(math.mul(weight, by_dot), centred))
        return {"attention_dv": dropped, "attention_dk": gradients}

    def _exp(self, x: Expr) -> Expr:
        """The weights are rounded to halves, which hides the error of the card's own function."""
        return self.writer.let(self.math.call("exp2", self.math.mul(x, self.math.real(LOG2_E))))

    def _pairs(self, head: Index, first_query: Index, first_key: Index) -> list[list[Pair]]:
        def pair(row: Index, column: Index) -> Pair:
            query, guard = within(first_query + row, self.view.queries)
            key, guard = within(first_key + column, self.view.keys, guard)
            return Pair(self.view, self.evaluator, (self.batch, head, query, key), guard)

        return [[pair(row, column) for column in self.products.keys] for row in self.products.queries]

    def _cargo(self, node: int, tile: Tile) -> Cargo:
        copied = is_copied(self.evaluator.kernel, node, self.products.shape.dtype)
        return Cargo(self.products.matrices, tile, copied)

    def _fetch(self, cargo: Cargo, node: int, head: Index, start: Index) -> None:
        length, width = self.evaluator.kernel.nodes[node].type.shape[2:]

        def element(e: Evaluator, row: Index, column: Index, guard: Guard) -> Expr:
            row, guard = within(start + row, length, guard)
            column, guard = within(column, width, guard)
            return e.at(node, (self.batch, head, row, column), guard)

        cargo.fetch(element)

    def _own_rows(self, node: int) -> Array:
        tile = Tile(self.tiling.own, padded(self.evaluator.kernel.nodes[node].type.shape[3]))
        self._fetch(cargo := self._cargo(node, tile), node, self.head, self.block_start)
        cargo.deliver(0)
        self.block.barrier()
        lefts = self.products.own_rows(tile)
        self.block.barrier()
        return lefts

    @contextmanager
    def _steps(self, nodes: Sequence[int], head: Index) -> Iterator[tuple[Index, Index]]:
        """Loops over the other side's steps, and gives where each starts in its tile and in all.

        No subgroup skips a step that others take: lavapipe would lose count of their barriers.
        """
        writer, size, step = self.writer, self.tiling.other, self.tiling.step
        count = ceil_div(other_length(self.view), size)
        first, trips = tiles_in_reach(self.view, writer, self.block_start, self.tiling.own, size)
        cargoes = [self._cargo(node, tile) for node, tile in zip(nodes, self.tiles, strict=False)]

        def start_of(trip: Index) -> Index:
            return Index.variable(writer.let(writer.index(first + trip)), count) * size

        def fetch(trip: Index) -> None:
            with writer.when(below(trip, trips)):
                start = start_of(trip)
                for node, cargo in zip(nodes, cargoes, strict=True):
                    self._fetch(cargo, node, head, start)

        fetch(Index())
        with writer.loop(trips, kind="rolled") as trip:
            for cargo in cargoes:
                cargo.deliver(cargo.tile.start)
            self.block.barrier()
            fetch(trip + 1)
            start = start_of(trip)
            with writer.loop(size // step, kind="rolled") as number:
                yield number * step, start + number * step
            self.block.barrier()

    def _store(self, name: str, sums: Array) -> None:
        anchor = self.view.anchors[name]
        shape = self.evaluator.kernel.nodes[anchor].type.shape
        for row, first, guard, values in self.products.results(sums, shape[3]):
            row, has_row = within(self.start + row, shape[2], guard)
            for lane, value in enumerate(values):
                column, inside = within(first + lane, shape[3], has_row)
                self.evaluator.hold({anchor: value})
                position = flatten((self.batch, self.head, row, column), shape)
                self.evaluator.queue(self.view.outputs[name], position, inside)
            self.evaluator.flush()
