"""Matmuls and convolutions on tensor cores: wgmma on Hopper, and mma.sync from sm_80 on."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.ops import OPS, Kind
from ....ir.types import ceil_div, round_up
from ...gpu.block import THREADS, Block
from ...gpu.chunks import is_copied, product_format
from ...gpu.tile_sums import can_sum_stored, sum_stored
from ...tir.contraction import Contraction, Reader
from ...tir.evaluator import Evaluator
from ...tir.index import NEVER, Guard, Index, below, unflatten, within
from ...tir.skips import trips_of
from ...tir.views import contraction_of
from ...tir.writer import Expr, integer
from .instructions import address, descriptor_address, do
from .panels import ROW_BYTES, Panels, Tile, result_bytes

# For mma.sync, how the block's eight warps are laid over its tile.
_WARPS = 2, 4


@dataclass(frozen=True)
class TensorContraction:
    """A trip of the main loop covers 128 bytes of k, and `stages` trips' operands fit in shared memory."""

    tile: tuple[int, int]
    stages: int
    wgmma: bool

    @property
    def instruction(self) -> str:
        return "wgmma" if self.wgmma else "mma.sync"

    def blocks(self, kernel: Kernel) -> int:
        return math.prod(contraction_of(kernel).grid(self.tile))

    @property
    def shared_bytes(self) -> int:
        """A turned tile takes whole panels of 64 columns."""
        stage = sum(round_up(size, 64) for size in self.tile) * ROW_BYTES
        return max(self.stages * stage, result_bytes(*self.tile))

    @property
    def resident(self) -> int:
        """Blocks that can share a multiprocessor of an H100, by their sums and their shared memory."""
        sums = self.tile[0] * self.tile[1] // THREADS
        return 2 if sums <= (64 if self.wgmma else 32) and self.shared_bytes <= 110 * 1024 else 1

    @property
    def cached(self) -> tuple[bool, bool]:
        """Whether each operand passes through the multiprocessor's own cache."""
        return False, False

    def can_finish(self, kernel: Kernel) -> bool:
        return can_sum_stored(kernel, self.tile, THREADS)

    def emit(self, kernel: Kernel, block: Block) -> None:
        TensorEmitter(self, contraction_of(kernel), block).emit()


class _Side:
    """One operand. Its tile has k along the rows, unless it is `turned` to lie as memory does."""

    def __init__(
        self, view: Contraction, which: int, size: int, format: str, batch: Index, start: Index
    ) -> None:
        self.view, self.batch, self.start = view, batch, start
        self.read: Reader = view.b if which else view.a
        self.extent = view.n if which else view.m
        self.copied = is_copied(view.kernel, view.operands[which], format)
        self.along_k = view.runs_along_k(self.read, self.extent)
        self.turned = view.has_runs_across and not self.along_k and format != "tf32" and self.extent % 8 == 0
        self.depth = 32 if format == "tf32" else 64
        self.tile = Tile(self.depth, size, format) if self.turned else Tile(size, self.depth, format)

    def fill(self, panels: Panels, offset: Index, first: Index, cached: bool) -> None:
        def element(e: Evaluator, row: Index, column: Index, guard: Guard) -> Expr:
            i, k = (column, row) if self.turned else (row, column)
            i, guard = within(self.start + i, self.extent, guard)
            k, guard = within(first + k, self.view.k, guard)
            return self.read(e, self.batch, i, k, guard)

        panels.fill(self.tile, offset, element, self.copied, self.along_k or self.turned, cached)


