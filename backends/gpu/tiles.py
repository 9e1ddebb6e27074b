"""The template for matmuls and convolutions, in f32.

A block owns a tile of the result, and a thread a few 4 x 4 patches of it. Where a tile has fewer patches
than the block has threads, groups of threads share out k and add up through shared memory: that is how
small products fill the device without a second launch.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir.kernel import Kernel
from ..tir.contraction import Reader
from ..tir.index import Guard, Index, below, unflatten, within
from ..tir.skips import trips_of
from ..tir.views import contraction_of
from ..tir.writer import Array, Expr
from .block import THREADS, Block, pack, unpack
from .columns import Team
from .tile_sums import TileSums, summed_rows

# One operand's values for a thread: for each of its rows (or columns), four steps along k.
Fragment = list[list[Expr]]

# The rows of the smallest patch.
_MOST_MERGED = 4


@dataclass(frozen=True)
class TiledContraction:
    """tile     a block's rows and columns
    patch    a thread's rows and columns, each a multiple of 4
    steps    runs of four k that a thread handles in one trip of the main loop
    staged   whether operands pass through shared memory, or go straight to the threads that use them
    """

    tile: tuple[int, int]
    patch: tuple[int, int]
    steps: int
    staged: bool

    @property
    def groups(self) -> int:
        return THREADS * self.patch[0] * self.patch[1] // (self.tile[0] * self.tile[1])

    @property
    def depth(self) -> int:
        """How much of k one trip covers."""
        return 4 * self.groups * self.steps

    @property
    def registers(self) -> int:
        """For the sums, and the operands that are on their way."""
        loading = sum(self.tile) * self.depth // THREADS if self.staged else sum(self.patch) * 4 * self.steps
        return self.patch[0] * self.patch[1] + loading

    @property
    def shared_quads(self) -> int:
        return self.quads_used(1)

    def quads_used(self, span: int) -> int:
        """Where each `span` groups add up among themselves first."""
        staging = sum(self.tile) * (self.depth // 4 + 1) if self.staged else 0
        partials = self.groups // span * (self.tile[0] * self.tile[1] // 4 + 1) if self.groups > 1 else 0
        return max(staging, partials)

    def can_finish(self, kernel: Kernel) -> bool:
        """Reductions need a tile of one run, whose products stay in the threads that made them."""
        return not kernel.reductions or (self.tile[0] == summed_rows(kernel) and self.groups == 1)

    def blocks(self, kernel: Kernel) -> int:
        batch, rows, columns = contraction_of(kernel).grid(self.tile)
        return batch * rows * columns

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, kernel, block).emit()


@dataclass
class _Side:
    """One operand, as a thread sees it. `seat` is the thread's place along the tile's rows or columns."""

    read: Reader
    extent: int
    start: Index
    tile: int
    patch: int
    seat: Index
    along_k: bool
    offset: int

    @property
    def seats(self) -> int:
        return self.tile // self.patch

    def quads(self) -> list[Index]:
        """The thread's runs of four rows, interleaved with other threads' to spare bank conflicts."""
        return [self.seat + i * self.seats for i in range(self.patch // 4)]


class _Emitter:
    def __init__(self, settings: TiledContraction, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block = settings, kernel, block
        self.writer, self.evaluator = block.writer, block.evaluator
        self.view = view = contraction_of(kernel)
        tile, patch = settings.tile, settings.patch
        self.batch, *corner = unflatten(block.number, view.grid(tile))
        self.group, *seats = unflatten(
            block.thread, (settings.groups, tile[0] // patch[0], tile[1] // patch[1])
        )
        offsets = 0, tile[0] * (settings.depth // 4 + 1)
        self.sides = [
            _Side(
                read,
                n,
                corner[i] * tile[i],
                tile[i],
                patch[i],
                seats[i],
                view.runs_along_k(read, n),
                offsets[i],
            )
            for i, (read, n) in enumerate([(view.a, view.m), (view.b, view.n)])
        ]
        self.sums = self.writer.array(patch[0] * patch[1])
        self.trips, self.start_of = trips_of(
            self.evaluator, view, self.batch, self.sides[0].start, tile[0], settings.depth
        )
        self.span = max(1, min(block.math.subgroup_size * settings.groups // THREADS, _MOST_MERGED))
        if quads := max(settings.quads_used(self.span), Team.CELLS if kernel.reductions else 0):
            self.shared = block.shared(quads, "float32x4")

    def emit(self) -> None:
        quads, outputs = self._result_quads(), range(len(self.kernel.outputs))
        if len(quads) * self.kernel.inputs <= 16 and not self.kernel.reductions:
            for row, column, guard in quads:
                for position, inside in self._elements(row, column, guard):
                    self.evaluator.prefetch(outputs, position, inside)
        for i in range(self.settings.patch[0] * self.settings.patch[1]):
            self.sums[i] = self.block.math.real(0)
        if self.settings.staged:
            self._staged_loop()
        else:
            self._direct_loop()
        if self.kernel.reductions:
            return self._finish_with_reductions()
        for (row, column, guard), values in zip(quads, self._results(quads), strict=True):
            for (position, inside), value in zip(self._elements(row, column, guard), values, strict=True):
                self.evaluator.hold({self.view.anchor: value})
                self.evaluator.queue(outputs, position, inside)
            if len(quads) > 4:
                self.evaluator.flush()
        self.evaluator.flush()

    def _finish_with_reductions(self) -> None:
        """The threads that have the same columns are a team."""
        rows, columns = self.sides
        quads = self._result_quads()
        products = [(row, values) for (row, _, _), values in zip(quads, self._results(quads), strict=True)]
        # They add up where the operands were.
        self.block.barrier()
        team, across = Team(self.block, rows.seats, self.shared), columns.quads()
        sums = TileSums(self.kernel, self.block, team)
        for number, quad in enumerate(across):
            quad, guard = within(columns.start // 4 + quad, self.view.n // 4)
            sweep = functools.partial(iter, [products[number :: len(across)]])
            sums.finish(rows.start // rows.tile, quad * 4, guard, sweep)

    def _operand(self, side: _Side, i: Index, k: Index, guard: Guard) -> Expr:
        i, guard = within(side.start + i, side.extent, guard)
        k, guard = within(k, self.view.k, guard)
        return side.read(self.evaluator, self.batch, i, k, guard)

    def _multiply(self, a: Fragment, b: Fragment) -> None:
        for k, (i, row), (j, column) in itertools.product(range(4), enumerate(a), enumerate(b)):
            self.sums[i * len(b) + j] = self.block.math.fma(row[k], column[k], self.sums[i * len(b) + j])

    def _direct_loop(self) -> None:
        def fragment(side: _Side, k: Index) -> Fragment:
            rows = [quad * 4 + lane for quad in side.quads() for lane in range(4)]
            return [[self._operand(side, row, k + lane, frozenset()) for lane in range(4)] for row in rows]

        with self.writer.loop(self.trips) as trip:
            starts = [
                self.start_of(trip) + (self.group + step * self.settings.groups) * 4
                for step in range(self.settings.steps)
            ]
            # Every load is under way before the first product waits for one.
            for fragments in [[fragment(side, k) for side in self.sides] for k in starts]:
                self._multiply(*fragments)

    def _staged_loop(self) -> None:
        """The next trip's operands travel to registers while this trip's are multiplied."""
        carried = [self.writer.array(len(self._cargo(side)), "float32x4") for side in self.sides]
        self._fetch(carried, Index())
        with self.writer.loop(self.trips) as trip:
            for side, registers in zip(self.sides, carried, strict=True):
                for i, (cell, _, guard) in enumerate(self._cargo(side)):
                    with self.writer.when(guard):
                        self.shared[cell + side.offset] = registers[i]
            self.block.barrier()
            if self.trips.hi > 1:
                self._fetch(carried, self.start_of(trip + 1))
            with self.writer.loop(self.settings.steps, kind="unrolled") as step:
                quad = step * self.settings.groups + self.group
                self._multiply(*(self._staged_fragment(side, quad) for side in self.sides))
            if self.trips.hi > 1 or self.settings.groups > 1:
                self.block.barrier()

    def _cargo(self, side: _Side) -> list[tuple[Index, list[tuple[Index, Index]], Guard]]:
        """The quads that this thread brings in: the cell in shared memory, each lane's row and k, a guard.

        A quad runs the way that memory does. Rows of k-quads are stored lane by lane and padded, so that
        neighbouring threads, whose rows are four apart, read different banks.
        """
        depth, cargo = self.settings.depth, []
        count = side.tile * depth // 4
        for first in range(0, count, THREADS):
            number, guard = within(self.block.thread + first, count)
            if side.along_k:
                lane, quad, k = unflatten(number, (4, side.tile // 4, depth // 4))
                cell = (lane * (side.tile // 4) + quad) * (depth // 4 + 1) + k
                cargo.append((cell, [(quad * 4 + lane, k * 4 + i) for i in range(4)], guard))
            else:
                k, quad = divmod(number, side.tile // 4)
                cargo.append((number, [(quad * 4 + i, k) for i in range(4)], guard))
        return cargo

    def _fetch(self, carried: list[Array], start: Index) -> None:
        for side, registers in zip(self.sides, carried, strict=True):
            for i, (_, lanes, guard) in enumerate(self._cargo(side)):
                registers[i] = pack([self._operand(side, row, start + k, guard) for row, k in lanes])

    def _staged_fragment(self, side: _Side, k: Index) -> Fragment:
        def read(cell: Index) -> list[Expr]:
            return unpack(self.writer.let(self.shared[cell + side.offset]))

        width, fragment = side.tile // 4, []
        for quad in side.quads():
            if side.along_k:
                fragment += [
                    read((quad + lane * width) * (self.settings.depth // 4 + 1) + k) for lane in range(4)
                ]
            else:
                fragment += map(
                    list, zip(*(read((k * 4 + lane) * width + quad) for lane in range(4)), strict=True)
                )
        return fragment

    def _patch_quads(self) -> list[tuple[Index, Index]]:
        """(row, quad of columns) in the tile for each run of four sums."""
        rows = [quad * 4 + lane for quad in self.sides[0].quads() for lane in range(4)]
        return list(itertools.product(rows, self.sides[1].quads()))

    def _result_quads(self) -> list[tuple[Index, Index, Guard]]:
        """The runs of four columns whose epilogue falls to this thread."""
        if self.settings.groups == 1:
            return [(row, column, frozenset()) for row, column in self._patch_quads()]
        rows, columns = self.settings.tile[0], self.settings.tile[1] // 4
        numbers = (self.block.thread + first for first in range(0, rows * columns, THREADS))
        return [(*divmod(n % (rows * columns), columns), below(n, rows * columns)) for n in numbers]

    def _elements(self, row: Index, column: Index, guard: Guard) -> Iterator[tuple[Index, Guard]]:
        m, guard = within(self.sides[0].start + row, self.view.m, guard)
        for lane in range(4):
            n, inside = within(self.sides[1].start + column * 4 + lane, self.view.n, guard)
            yield self.view.place(self.batch, m, n, inside)

    def _merged(self, own: list[list[Expr]]) -> list[tuple[tuple[Index, Index], list[Expr]]]:
        """The sums of `span` groups in one subgroup. Partners each keep half the rows, and swap the rest."""
        math, seats = self.block.math, THREADS // self.settings.groups
        held = list(zip(self._patch_quads(), own, strict=True))
        for level in range(self.span.bit_length() - 1):
            side, half = self.group // (1 << level) % 2, len(held) // 2
            first, pairs, held = self.writer.holds(below(side, 1)), zip(held, held[half:], strict=False), []
            for ((row, column), upper), ((other_row, _), lower) in pairs:
                sums = [
                    math.select(first, a, b) + math.shuffle(math.select(first, b, a), seats << level)
                    for a, b in zip(upper, lower, strict=True)
                ]
                held.append(
                    ((row + side * (other_row - row).const, column), list(map(self.writer.let, sums)))
                )
        return held

    def _results(self, quads: list[tuple[Index, Index, Guard]]) -> list[list[Expr]]:
        own = [[self.sums[4 * i + lane] for lane in range(4)] for i in range(len(self._patch_quads()))]
        groups, columns = self.settings.groups, self.settings.tile[1] // 4
        if groups == 1:
            return own
        stride = self.settings.tile[0] * columns + 1
        for (row, column), values in self._merged(own):
            self.shared[self.group // self.span * stride + row * columns + column] = pack(values)
        self.block.barrier()
        totals = self.writer.array(len(quads), "float32x4")
        for i, (row, column, guard) in enumerate(quads):
            totals[i] = pack([self.block.math.real(0)] * 4)
            with self.writer.when(guard):
                parts = [
                    self.shared[row * columns + column + group * stride]
                    for group in range(groups // self.span)
                ]
                lanes = zip(*(unpack(self.writer.let(part)) for part in parts), strict=True)
                totals[i] = pack([functools.reduce(lambda x, y: x + y, lane) for lane in lanes])
        return [unpack(self.writer.let(totals[i])) for i in range(len(quads))]
