"""The template for attention and its gradients, in f32. Scores live in registers, a tile at a time.

The forward sweep keeps a running maximum and total for each query. The backward ones make the weights again
from the saved log-sum-exp. One block makes all of a result row, so nothing is summed across blocks.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.support.errors import DeviceError
from ...ir.types import ceil_div
from ..tir.attention_pairs import Pair
from ..tir.index import Index, below, flatten, within
from ..tir.views import Attention
from ..tir.writer import Array, Expr
from .attention_blocks import LOWEST, block_count, other_length, rows_of, tiles_in_reach, typical_trips
from .attention_tiles import Matrix, Patch, Tiles, Tiling
from .block import Block


@dataclass(frozen=True)
class FlashAttention(Tiling):
    def blocks(self, kernel: Kernel) -> int:
        return block_count(Attention(kernel), self.own)

    def emit(self, kernel: Kernel, block: Block) -> None:
        emitter = _Emitter(self, Attention(kernel), block)
        if emitter.view.forward:
            emitter.forward()
        elif emitter.view.owns_keys:
            emitter.key_gradients()
        else:
            emitter.query_gradient()


class _Emitter:
    def __init__(self, settings: FlashAttention, view: Attention, block: Block) -> None:
        self.settings, self.view = settings, view
        self.writer, self.math, self.evaluator = block.writer, block.math, block.evaluator
        self.tiles = Tiles(settings, block, max(view.dim, view.value_dim))
        self.batch, self.head, self.start = rows_of(block.number, view, settings.own)
        self.length = view.keys if view.owns_keys else view.queries

    def forward(self) -> None:
        view, tiles, math, let = self.view, self.tiles, self.math, self.writer.let
        rows, width = range(self.settings.rows), len(tiles.columns(view.value_dim))
        tops, totals = tiles.filled(len(rows), LOWEST), tiles.filled(len(rows))
        sums = tiles.filled(len(rows) * width) if "attention" in view.anchors else None
        with self._other_tiles() as start:
            scores, _ = self._scores(self.head, self.start, start)
            # Should max drop a NaN, that score's own weight still carries it.
            own_tops = [let(functools.reduce(tirx.Max, scores[i], tops[i])) for i in rows]
            weights = []
            for i, top in enumerate(tiles.across_lanes(own_tops, tirx.Max)):
                fade = let(math.exp(let(tirx.Sub(tops[i], top))))
                weights.append([let(math.exp(let(tirx.Sub(score, top)))) for score in scores[i]])
                tops[i] = top
                totals[i] = math.fma(totals[i], fade, functools.reduce(tirx.Add, weights[i]))
                if sums is not None:
                    for at in range(i * width, (i + 1) * width):
                        sums[at] = math.mul(sums[at], fade)
            if sums is not None:
                weights = self._dropped(weights, self.head, self.start, start)
                tiles.accumulate(sums, weights, self._matrix(view.v, self.head // view.sharing, start))
        # A query that saw no key has sums of zero and keeps them.
        found = tiles.across_lanes([totals[i] for i in rows], tirx.Add)
        blind = [let(math.equal(total, math.real(0))) for total in found]
        if sums is not None:
            for i in rows:
                share = let(math.div(math.real(1), found[i]))
                for at in range(i * width, (i + 1) * width):
                    sums[at] = math.select(blind[i], math.real(0), math.mul(sums[at], share))
            self._store("attention", sums, tiles.columns(view.value_dim))
        if "attention_lse" in view.anchors:
            count = view.lse_parts
            lse = tops if count == 1 else self.writer.array(count * len(rows))
            for i in rows:
                top, above = tops[i], math.log(found[i])
                for number, part in enumerate([tirx.Add(top, above)] if count == 1 else [top, above]):
                    lse[i * count + number] = math.select(blind[i], math.real(0), part)
            with self.writer.when(below(tiles.lane, 1)):
                self._store("attention_lse", lse, [Index.of(number) for number in range(count)])

    def query_gradient(self) -> None:
        view, columns = self.view, self.tiles.columns(self.view.dim)
        sums = self.tiles.filled(self.settings.rows * len(columns))
        for statistic in (view.lse, view.delta):
            self._per_query(statistic, self.head, self.start)
        with self._other_tiles() as start:
            weights, slopes = self._weights(self.head, self.start, start)
            gradients = self._score_gradients(weights, slopes, self.head, self.start, start)
            self.tiles.accumulate(sums, gradients, self._matrix(view.k, self.head // view.sharing, start))
        self._store("attention_dq", sums, columns)

    def key_gradients(self) -> None:
        view, tiles = self.view, self.tiles
        widths = {"attention_dk": view.dim, "attention_dv": view.value_dim}
        columns = {name: tiles.columns(widths[name]) for name in view.anchors}
        sums = {name: tiles.filled(self.settings.rows * len(columns[name])) for name in columns}
        with self.writer.loop(view.sharing) as member, self._other_tiles() as start:
            head = self.head * view.sharing + member
            weights, slopes = self._weights(head, start, self.start)
            if "attention_dv" in sums:
                dropped = self._dropped(weights, head, start, self.start)
                tiles.accumulate(sums["attention_dv"], dropped, self._matrix(view.gradient, head, start))
            if "attention_dk" in sums:
                gradients = self._score_gradients(weights, slopes, head, start, self.start)
                tiles.accumulate(sums["attention_dk"], gradients, self._matrix(view.q, head, start))
        for name in sums:
            self._store(name, sums[name], columns[name])

    @contextmanager
    def _other_tiles(self) -> Iterator[Index]:
        """A loop over the starts of the other side's tiles, less those that causal and window hide."""
        writer, size = self.writer, self.settings.other
        first, trips = tiles_in_reach(self.view, writer, self.start, self.settings.own, size)
        count = ceil_div(other_length(self.view), size)
        with writer.loop(trips) as trip:
            yield Index.variable(writer.let(writer.index(first + trip)), count) * size

    def _matrix(self, node: int, head: Index, start: Index) -> Matrix:
        length, width = self.evaluator.kernel.nodes[node].type.shape[2:]
        return Matrix(
            lambda row, column, guard: self.evaluator.at(node, (self.batch, head, row, column), guard),
            start,
            length,
            width,
        )

    def _product(self, by_query: int, by_key: int, head: Index, query: Index, key: Index) -> Patch:
        key_head = self.head if self.view.owns_keys else head // self.view.sharing
        sides = [self._matrix(by_query, head, query), self._matrix(by_key, key_head, key)]
        return self.tiles.scores(*(sides[::-1] if self.view.owns_keys else sides))

    def _pairs(self, query: Index, key: Index) -> list[list[tuple[Index, Index]]]:
        """The query and the key of each entry of a patch, in tiles that start at these."""
        rows, positions = self.tiles.rows, self.tiles.positions
        if self.view.owns_keys:
            return [[(query + position, key + row) for position in positions] for row in rows]
        return [[(query + row, key + position) for position in positions] for row in rows]

    def _each_pair(self, head: Index, query: Index, key: Index) -> Iterator[tuple[int, int, Pair]]:
        pairs = self._pairs(query, key)
        for i, j in self._entries():
            one_query, guard = within(pairs[i][j][0], self.view.queries)
            one_key, guard = within(pairs[i][j][1], self.view.keys, guard)
            yield i, j, Pair(self.view, self.evaluator, (self.batch, head, one_query, one_key), guard)

    def _scores(self, head: Index, query: Index, key: Index) -> tuple[Patch, Patch]:
        """With their slopes by the dot products."""
        scores = self._product(self.view.q, self.view.k, head, query, key)
        slopes = [list(row) for row in scores]
        for i, j, pair in self._each_pair(head, query, key):
            scores[i][j], slopes[i][j] = pair.score(scores[i][j])
        return scores, slopes

    def _dropped(self, patch: Patch, head: Index, query: Index, key: Index) -> Patch:
        dropped = [list(row) for row in patch]
        for i, j, pair in self._each_pair(head, query, key):
            dropped[i][j] = pair.dropped(patch[i][j])
        return dropped

    def _per_query(self, node: int, head: Index, query: Index, part: int = 0) -> Patch:
        def read(one_query: Index) -> Expr:
            one_query, guard = within(one_query, self.view.queries)
            return self.evaluator.at(node, (self.batch, head, one_query, part), guard)

        return [[read(one_query) for one_query, _ in pairs] for pairs in self._pairs(query, Index())]

    def _entries(self) -> Iterator[tuple[int, int]]:
        return itertools.product(range(self.settings.rows), range(4))

    def _weights(self, head: Index, query: Index, key: Index) -> tuple[Patch, Patch]:
        """Before dropout, and with the slopes of their scores."""
        lse = [self._per_query(self.view.lse, head, query, part) for part in range(self.view.lse_parts)]
        weights, slopes = self._scores(head, query, key)
        for i, j in self._entries():
            exponent = functools.reduce(tirx.Sub, (part[i][j] for part in lse), weights[i][j])
            weights[i][j] = self.writer.let(self.math.exp(self.writer.let(exponent)))
        return weights, slopes

    def _score_gradients(self, weights: Patch, slopes: Patch, head: Index, query: Index, key: Index) -> Patch:
        view, math = self.view, self.math
        delta = self._per_query(view.delta, head, query)
        gradients = self._dropped(self._product(view.gradient, view.v, head, query, key), head, query, key)
        for i, j in self._entries():
            scaled = math.mul(weights[i][j], slopes[i][j])
            gradients[i][j] = self.writer.let(math.mul(scaled, tirx.Sub(gradients[i][j], delta[i][j])))
        return gradients

    def _store(self, name: str, values: Array, columns: Sequence[Index]) -> None:
        anchor = self.view.anchors[name]
        shape = self.evaluator.kernel.nodes[anchor].type.shape
        for i, row in enumerate(self.tiles.rows):
            row, has_row = within(self.start + row, self.length)
            for j, column in enumerate(columns):
                column, guard = within(column, shape[3], has_row)
                self.evaluator.hold({anchor: values[i * len(columns) + j]})
                position = flatten((self.batch, self.head, row, column), shape)
                self.evaluator.queue(self.view.outputs[name], position, guard)
            self.evaluator.flush()


