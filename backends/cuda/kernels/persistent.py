"""Hopper's matmul: blocks that stay and make tile after tile, with warps that each have one job.

One warp has the copy engine (TMA) fill a ring of stages. Each group of four warps multiplies 64 rows of the
tile with wgmma. The other warps, if there are any, run the epilogue while the next tile is multiplied.
They all meet only at barriers in shared memory, which come in pairs: one says "full", the other "empty".
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...gpu.block import Block
from ...tir.index import ALWAYS, Guard, Index, Integer, at_least, below, unflatten, within
from ...tir.skips import branches, trips_of
from ...tir.views import contraction_of
from ...tir.writer import Expr, integer
from .boxes import STRIP, Boxes, Source, boxes_of
from .instructions import address, descriptor_address, do, get, one_lane
from .panels import ROW_BYTES
from .slabs import SLAB_BYTES, SLAB_ROWS, Place, Slabs, queue_bytes, slab_columns

_STRIP_BYTES = STRIP * ROW_BYTES
_PAIR_BYTES = 16  # of barriers
# Of the operand that the blocks sweep again and again, so much is expected to stay in the L2 cache.
_CACHED_BYTES = 12 * 2**20


@dataclass(frozen=True)
class PersistentMatmul:
    """stages   how many trips' operands fit in shared memory; a trip covers 64 of k
    helpers  warps beside those that multiply: the one that copies, and those of the epilogue
    cores    the most blocks
    queued   whether the epilogue's inputs come through shared memory, ahead of their use
    """

    tile: tuple[int, int]
    stages: int
    helpers: int
    cores: int
    queued: bool

    @property
    def instruction(self) -> str:
        return "wgmma with TMA"

    @property
    def multipliers(self) -> int:
        return self.tile[0] // SLAB_ROWS

    @property
    def threads(self) -> int:
        return 32 * (self.multipliers + self.helpers)

    def grid(self, boxes: Boxes) -> tuple[int, int, int]:
        rows, columns = map(ceil_div, (runs.padded for runs in boxes.across), self.tile)
        return boxes.batch, rows, columns

    def blocks(self, kernel: Kernel) -> int:
        return min(math.prod(self.grid(_boxes(kernel))), self.cores)

    def operand_bytes(self, boxes: Boxes) -> list[int]:
        """In a stage. An operand that is turned takes whole strips."""
        sides = zip(self.tile, boxes.turned, strict=True)
        return [
            ceil_div(size, STRIP) * _STRIP_BYTES if turned else size * ROW_BYTES for size, turned in sides
        ]

    def stage_bytes(self, boxes: Boxes) -> int:
        return sum(self.operand_bytes(boxes)) + _PAIR_BYTES

    def slabs(self, kernel: Kernel) -> int:
        """A warp that runs its own epilogue needs only one."""
        return self.multipliers * (ceil_div(self.tile[1], slab_columns(kernel)) if self.helpers > 1 else 1)

    @property
    def finishers(self) -> int:
        return self.helpers - 1 or self.multipliers

    def epilogue_bytes(self, kernel: Kernel) -> int:
        return self.slabs(kernel) * SLAB_BYTES + self.queued * self.finishers * queue_bytes(kernel)

    def shared_bytes(self, kernel: Kernel) -> int:
        """With room to align the first stage."""
        stages = self.stages * self.stage_bytes(_boxes(kernel))
        return 1024 + stages + self.slabs(kernel) * _PAIR_BYTES + self.epilogue_bytes(kernel)

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, kernel, block).emit()


def _boxes(kernel: Kernel) -> Boxes:
    boxes = boxes_of(kernel)
    assert boxes, "these settings are offered only for operands that the copy engine can fetch"
    return boxes


class _Tile(NamedTuple):
    """`turn` counts this block's tiles."""

    turn: Index
    batch: Index
    corner: tuple[Index, ...]
    guard: Guard


class _Trips(NamedTuple):
    """Of one tile: how many this block has made before, how many each stretch takes, and a trip's k."""

    before: Index
    counts: list[Index]
    start: Callable[[Index], Index]


