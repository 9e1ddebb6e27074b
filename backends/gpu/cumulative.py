"""The template for cumulative operators. A team of threads owns a row, and goes along it a tile at a time."""

import itertools
from dataclasses import dataclass

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from ..settings import nearest_first
from ..tir.index import Guard, Index, below, within
from ..tir.scans import State, scan_of
from ..tir.views import Lines
from ..tir.writer import Array
from .block import THREADS, Block, next_power_of_two

# How many totals a thread gathers between two barriers.
_FAN_IN = 16
# Neighbouring threads that fill a 32-byte sector.
_SECTOR = 8
_FEW_TRIPS = 16


@dataclass(frozen=True)
class Cumulative:
    """`team` threads share a row. In one trip each makes `run` consecutive elements of it."""

    team: int
    run: int

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(Lines(kernel).count, THREADS // self.team)

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, kernel, block).emit()


class _Emitter:
    def __init__(self, settings: Cumulative, kernel: Kernel, block: Block) -> None:
        self.team, self.run, self.kernel, self.block = settings.team, settings.run, kernel, block
        self.view, self.rows = Lines(kernel), THREADS // settings.team
        self.node = kernel.nodes[kernel.anchors[0]]
        self.scan = scan_of(kernel, block.evaluator)
        self.identity = self.scan.identity()
        if self.view.inner == 1:
            self.seat, self.member = divmod(block.thread, self.team)
        else:
            self.member, self.seat = divmod(block.thread, self.rows)

    def emit(self) -> None:
        block, view, attr, scan = self.block, self.view, self.node.attr, self.scan
        w, e = block.writer, block.evaluator
        row, in_rows = within(block.number * self.rows + self.seat, view.count)
        slab, column = divmod(row, view.inner)
        carry = [w.array(1, dtype) for dtype in scan.dtypes]
        _store(carry, Index(), self.identity)
        with w.loop(ceil_div(view.length, self.team * self.run)) as trip:
            places, running = [], [self.identity]
            for n in range(self.run):
                step, guard = within((trip * self.team + self.member) * self.run + n, view.length, in_rows)
                step = view.length - 1 - step if attr.get("reverse") else step
                places.append(((slab * view.length + step) * view.inner + column, guard))
                # What lies past the row's end comes after every result, and so reaches none.
                running.append(scan.fold(running[-1], scan.element(*places[-1])))
            before, total = self._among_team(running[-1])
            carried = self._load(carry, Index())
            before = scan.fold(carried, before)
            _store(carry, Index(), scan.fold(carried, total))
            for place, own in zip(places, running[0 if attr.get("exclusive") else 1 :], strict=False):
                e.hold({self.kernel.anchors[0]: scan.result(scan.fold(before, own))})
                e.queue(range(len(self.kernel.outputs)), *place)
            e.flush()

    def _among_team(self, total: State) -> tuple[State, State]:
        """From each member's total, that of the members before this one and that of all."""
        block, before, width, place = self.block, self.identity, self.team, self.member
        fold = self.scan.fold
        while width > 1:
            fan = min(width, _FAN_IN)
            totals = [block.shared(self.rows * width, dtype) for dtype in self.scan.dtypes]
            with block.writer.when(below(self.member % (self.team // width), 1)):
                _store(totals, self._cell(place, width), total)
            block.barrier()
            group, own = divmod(place, fan)
            terms = [self._load(totals, self._cell(group * fan + n, width)) for n in range(fan)]
            earlier = (self._or_identity(term, below(n - own, 0)) for n, term in enumerate(terms[:-1]))
            before, total = fold(fold(*earlier), before), fold(*terms)
            width, place = width // fan, group
        # With two rounds, each one's barrier lies between the other's reads and its next trip's writes.
        if 1 < self.team <= _FAN_IN and self.view.length > self.team * self.run:
            block.barrier()
        return before, total

    def _cell(self, place: Index, width: int) -> Index:
        return self.seat * width + place if self.view.inner == 1 else place * self.rows + self.seat

    def _load(self, arrays: list[Array], cell: Index) -> State:
        return tuple(self.block.writer.let(array[cell]) for array in arrays)

    def _or_identity(self, state: State, guard: Guard) -> State:
        w, pairs = self.block.writer, zip(state, self.identity, strict=True)
        return tuple(w.let(self.block.math.select(w.holds(guard), *pair)) for pair in pairs)


def _store(arrays: list[Array], cell: Index, state: State) -> None:
    for array, part in zip(arrays, state, strict=True):
        array[cell] = part


def default(kernel: Kernel, spec: DeviceSpec) -> Cumulative:
    view = Lines(kernel)
    if view.length <= _SECTOR:
        return Cumulative(1, view.length)
    run = 8 if view.length > 4 * THREADS else 4
    runs = ceil_div(view.length, run)
    team = min(THREADS // min(_SECTOR, next_power_of_two(view.inner)), next_power_of_two(runs))
    narrowest = _SECTOR if view.inner == 1 else 1
    while team > narrowest and view.count * team > spec.cores * 2048 and 2 * runs <= _FEW_TRIPS * team:
        team //= 2
    return Cumulative(team, run)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Cumulative]:
    usual, length = default(kernel, spec), Lines(kernel).length
    # A much smaller team would be slow, and would lose accuracy in its long running sums.
    teams = (1 << n for n in range(THREADS.bit_length()) if usual.team <= 8 << n)
    found = itertools.starmap(Cumulative, itertools.product(teams, (1, 2, 4, 8, 16)))
    return nearest_first(usual, (each for each in found if each.team * each.run < 2 * length))
