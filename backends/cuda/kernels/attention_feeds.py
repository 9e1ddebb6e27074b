"""Two ways to bring attention's tiles to shared memory: by the block's threads, and by the copy engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.plan import TensorMap
from ...gpu.chunks import is_copied
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, below, unflatten, within
from ...tir.writer import Expr, integer
from .attention_tiling import Route
from .instructions import do, get, one_lane
from .panels import ROW_BYTES, Panels, Tile
from .strided import Axis, Digit, NotStrided, pieces_of


class ThreadFeed:
    """All threads copy or compute each tile, and meet at a barrier on every trip."""

    def __init__(self, route: Route, panels: Panels) -> None:
        self.route, self.panels, self.trips = route, panels, route.trips
        self.geometry, self.settings, self.writer = route.geometry, route.geometry.settings, route.writer
        route.await_inputs()
        for i, n in enumerate(self.geometry.own_nodes):
            self._fill(self.geometry.own, i * self.geometry.own.nbytes, n, route.head, route.first)
        with self.writer.loop(self.settings.stages - 1) as trip:
            self._fetch(trip)

    @contextmanager
    def loop(self) -> Iterator[Index]:
        """Each trip, when its tiles have come. The body calls `refill` once, and waits for its products."""
        with self.writer.loop(self.trips) as trip:
            do(self.writer, "await_copies", variant=[self.settings.stages - 2])
            if self.settings.wgmma:
                do(self.writer, "publish_tiles")
            self.panels.block.barrier()
            yield trip

    def refill(self, trip: Index) -> None:
        """Puts the stage of the trip before this one to its next use."""
        self._fetch(trip + self.settings.stages - 1)

    def _fetch(self, trip: Index) -> None:
        with self.writer.when(below(trip, self.trips)):
            _, head, start, offsets = self.route.step(trip)
            for n, offset in zip(self.geometry.streamed_nodes, offsets, strict=True):
                self._fill(self.geometry.streamed, offset, n, head, start)
        do(self.writer, "commit_copies")

    def _fill(self, tile: Tile, offset: Index | int, n: int, head: Index, first: Index) -> None:
        shape = self.geometry.kernel.nodes[n].type.shape

        def element(e: Evaluator, row: Index, column: Index, guard: Guard) -> Expr:
            row, guard = within(first + row, shape[2], guard)
            column, guard = within(column, shape[3], guard)
            return e.at(n, (self.route.batch, head, row, column), guard)

        self.panels.fill(tile, offset, element, is_copied(self.geometry.kernel, n, tile.format))


class Boxes(NamedTuple):
    """A [batch, heads, rows, columns] node as the copy engine sees it. `outer` are its first two axes."""

    map: TensorMap
    outer: list[Axis]

    def corners(self, tile: Tile, batch: Index, head: Index, row: Index) -> list[list[Index | int]]:
        """The coordinates of each of a tile's panels."""
        moving = [
            coordinate
            for index, axis in zip((batch, head), self.outer, strict=True)
            for coordinate, digit in zip(unflatten(index, [each.size for each in axis]), axis, strict=True)
            if digit.stride
        ]
        return [[column, row, *reversed(moving)] for column in range(0, tile.columns, 64)]


def boxes_of(kernel: Kernel, n: int, rows: int) -> Boxes | None:
    """None unless the node lies in one operand, in aligned rows that are evenly spaced."""
    try:
        piece, *others = pieces_of(kernel, n)
    except NotStrided:
        return None
    *outer, along, across = piece.axes
    if others or len(along) > 1 or [digit.stride for digit in across] != [1]:
        return None
    digits = [
        *(along or [Digit(1, 8)]),
        *(each for axis in outer[::-1] for each in axis[::-1] if each.stride),
    ]
    strides = tuple(2 * digit.stride for digit in digits)
    if len(digits) > 4 or not strides[0] or any(each % 16 for each in (2 * piece.offset, *strides)):
        return None
    shape, box = (across[0].size, *(digit.size for digit in digits)), (64, rows, *[1] * (len(digits) - 1))
    return Boxes(TensorMap(piece.operand, 2 * piece.offset, shape, strides, box), outer)


