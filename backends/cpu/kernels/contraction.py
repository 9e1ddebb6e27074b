"""Matmul and the convolutions.

A task evaluates blocks of both operands into scratch memory, which is where prologues run and images are
unfolded. The shared routine multiplies them, and the epilogue takes each strip while it is still in cache.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel, Span
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.contraction import Contraction, Reader
from ...tir.index import ALWAYS, Index, at_least, below, unflatten
from ..host import INSTRUCTION_SETS
from .axes import Axis, Block, anywhere
from .frame import Frame, run_for, task_count
from .products import epilogue, epilogue_run, stored, view_of
from .routines import Matrix, multiply, panel_vectors, transpose

# A multiple of every vector's width and of every register tile's height.
STRIP = 48
DEPTH = 128
# Vectors of terms, below which adding up their lanes takes longer than it saves.
LEAST_DOT = 4
TRANSPOSE_COST = 5
# Up to so many columns the left operand is used too few times to be worth copying, and likewise the right.
IN_PLACE_COLUMNS = 512
IN_PLACE_ROWS = 96


@dataclass(frozen=True)
class Settings:
    """A task makes `strips` strips of `columns` columns, summing `depth` terms at a time.

    `turned` says, for each operand, to run its vectors the way that the estimate finds dearer.
    """

    strips: int
    columns: int
    depth: int
    turned: tuple[bool, bool] = (False, False)

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        w, view = f.w, view_of(kernel)
        finish = epilogue(f, view)
        a_along_k, a_run = _layout(f, view, view.a, view.m, 0, TRANSPOSE_COST / w.lanes / 2, self.turned[0])
        b_along_k, b_run = _layout(f, view, view.b, view.n, TRANSPOSE_COST / w.lanes, 0, self.turned[1])
        n_run = view.n if b_along_k else b_run
        if n_run == view.n:
            n_run = epilogue_run(f, view, finish)
        k_run = b_run if b_along_k and b_run < view.k else a_run if a_along_k else view.k
        # Cutting a filter's axis at its channels lets `fill` work out each tap's place once for all of them.
        window = math.prod(getattr(view, "taps", ())[1:])
        if window > 1 and kernel.name == "conv2d_weight_grad":
            n_run = window if b_along_k else n_run
        elif window > 1 and not b_along_k:
            k_run = window

        stored_a = stored(f, view, 0) if a_along_k and view.n <= IN_PLACE_COLUMNS else None
        # The routine reads whole vectors of b, which must not pass the end of its buffer.
        few_rows = view.m <= IN_PLACE_ROWS and view.n % w.lanes == 0
        stored_b = stored(f, view, 1) if few_rows and not b_along_k and n_run == view.n else None
        m_axis = _skipping_axis(f, kernel.skips.rows, view.m, view.m if a_along_k else a_run, STRIP, STRIP)
        n_axis = Axis(w, view.n, n_run, self.columns, panel_vectors(w.isa) * w.lanes)
        k_axis = _skipping_axis(f, kernel.skips.terms, view.k, k_run, self.depth)
        strips = min(ceil_div(self.strips * STRIP, m_axis.size), m_axis.blocks)
        grid = view.batch, ceil_div(m_axis.blocks, strips), n_axis.blocks
        batch, band, column = unflatten(f.task(grid[0] * grid[1] * grid[2]), grid)
        # The terms and rows of a block are one matrix, so only a block of one run can lose its tail.
        if m_axis.group == 1:
            m_axis.needed = f.needed(kernel.skips.rows, view.batch * view.m, batch * view.m)
        if k_axis.group == 1:
            k_axis.needed = f.needed(kernel.skips.terms, view.k)

        a = f.matrix(m_axis.size, k_axis.room) if a_along_k else f.matrix(k_axis.size, m_axis.room).transposed
        b = f.matrix(k_axis.size, n_axis.room)
        # With one block of k, a strip is finished before the next begins.
        kept = m_axis.size if k_axis.blocks > 1 else 0
        sums = f.matrix(m_axis.size + kept * (strips - 1), n_axis.room)
        read_a, read_b = (functools.partial(read, f.e, batch) for read in (view.a, view.b))

        columns = n_axis.block(column)
        # The same columns must be left over however the work is cut, or results would depend on the threads.
        one_end = n_axis.runs == 1 or (n_axis.blocks == 1 and view.n <= panel_vectors(w.isa) * w.lanes)
        by_dots = (
            one_end and a_along_k and 0 < view.n % w.lanes <= w.lanes // 8 and view.k >= LEAST_DOT * w.lanes
        )
        whole = columns.size // w.lanes * w.lanes if by_dots else columns.size
        with w.loop(k_axis.blocks) as step:
            terms = k_axis.block(step)
            if stored_b:
                b = stored_b._replace(start=stored_b.at(batch * view.k + terms.start, columns.start))
            elif b_along_k:
                staged = f.matrix(n_axis.size, k_axis.room)
                f.fill(staged, columns, terms, read_b)
                transpose(b, staged, columns.size, terms.size)
            else:
                f.fill(b, terms, columns, lambda k, n, guard: read_b(n, k, guard))
            with w.loop(w.least(m_axis.blocks - band * strips, strips)) as strip:
                rows = m_axis.block(band * strips + strip)
                if stored_a:
                    a = stored_a._replace(start=stored_a.at(batch * view.m + rows.start, terms.start))
                elif a_along_k:
                    f.fill(a, rows, terms, read_a)
                else:
                    f.fill(a.transposed, terms, rows, lambda k, m, guard: read_a(m, k, guard))
                c = sums._replace(start=sums.at(strip * kept, 0))
                # The first block sets the sums, even if it has no terms.
                with w.when(at_least(terms.size * k_axis.blocks, step) if k_axis.needed else ALWAYS):
                    multiply(c, a, b, rows.size, whole, terms.size, add=step)
                if by_dots:
                    with w.loop(columns.size, start=whole) as j:
                        _one_column(f, c, a, b, j, rows, terms, step)
                last = at_least(step, k_axis.blocks - 1)
                with w.when(last), rows.walk(vectors=False) as m, columns.walk(vectors=True) as n:
                    finish(batch, m.index, n.index, n.guard, c[m.local, n.local])
                if m_axis.needed:
                    with w.when(last), rows.walk(False, tails=True) as m, columns.walk(vectors=True) as n:
                        f.blank(f.outputs, view.position(batch, m.index, n.index), n.guard)


def _skipping_axis(f: Frame, spans: Sequence[Span], extent: int, run: int, block: int, unit: int = 1) -> Axis:
    period = run_for(spans, extent, run)
    return Axis(f.w, extent, period, block if period == run else min(block, 2 * period - 1), unit)


def work(kernel: Kernel) -> float:
    view = view_of(kernel)
    return view.batch * (view.m * view.n * (view.k / 2 + 8) + 6 * view.k * (view.m + view.n))


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    view, isa = view_of(kernel), INSTRUCTION_SETS[spec.arch]
    panel = panel_vectors(isa) * isa.lanes
    wanted = ceil_div(min(task_count(work(kernel) / 4, spec), 2 * spec.cores), view.batch)
    all_strips, all_panels = ceil_div(view.m, STRIP), ceil_div(view.n, panel)
    down, across = ceil_div(all_strips, 8), ceil_div(view.n, 256)
    # Cut the longer side: each cut makes the other operand be evaluated once more.
    while down * across < wanted and (down < all_strips or across < all_panels):
        if across == all_panels or (down < all_strips and view.m / down > view.n / across):
            down += 1
        else:
            across += 1
    # A short second block of terms would cost another pass over all the sums.
    depth = 2 * DEPTH if view.k <= 3 * DEPTH // 2 else DEPTH
    return Settings(ceil_div(all_strips, down), ceil_div(all_panels, across) * panel, depth)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    view, isa = view_of(kernel), INSTRUCTION_SETS[spec.arch]
    panel = panel_vectors(isa) * isa.lanes

    def even(limits: tuple[int, ...], extent: int, unit: int) -> list[int]:
        """For each limit, the count of units that cuts the extent into equal blocks within it."""
        units = ceil_div(extent, unit)
        return sorted({ceil_div(units, ceil_div(units, max(limit // unit, 1))) for limit in limits})

    strips = even((48, 96, 144, 192, 288, 384, 576, 768, 1536), view.m, STRIP)
    widths = [panel * n for n in even((16, 32, 64, 96, 128, 192, 256, 384, 512, 1024), view.n, panel)]
    depths = [16 * n for n in even((32, 48, 64, 96, 128, 192, 256, 384, 512, 1024), view.k, 16)]
    turns = itertools.product((False, True), repeat=2)
    found = itertools.starmap(Settings, itertools.product(strips, widths, depths, turns))
    return nearest_first(default(kernel, spec), found)


def _one_column(
    f: Frame, c: Matrix, a: Matrix, b: Matrix, j: Index, rows: Block, terms: Block, add: Index
) -> None:
    """With vectors along the terms, for the few columns that would leave most of a last vector idle."""
    w, m = f.w, f.math
    column, total = f.matrix(1, terms.axis.room), w.array(1, f"float32x{w.lanes}")
    with w.loop(terms.size) as k:
        column[0, k] = b[k, j]
    with w.loop(rows.size) as i:
        total[0] = w.wide(m.real(0))
        with w.loop((terms.size + w.lanes - 1) // w.lanes) as step:
            k = step * w.lanes + w.lane
            inside = below(k, terms.size)
            left = a.scratch.load(a.at(i, k), inside)
            total[0] = m.fma(left, column.scratch.load(column.at(0, k), inside), total[0])
        c[i, j] = m.across("sum", total[0]) + m.select(w.holds(at_least(add, 1)), c[i, j], m.real(0))


def _layout(
    f: Frame,
    view: Contraction,
    read: Reader,
    extent: int,
    along_extra: float,
    across_extra: float,
    turned: bool,
) -> tuple[bool, int]:
    """Whether to evaluate an operand with vectors along k, and in what runs."""
    batch = anywhere(view.batch)
    along = f.best_run(view.k, lambda k, guard: read(f.e, batch, anywhere(extent), k, guard))
    across = f.best_run(extent, lambda i, guard: read(f.e, batch, i, anywhere(view.k), guard))
    along_k = (along.cost + along_extra < across.cost + across_extra) != turned
    return along_k, along.run if along_k else across.run
