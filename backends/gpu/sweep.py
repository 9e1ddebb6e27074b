"""The template for sweeps. A thread owns one chunk of one neighbour, and a team one run of neighbours."""

import math
from dataclasses import dataclass

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.ops.sweeps import Summary
from ...ir.types import ceil_div
from ..tir.index import Index, unflatten, within
from ..tir.sweeps import Column, Sweep
from ..tir.writer import Expr
from .block import THREADS, Block


@dataclass(frozen=True)
class ChunkSweep:
    """With `prefetches`, what is the same all along the looped axis stays in registers."""

    prefetches: bool

    def blocks(self, kernel: Kernel) -> int:
        sweep = Sweep(kernel)
        return ceil_div(math.prod(sweep.grid), THREADS // sweep.cutting.width)

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(Sweep(kernel), block).emit(self.prefetches)


class _Emitter:
    def __init__(self, sweep: Sweep, block: Block) -> None:
        self.sweep, self.block, self.chunk, self.width = (
            sweep,
            block,
            sweep.cutting.chunk,
            sweep.cutting.width,
        )
        self.seat, self.member = divmod(block.thread, self.width)
        team, exists = within(block.number * (THREADS // self.width) + self.seat, math.prod(sweep.grid))
        other, chunk, run = unflatten(team, sweep.grid)
        self.team = Column(other, chunk, run, exists)
        self.own = Column(other, chunk, *within(run * self.width + self.member, sweep.neighbours, exists))
        if any(summary & Summary.NEIGHBOURS for summary in sweep.summaries.values()):
            # One more to a row spreads a column over the banks.
            self.terms = block.shared(self.chunk * (THREADS + 1), "float32")
            self.parts = block.shared(THREADS, "float32")

    def emit(self, prefetches: bool) -> None:
        sweep, w, e = self.sweep, self.block.writer, self.block.evaluator
        totals = {n: w.array(sweep.rows(n)) for n, how in sweep.summaries.items() if how & Summary.LOOPED}
        for n, total in totals.items():
            for row in range(sweep.rows(n)):
                total[row] = self.block.math.real(0)
        if prefetches:
            sweep.prefetch(e, self.own)
        with w.loop(sweep.looped, kind="rolled") as looped:
            terms = sweep.terms(e, self.own, looped)
            for n, total in totals.items():
                for row, term in enumerate(terms.pop(n)):
                    total[row] = total[row] + term
            for n, rows in terms.items():
                self._finish(n, rows, looped)
        for n, total in totals.items():
            self._finish(n, [total[row] for row in range(sweep.rows(n))], Index())

    def _finish(self, anchor: int, rows: list[Expr], looped: Index) -> None:
        sweep, e = self.sweep, self.block.evaluator
        if not sweep.summaries[anchor] & Summary.NEIGHBOURS:
            for number, value in enumerate(rows):
                sweep.finish(e, anchor, value, self.own, number, looped)
            return e.flush()
        self._share(rows)
        row, leads = within(self.member, len(rows), self.team.guard)
        with self.block.writer.when(leads):
            parts = [self.parts[self.seat * self.width + n + row] for n in range(0, self.width, self.chunk)]
            total = self.block.math.combine_all("sum", parts)
            sweep.finish(e, anchor, total, self.team._replace(guard=leads), row, looped)
            e.flush()

    def _share(self, rows: list[Expr]) -> None:
        """In each run of `chunk` threads, one sums each row. Either barrier guards the other's array."""
        block = self.block
        for number, value in enumerate(rows):
            self.terms[block.thread + number * (THREADS + 1)] = value
        block.barrier()
        run, own = divmod(block.thread, self.chunk)
        row, exists = within(own, len(rows))
        with block.writer.when(exists):
            terms = [self.terms[row * (THREADS + 1) + run * self.chunk + n] for n in range(self.chunk)]
            self.parts[block.thread] = block.math.combine_all("sum", terms)
        block.barrier()


def default(kernel: Kernel, spec: DeviceSpec) -> ChunkSweep:
    return ChunkSweep(True)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[ChunkSweep]:
    return [ChunkSweep(True), ChunkSweep(False)]
