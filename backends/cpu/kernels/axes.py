"""Cutting an axis into blocks, and walking a block one element or one vector at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from ....ir.types import Shape, ceil_div
from ...tir.index import ALWAYS, Guard, Index, within
from .lanes import LaneWriter

LOOP_COST = 3

# From the first of some neighbours and their count, how many of them are needed.
Needed = Callable[[Index, Index], Index]


@dataclass(frozen=True)
class Place:
    """`local` counts from the block's start, and `index` from the axis's. The guard is for `index`."""

    local: Index
    index: Index
    guard: Guard


class Axis:
    """`extent` elements, as runs of `run`. No vector crosses from one run into the next.

    A run is a stretch that memory is contiguous in, such as a row of an image. A block is some whole runs or
    a piece of one: about `block` elements, at most `size`, and a multiple of `unit` where it is free to be.
    With `apart`, each run starts a new vector among a block's local places.
    With `needed`, a walk leaves out each run's tail, and so does the size of a block that has one run.
    """

    def __init__(
        self,
        w: LaneWriter,
        extent: int,
        run: int,
        block: int,
        unit: int = 1,
        apart: bool = False,
        needed: Needed | None = None,
    ) -> None:
        self.w, self.run, self.runs, self.needed = w, run, extent // run, needed
        unit = math.lcm(unit, w.lanes)
        self.pieces = ceil_div(run, max(block // unit, 1) * unit)
        self.piece = min(ceil_div(run, self.pieces * unit) * unit, run)
        self.pieces = ceil_div(run, self.piece)
        self.group = ceil_div(self.runs, ceil_div(self.runs, max(block // run, 1)))
        self.blocks = ceil_div(self.runs, self.group) * self.pieces
        self.size = self.group * self.piece
        self.pitch = self.piece + (-self.piece % w.lanes if apart else 0)
        # A run's last vector spills into the next run's place, which is written later, or past the end.
        self.room = self.group * self.pitch + -self.pitch % w.lanes

    def block(self, number: Index) -> "Block":
        return Block(self, number)


class Block:
    def __init__(self, axis: Axis, number: Index) -> None:
        self.axis, w = axis, axis.w
        group, piece = divmod(w.narrowed(number, axis.blocks), axis.pieces)
        self._first, self._offset = group * axis.group, piece * axis.piece
        self._runs = w.least(axis.runs - self._first, axis.group)
        self._width = w.least(axis.run - self._offset, axis.piece)
        self.start = self._first * axis.run + self._offset
        self.size = self._runs * axis.run if axis.pieces == 1 else self._width
        if axis.needed and axis.group == 1:
            self.size = axis.needed(self.start, self._width)

    @property
    def ends(self) -> tuple[Index, Index]:
        """Its first element and its last."""
        w, extent = self.axis.w, self.axis.runs * self.axis.run
        return w.narrowed(self.start, extent), w.narrowed(self.start + self.size - 1, extent)

    @contextmanager
    def walk(self, vectors: bool, tails: bool = False) -> Iterator[Place]:
        """With `tails`, just what another walk leaves out."""
        axis, w = self.axis, self.axis.w
        unit, lane = (w.lanes, w.lane) if vectors else (1, Index())
        with w.loop(self._runs) as run:
            base = w.narrowed(self._first + run, axis.runs) * axis.run
            width = self._width
            if axis.needed:
                width = self.size if axis.group == 1 else axis.needed(base + self._offset, width)
            steps, every = ((each + unit - 1) // unit for each in (width, self._width))
            with w.loop(every, start=steps) if tails else w.loop(steps) as step:
                along = w.narrowed(self._offset // unit + step, ceil_div(axis.run, unit))
                index, guard = within(along * unit + lane, axis.run)
                yield Place(run * axis.pitch + step * unit + lane, base + index, guard)

    @contextmanager
    def walk_across(self) -> Iterator[Place]:
        """One element at a time, with the runs as the inner loop."""
        axis, w = self.axis, self.axis.w
        with w.loop(self._width) as step, w.loop(self._runs) as run:
            index = w.narrowed(self._first + run, axis.runs) * axis.run + w.narrowed(
                self._offset + step, axis.run
            )
            yield Place(run * axis.pitch + step, index, ALWAYS)


class Choice(NamedTuple):
    """`cost` is for each element."""

    cost: float
    run: int


def anywhere(extent: int) -> Index:
    """An index for trials."""
    return Index.variable(tirx.Var("anywhere", "int32"), extent)


def best_run(
    w: LaneWriter, shapes: Iterable[Shape], extent: int, body: Callable[[Index, Guard], object]
) -> Choice:
    """The run for which `body`, given vectors along an axis, is cheapest. It is a stretch of a shape."""

    def share(run: int) -> float:
        return ceil_div(run, w.lanes) / run

    def trial(run: int) -> tuple[float, bool]:
        index, guard = within(anywhere(ceil_div(run, w.lanes)) * w.lanes + w.lane, run, ALWAYS)
        cost, regular = w.trial(lambda: body(anywhere(extent // run) * run + index, guard))
        return (cost + LOOP_COST) * share(run), regular

    cost, regular = trial(extent)
    best = Choice(cost, extent)
    if regular:
        return best
    stretches = {math.prod(s[i:j]) for s in shapes for j in range(len(s) + 1) for i in range(j)}
    # Runs of whole vectors are no different from one long run.
    runs = (run for run in stretches if 1 < run < extent and extent % run == 0 and run % w.lanes)
    for run in sorted(runs, key=lambda run: (share(run), -run)):
        if LOOP_COST * share(run) < best.cost:
            cost, regular = trial(run)
            best = min(best, Choice(cost, run))
            if regular:
                break
    return best
