"""The template for reductions. A block owns whole rows, so later stages can use what earlier ones found."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from ..settings import nearest_first
from ..tir.index import Guard, Index, below, within
from ..tir.views import Reduction
from ..tir.writer import Array, Expr
from . import columns
from .block import THREADS, Block, next_power_of_two

# How many partial results a thread gathers between two barriers.
_FAN_IN = 16
_SHORT_RUN = 16
# From this length on, the rows of all the blocks that run together no longer fit in the cache.
_LONG_ROW = 16384


@dataclass(frozen=True)
class RowReduction:
    """`team` threads share a row. In one trip each reads `runs` runs of `lanes` neighbouring elements.

    A row that takes a single trip stays in registers from one stage to the next.
    """

    team: int
    lanes: int
    runs: int

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(Reduction(kernel).rows, THREADS // self.team)

    def emit(self, kernel: Kernel, block: Block) -> None:
        emitter = RowEmitter(self, kernel, block)
        block.skipping(emitter.view.rows, emitter.rows, emitter.emit, emitter.blank)


class RowEmitter:
    def __init__(self, settings: RowReduction, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block, self.view = settings, kernel, block, Reduction(kernel)
        self.rows = THREADS // settings.team
        self.along_rows = teams_are_neighbours(self.view)
        if self.along_rows:
            self.seat, self.member = divmod(block.thread, settings.team)
        else:
            self.member, self.seat = divmod(block.thread, self.rows)
        self.row, self.guard = within(block.number * self.rows + self.seat, self.view.rows)
        self.trip_length = settings.team * settings.lanes * settings.runs
        self.trips = ceil_div(self.view.length, self.trip_length)
        self.sweeps = 0
        self.scratch: dict[tuple[int, int, int, str], Array] = {}

    def emit(self) -> None:
        evaluator, leader = self.block.evaluator, self.guard | below(self.member, 1)
        evaluator.prefetch(self.view.row_outputs, self.row, leader)
        for number, stage in enumerate(self.view.stages):
            evaluator.hold(self._combine(number, self._accumulate(stage)))
        for elements in self._sweep() if self.view.full_outputs else ():
            for position, guard in elements:
                evaluator.queue(self.view.full_outputs, position, guard)
            evaluator.flush()
        with self.block.writer.when(leader):
            evaluator.queue(self.view.row_outputs, self.row, leader)
            evaluator.flush()

    def blank(self) -> None:
        evaluator = self.block.evaluator
        for elements in self._sweep() if self.view.full_outputs else ():
            for position, guard in elements:
                evaluator.blank(self.view.full_outputs, position, guard)
            evaluator.flush()
        evaluator.blank(self.view.row_outputs, self.row, self.guard | below(self.member, 1))
        evaluator.flush()

    def _sweep(self) -> Iterator[list[tuple[Index, Guard]]]:
        """Yields once, inside the loop over the row if there is one, this thread's elements of a trip."""
        if self.trips == 1:
            yield self._elements(Index())
            return
        # Each sweep of a long row starts where the last one ended, with what the cache still holds.
        backwards = self.along_rows and self.view.length >= _LONG_ROW and self.sweeps % 2
        self.sweeps += 1
        with self.block.writer.loop(self.trips) as trip:
            yield self._elements((self.trips - 1 - trip if backwards else trip) * self.trip_length)

    def _elements(self, start: Index) -> list[tuple[Index, Guard]]:
        team, lanes, elements = self.settings.team, self.settings.lanes, []
        for run in range(self.settings.runs):
            for lane in range(lanes):
                step, guard = within(start + (self.member + run * team) * lanes + lane, self.view.length)
                elements.append((self.view.position(self.row, step), guard | self.guard))
        return elements

    def _accumulate(self, stage: list[int]) -> dict[int, Expr]:
        writer, math, nodes = self.block.writer, self.block.math, self.kernel.nodes
        totals = {n: writer.array(1, nodes[n].type.dtype) for n in stage}
        identities = {n: math.identity(nodes[n].op, nodes[n].type.dtype) for n in stage}
        for n in stage:
            totals[n][0] = identities[n]
        for elements in self._sweep():
            for n in stage:
                values = [(self.block.evaluator.value(nodes[n].args[0], *at), at[1]) for at in elements]
                terms = [
                    value if guard == self.guard else math.select(writer.holds(guard), value, identities[n])
                    for value, guard in values
                ]
                totals[n][0] = math.combine(nodes[n].op, totals[n][0], self._fold(n, terms))
        return {n: writer.let(totals[n][0]) for n in stage}

    def _fold(self, n: int, terms: list[Expr]) -> Expr:
        return self.block.writer.let(self.block.math.combine_all(self.kernel.nodes[n].op, terms))

    def _combine(self, stage: int, partial: dict[int, Expr]) -> dict[int, Expr]:
        """Gives every member of a team the result for the whole row."""
        span = min(self.settings.team, self.block.math.subgroup_size) if self.along_rows else 1
        partial = {n: self._across_subgroup(n, value, span) for n, value in partial.items()}
        width, (member, lane) = self.settings.team // span, divmod(self.member, span)
        while width > 1:
            narrower = max(width // _FAN_IN, 1)
            arrays = {n: self._scratch(stage, width, i, n) for i, n in enumerate(partial)}
            with self.block.writer.when(below(member, width) | below(lane, 1)):
                for n, array in arrays.items():
                    array[self._cell(member % width, width)] = partial[n]
            self.block.barrier()
            cells = [self._cell(member % narrower + i, width) for i in range(0, width, narrower)]
            partial = {n: self._fold(n, [array[cell] for cell in cells]) for n, array in arrays.items()}
            width = narrower
        return partial

    def _across_subgroup(self, n: int, value: Expr, span: int) -> Expr:
        """Partners take their operands in one order, since a maximum of two zeros depends on it."""
        math, writer, op = self.block.math, self.block.writer, self.kernel.nodes[n].op
        for mask in (1 << level for level in range(span.bit_length() - 1)):
            pair = [value, math.shuffle(value, mask)]
            if op != "sum":
                first = writer.holds(below(self.member // mask % 2, 1))
                pair = [math.select(first, *pair), math.select(first, *pair[::-1])]
            value = self._fold(n, pair)
        return value

    def _cell(self, member: Index, width: int) -> Index:
        return self.seat * (width + 1) + member if self.along_rows else member * self.rows + self.seat

    def _scratch(self, stage: int, width: int, ordinal: int, n: int) -> Array:
        """Stages alternate between two sets, so that a barrier always lies between a read and a rewrite."""
        key = stage % 2, width, ordinal, self.kernel.nodes[n].type.dtype
        if key not in self.scratch:
            self.scratch[key] = self.block.shared(self.rows * (width + 1), key[3])
        return self.scratch[key]


def teams_are_neighbours(view: Reduction) -> bool:
    """Whether neighbouring threads share a row. Otherwise they take neighbouring rows."""
    return view.inner and not _takes_turns(view)


def _takes_turns(view: Reduction) -> bool:
    """Whether neighbouring rows alternate in short runs, as the groups of a channels-last image do."""
    return view.inner and view.run <= _SHORT_RUN and view.run < view.length and view.rows > 1


def default(kernel: Kernel, spec: DeviceSpec) -> RowReduction | columns.ColumnReduction:
    return columns.default(kernel, spec) if columns.suits(kernel, spec) else _default(kernel, spec)


def _default(kernel: Kernel, spec: DeviceSpec) -> RowReduction:
    view = Reduction(kernel)
    if _takes_turns(view):
        # A thread takes whole runs, and enough rows share a block to fill a 32-byte sector with halves.
        count = view.length // view.run
        team = min(THREADS // next_power_of_two(ceil_div(16, view.run)), next_power_of_two(count))
        runs = ceil_div(count, team)
        return RowReduction(team, view.run, runs if runs * view.run <= 56 else max(32 // view.run, 1))
    lanes = 4 if view.inner and view.length % 4 == 0 else 1
    runs = view.length // lanes
    # Across rows, eight neighbouring threads still fill a 32-byte sector.
    # A few long columns gain more from filling the device.
    across = 2 if view.length >= 512 and view.rows <= 4 * spec.cores else 8
    widest = THREADS if view.inner else THREADS // min(across, next_power_of_two(view.rows))
    team = min(widest, next_power_of_two(runs)) if view.length > 4 else 1
    narrowest = 8 if view.inner and view.length > 16 else 1
    while team > narrowest and view.rows * team > spec.cores * 1024 and (runs < 4 * team or not view.inner):
        team //= 2
    most = 16 if len(kernel.nodes) < 12 else 8
    per_thread = ceil_div(runs, team)
    return RowReduction(team, lanes, per_thread if per_thread * lanes <= 16 else most // min(lanes, 2))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[RowReduction | columns.ColumnReduction]:
    view, usual, found = Reduction(kernel), _default(kernel, spec), []
    # A much smaller team would be slow, and would lose accuracy in its long running sums.
    teams = [
        1 << n for n in range(THREADS.bit_length()) if usual.team <= 16 << n and 1 << n < 2 * view.length
    ]
    for team, lanes in itertools.product(teams, {1, usual.lanes}):
        whole_row = ceil_div(view.length, team * lanes)
        counts = {min(runs, whole_row) for runs in (1, 2, 4, 8, 16, 32)}
        most = 64 if _takes_turns(view) else 32
        found += [RowReduction(team, lanes, runs) for runs in sorted(counts) if runs * lanes <= most]
    return [
        *(columns.ranked(kernel, spec) if columns.suits(kernel, spec) else ()),
        *nearest_first(usual, found),
    ]
