"""The epilogue of a product that also reduces its result down the columns, as batch norm's statistics do.

A tile holds whole runs of rows. A team of threads shares four columns of one run, and goes through them once
for each stage of the reductions.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from ...ir.kernel import Kernel
from ..tir.contraction import Contraction
from ..tir.index import Guard, Index, below, flatten, unflatten, within
from ..tir.views import Reduction
from ..tir.writer import Expr
from .block import Block
from .columns import LANES, Team

# Yields once for each batch of a thread's rows: each row's number in its run, and its four products.
Sweep = Callable[[], Iterator[Sequence[tuple[Index, Sequence[Expr]]]]]


def summed_rows(kernel: Kernel) -> int:
    """The rows that are reduced together, which no tile may cut. 1 for a product without reductions."""
    return kernel.swept.shape[1] if kernel.reductions else 1


class TileSums:
    def __init__(self, kernel: Kernel, block: Block, team: Team) -> None:
        self.kernel, self.view, self.team = kernel, Reduction(kernel), team
        self.writer, self.math, self.evaluator = block.writer, block.math, block.evaluator

    def finish(self, run: Index, column: Index, guard: Guard, sweep: Sweep) -> None:
        """For the four columns from `column` on. Every thread of the block must come here."""
        view, evaluator, nodes = self.view, self.evaluator, self.kernel.nodes
        found: list[dict[int, Expr]] = [{} for _ in range(LANES)]

        def elements(stored: Sequence[int]) -> Iterator[tuple[int, Index]]:
            """One sweep, which stores these outputs as it goes."""
            for rows in sweep():
                for row, products in rows:
                    for lane, product in enumerate(products):
                        position = flatten((run, row, column + lane), self.kernel.swept.shape)
                        evaluator.hold({self.kernel.anchors[0]: product, **found[lane]})
                        yield lane, position
                        evaluator.queue(stored, position, guard)
                evaluator.flush()

        # An output may take an input's memory, so nothing is stored until the last sweep.
        waits = any(self._sources(output).intersection(view.stages[-1]) for output in view.full_outputs)
        for stage in view.stages:
            totals = {n: self.writer.array(LANES) for n in stage}
            for n in stage:
                for lane in range(LANES):
                    totals[n][lane] = self.math.identity(nodes[n].op, "float32")
            stores = stage is view.stages[-1] and not waits
            for lane, position in elements(view.full_outputs if stores else ()):
                for n in stage:
                    term = evaluator.value(nodes[n].args[0], position, guard)
                    totals[n][lane] = self.math.combine(nodes[n].op, totals[n][lane], term)
            for n in stage:
                partial = [self.writer.let(totals[n][lane]) for lane in range(LANES)]
                for own, total in zip(found, self.team.combine(nodes[n].op, partial), strict=True):
                    own[n] = total
        if waits:
            list(elements(view.full_outputs))
        leader, width = guard | below(self.team.member, 1), self.kernel.swept.shape[2]
        with self.writer.when(leader):
            for lane, own in enumerate(found):
                evaluator.hold(own)
                evaluator.queue(view.row_outputs, run * width + column + lane, leader)
            evaluator.flush()

    def _sources(self, output: int) -> frozenset[int]:
        return self.kernel.sources[self.kernel.outputs[output]]


def _teams(kernel: Kernel, tile: tuple[int, int]) -> tuple[int, int]:
    """The runs of rows in a tile, and the quads of columns. Each pair has a team."""
    return tile[0] // summed_rows(kernel), tile[1] // LANES


def can_sum_stored(kernel: Kernel, tile: tuple[int, int], threads: int) -> bool:
    """Whether the kernel has no reductions, or `sum_stored` can make them for such a tile."""
    whole = tile[0] % summed_rows(kernel) == 0
    return not kernel.reductions or (whole and threads % math.prod(_teams(kernel, tile)) == 0)


def sum_stored(
    view: Contraction,
    block: Block,
    threads: int,
    tile: tuple[int, int],
    corner: Sequence[Index],
    read: Callable[[Index, Index], Sequence[Expr]],
    together: Callable[[int], int],
) -> None:
    """The epilogue of a tile whose products lie in shared memory, as tensor cores leave them.

    `read(row, quad)` gives four of them, and `together(rows)` how many of a thread's rows to take at once.
    """
    kernel = view.kernel
    teams, length = _teams(kernel, tile), summed_rows(kernel)
    team = Team(block, threads // math.prod(teams), block.shared(Team.CELLS, "float32x4"))
    run, quad = unflatten(team.seat, teams)
    count = together(length // team.size)

    def sweep() -> Iterator[list[tuple[Index, Sequence[Expr]]]]:
        with block.writer.loop(length // team.size // count) as trip:
            own = ((trip * count + i) * team.size + team.member for i in range(count))
            yield [(row, read(run * length + row, quad)) for row in own]

    down, guard = within(corner[0] // length + run, view.m // length)
    across, guard = within(corner[1] // LANES + quad, view.n // LANES, guard)
    TileSums(kernel, block, team).finish(down, across * LANES, guard, sweep)
