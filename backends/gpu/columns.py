"""The template for reductions down columns, such as over the pixels of a channels-last image.

A thread takes four neighbouring columns, so that it moves whole vectors as a pointwise kernel does.
"""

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
from .block import THREADS, Block, next_power_of_two, pack, unpack

LANES = 4
# How many partial results a thread gathers between two barriers.
_FAN_IN = 4


@dataclass(frozen=True)
class ColumnReduction:
    """`team` threads share `quads` runs of four columns, and in one trip each reads `depth` elements of them.

    Columns that take a single trip stay in registers from one stage to the next.
    """

    team: int
    depth: int
    quads: int = 1

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(Reduction(kernel).rows, self.quads * LANES * THREADS // self.team)

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, kernel, block).emit()


class Team:
    """`size` threads that share four columns. Neighbouring threads have the next seats, in other teams.

    `cells` is an idle array of CELLS quads of shared memory. Without it the team asks for its own.
    """

    CELLS = 2 * THREADS

    def __init__(self, block: Block, size: int, cells: Array | None = None) -> None:
        self.block, self.size, self.seats = block, size, (block.thread.hi + 1) // size
        self.member, self.seat = divmod(block.thread, self.seats)
        self._scratch = [(cells, 0), (cells, THREADS)] if cells else []

    def fold(self, op: str, terms: list[Expr]) -> Expr:
        return self.block.writer.let(self.block.math.combine_all(op, terms))

    def combine(self, op: str, partial: list[Expr]) -> list[Expr]:
        """Gives every member the results for the whole columns."""
        block, writer, width = self.block, self.block.writer, self.size
        while width > 1:
            narrower = width // _FAN_IN if width > 2 * _FAN_IN else 1
            # Two arrays take turns, so that a barrier always lies between a read and a rewrite.
            if len(self._scratch) < 2:
                self._scratch.insert(0, (block.shared(THREADS, "float32x4"), 0))
            cells, first = self._scratch.pop(0)
            self._scratch.append((cells, first))
            with writer.when(below(self.member, width)):
                cells[block.thread + first] = pack(partial)
            block.barrier()
            members = (self.member % narrower + i for i in range(0, width, narrower))
            quads = [unpack(writer.let(cells[member * self.seats + self.seat + first])) for member in members]
            partial, width = [self.fold(op, list(terms)) for terms in zip(*quads, strict=True)], narrower
        return partial


class _Emitter:
    def __init__(self, settings: ColumnReduction, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block, self.view = settings, kernel, block, Reduction(kernel)
        self.writer, self.evaluator = block.writer, block.evaluator
        self.team = team = Team(block, settings.team)
        self.member, width = team.member, settings.quads * LANES
        run, self.guard = within(block.number * team.seats + team.seat, self.view.rows // width)
        self.columns = [run * width + lane for lane in range(width)]
        self.found: list[dict[int, Expr]] = [{} for _ in self.columns]

    def emit(self) -> None:
        evaluator, view, leader = self.evaluator, self.view, self.guard | below(self.member, 1)
        for column in self.columns:
            evaluator.prefetch(view.row_outputs, column, leader)
        for stage in view.stages:
            for n, partial in self._accumulate(stage).items():
                quads = (partial[i : i + LANES] for i in range(0, len(partial), LANES))
                totals = [x for quad in quads for x in self.team.combine(self.kernel.nodes[n].op, quad)]
                for found, total in zip(self.found, totals, strict=True):
                    found[n] = self.writer.let(total)
        for steps in self._sweep() if view.full_outputs else ():
            for _, column in self._each_column():
                for step, guard in steps:
                    evaluator.queue(view.full_outputs, view.position(column, step), guard)
            evaluator.flush()
        with self.writer.when(leader):
            for _, column in self._each_column():
                evaluator.queue(view.row_outputs, column, leader)
            evaluator.flush()

    def _each_column(self) -> Iterator[tuple[int, Index]]:
        for lane, column in enumerate(self.columns):
            self.evaluator.hold(self.found[lane])
            yield lane, column

    def _sweep(self) -> Iterator[list[tuple[Index, Guard]]]:
        """Yields once, inside the loop down the columns if there is one, this thread's steps of a trip."""
        team, depth = self.settings.team, self.settings.depth

        def steps(start: Index) -> list[tuple[Index, Guard]]:
            return [
                within(start + self.member + i * team, self.view.length, self.guard) for i in range(depth)
            ]

        if team * depth >= self.view.length:
            yield steps(Index())
        else:
            with self.writer.loop(ceil_div(self.view.length, team * depth)) as trip:
                yield steps(trip * team * depth)

    def _accumulate(self, stage: list[int]) -> dict[int, list[Expr]]:
        writer, math, nodes = self.writer, self.block.math, self.kernel.nodes
        totals = {n: writer.array(len(self.columns), nodes[n].type.dtype) for n in stage}
        identities = {n: math.identity(nodes[n].op, nodes[n].type.dtype) for n in stage}
        for n in stage:
            for lane in range(len(self.columns)):
                totals[n][lane] = identities[n]
        for steps in self._sweep():
            for lane, column in self._each_column():
                for n in stage:
                    terms = []
                    for step, guard in steps:
                        term = self.evaluator.value(nodes[n].args[0], self.view.position(column, step), guard)
                        whole = guard == self.guard
                        terms.append(term if whole else math.select(writer.holds(guard), term, identities[n]))
                    op = nodes[n].op
                    totals[n][lane] = math.combine(op, totals[n][lane], self.team.fold(op, terms))
        return {n: [writer.let(totals[n][lane]) for lane in range(len(self.columns))] for n in stage}


def suits(kernel: Kernel, spec: DeviceSpec) -> bool:
    """Whether the columns come in fours, and are enough to fill the device so."""
    view = Reduction(kernel)
    floats = all(kernel.nodes[n].type.dtype == "float32" for n in kernel.anchors)
    fills = view.rows * min(view.length, 32) >= spec.cores * THREADS * LANES
    return not view.inner and view.run % LANES == 0 and fills and (floats or view.length <= 16)


def default(kernel: Kernel, spec: DeviceSpec) -> ColumnReduction:
    view = Reduction(kernel)
    if view.length <= 16:
        return ColumnReduction(1, view.length)
    # Neighbouring threads read at least 64 bytes of halves.
    team = min(32, next_power_of_two(ceil_div(view.length, 16)))
    while team < 32 and view.rows * team < spec.cores * THREADS * LANES * 4 and view.length >= 8 * team:
        team *= 2
    depth = ceil_div(view.length, team)
    most = 16 if len(view.stages) > 1 else 8
    return ColumnReduction(team, ceil_div(depth, ceil_div(depth, most)))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[ColumnReduction]:
    view, usual = Reduction(kernel), default(kernel, spec)
    floats = all(kernel.nodes[n].type.dtype == "float32" for n in kernel.anchors)
    teams = [1 << n for n in range(7 if floats else 1) if usual.team <= 4 << n and 1 << n <= view.length]
    found = (
        ColumnReduction(team, min(depth, ceil_div(view.length, team)), quads)
        for team, depth, quads in itertools.product(teams, (2, 4, 8, 16), (1, 2, 4))
        if view.run % (quads * LANES) == 0 and (quads == 1 or team == 1)
    )
    return nearest_first(usual, dict.fromkeys(found))
