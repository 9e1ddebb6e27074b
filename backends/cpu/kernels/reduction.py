"""Reductions, alone or in chains. Vectors run along each row or across rows, whichever is cheaper."""

from collections.abc import Callable
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.index import Guard, Index
from ...tir.views import Reduction
from ...tir.writer import Expr
from .axes import Axis, Place, anywhere
from .frame import Frame, element_work, run_for, task_count, task_counts

ACROSS_LANES_COST = 16


@dataclass(frozen=True)
class Settings:
    """`rows` make a task. A float32 sum takes `steps` terms, and is then added to one in float64."""

    rows: int
    steps: int = 32

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        w, view = f.w, Reduction(kernel)
        along, row_run, step_run = _layout(f, view)
        spans = kernel.skips.rows
        row_run = 1 if along and self.rows < w.lanes else run_for(spans, view.rows, row_run)
        rows = Axis(w, view.rows, row_run, self.rows, needed=f.needed(spans, view.rows))
        steps = Axis(w, view.length, step_run, self.steps * (w.lanes if along else 1))
        block = rows.block(f.task(rows.blocks))

        def store(row: Place, put: Callable[[list[int], Index, Guard], None]) -> None:
            with w.loop(steps.blocks) as number, steps.block(number).walk(vectors=along) as step:
                put(view.full_outputs, view.position(row.index, step.index), row.guard | step.guard)
            put(view.row_outputs, row.index, row.guard)

        with block.walk(vectors=not along) as row:
            for stage in view.stages:
                f.e.hold(_reduce(f, view, stage, row, steps, along))
            store(row, f.finish)
        if spans:
            with block.walk(vectors=not along, tails=True) as row:
                store(row, f.blank)


def work(kernel: Kernel) -> float:
    return kernel.domain.size * (element_work(kernel) + 2 * len(kernel.anchors))


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return Settings(ceil_div(Reduction(kernel).rows, task_count(work(kernel), spec)))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    view = Reduction(kernel)
    lengths = [steps for steps in (16, 32, 64, 128) if steps == 32 or max(steps / 2, 32) < view.length]
    found = (Settings(ceil_div(view.rows, tasks), steps) for tasks in task_counts(spec) for steps in lengths)
    return nearest_first(default(kernel, spec), found)


def _layout(f: Frame, view: Reduction) -> tuple[bool, int, int]:
    """Whether vectors run along the rows, and the runs of the rows and of their elements."""

    def element(row: Index, step: Index, guard: Guard) -> None:
        position = view.position(row, step)
        f.e.hold({n: f.math.literal(1, f.kernel.nodes[n].type.dtype) for n in f.kernel.anchors})
        for n in f.kernel.anchors:
            f.e.value(f.kernel.nodes[n].args[0], position, guard)
        f.finish(view.full_outputs, position, guard)

    along = f.best_run(view.length, lambda step, guard: element(anywhere(view.rows), step, guard))
    across = f.best_run(view.rows, lambda row, guard: element(row, anywhere(view.length), guard))
    if along.cost + ACROSS_LANES_COST * len(f.kernel.anchors) / view.length < across.cost:
        return True, view.rows, along.run
    return False, across.run, view.length


def _reduce(
    f: Frame, view: Reduction, stage: list[int], row: Place, steps: Axis, along: bool
) -> dict[int, Expr]:
    w, m = f.w, f.math
    nodes = {n: f.kernel.nodes[n] for n in stage}
    starts = {n: w.wide(m.identity(node.op, node.type.dtype)) for n, node in nodes.items()}
    dtypes = {
        n: "float64"
        if steps.blocks > 1 and (node.op, node.type.dtype) == ("sum", "float32")
        else node.type.dtype
        for n, node in nodes.items()
    }
    totals = {n: w.array(1, f"{dtypes[n]}x{w.lanes}") for n in stage}
    partials = {n: w.array(1, f"{node.type.dtype}x{w.lanes}") for n, node in nodes.items()}
    for n in stage:
        totals[n][0] = m.cast(starts[n], dtypes[n])
    with w.loop(steps.blocks) as number:
        for n in stage:
            partials[n][0] = starts[n]
        with steps.block(number).walk(vectors=along) as step:
            for n, node in nodes.items():
                term = f.e.value(node.args[0], view.position(row.index, step.index), row.guard | step.guard)
                if step.guard:
                    term = m.select(w.holds(step.guard), term, starts[n])
                partials[n][0] = m.combine(node.op, partials[n][0], term)
        for n, node in nodes.items():
            totals[n][0] = m.combine(node.op, totals[n][0], m.cast(partials[n][0], dtypes[n]))
    return {
        n: m.cast(m.across(node.op, totals[n][0]) if along else totals[n][0], node.type.dtype)
        for n, node in nodes.items()
    }
