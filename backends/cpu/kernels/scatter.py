"""scatter_add. A task owns a block of the result and adds the updates that fall in it, in their order."""

import math
from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.index import Index, flatten, unflatten
from ...tir.views import Lines
from .axes import Axis
from .frame import Frame, element_work, task_count, task_counts

BLOCK_ELEMENTS = 2**16


@dataclass(frozen=True)
class Settings:
    """A task makes `rows` rows, of the axis that the ids pick from, by `columns` columns."""

    rows: int
    columns: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        w, e, anchor = f.w, f.e, kernel.anchors[0]
        base, ids, updates = kernel.nodes[anchor].args
        outer, height, width, count = _sizes(kernel)
        row_axis, column_axis = Axis(w, height, height, self.rows), Axis(w, width, width, self.columns)
        grid = outer, row_axis.blocks, column_axis.blocks
        slab, band, column = unflatten(f.task(math.prod(grid)), grid)
        rows, columns, wide = row_axis.block(band), column_axis.block(column), width > 1
        sums = f.matrix(row_axis.size, column_axis.room) if wide else f.matrix(1, row_axis.room).transposed

        def position(i: Index, j: Index, size: int = height) -> Index:
            return flatten((slab, i, j), (outer, size, width))

        with rows.walk(vectors=not wide) as i, columns.walk(vectors=wide) as j:
            sums[i.local, j.local] = e.value(base, position(i.index, j.index), i.guard | j.guard)
        with w.loop(count) as n:
            id, first = e.value(ids, n), w.index(rows.start)
            with w.when(tirx.And(tirx.GE(id, first), tirx.LT(id, w.index(rows.start + rows.size)))):
                row = w.variable(id - first, row_axis.size)
                with columns.walk(vectors=wide) as j:
                    sums[row, j.local] += e.value(updates, position(n, j.index, count), j.guard)
        with rows.walk(vectors=not wide) as i, columns.walk(vectors=wide) as j:
            e.hold({anchor: sums[i.local, j.local]})
            f.finish(f.outputs, position(i.index, j.index), i.guard | j.guard)


def _sizes(kernel: Kernel) -> tuple[int, int, int, int]:
    """The result is [outer, rows, columns], and the updates are [outer, ids, columns]."""
    lines, ids = Lines(kernel), kernel.nodes[kernel.anchors[0]].args[1]
    return lines.outer, lines.length, lines.inner, kernel.nodes[ids].type.size


def work(kernel: Kernel) -> float:
    outer, rows, columns, ids = _sizes(kernel)
    return outer * (rows + ids) * columns * element_work(kernel)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    outer, rows, columns, _ = _sizes(kernel)
    width = min(columns, 1024)
    cuts = ceil_div(task_count(work(kernel), spec), outer * ceil_div(columns, width))
    return Settings(min(ceil_div(rows, cuts), BLOCK_ELEMENTS // width), width)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    _, rows, columns, _ = _sizes(kernel)
    widths = [min(columns, width) for width in (64, 256, 1024, 4096)]
    found = (
        Settings(min(ceil_div(rows, cuts), BLOCK_ELEMENTS // width), width)
        for width in widths
        for cuts in task_counts(spec)
    )
    return nearest_first(default(kernel, spec), found)