class TensorEmitter:
    # Products of 16 terms in a trip.
    steps = 4

    def __init__(self, settings: TensorContraction, view: Contraction, block: Block) -> None:
        self.settings, self.view, self.block, self.writer = settings, view, block, block.writer
        self.format = product_format(view.kernel) or ""
        self.batch, corner = view.tile_at(block.number, settings.tile)
        self.sides = [
            _Side(view, i, size, self.format, self.batch, corner[i]) for i, size in enumerate(settings.tile)
        ]
        self.panels = Panels(block, settings.shared_bytes, settings.resident)
        self.trips, self.start_of = trips_of(
            block.evaluator, view, self.batch, self.sides[0].start, settings.tile[0], self.sides[0].depth
        )
        # The tile is shared out among warps, or for wgmma among teams of four that take 64 rows at a time.
        warps, height = (4, 64) if settings.wgmma else (1, 16)
        team, self.member = divmod(self.panels.warp, warps)
        teams = _WARPS if not settings.wgmma else (2, 1) if settings.tile[0] > 64 else (1, 2)
        self.share = [size // count for size, count in zip(settings.tile, teams, strict=True)]
        self.corner = [at * size for at, size in zip(unflatten(team, teams), self.share, strict=True)]
        self.patches = list(itertools.product(range(0, self.share[0], height), range(0, self.share[1], 8)))
        self.sums = self.panels.zeros(4 * len(self.patches))

    def emit(self) -> None:
        writer, wgmma = self.writer, self.settings.wgmma
        # With stages to spare, one trip's products still run while the next are issued.
        lag = int(wgmma and self.settings.stages >= 4)
        ahead = self.settings.stages - 1 - lag
        with writer.loop(ahead) as trip:
            self._fetch(trip)
        with writer.loop(self.trips) as trip:
            do(writer, "await_copies", variant=[ahead - 1])
            if wgmma:
                do(writer, "publish_tiles")
            self.block.barrier()
            if wgmma:
                self._start_products(trip)
                self._fetch(trip + ahead)
                do(writer, "await_products", variant=[lag])
            else:
                self._fetch(trip + ahead)
                self._multiply(trip)
        if wgmma:
            do(writer, "await_products", variant=[0])
            for i in range(4 * len(self.patches)):
                do(writer, "pin", address(self.sums, i))
        patches = [
            (
                self.corner[0] + self.member * 16 + m,
                self.corner[1] + n,
                [self.sums[4 * number + i] for i in range(4)],
            )
            for number, (m, n) in enumerate(self.patches)
        ]
        if self.view.kernel.reductions:
            self.panels.spill(self.settings.tile[1], patches)
            self._finish_with_reductions()
        else:
            outputs = range(len(self.view.kernel.outputs))
            self.panels.finish(self.settings.tile, patches, self.view.anchor, outputs, self._place)

    def _finish_with_reductions(self) -> None:
        tile, corner = self.settings.tile, [side.start for side in self.sides]

        def together(rows: int) -> int:
            return self.panels.together(rows, self.view.anchor)

        read = functools.partial(self.panels.spilled, tile[1])
        sum_stored(self.view, self.block, THREADS, tile, corner, read, together)

    def _place(self, row: Index, column: Index) -> tuple[Index, Guard]:
        m, guard = within(self.sides[0].start + row, self.view.m)
        n, guard = within(self.sides[1].start + column, self.view.n, guard)
        return self.view.place(self.batch, m, n, guard)

    def _offsets(self, trip: Index) -> tuple[Index, Index]:
        a, b = (side.tile.nbytes for side in self.sides)
        stage = trip % self.settings.stages * (a + b)
        return stage, stage + a

    def _fetch(self, trip: Index) -> None:
        trip, guard = within(trip, self.trips.hi, below(trip, self.trips))
        if not guard >= NEVER:
            with self.writer.when(guard):
                self._fill(trip)
        do(self.writer, "commit_copies")

    def _fill(self, trip: Index) -> None:
        first = self.start_of(trip)
        for side, offset, cached in zip(self.sides, self._offsets(trip), self.settings.cached, strict=True):
            side.fill(self.panels, offset, first, cached)

    def _multiply(self, trip: Index) -> None:
        (a, b), (at_a, at_b), panels = self.sides, self._offsets(trip), self.panels
        for k in (0, 4):
            rights = {
                n: panels.right(b.tile, at_b, self.corner[1] + n, k, b.turned)
                for n in range(0, self.share[1], 8)
            }
            for half in (0, 2):
                lefts = {
                    m: panels.left(a.tile, at_a, self.corner[0] + m, k + half, a.turned)
                    for m in range(0, self.share[0], 16)
                }
                for number, (m, n) in enumerate(self.patches):
                    panels.multiply(self.format, self.sums, 4 * number, lefts[m], rights[n][half : half + 2])

    def _start_products(self, trip: Index) -> None:
        """64 rows or columns take the same bytes whichever way their tile lies."""
        at_a, at_b = (
            at + first * ROW_BYTES for at, first in zip(self._offsets(trip), self.corner, strict=True)
        )
        variant = [self.format, self.share[1], *(int(side.turned) for side in self.sides)]
        do(self.writer, "begin_products")
        for step, m in itertools.product(range(self.steps), range(0, self.share[0], 64)):
            starts = zip(self.sides, (at_a + m * ROW_BYTES, at_b), strict=True)
            descriptors = (self._descriptor(side, start, step) for side, start in starts)
            do(
                self.writer,
                "wgmma",
                address(self.sums, m * self.share[1] // 128),
                *descriptors,
                variant=variant,
            )
        do(self.writer, "commit_products")

    def _descriptor(self, side: _Side, start: Index, step: int) -> Expr:
        """The lower word: an address and the distance between a turned tile's panels, both over 16."""
        where = self.panels.at(start + step * (16 * ROW_BYTES if side.turned else 32))
        between = side.depth * ROW_BYTES // 16 if side.turned else 1
        return descriptor_address(where) | integer(between << 16, "uint32")


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return bool(spec.tensor_cores) and product_format(kernel) is not None


def _candidates(spec: DeviceSpec) -> Iterator[TensorContraction]:
    tiles = [(tile, False) for tile in itertools.product((32, 64, 128), (32, 64, 128, 256))]
    if spec.tensor_cores == "wgmma":
        tiles += [((128, width), True) for width in (32, 64, 96, 128, 192, 256)]
    for (tile, wgmma), stages in itertools.product(tiles, (2, 3, 4, 5, 6, 8, 10)):
        settings = TensorContraction(tile, stages, wgmma)
        # What is left over is for the kernels that may share the launch.
        if settings.shared_bytes + 28 * 1024 <= spec.dynamic_shared_bytes:
            yield settings


def estimates(kernel: Kernel, spec: DeviceSpec) -> dict[TensorContraction, float]:
    """The cycles that each of the settings would take."""
    view = contraction_of(kernel)
    trips = ceil_div(view.k, 32 if product_format(kernel) == "tf32" else 64)
    useful = [
        each for each in _candidates(spec) if each.stages <= max(trips + 1, 2) and each.can_finish(kernel)
    ]
    size = kernel.domain.size
    flops = sum(OPS[n.op].flops for n in kernel.nodes if n.kind is Kind.POINTWISE and n.type.size == size)
    nbytes = sum(type.nbytes for type in kernel.operands if type.size == size) / size
    epilogue = 0.06 + flops / 120 + nbytes / 30
    return {settings: cycles_of(settings, view, trips, epilogue, spec) for settings in useful}


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[TensorContraction]:
    cycles = estimates(kernel, spec)
    return sorted(cycles, key=cycles.__getitem__)


def default(kernel: Kernel, spec: DeviceSpec) -> TensorContraction:
    return ranked(kernel, spec)[0]


def cycles_of(
    settings: TensorContraction, view: Contraction, trips: int, epilogue: float, spec: DeviceSpec
) -> float:
    """The time of the busiest multiprocessor, whose resident blocks hide one another's waits."""
    (rows, columns), blocks = settings.tile, ceil_div(math.prod(view.grid(settings.tile)), spec.cores)
    resident = min(blocks, settings.resident, spec.dynamic_shared_bytes // (settings.shared_bytes + 2048))
    work = max(rows * columns / (32 if settings.wgmma else 16), (rows + columns) * 2.5)
    ahead = settings.stages - 1 - (settings.wgmma and settings.stages >= 4)
    # A block that has the multiprocessor to itself and waits for its own products leaves gaps.
    gaps = 0 if settings.wgmma and settings.stages >= 4 else 200
    trip = max(work * resident, work + gaps, 1400 / ahead) + 60 / ahead
    ends = 1500 + rows * columns * epilogue
    whole, rest = divmod(blocks, resident)
    return (whole + 0.65 * rest) * (trips * trip + ends) + settings.stages