class EngineFeed:
    """Like ThreadFeed, but no warp waits for another: the last to leave a stage asks for its next tiles.

    A stage has a barrier that counts the bytes which arrive, and then a count of the warps that have left.
    """

    def __init__(self, route: Route, panels: Panels, warp: Index) -> None:
        self.route, self.panels, self.trips = route, panels, route.trips_of(warp // 4 * 64, 64)
        self.geometry, self.settings, self.writer = route.geometry, route.geometry.settings, route.writer
        geometry, writer, stages = self.geometry, self.writer, range(self.settings.stages)
        sides = (geometry.own_nodes, geometry.own), (geometry.streamed_nodes, geometry.streamed)
        self._own, self._streamed = (
            [boxes for n in nodes if (boxes := boxes_of(geometry.kernel, n, tile.rows))]
            for nodes, tile in sides
        )
        with writer.when(below(warp, 1)), one_lane(self.writer):
            for boxes in (*self._own, *self._streamed):
                do(writer, "prefetch_map", panels.block.tensor_map(boxes.map))
            for stage in stages:
                do(writer, "init_barrier", self._barrier(stage), integer(1))
                do(writer, "store_single", self._barrier(stage) + 8, panels.block.math.real(0))
            do(writer, "publish_tiles")
        panels.block.barrier()
        route.await_inputs()
        with writer.when(below(warp, 1)), one_lane(self.writer):
            self._request(Index(), with_own=True)
            with writer.loop(len(stages), 1) as trip:
                self._request(trip)

    @contextmanager
    def loop(self) -> Iterator[Index]:
        with self.writer.loop(self.trips) as trip:
            self._await(trip)
            yield trip
        if self.settings.rows > 64:
            # The tiles that only the block's other rows need.
            with self.writer.loop(self.route.trips - self.trips) as extra:
                self._await(self.trips + extra)
                self.refill(self.trips + extra)

    def refill(self, trip: Index) -> None:
        done, guard = within(trip - 1, self.route.trips.hi)
        following, last = done + self.settings.stages, integer(self.settings.rows // 16 - 1, "uint32")
        with self.writer.when(guard | below(following, self.route.trips)), one_lane(self.writer):
            before = get(self.writer, "uint32", "count_up", self._barrier(done) + 8, last)
            with self.writer.when(tirx.EQ(before, last)):
                self._request(following)

    def _barrier(self, trip: Index | int) -> Expr:
        return self.panels.at(trip % self.settings.stages * 16 + self.geometry.barriers_at)

    def _await(self, trip: Index) -> None:
        parity = self.writer.index(trip // self.settings.stages % 2)
        do(self.writer, "await_phase", self._barrier(trip), parity)

    def _request(self, trip: Index, with_own: bool = False) -> None:
        geometry, route = self.geometry, self.route
        with self.writer.when(below(trip, route.trips)):
            barrier, (_, head, start, offsets) = self._barrier(trip), route.step(trip)
            do(
                self.writer,
                "expect_bytes",
                barrier,
                integer(2 * geometry.streamed.nbytes + geometry.stages_at * with_own),
            )
            for i, boxes in enumerate(self._own if with_own else ()):
                self._copy(boxes, geometry.own, i * geometry.own.nbytes, barrier, route.head, route.first)
            for boxes, offset in zip(self._streamed, offsets, strict=True):
                self._copy(boxes, geometry.streamed, offset, barrier, head, start)

    def _copy(
        self, boxes: Boxes, tile: Tile, offset: Index | int, barrier: Expr, head: Index, row: Index
    ) -> None:
        source = self.panels.block.tensor_map(boxes.map)
        for panel, corner in enumerate(boxes.corners(tile, self.route.batch, head, row)):
            target, coordinates = (
                self.panels.at(offset + panel * tile.rows * ROW_BYTES),
                map(self.writer.index, corner),
            )
            do(self.writer, "copy_box", target, source, barrier, *coordinates, variant=[len(corner)])
