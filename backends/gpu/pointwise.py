"""The template for kernels with no anchor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from ..settings import nearest_first
from ..tir.index import Guard, Index, within
from .block import THREADS, Block


@dataclass(frozen=True)
class Pointwise:
    """A thread makes `runs` runs of `lanes` neighbouring elements."""

    lanes: int
    runs: int = 1

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(kernel.domain.size, THREADS * self.lanes * self.runs)

    def emit(self, kernel: Kernel, block: Block) -> None:
        e = block.evaluator
        compute, blank = (functools.partial(self._store, kernel, block, put) for put in (e.queue, e.blank))
        block.skipping(kernel.domain.size, THREADS * self.lanes * self.runs, compute, blank)

    def _store(self, kernel: Kernel, block: Block, put: Callable[[range, Index, Guard], None]) -> None:
        for run in range(self.runs):
            first = ((block.number * self.runs + run) * THREADS + block.thread) * self.lanes
            for lane in range(self.lanes):
                put(range(len(kernel.outputs)), *within(first + lane, kernel.domain.size))
        block.evaluator.flush()


def default(kernel: Kernel, spec: DeviceSpec) -> Pointwise:
    size = kernel.domain.size
    if size % 4 == 0 and size >= 4 * THREADS:
        # Codes are few bytes, so a thread needs several loads under way to keep the memory busy.
        widens = any(node.op == "unpack" for node in kernel.nodes) and size > spec.cores * THREADS * 64
        return Pointwise(lanes=4, runs=4 if widens else 1)
    return Pointwise(lanes=1, runs=4 if size > spec.cores * THREADS * 32 else 1)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Pointwise]:
    size = kernel.domain.size
    found = [Pointwise(lanes, runs) for lanes in (1, 4, 8) for runs in (1, 2, 4, 8) if size % lanes == 0]
    useful = (each for each in found if each.runs == 1 or THREADS * each.lanes * each.runs < 2 * size)
    return nearest_first(default(kernel, spec), useful)
