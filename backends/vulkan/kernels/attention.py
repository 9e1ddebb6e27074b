"""Choosing the tiles of attention and its gradients on cooperative matrices."""

import functools
import itertools
from collections.abc import Iterator

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div, round_up
from ...gpu.attention_blocks import block_count, other_length, typical_trips
from ...gpu.block import THREADS, Block
from ...tir.views import Attention
from .attention_sweeps import Sweeps
from .attention_tiling import Tiling, padded
from .tiles import CELL_BYTES, HALVES, resident_blocks

# A subgroup holds its own rows and their sums in registers.
WIDEST_HEAD = 128


class MatrixAttention(Tiling):
    @property
    def threads(self) -> int:
        return self.subgroups * self.lanes

    @property
    def instruction(self) -> str:
        return "cooperative matrices"

    def blocks(self, kernel: Kernel) -> int:
        return block_count(Attention(kernel), self.own)

    def emit(self, kernel: Kernel, block: Block) -> None:
        Sweeps(self, Attention(kernel), block).emit()


def _candidates(kernel: Kernel, spec: DeviceSpec) -> Iterator[MatrixAttention]:
    view, lanes = Attention(kernel), spec.subgroup_size
    matrix = spec.matrix_for(kernel.nodes[view.q].type.dtype)
    if matrix is None or max(view.dim, view.value_dim) > WIDEST_HEAD:
        return
    length = other_length(view)
    sizes = (
        (THREADS // 4, THREADS // 2, THREADS),
        (matrix.m, 2 * matrix.m),
        (16, 32, 64),
        (16, 32, 64),
        (1, 2, 4),
    )
    for threads, rows, other, step, team in itertools.product(*sizes):
        settings = MatrixAttention(
            threads // lanes, rows, other, step, team, (matrix.m, matrix.n, matrix.k), lanes
        )
        queries, keys = settings.patch(view)
        divides = queries * team % lanes == 0 and keys % (team * HALVES) == 0 and step <= other
        useful = other <= round_up(length, 32) and rows * step <= 32 * lanes and queries * team <= 2 * lanes
        if threads >= lanes and divides and useful and settings.cells(view) * CELL_BYTES <= spec.shared_bytes:
            yield settings


@functools.lru_cache(maxsize=256)
def ranked(kernel: Kernel, spec: DeviceSpec) -> list[MatrixAttention]:
    view = Attention(kernel)
    cost = _code_size if spec.arch == "software" else _cycles
    return sorted(_candidates(kernel, spec), key=lambda settings: cost(settings, view, spec))


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return bool(spec.matrices) and bool(ranked(kernel, spec))


def default(kernel: Kernel, spec: DeviceSpec) -> MatrixAttention:
    return ranked(kernel, spec)[0]


def _code_size(settings: Tiling, view: Attention, spec: DeviceSpec) -> float:
    """A software driver takes longer to compile a kernel than to run it."""
    return settings.rows * settings.step + settings.other / settings.subgroups + settings.team


def _cycles(settings: Tiling, view: Attention, spec: DeviceSpec) -> float:
    """A rough time for the busiest multiprocessor, where shared memory is what runs out first."""
    rows, step, subgroups, lanes = settings.rows, settings.step, settings.subgroups, settings.lanes
    both, threads = padded(view.dim) + padded(view.value_dim), subgroups * lanes
    scored = padded(view.dim) if view.forward else both
    widths = {"attention": view.value_dim, "attention_dv": view.value_dim, "attention_lse": 0}
    summed = sum(padded(widths.get(name, view.dim)) for name in view.anchors)
    patches = 1 if view.forward else 2
    registers = (
        rows * (scored / 2 + summed + step * patches) / lanes + settings.other * both / 2 / threads + 56
    )
    # Cards with matrices of eight rows have few registers for a subgroup.
    spilling = max(1.0, registers / (232 if settings.shape[0] == 16 else 128)) ** 3
    blocks = ceil_div(block_count(view, settings.own), spec.cores)
    resident = min(blocks, resident_blocks(settings.cells(view), registers, threads, spec))
    moved = (2 * step * (scored + summed) + 14 * rows * step * patches + 128 * rows * view.forward) / 128
    moved += 2 * settings.team
    steps = settings.other // step
    busy = subgroups * steps * moved + settings.other * both / 24
    trip = max(resident * busy, busy + steps * (300 + 2 * moved) + 150) + 0.1 * resident * (steps * 300 + 150)
    idling = 1.0
    if blocks > resident:
        # Subgroups mostly wait, so many should be resident. On an H200 they did best in blocks of this size.
        idling = (1 + 4 / (resident * subgroups)) * (1 if threads == THREADS // 2 else 1.15)
    return blocks / resident * typical_trips(view, settings.own, settings.other) * trip * spilling * idling
