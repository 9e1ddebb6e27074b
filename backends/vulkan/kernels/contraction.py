"""Matmuls and convolutions on cooperative matrices.

A block owns a tile of the result, and each subgroup some of its matrices. Since those are opaque, the sums
reach the epilogue through shared memory, a strip of the tile's columns at a time.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec, MatrixShape
from ....ir.kernel import Kernel
from ....ir.ops import OPS, Kind
from ....ir.types import ceil_div
from ...gpu.block import THREADS, Block
from ...gpu.chunks import is_copied, product_format
from ...gpu.columns import Team
from ...gpu.tile_sums import can_sum_stored, sum_stored
from ...tir.contraction import Contraction
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, at_least, below, unflatten, within
from ...tir.skips import trips_of
from ...tir.views import contraction_of
from ...tir.writer import Expr
from .tiles import CELL_BYTES, FLOATS, Cargo, Matrices, Tile, resident_blocks

# From so many trips on, the last fetches its own operands again, which spares the loop a branch.
_LONG_LOOP = 32


@dataclass(frozen=True)
class MatrixContraction:
    """tile       a block's rows and columns
    depth      how much of k one trip of the main loop covers
    stages     trips whose operands fit in shared memory. With two, a trip needs one barrier and not two
    subgroups  down and across the tile
    strip      the columns that reach the epilogue together
    shape      the device's m, n and k
    lanes      the device's threads in a subgroup
    """

    tile: tuple[int, int]
    depth: int
    stages: int
    subgroups: tuple[int, int]
    strip: int
    shape: tuple[int, int, int]
    lanes: int

    @property
    def instruction(self) -> str:
        return "cooperative matrices"

    @property
    def size(self) -> int:
        """Of the block."""
        return math.prod(self.subgroups) * self.lanes

    @property
    def share(self) -> tuple[int, int]:
        """A subgroup's matrices, down and across."""
        down, across = (self.tile[i] // (self.subgroups[i] * self.shape[i]) for i in (0, 1))
        return down, across

    @property
    def results(self) -> Tile:
        return Tile(self.tile[0], self.strip, FLOATS)

    def operands(self, turned: tuple[bool, bool]) -> list[Tile]:
        """Each by its rows or columns of the result, and by k."""
        return [Tile(side, self.depth, turned=each) for side, each in zip(self.tile, turned, strict=True)]

    def cells(self, turned: tuple[bool, bool]) -> int:
        return max(self.stages * sum(tile.cells for tile in self.operands(turned)), self.results.cells)

    def can_finish(self, kernel: Kernel) -> bool:
        whole_quads = self.tile[0] * self.strip % (FLOATS * self.size) == 0
        return whole_quads and can_sum_stored(kernel, (self.tile[0], self.strip), self.size)

    def blocks(self, kernel: Kernel) -> int:
        return math.prod(contraction_of(kernel).grid(self.tile))

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, contraction_of(kernel), block).emit()


class SoloMatrixContraction(MatrixContraction):
    """With smaller blocks than other kernels have, so that it shares no launch."""

    @property
    def threads(self) -> int:
        return self.size


def _along_k(view: Contraction) -> tuple[bool, bool]:
    return view.runs_along_k(view.a, view.m), view.runs_along_k(view.b, view.n)


def _turned(view: Contraction) -> tuple[bool, bool]:
    """Whether each operand's tile has k for lines, so as to lie as memory does."""
    sides = zip(_along_k(view), (view.m, view.n), strict=True)
    left, right = (view.has_runs_across and not along and extent % 8 == 0 for along, extent in sides)
    return left, right


def _tensors_in_epilogue(view: Contraction) -> int:
    return sum(type.size == view.node.type.size for type in view.kernel.operands)


@functools.lru_cache(maxsize=256)
def _operators_in_epilogue(kernel: Kernel) -> int:
    product, *later = kernel.nodes[kernel.anchors[0] :]
    return sum(OPS[node.op].kind is Kind.POINTWISE and node.type.size == product.type.size for node in later)


def _together(view: Contraction, quads: int) -> int:
    """How many of a thread's quads to finish at once. Their loads overlap, but registers are scarce."""
    return max(n for n in (1, 2, 3, 4) if quads % n == 0 and (n == 1 or n * _tensors_in_epilogue(view) <= 16))


