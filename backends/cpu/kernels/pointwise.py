"""Kernels with no anchor."""

from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...settings import nearest_first
from .axes import Axis
from .frame import Frame, element_work, run_for, task_count, task_counts


@dataclass(frozen=True)
class Settings:
    """`block` elements make a task."""

    block: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        size = kernel.domain.size
        run = f.best_run(size, lambda index, guard: f.finish(f.outputs, index, guard)).run
        spans = kernel.skips.rows
        axis = Axis(f.w, size, run_for(spans, size, run), self.block, needed=f.needed(spans, size))
        block = axis.block(f.task(axis.blocks))
        with block.walk(vectors=True) as place:
            f.finish(f.outputs, place.index, place.guard)
        if spans:
            with block.walk(vectors=True, tails=True) as place:
                f.blank(f.outputs, place.index, place.guard)


def work(kernel: Kernel) -> float:
    return kernel.domain.size * element_work(kernel)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return Settings(ceil_div(kernel.domain.size, task_count(work(kernel), spec)))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    found = (Settings(ceil_div(kernel.domain.size, tasks)) for tasks in task_counts(spec))
    return nearest_first(default(kernel, spec), found)