def candidates(view: Attention, spec: DeviceSpec) -> Iterator[FlashAttention]:
    """Every setting that fits the device's shared memory."""
    widest = max(view.dim, view.value_dim)
    depths = {min(depth, ceil_div(widest, 4)) for depth in (2, 4, 8, 16)}
    # A software driver takes longer to compile large patches than it saves by running them.
    heights = (1,) if spec.arch == "software" else (1, 2, 4)
    for lanes, rows, depth in itertools.product((4, 8, 16, 32), heights, sorted(depths)):
        settings = FlashAttention(lanes, rows, depth)
        if 16 * sum(settings.regions(widest)) <= spec.shared_bytes:
            yield settings


def default(kernel: Kernel, spec: DeviceSpec) -> FlashAttention:
    view = Attention(kernel)
    best = min(candidates(view, spec), key=lambda settings: _cycles(settings, view, spec), default=None)
    if best is None:
        raise DeviceError(
            f"attention with heads of size {max(view.dim, view.value_dim)} does not fit "
            f"the {spec.shared_bytes:,} bytes of shared memory on {spec.name}"
        )
    return best


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[FlashAttention]:
    view = Attention(kernel)
    return sorted(candidates(view, spec), key=lambda settings: _cycles(settings, view, spec))


def _cycles(settings: FlashAttention, view: Attention, spec: DeviceSpec) -> float:
    """A rough time for the busiest multiprocessor, from what one thread does for one tile."""
    rows, lanes = settings.rows, settings.lanes
    scored = [view.dim] if view.forward else [view.dim, view.value_dim]
    widths = {"attention": view.value_dim, "attention_dv": view.value_dim, "attention_lse": 0}
    summed = [ceil_div(widths.get(name, view.dim), 4 * lanes) for name in view.anchors]
    quads = sum(ceil_div(width, 4) for width in scored)
    products = 16 * rows * (quads + lanes * sum(summed))
    reads = quads * (rows + 4) + sum(lanes * (rows + 4 * count) for count in summed) + lanes
    loads = quads * (settings.own + settings.other) / 256 + sum(summed) * lanes * lanes / 64
    stages = ceil_div(quads, settings.depth) + len(summed) + 1
    work = products + 6 * reads + 24 * loads + 100 * rows + 150 * stages
    spilling = max(1, (4 * rows * sum(summed) + 12 * rows) / 112) ** 2
    waves = ceil_div(block_count(view, settings.own), spec.cores)
    return waves * typical_trips(view, settings.own, settings.other) * work * spilling