class _Emitter:
    def __init__(self, settings: PersistentMatmul, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block, self.writer = settings, kernel, block, block.writer
        self.view, self.boxes = contraction_of(kernel), _boxes(kernel)
        block.reserve_dynamic(settings.shared_bytes(kernel), 1)
        self.start = get(self.writer, "uint32", "shared_start")
        self.warp = Index.variable(get(self.writer, "int32", "warp_number"), settings.threads // 32)
        self.blocks, self.total = settings.blocks(kernel), math.prod(settings.grid(self.boxes))
        self.sizes = settings.operand_bytes(self.boxes)
        first_slab = settings.stages * sum(self.sizes)
        finisher = self.warp - (settings.multipliers + 1 if settings.helpers > 1 else 0)
        queue = finisher * queue_bytes(kernel) + settings.slabs(kernel) * SLAB_BYTES
        self.slabs = Slabs(
            kernel, block, lambda at: self._at(first_slab + at), queue if settings.queued else None
        )
        self.first_barrier = first_slab + settings.epilogue_bytes(kernel)

    def _at(self, offset: Integer) -> Expr:
        return self.start + tirx.Cast("uint32", self.writer.index(offset))

    def _full(self, pair: Integer) -> Expr:
        """The stages have the first pairs of barriers, and the slabs the rest."""
        return self._at(pair * _PAIR_BYTES + self.first_barrier)

    def _empty(self, pair: Integer) -> Expr:
        return self._at(pair * _PAIR_BYTES + self.first_barrier + 8)

    def _await(self, barrier: Expr, phase: Index) -> None:
        do(self.writer, "await_phase", barrier, self.writer.index(phase % 2))

    def _arrive(self, barrier: Expr) -> None:
        """Once for the warp."""
        with one_lane(self.writer):
            do(self.writer, "arrive", barrier)

    def emit(self) -> None:
        settings, writer = self.settings, self.writer
        self._set_up()
        self.block.await_inputs()
        warp, multiplies = within(self.warp, settings.multipliers)
        with writer.when(multiplies):
            self._multiply(warp)
        with writer.when(within(self.warp - settings.multipliers, 1)[1]), one_lane(self.writer):
            self._copy()
        if settings.helpers > 1:
            warp, finishes = within(self.warp - settings.multipliers - 1, settings.helpers - 1)
            with writer.when(finishes):
                self._finish(warp)

    def _set_up(self) -> None:
        settings, writer = self.settings, self.writer
        stage, exists = within(self.block.thread, settings.stages)
        with writer.when(exists):
            do(writer, "init_barrier", self._full(stage), integer(1))
            do(writer, "init_barrier", self._empty(stage), integer(settings.multipliers))
        if settings.helpers > 1:
            slab, exists = within(self.block.thread - 32, settings.slabs(self.kernel))
            with writer.when(exists):
                # Every lane arrives, since racecheck cannot follow one that vouches for its warp.
                for barrier in (self._full, self._empty):
                    do(writer, "init_barrier", barrier(slab + settings.stages), integer(32))
        with writer.when(at_least(self.block.thread, settings.threads - 1)):
            for stretch in self.boxes.stretches:
                for side, sources in enumerate(stretch.sources):
                    for source in sources:
                        do(writer, "prefetch_map", self._map(side, source))
        do(writer, "publish_barriers")
        self.block.barrier()

    def _number(self, turn: Index) -> Index:
        return turn * self.blocks + self.block.number

    def _tile(self, turn: Index, guard: Guard = ALWAYS) -> _Tile:
        """Blocks that run together sweep a band of the smaller operand, so the larger is read seldom."""
        (batches, *counts), sizes = self.settings.grid(self.boxes), self.settings.tile
        fast = int(self.view.m >= self.view.n)
        fitting = _CACHED_BYTES // (2 * self.view.k * sizes[fast])
        bands = [n for n in range(4, min(max(fitting, 8), counts[fast]) + 1) if counts[fast] % n == 0]
        band = max(bands, default=counts[fast])
        number, _ = within(self._number(turn), self.total)
        batch, outer, slow, inner = unflatten(number, (batches, counts[fast] // band, counts[1 - fast], band))
        row, column = (slow, outer * band + inner) if fast else (outer * band + inner, slow)
        return _Tile(turn, batch, (row * sizes[0], column * sizes[1]), guard)

    @contextmanager
    def _tiles(self) -> Iterator[_Tile]:
        with self.writer.loop(
            (self.total + self.blocks - 1 - self.block.number) // self.blocks, kind="rolled"
        ) as turn:
            yield self._tile(turn)

    @contextmanager
    def _tiles_and_trips(self) -> Iterator[tuple[_Tile, _Trips]]:
        """The warps that copy and those that multiply must leave out the same trips."""
        writer, counts = self.writer, [Index.of(stretch.trips) for stretch in self.boxes.stretches]
        if not any(self.kernel.skips) or self.boxes.across[0].number > 1:
            with self._tiles() as tile:
                yield tile, _Trips(tile.turn * self.boxes.trips, counts, lambda trip: trip * STRIP)
            return
        made = writer.array(1, "int32")
        made[0] = integer(0)
        with self._tiles() as tile:
            before = Index.variable(writer.let(made[0]), (tile.turn.hi + 1) * self.boxes.trips)
            trips = _Trips(before, *self._within_sizes(tile, counts))
            yield tile, trips
            made[0] = writer.index(sum(trips.counts, before))

    def _within_sizes(self, tile: _Tile, counts: list[Index]) -> tuple[list[Index], Callable[[Index], Index]]:
        e, view, rows = self.block.evaluator, self.view, self.settings.tile[0]
        if self.boxes.has_plain_k:
            count, start = trips_of(e, view, tile.batch, tile.corner[0], rows, STRIP)
            return [count], start
        if self.kernel.skips.rows:
            needed, _ = branches(e, view.batch * view.m, tile.batch * view.m + tile.corner[0], rows)
            once = self.writer.let(tirx.Select(self.writer.holds(needed), integer(1), integer(0)))
            counts = [Index.variable(once, 2) * count.hi for count in counts]
        return counts, lambda trip: trip * STRIP

    def _stage(self, trips: _Trips, trip: Integer) -> tuple[Index, Index]:
        """How many times the ring has gone round, and the stage."""
        return divmod(trips.before + trip, self.settings.stages)

    def _is_whole(self, side: int) -> bool:
        """Whether one box brings all of a tile's part of an operand, and not just a strip."""
        return self.boxes.even[side] and not self.boxes.turned[side]

    def _map(self, side: int, source: Source) -> Expr:
        return self.block.tensor_map(source.map(self.settings.tile[side] if self._is_whole(side) else STRIP))

    def _copy(self) -> None:
        with self._tiles_and_trips() as (tile, trips):
            done = Index()
            for stretch, count in zip(self.boxes.stretches, trips.counts, strict=True):
                with self.writer.loop(count, kind="rolled") as trip:
                    lap, stage = self._stage(trips, trip + done)
                    self._await(self._empty(stage), lap + 1)
                    do(self.writer, "expect_bytes", self._full(stage), integer(sum(self.sizes)))
                    for side, sources in enumerate(stretch.sources):
                        self._copy_side(side, sources, tile, trips.start(trip), stage)
                done += count

    def _copy_side(self, side: int, sources: list[Source], tile: _Tile, k: Index, stage: Index) -> None:
        for strip in range(0, 1 if self._is_whole(side) else self.settings.tile[side], STRIP):
            across = tile.corner[side] + strip
            for n, source in enumerate(sources):
                guard = at_least(across, source.start)
                guard |= below(across, sources[n + 1].start) if n + 1 < len(sources) else ALWAYS
                with self.writer.when(guard):
                    corner = [self.writer.index(at) for at in source.corner(tile.batch, across, k)]
                    to = self._at(stage * sum(self.sizes) + side * self.sizes[0] + strip * ROW_BYTES)
                    box = to, self._map(side, source), self._full(stage), *corner
                    do(self.writer, "copy_box", *box, variant=[len(corner)])

    def _multiply(self, warp: Index) -> None:
        writer, width = self.writer, self.settings.tile[1]
        sums, columns = writer.array(width // 2), self.slabs.columns
        for i in range(width // 2):
            sums[i] = self.block.math.real(0)
        firsts, alone = range(0, width, columns), self.settings.helpers == 1
        # A lone group starts a trip's products before the last have ended. Several fill one another's gaps.
        lag = int(self.settings.tile[0] == STRIP)
        with self._tiles_and_trips() as (tile, trips):
            count = sum(trips.counts, Index())
            for i in range(0 if count.lo else width // 2):
                sums[i] = self.block.math.real(0)
            places = [functools.partial(self._place, tile, warp, first) for first in firsts]
            if alone:
                self.slabs.begin(places[0])
                for place in places[self.settings.queued :]:
                    self.slabs.prefetch(place)
            with writer.loop(count, kind="rolled") as trip:
                lap, stage = self._stage(trips, trip)
                self._await(self._full(stage), lap)
                self._start_products(address(sums, 0), warp // 4, stage, trip)
                do(writer, "await_products", variant=[lag])
                previous, exists = within(trip - lag, self.boxes.trips)
                with writer.when(exists):
                    self._arrive(self._empty(self._stage(trips, previous)[1]))
            if lag:
                do(writer, "await_products", variant=[0])
                last, exists = within(count - 1, self.boxes.trips)
                with writer.when(exists):
                    self._arrive(self._empty(self._stage(trips, last)[1]))
            for i in range(width // 2):
                do(writer, "pin", address(sums, i))
            for part, first in enumerate(firsts):
                stop = min(first + columns, width)
                if alone:
                    self.slabs.write(warp, sums, first, stop)
                    self.slabs.finish(
                        self.slabs.read(warp), places[part], places[part + 1] if stop < width else None
                    )
                    continue
                slab = warp + part * self.settings.multipliers
                self._await(self._empty(slab + self.settings.stages), tile.turn + 1)
                self.slabs.write(slab, sums, first, stop)
                do(writer, "arrive", self._full(slab + self.settings.stages))

    def _start_products(self, sums: Expr, group: Index, stage: Index, trip: Index) -> None:
        """A descriptor's lower word is an address and the distance between turned strips, both over 16."""
        writer, turned = self.writer, self.boxes.turned
        variant = [self.kernel.nodes[self.view.left].type.dtype, self.settings.tile[1], *map(int, turned)]
        base = writer.let(descriptor_address(self.start))
        starts = group * _STRIP_BYTES, Index.of(self.sizes[0])
        do(writer, "begin_products")
        for step in range(4):
            descriptors = []
            for start, is_turned in zip(starts, turned, strict=True):
                offset = stage * sum(self.sizes) + start + step * (16 * ROW_BYTES if is_turned else 32)
                between = _STRIP_BYTES // 16 if is_turned else 1
                descriptors.append(base + tirx.Cast("uint32", writer.index(offset // 16 + (between << 16))))
            do(writer, "wgmma", sums, *descriptors, writer.index(1 if step else trip), variant=variant)
        do(writer, "commit_products")

    def _finish(self, warp: Index) -> None:
        """A slab always goes to the same warp, which can therefore never be a phase ahead of its barrier."""
        settings, writer = self.settings, self.writer
        count, team = settings.slabs(self.kernel), settings.helpers - 1

        def place(tile: _Tile, slab: Index) -> Place:
            part, maker = divmod(within(slab, count)[0], settings.multipliers)
            return functools.partial(self._place, tile, maker, part * self.slabs.columns)

        def following(tile: _Tile, slab: Index) -> Place:
            wraps = writer.holds(at_least(slab + team, count))
            turn, slab = (
                Index.variable(writer.let(tirx.Select(wraps, *map(writer.index, options))), extent)
                for options, extent in (
                    ((tile.turn + 1, tile.turn), tile.turn.hi + 2),
                    ((warp, slab + team), count),
                )
            )
            return place(self._tile(turn, below(self._number(turn), self.total)), slab)

        own = (count + team - 1 - warp) // team
        self.slabs.begin(place(self._tile(Index()), warp))
        with self._tiles() as tile, writer.loop(own, kind="rolled") as trip:
            slab = trip * team + warp
            self._await(self._full(slab + settings.stages), tile.turn)
            sums = self.slabs.read(slab)
            do(writer, "arrive", self._empty(slab + settings.stages))
            self.slabs.finish(sums, place(tile, slab), following(tile, slab) if settings.queued else None)

    def _place(
        self, tile: _Tile, maker: Index, first: Integer, row: Index, column: Index
    ) -> tuple[Index, Guard]:
        """Of an element of the slab that a warp makes from column `first` on."""
        column, guard = within(column + first, self.settings.tile[1], tile.guard)
        m, guard = self.boxes.across[0].place(tile.corner[0] + maker * SLAB_ROWS + row, guard)
        n, guard = self.boxes.across[1].place(tile.corner[1] + column, guard)
        return self.view.position(tile.batch, m, n), guard