class _Emitter:
    def __init__(self, settings: MatrixContraction, view: Contraction, block: Block) -> None:
        self.settings, self.view, self.block, self.writer = settings, view, block, block.writer
        self.batch, self.corner = view.tile_at(block.number, settings.tile)
        dtype, turned = product_format(view.kernel) or "", _turned(view)
        shape = MatrixShape(dtype, *settings.shape)
        self.matrices = matrices = Matrices(block, shape, settings.lanes, settings.cells(turned))
        self.cargoes = [
            Cargo(matrices, tile, is_copied(view.kernel, node, dtype), along or tile.turned)
            for tile, node, along in zip(
                settings.operands(turned), view.operands, _along_k(view), strict=True
            )
        ]
        (down, across), (high, wide) = unflatten(matrices.subgroup, settings.subgroups), settings.share
        self.rows = [(down * high + i) * shape.m for i in range(high)]
        # Subgroups take the columns in turn, so that all have a part in every strip.
        self.columns = [(across + j * settings.subgroups[1]) * shape.n for j in range(wide)]
        self.sums = matrices.zeros(high * wide)

    def emit(self) -> None:
        settings, (left, right) = self.settings, self.cargoes
        trips, start_of = trips_of(
            self.block.evaluator, self.view, self.batch, self.corner[0], settings.tile[0], settings.depth
        )
        self._fetch(start_of(Index()))
        with self.writer.loop(trips) as trip:
            first = trip % settings.stages * (left.tile.cells + right.tile.cells)
            left.deliver(first)
            right.deliver(first + left.tile.cells)
            self.block.barrier()
            if trips.hi >= _LONG_LOOP:
                clamped = tirx.Min(self.writer.index(trip + 1), self.writer.index(trips - 1))
                self._fetch(start_of(Index.variable(self.writer.let(clamped), trips.hi)))
            elif trips.hi > 1:
                following, guard = within(trip + 1, trips.hi, below(trip + 1, trips))
                with self.writer.when(guard):
                    self._fetch(start_of(following))
            self._multiply(left.tile.at(first), right.tile.at(first + left.tile.cells).transposed)
            if settings.stages == 1:
                self.block.barrier()
        with self.writer.loop(settings.tile[1] // settings.strip, kind="rolled") as strip:
            self._spill(strip)
            finish = self._finish_with_reductions if self.view.kernel.reductions else self._finish
            finish(self.corner[1] + strip * settings.strip)

    def _fetch(self, first: Index) -> None:
        def element(side: int, e: Evaluator, i: Index, k: Index, guard: Guard) -> Expr:
            i, guard = within(self.corner[side] + i, self.view.n if side else self.view.m, guard)
            k, guard = within(first + k, self.view.k, guard)
            return (self.view.b if side else self.view.a)(e, self.batch, i, k, guard)

        for side, cargo in enumerate(self.cargoes):
            cargo.fetch(functools.partial(element, side))

    def _multiply(self, left: Tile, right: Tile) -> None:
        matrices = self.matrices
        lefts, rights = matrices.lefts(len(self.rows)), matrices.rights(1)
        for k in range(0, self.settings.depth, matrices.shape.k):
            for i, row in enumerate(self.rows):
                matrices.load(lefts[i], left, row, k)
            for j, column in enumerate(self.columns):
                matrices.load(rights[0], right, k, column)
                for i in range(len(self.rows)):
                    matrices.multiply(self.sums, j * len(self.rows) + i, lefts[i], rights[0])

    def _spill(self, strip: Index) -> None:
        """Matrices stay in registers only if each is named by a constant, so every strip has a branch."""
        count = self.settings.tile[1] // self.settings.strip
        each = len(self.columns) // count
        self.block.barrier()
        for number in range(count):
            with self.writer.when(at_least(strip, number) | below(strip, number + 1)):
                for j, (i, row) in itertools.product(range(each), enumerate(self.rows)):
                    matrix = self.sums[(number * each + j) * len(self.rows) + i]
                    self.matrices.store(matrix, self.settings.results, row, self.columns[j])
        self.block.barrier()

    def _finish(self, first_column: Index) -> None:
        settings, view, evaluator = self.settings, self.view, self.block.evaluator
        quads = settings.tile[0] * settings.strip // (FLOATS * settings.size)
        together = _together(self.view, quads)
        with self.writer.loop(quads // together) as trip:
            for run in range(together):
                number = (trip * together + run) * settings.size + self.block.thread
                row, quad = divmod(number, settings.strip // FLOATS)
                m, has_row = within(self.corner[0] + row, view.m)
                for lane, value in enumerate(self.matrices.floats(settings.results, row, quad * FLOATS)):
                    n, guard = within(first_column + quad * FLOATS + lane, view.n, has_row)
                    evaluator.hold({view.anchor: value})
                    evaluator.queue(range(len(view.kernel.outputs)), *view.place(self.batch, m, n, guard))
            evaluator.flush()

    def _finish_with_reductions(self, first_column: Index) -> None:
        settings, corner = self.settings, (self.corner[0], first_column)

        def read(row: Index, quad: Index) -> list[Expr]:
            return self.matrices.floats(settings.results, row, quad * FLOATS)

        strip, together = (settings.tile[0], settings.strip), functools.partial(_together, self.view)
        sum_stored(self.view, self.block, settings.size, strip, corner, read, together)


def _candidates(kernel: Kernel, spec: DeviceSpec) -> Iterator[MatrixContraction]:
    view, matrix = contraction_of(kernel), spec.matrix_for(product_format(kernel) or "")
    assert matrix
    turned, lanes, shape = _turned(view), spec.subgroup_size, (matrix.m, matrix.n, matrix.k)
    room = spec.shared_bytes // CELL_BYTES - Team.CELLS * bool(kernel.reductions)
    # Cards with matrices of eight rows have few registers for a subgroup.
    most = 16 if matrix.m == 16 else 8
    sides, shares = (32, 64, 128, 192, 256), list(itertools.product((1, 2, 3, 4), repeat=2))
    for tile, (high, wide) in itertools.product(itertools.product(sides, (16, *sides)), shares):
        (down, below_them), (across, beside_them) = map(divmod, tile, (high * matrix.m, wide * matrix.n))
        subgroups, threads = (down, across), down * across * lanes
        if below_them or beside_them or threads not in (THREADS // 2, THREADS) or high * wide > most:
            continue
        kind = MatrixContraction if threads == THREADS else SoloMatrixContraction
        narrowest = subgroups[1] * matrix.n
        strips = [each for each in (64, 32, 16) if narrowest <= each <= tile[1]] or [narrowest]
        for depth, stages in itertools.product((16, 32, 64, 128), (1, 2)):
            if depth > 16 and (depth // 2 >= view.k or sum(tile) * depth > 128 * threads):
                continue
            if stages > 1 and view.k <= depth:
                continue
            options = (kind(tile, depth, stages, subgroups, strip, shape, lanes) for strip in strips)
            fitting = [each for each in options if each.cells(turned) <= room and each.can_finish(kernel)]
            yield from fitting[:1]
            # A narrower strip is worth its barriers where it leaves room for a second block.
            if fitting and 2 * fitting[0].cells(turned) > room:
                yield from [each for each in fitting if 2 * each.cells(turned) <= room][:1]


@functools.lru_cache(maxsize=256)
def ranked(kernel: Kernel, spec: DeviceSpec) -> list[MatrixContraction]:
    view, found = contraction_of(kernel), _candidates(kernel, spec)
    if spec.arch == "software":
        return sorted(found, key=_code_size)
    turned = _turned(view)
    return sorted(found, key=lambda settings: _cycles(settings, view, turned, spec))


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    """Some setting must be able to share a launch."""
    has_matrix = spec.matrix_for(product_format(kernel) or "") is not None
    return has_matrix and any(each.size == THREADS for each in ranked(kernel, spec))


def default(kernel: Kernel, spec: DeviceSpec) -> MatrixContraction:
    return ranked(kernel, spec)[0]


def _code_size(settings: MatrixContraction) -> float:
    """A software driver takes longer to compile a kernel than to run it."""
    return math.prod(settings.share) * settings.depth + sum(settings.tile) * settings.depth / settings.size


def _cycles(
    settings: MatrixContraction, view: Contraction, turned: tuple[bool, bool], spec: DeviceSpec
) -> float:
    """The time of the busiest multiprocessor. The weights are fitted to timings on an H200.

    A block's loads, products and epilogue hardly overlap, so only the blocks beside it hide its waits.
    """
    (rows, columns), depth, threads = settings.tile, settings.depth, settings.size
    blocks, trips = ceil_div(math.prod(view.grid(settings.tile)), spec.cores), ceil_div(view.k, depth)
    cells = settings.cells(turned) + Team.CELLS * bool(view.kernel.reductions)
    registers = (rows * columns + (rows + columns) * depth // 2) / threads + 8 * settings.share[0] + 48
    resident = min(blocks, resident_blocks(cells, registers, threads, spec))
    moved = (rows + columns) * depth / 64
    # A load takes as long for a part of a cache line as for all 64 halves of it.
    lines = sum(tile.lines * ceil_div(tile.length, 8) for tile in settings.operands(turned))
    fetching = 1.9 * lines + 3 * moved
    reads = (settings.subgroups[1] * rows + settings.subgroups[0] * columns) * depth / 64
    work = rows * columns * depth / (1575 if threads == THREADS else 930) + 0.9 * reads
    work += moved * (view.node.op != "matmul")
    each = rows * columns // threads
    waits = each / FLOATS / _together(view, rows * settings.strip // (FLOATS * threads))
    finishing = _operators_in_epilogue(view.kernel) * rows * columns / 30
    ending = 1550 + 23 * each + finishing + 700 * waits * (_tensors_in_epilogue(view) > 1)
    alone = trips * (390 + 20 / settings.stages + 0.9 * work + 0.2 * fetching) + ending
    busy = trips * (fetching**3 + work**3) ** (1 / 3) + 0.38 * rows * columns + finishing / 2

    def wave(count: int) -> float:
        return float(((count * busy) ** 4 + alone**4) ** 0.25) if count else 0

    whole, rest = divmod(blocks, resident)
    return whole * wave(resident) + wave(rest)
