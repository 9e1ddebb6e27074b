"""A subgroup's part in attention: its products, and the way their results get to single threads and back.

Matrices are opaque, so scores go through the subgroup's scratch memory. There they lie by query and key,
whichever side the block owns, and a thread takes a run of keys for each of its queries.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ....ir.device import MatrixShape
from ....ir.types import ceil_div
from ...gpu.block import Block, pack
from ...tir.index import Guard, Index, within
from ...tir.views import Attention
from ...tir.writer import Array, Expr
from .attention_tiling import Tiling, padded
from .tiles import FLOATS, HALVES, Matrices, Tile, halves_cell

# A value for each of a thread's queries, at each of its keys.
Patch = list[list[Expr]]


class Products:
    """`queries` and `keys` are this thread's, within the patch."""

    def __init__(self, tiling: Tiling, view: Attention, block: Block) -> None:
        self.tiling, self.block, self.writer, self.math = tiling, block, block.writer, block.math
        self.shape = MatrixShape(block.evaluator.kernel.nodes[view.q].type.dtype, *tiling.shape)
        self.matrices = Matrices(block, self.shape, tiling.lanes, tiling.cells(view))
        self._patch, self._turned = tiling.patch(view), view.owns_keys
        before = sum(tile.cells for tile in tiling.others(view))
        self._scratch = self.matrices.subgroup * tiling.scratch(view) + before
        self._rows = range(0, tiling.rows, self.shape.m)
        self._seats, run = tiling.lanes // tiling.team, self._patch[1] // tiling.team
        self.member, seat = divmod(self.matrices.lane, self._seats)
        self.queries = [seat + first for first in range(0, self._patch[0], self._seats)]
        self.keys = [self.member * run + j for j in range(run)]

    def own_rows(self, tile: Tile) -> Array:
        """The subgroup's share of the block's rows, as left operands."""
        places = list(itertools.product(range(0, tile.columns, self.shape.k), self._rows))
        lefts = self.matrices.lefts(len(places))
        for n, (k, row) in enumerate(places):
            self.matrices.load(lefts[n], tile, self.matrices.subgroup * self.tiling.rows + row, k)
        return lefts

    def zeros(self, width: int) -> Array:
        """Sums for the subgroup's rows, column by column."""
        return self.matrices.zeros(len(self._rows) * padded(width) // self.shape.n)

    def _in_scratch(self, per_cell: int, number: int) -> Tile:
        tile = Tile(*self._patch, per_cell)
        return tile.at(self._scratch + number * tile.cells)

    def _by_own_rows(self, tile: Tile) -> Tile:
        return tile.transposed if self._turned else tile

    def dots(self, pairs: Sequence[tuple[Array, Tile]], first: Index) -> list[Patch]:
        """For each pair, the products of the own rows with a step of the other side's, from `first` on."""
        matrices, high = self.matrices, len(self._rows)
        columns, right = range(0, self.tiling.step, self.shape.n), matrices.rights(1)
        tiles = [self._in_scratch(FLOATS, number) for number in range(len(pairs))]
        matrices.barrier()
        for (own, other), tile in zip(pairs, tiles, strict=True):
            sums = matrices.zeros(high * len(columns))
            for (d, k), (j, column) in itertools.product(
                enumerate(range(0, other.columns, self.shape.k)), enumerate(columns)
            ):
                matrices.load(right[0], other.transposed, k, first + column)
                for i in range(high):
                    matrices.multiply(sums, j * high + i, own[d * high + i], right[0])
            for n, (column, row) in enumerate(itertools.product(columns, self._rows)):
                matrices.store(sums[n], self._by_own_rows(tile), row, column)
        matrices.barrier()
        return [
            [
                [x for key in self.keys[::FLOATS] for x in matrices.floats(tile, query, key)]
                for query in self.queries
            ]
            for tile in tiles
        ]

    def across_team(self, x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """All that share a query get the same bits."""
        x = self.writer.let(x)
        for level in range(self.tiling.team.bit_length() - 1):
            x = self.writer.let(combine(x, self.math.shuffle(x, self._seats << level)))
        return x

    def _narrow(self, x: Expr) -> Expr:
        if self.shape.dtype != "bfloat16":
            return self.math.narrow(x, self.shape.dtype)
        # Adding half a unit and cutting takes a third of the steps, and differs only in a tie.
        m, u = self.math, self.math.unsigned
        moved = m.call("fma", m.from_bits(m.to_bits(x) & u(0xFF800000)), m.real(2**-8), x)
        return m.to_bits(moved) >> u(16)

    def publish(self, patches: Sequence[Patch], factors: Sequence[Expr] = ()) -> None:
        """Stores weights, which `accumulate` names by number, and each query's factor for `scale`."""
        matrices, cells = self.matrices, []
        for number, patch in enumerate(patches):
            for (i, query), j in itertools.product(enumerate(self.queries), range(0, len(self.keys), HALVES)):
                halves = halves_cell(self.block, [self._narrow(x) for x in patch[i][j : j + HALVES]])
                cells.append(
                    (self._in_scratch(HALVES, number).cell(query, self.keys[j]), self.writer.let(halves))
                )
        matrices.barrier()
        for cell, halves in cells:
            matrices.shared[cell] = halves
        tile = self._factors()
        for query, factor in zip(self.queries, factors, strict=False):
            for first in range(0, tile.length, self.tiling.team):
                quad, guard = within(self.member + first, tile.length)
                with self.writer.when(guard):
                    matrices.shared[tile.cell(query, quad * FLOATS)] = pack(
                        [self.math.to_bits(factor)] * FLOATS
                    )
        matrices.barrier()

    def _factors(self) -> Tile:
        return self.tiling.factors().at(self._in_scratch(HALVES, 1).start)

    def scale(self, sums: Array, width: int) -> None:
        factors = self.matrices.zeros(1)
        for i, row in enumerate(self._rows):
            self.matrices.load(factors[0], self._factors(), row, 0)
            for j in range(padded(width) // self.shape.n):
                sums[j * len(self._rows) + i] = self.math.mul(sums[j * len(self._rows) + i], factors[0])

    def accumulate(self, sums: Array, number: int, other: Tile, first: Index) -> None:
        """Adds the product of those weights with a step of the other side's rows."""
        matrices, high = self.matrices, len(self._rows)
        weights = self._by_own_rows(self._in_scratch(HALVES, number))
        lefts, right = matrices.lefts(high), matrices.rights(1)
        for k in range(0, self.tiling.step, self.shape.k):
            for i, row in enumerate(self._rows):
                matrices.load(lefts[i], weights, row, k)
            for j, column in enumerate(range(0, other.columns, self.shape.n)):
                matrices.load(right[0], other, first + k, column)
                for i in range(high):
                    matrices.multiply(sums, j * high + i, lefts[i], right[0])

    def results(self, sums: Array, width: int) -> Iterator[tuple[Index, Index, Guard, list[Expr]]]:
        """This thread's quads: each one's row in the subgroup, first column, guard and values."""
        matrices, tile = self.matrices, self.tiling.results(width).at(self._scratch)
        places = list(itertools.product(range(0, tile.columns, self.shape.n), self._rows))
        quads = tile.rows * tile.length
        for strip in range(padded(width) // tile.columns):
            matrices.barrier()
            for n, (column, row) in enumerate(places):
                matrices.store(sums[strip * len(places) + n], tile, row, column)
            matrices.barrier()
            with self.writer.loop(ceil_div(quads, self.tiling.lanes)) as trip:
                number = trip * self.tiling.lanes + matrices.lane
                line, quad = divmod(number % quads, tile.length)
                values = matrices.floats(tile, line, quad * FLOATS)
                yield line, quad * FLOATS + strip * tile.columns, within(number, quads)[1], values
