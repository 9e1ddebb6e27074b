"""The template that widens a matrix of int8 or NF4 codes and transposes it.

Threads that only followed the result's rows would each read another line of the codes for every element.
Here a thread has a square of elements, so it reads words four at a time and stores four elements at once.
"""

import itertools
from dataclasses import dataclass

from tvm import tirx

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from ..settings import nearest_first
from ..tir.index import Index, within
from ..tir.probes import loads_of
from .block import THREADS, Block

_SIDE = 4


@dataclass(frozen=True)
class TurnedCodes:
    """`across` neighbouring threads share four rows. Each makes `runs` squares, one below another."""

    across: int
    runs: int

    def _grid(self, kernel: Kernel) -> tuple[int, int]:
        rows, columns = (size // _SIDE for size in kernel.domain.shape)
        return ceil_div(rows, THREADS // self.across * self.runs), ceil_div(columns, self.across)

    def blocks(self, kernel: Kernel) -> int:
        high, wide = self._grid(kernel)
        return high * wide

    def emit(self, kernel: Kernel, block: Block) -> None:
        rows, columns = kernel.domain.shape
        (y, x), (down, across) = (
            divmod(block.number, self._grid(kernel)[1]),
            divmod(block.thread, self.across),
        )
        column, guard = within(x * self.across + across, columns // _SIDE)
        for run in range(self.runs):
            row, inside = within(
                (y * self.runs + run) * (THREADS // self.across) + down, rows // _SIDE, guard
            )
            for i, j in itertools.product(range(_SIDE), repeat=2):
                position = (row * _SIDE + i) * columns + column * _SIDE + j
                block.evaluator.queue(range(len(kernel.outputs)), position, inside)
        block.evaluator.flush()


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    """Whether an element in the middle and the one below it have their codes in neighbouring words."""
    words, shape = {node.args[0] for node in kernel.nodes if node.op == "unpack"}, kernel.domain.shape
    if not words or len(shape) != 2 or any(size % _SIDE for size in shape) or any(kernel.skips):
        return False
    middle, row = shape[0] // 2 // _SIDE * _SIDE, Index.variable(tirx.Var("row", "int32"), _SIDE)
    loads = loads_of(kernel, lambda e: e.value(kernel.outputs[0], (row + middle) * shape[1]))
    first = next((load.position for load in loads if load.operand in words), None)
    return first is not None and first.at({row: 1}) - first.at({row: 0}) == 1


def default(kernel: Kernel, spec: DeviceSpec) -> TurnedCodes:
    return TurnedCodes(across=4, runs=2)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[TurnedCodes]:
    found = itertools.starmap(TurnedCodes, itertools.product((4, 8, 16), (1, 2)))
    return nearest_first(default(kernel, spec), found)
