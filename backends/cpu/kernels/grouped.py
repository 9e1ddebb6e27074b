"""Products of groups of rows. As in a matmul, but a task's rows or terms end where its group does."""

import functools
import itertools
from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.ops.grouped import GROUPED
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.grouped import GroupedMatmul, GroupedWeightGradient
from ...tir.index import Guard, Index, at_least, unflatten
from ...tir.writer import Expr, integer
from .axes import Axis, Needed
from .contraction import DEPTH, STRIP
from .frame import Frame
from .routines import multiply, panel_vectors, transpose


@dataclass(frozen=True)
class Settings:
    """A task makes up to `strips` strips of `columns` columns, summing `depth` terms at a time."""

    strips: int
    columns: int
    depth: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        w, height = f.w, self.strips * STRIP
        is_matmul = kernel.name == "grouped_matmul"
        view = GroupedMatmul(kernel, height) if is_matmul else GroupedWeightGradient(kernel)
        f.work = view.rows * view.shapes[0][1] * view.n / 2 + 8 * kernel.domain.size
        a_along_k, b_along_k = view.runs_along_k(view.a, view.m), view.runs_along_k(view.b, view.n)
        m_axis, k_axis = Axis(w, view.m, view.m, STRIP, STRIP), Axis(w, view.k, view.k, self.depth)
        n_axis = Axis(w, view.n, view.n, self.columns, panel_vectors(w.isa) * w.lanes)
        strips = min(self.strips, m_axis.blocks)
        grid = view.batch, ceil_div(m_axis.blocks, strips), n_axis.blocks
        batch, band, column = unflatten(f.task(grid[0] * grid[1] * grid[2]), grid)
        view.enter(f.e, batch)
        if isinstance(view, GroupedMatmul):
            all_rows, all_terms = view.count, view.terms(w, view.k)
            m_axis.needed = _up_to(f, all_rows)
        else:
            all_rows, all_terms = Index.of(view.m), view.count
        k_axis.needed = _up_to(f, all_terms)
        # The first block sets the sums, even if it has no terms.
        steps = w.variable(tirx.Max(w.index(_blocks(all_terms, k_axis)), integer(1)), k_axis.blocks, 1)

        a = f.matrix(m_axis.size, k_axis.room) if a_along_k else f.matrix(k_axis.size, m_axis.room).transposed
        b, sums = f.matrix(k_axis.size, n_axis.room), f.matrix(m_axis.size * strips, n_axis.room)
        read_a, read_b = (functools.partial(read, f.e, batch) for read in (view.a, view.b))

        def finish(m: Index, n: Index, guard: Guard, total: Expr) -> None:
            f.e.hold({view.anchor: total})
            f.finish(f.outputs, *view.place(batch, m, n, guard))

        columns = n_axis.block(column)
        with w.loop(steps) as step:
            terms = k_axis.block(step)
            if b_along_k:
                staged = f.matrix(n_axis.size, k_axis.room)
                f.fill(staged, columns, terms, read_b)
                transpose(b, staged, columns.size, terms.size)
            else:
                f.fill(b, terms, columns, lambda k, n, guard: read_b(n, k, guard))
            with w.loop(w.least(_blocks(all_rows, m_axis) - band * strips, strips)) as strip:
                rows = m_axis.block(band * strips + strip)
                if a_along_k:
                    f.fill(a, rows, terms, read_a)
                else:
                    f.fill(a.transposed, terms, rows, lambda k, m, guard: read_a(m, k, guard))
                c = sums._replace(start=sums.at(strip * m_axis.size, 0))
                multiply(c, a, b, rows.size, columns.size, terms.size, add=step)
                last = at_least(step + 1, steps)
                with w.when(last), rows.walk(vectors=False) as m, columns.walk(vectors=True) as n:
                    finish(m.index, n.index, n.guard, c[m.local, n.local])


def _blocks(count: Index, axis: Axis) -> Index:
    return (count + axis.piece - 1) // axis.piece


def _up_to(f: Frame, end: Index) -> Needed:
    def needed(start: Index, count: Index) -> Index:
        left = tirx.Max(f.w.index(end - start), integer(0))
        return f.w.variable(tirx.Min(left, f.w.index(count)), count.hi + 1)

    return needed


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return kernel.name in GROUPED


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return Settings(8, 256, DEPTH)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    found = itertools.product((1, 2, 4, 8, 16), (64, 128, 256, 512), (64, DEPTH, 256))
    return nearest_first(default(kernel, spec), itertools.starmap(Settings, found))
