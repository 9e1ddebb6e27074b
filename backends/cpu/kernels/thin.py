"""Contractions with only a few rows: a matrix times a vector, and depthwise convolutions.

Each element of the large operand is used so few times that copying it would cost more than the arithmetic.
So it goes from memory straight into the sums, and only the small operand is evaluated into scratch memory.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...settings import nearest_first
from ...tir.contraction import Contraction
from ...tir.index import Guard, Index, unflatten, within
from ...tir.writer import Expr
from .axes import Axis, Block, anywhere
from .frame import Frame, task_count, task_counts
from .products import epilogue, epilogue_run, view_of
from .routines import Matrix

MOST_ROWS = 4
# With vectors along the columns, terms join one running sum, which a much longer one would make inexact.
MOST_RUNNING_TERMS = 2**14
# A block of the sums, or of the small operand, stays in the first-level cache.
BLOCK = 2048

Read = Callable[[Index, Index, Guard], Expr]


@dataclass(frozen=True)
class Settings:
    """A task makes `columns` columns of `batches` products."""

    columns: int
    batches: int

    def emit(self, kernel: Kernel, f: Frame) -> None:
        f.work = work(kernel)
        w, view = f.w, view_of(kernel)
        finish, along_k = epilogue(f, view), _sums_along_k(view)
        somewhere = anywhere(view.batch)
        if along_k:
            together = _unrolled(view, view.n, 4)
            k_run = f.best_run(
                view.k, lambda k, guard: view.b(f.e, somewhere, anywhere(view.n), k, guard)
            ).run
            n_axis = Axis(w, view.n, view.n, self.columns, together)
            k_axis = Axis(w, view.k, k_run, BLOCK, apart=True)
        else:
            together = _unrolled(view, view.k, 8)
            n_run = f.best_run(
                view.n, lambda n, guard: view.b(f.e, somewhere, n, anywhere(view.k), guard)
            ).run
            if n_run == view.n:
                n_run = epilogue_run(f, view, finish)
            n_axis = Axis(w, view.n, n_run, self.columns, apart=True)
            k_axis = Axis(w, view.k, view.k, view.k + w.lanes)

        grid = ceil_div(view.batch, self.batches), n_axis.blocks
        band, column = unflatten(f.task(math.prod(grid)), grid)
        a, sums = f.matrix(view.m, k_axis.room + together), f.matrix(view.m, n_axis.room + together)
        rows, columns = Axis(w, view.m, view.m, view.m).block(Index()), n_axis.block(column)
        with w.loop(w.least(view.batch - band * self.batches, self.batches)) as number:
            batch = w.narrowed(band * self.batches + number, view.batch)
            read_a, read_b = (functools.partial(read, f.e, batch) for read in (view.a, view.b))
            with rows.walk(vectors=False) as m, w.loop(ceil_div(n_axis.room, w.lanes)) as n:
                sums[m.local, n * w.lanes + w.lane] = f.math.real(0)
            with w.loop(k_axis.blocks) as step:
                terms = k_axis.block(step)
                with rows.walk(vectors=False) as m, terms.walk(vectors=True) as k:
                    a[m.local, k.local] = read_a(m.index, k.index, k.guard)
                (_add_dots if along_k else _add_rows)(f, view, sums, a, read_b, columns, terms, together)
            with rows.walk(vectors=False) as m, columns.walk(vectors=True) as place:
                finish(batch, m.index, place.index, place.guard, sums[m.local, place.local])


def _sums_along_k(view: Contraction) -> bool:
    """Whether vectors run along the terms of a sum, and not along the result's columns."""
    if view.kernel.name == "matmul":
        return view.runs_along_k(view.b, view.n)
    return view.kernel.name == "conv2d_weight_grad"


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    view = view_of(kernel)
    return view.m <= MOST_ROWS and (view.k <= MOST_RUNNING_TERMS or _sums_along_k(view))


def work(kernel: Kernel) -> float:
    view = view_of(kernel)
    return view.batch * view.n * (view.k * (view.m + 3) + 8 * view.m)


def _for_tasks(view: Contraction, tasks: int, block: int) -> Settings:
    across = max(ceil_div(tasks, view.batch), ceil_div(view.n * view.m, block))
    return Settings(ceil_div(view.n, across), max(view.batch * across // tasks, 1) if across == 1 else 1)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return _for_tasks(view_of(kernel), min(task_count(work(kernel), spec), 2 * spec.cores), 2 * BLOCK)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    options = itertools.product(task_counts(spec), (BLOCK // 4, BLOCK, 2 * BLOCK, 8 * BLOCK))
    found = dict.fromkeys(_for_tasks(view_of(kernel), tasks, block) for tasks, block in options)
    return nearest_first(default(kernel, spec), found)


def _unrolled(view: Contraction, extent: int, most: int) -> int:
    """How many neighbours along an axis to write out. Whole rows of a filter fix the place of each tap."""
    window = getattr(view, "taps", (1, 1, 1))[1:]
    rows = (count for count in (math.prod(window), window[1]) if 1 < count <= 9)
    return next(rows, min(extent, most))


def _add_rows(
    f: Frame, view: Contraction, sums: Matrix, a: Matrix, b: Read, columns: Block, _: Block, together: int
) -> None:
    """Adds multiples of a few rows of b at a time, so that b is read in the order of memory."""
    w, m = f.w, f.math

    def add(first: Index, count: int) -> None:
        with columns.walk(vectors=True) as n:
            totals = [w.wide(m.real(0))] * view.m
            for k in (first + offset for offset in range(count)):
                row = w.wide(b(n.index, k, n.guard))
                totals = [w.let(m.fma(w.wide(a[i, k]), row, total)) for i, total in enumerate(totals)]
            for i, total in enumerate(totals):
                sums[i, n.local] = sums[i, n.local] + total

    whole, rest = divmod(view.k, together)
    with w.loop(whole) as step:
        add(step * together, together)
    if rest:
        add(Index.of(whole * together), rest)


def _add_dots(
    f: Frame, view: Contraction, sums: Matrix, a: Matrix, b: Read, columns: Block, terms: Block, together: int
) -> None:
    """Adds the inner products of each row of a with a few columns of b at a time."""
    w, m = f.w, f.math
    totals = {(i, j): w.array(1, f"float32x{w.lanes}") for i in range(view.m) for j in range(together)}
    with w.loop((columns.size + together - 1) // together) as step:
        first = w.narrowed(columns.start // together + step, ceil_div(view.n, together)) * together
        for total in totals.values():
            total[0] = w.wide(m.real(0))
        with terms.walk(vectors=True) as k:
            rows = [a[i, k.local] for i in range(view.m)]
            for j in range(together):
                n, guard = within(first + j, view.n, k.guard)
                column = w.wide(b(n, k.index, guard))
                for i, row in enumerate(rows):
                    totals[i, j][0] = m.fma(row, column, totals[i, j][0])
        for (i, j), total in totals.items():
            sums[i, step * together + j] = sums[i, step * together + j] + m.across("sum", total[0])
