"""Sweeps. Vectors run across the neighbours, and a strip is one chunk of one run of them."""

import math
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.ops.sweeps import Summary
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.index import Index, below, unflatten, within
from ...tir.sweeps import Column, Sweep
from ...tir.writer import Array
from .axes import Axis
from .frame import Frame, element_work, task_count, task_counts


@dataclass(frozen=True)
class Settings:
    """`strips` make a task."""

    strips: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        sweep = Sweep(kernel)
        f.work = work(sweep)
        strips = Axis(f.w, math.prod(sweep.grid), 1, self.strips)
        with strips.block(f.task(strips.blocks)).walk(vectors=False) as strip:
            other, chunk, run = unflatten(strip.index, sweep.grid)
            _Strip(sweep, f, Column(other, chunk, run, frozenset())).emit()


class _Strip:
    """A total has a vector for each row, and each index of the looped axis unless that is summed."""

    def __init__(self, sweep: Sweep, f: Frame, at: Column) -> None:
        self.sweep, self.f, self.at = sweep, f, at
        summed = (n for n, how in sweep.summaries.items() if how & (Summary.LOOPED | Summary.NEIGHBOURS))
        self.totals: dict[int, Array] = {
            n: f.w.array(self._kept(n) * sweep.rows(n), f"float32x{f.w.lanes}") for n in summed
        }
        self.across = [n for n in self.totals if sweep.summaries[n] & Summary.NEIGHBOURS]

    def _kept(self, anchor: int) -> int:
        return 1 if self.sweep.summaries[anchor] & Summary.LOOPED else self.sweep.looped

    def _clear(self, anchors: list[int]) -> None:
        for n in anchors:
            with self.f.w.loop(self._kept(n) * self.sweep.rows(n)) as cell:
                self.totals[n][cell] = self.f.w.wide(self.f.math.real(0))

    def emit(self) -> None:
        sweep, f, w, width = self.sweep, self.f, self.f.w, self.sweep.cutting.width
        self._clear(self.across)
        with w.loop(ceil_div(min(width, sweep.neighbours), w.lanes), kind="rolled") as vector:
            first = self.at.neighbour * width + vector * w.lanes
            with w.when(below(first, sweep.neighbours)):
                neighbour, guard = within(first + w.lane, sweep.neighbours)
                self._vector(self.at._replace(neighbour=neighbour, guard=guard))
        for n in self.across:
            with w.loop(sweep.rows(n)) as row, w.loop(self._kept(n)) as looped:
                total = f.math.across("sum", self.totals[n][looped * sweep.rows(n) + row])
                sweep.finish(f.e, n, total, self.at, row, looped)
                f.e.flush()

    def _vector(self, at: Column) -> None:
        sweep, w, e = self.sweep, self.f.w, self.f.e
        own = [n for n in self.totals if n not in self.across]
        self._clear(own)
        sweep.prefetch(e, at)
        with w.loop(sweep.looped, kind="rolled") as looped:
            for n, rows in sweep.terms(e, at, looped).items():
                for row, value in enumerate(map(w.wide, rows)):
                    if n in self.totals:
                        cell = (looped if self._kept(n) > 1 else Index()) * len(rows) + row
                        self.totals[n][cell] = self.totals[n][cell] + value
                    else:
                        sweep.finish(e, n, value, at, row, looped)
            e.flush()
        for n in own:
            with w.loop(sweep.rows(n)) as step:
                sweep.finish(e, n, self.totals[n][step], at, step, 0)
                e.flush()


def work(sweep: Sweep) -> float:
    return math.prod(sweep.cutting.shape) * (element_work(sweep.body) + 8)


def _for_tasks(sweep: Sweep, tasks: int) -> Settings:
    return Settings(ceil_div(math.prod(sweep.grid), tasks))


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return _for_tasks(sweep := Sweep(kernel), task_count(work(sweep), spec))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    found = dict.fromkeys(_for_tasks(Sweep(kernel), tasks) for tasks in task_counts(spec))
    return nearest_first(default(kernel, spec), found)
