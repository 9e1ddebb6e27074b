"""The template for a matrix times a vector, written as sums along the matrix's rows.

Such a kernel reads each weight once and is over in a microsecond or two, so its time is mostly waiting: for
the kernel before it, for memory, and at barriers. So it has its operands brought into the L2 cache while the
kernel before it still runs, starts all of a row's loads before it uses any, and adds up within a warp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ....ir.device import DeviceSpec
from ....ir.dtypes import DTYPES
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...gpu.block import THREADS, Block, next_power_of_two
from ...gpu.reduction import RowEmitter, RowReduction, teams_are_neighbours
from ...settings import nearest_first
from ...tir.evaluator import broadcast_position
from ...tir.index import Guard, Index, below, within
from ...tir.views import Reduction
from ...tir.writer import Array, Expr, Writer, dtype_of, extern, integer
from . import instructions

_WARP, _LANES, _LINE_BYTES = 32, 4, 128
_QUICK_RUNS, _MOST_RUNS = 3, 10
_LEAST_TEAM = 8
# Threads on a multiprocessor.
_RESIDENT = 2048
# Rows that share a vector, at the least.
_SHARING = 8


class Prefetching:
    # A kernel that reads more hides its waiting behind its own blocks.
    prefetched_bytes: ClassVar[int] = 16 * 2**20

    def blocks(self, kernel: Kernel) -> int:
        raise NotImplementedError

    def before_wait(
        self, kernel: Kernel, writer: Writer, number: Index, thread: Index, array: Callable[[int], Array]
    ) -> None:
        """A prefetch changes no value, so it may touch what the kernels before this one have yet to write."""
        tables = (node.args[0] for node in kernel.nodes if node.op == "take")
        looked_up = {kernel.nodes[n].args[0] if kernel.nodes[n].op == "unpack" else n for n in tables}
        blocks = self.blocks(kernel)
        inputs = {n: kernel.nodes[n].type for n in range(kernel.inputs) if n not in looked_up}
        if sum(type.nbytes for type in inputs.values()) > self.prefetched_bytes:
            return
        for n, type in inputs.items():
            per_line = _LINE_BYTES // DTYPES[type.dtype].storage.itemsize
            share = ceil_div(type.size, per_line * blocks)
            for first in range(0, share, THREADS):
                line, guard = within(thread + first, share)
                position, guard = within((number * share + line) * per_line, type.size, guard)
                with writer.when(guard):
                    instructions.do(writer, "prefetch_line", instructions.address(array(n), position))


@dataclass(frozen=True)
class MatrixVector(RowReduction, Prefetching):
    def emit(self, kernel: Kernel, block: Block) -> None:
        # However full the device is, so that the next kernel's prefetches overlap this one's work.
        instructions.do(block.writer, "release_dependents")
        _Emitter(self, kernel, block).emit()


class _Emitter(RowEmitter):
    def emit(self) -> None:
        if self.trips == 1:
            for position, guard in self._elements(Index()):
                self._load(position, guard)
        super().emit()

    def _load(self, position: Index, guard: Guard) -> None:
        """Evaluates whatever of an element waits for no reduction."""
        nodes, sources, domain = self.kernel.nodes, self.kernel.sources, self.kernel.domain
        for n, node in enumerate(nodes):
            if n in self.kernel.anchors or (sources[n] and node.type.shape == domain.shape):
                for arg in (arg for arg in node.args if not sources[arg]):
                    same = nodes[arg].type.size == domain.size
                    at = (
                        position
                        if same
                        else broadcast_position(position, domain.shape, nodes[arg].type.shape)
                    )
                    self.block.evaluator.value(arg, at, guard)

    def _combine(self, stage: int, partial: dict[int, Expr]) -> dict[int, Expr]:
        team, writer, nodes = self.settings.team, self.block.writer, self.kernel.nodes
        for step in range(min(team, _WARP).bit_length() - 1):
            partial = {
                n: writer.let(self.block.math.combine(nodes[n].op, value, self._from_lane(value, 1 << step)))
                for n, value in partial.items()
            }
        warps = team // _WARP
        if warps <= 1:
            return partial
        arrays = {n: self._scratch(stage, warps, i, n) for i, n in enumerate(partial)}
        warp, lane = divmod(self.member, _WARP)
        with writer.when(below(lane, 1)):
            for n, array in arrays.items():
                array[self._cell(warp, warps)] = partial[n]
        self.block.barrier()
        cells = [self._cell(Index.of(i), warps) for i in range(warps)]
        return {n: self._fold(n, [array[cell] for cell in cells]) for n, array in arrays.items()}

    def _from_lane(self, value: Expr, flip: int) -> Expr:
        everyone = integer(2**_WARP - 1, "uint32")
        return self.block.writer.let(
            extern(dtype_of(value), "__shfl_xor_sync", everyone, value, integer(flip))
        )


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    """Sums along memory with only a result for each row, in which many rows read the same vector."""
    view = Reduction(kernel)
    # The shuffles add up neighbouring threads.
    if not teams_are_neighbours(view) or view.full_outputs or view.length % _LANES or view.length < _WARP:
        return False
    sizes = (type.size for type in kernel.operands[: kernel.inputs])
    shared = any(size % view.length == 0 and size * _SHARING <= kernel.domain.size for size in sizes)
    last = [kernel.nodes[n] for n in view.stages[-1]]
    return shared and any(node.op == "sum" and kernel.nodes[node.args[0]].op == "mul" for node in last)


def _with_team(view: Reduction, team: int) -> MatrixVector:
    runs = ceil_div(view.length, team * _LANES)
    return MatrixVector(team, _LANES, runs if runs <= _MOST_RUNS else _MOST_RUNS // 2)


def default(kernel: Kernel, spec: DeviceSpec) -> MatrixVector:
    """Few loads for each thread while all blocks fit the device at once, and past that as many as can be."""
    view = Reduction(kernel)
    quads = view.length // _LANES
    runs = _QUICK_RUNS if kernel.domain.size <= spec.cores * _RESIDENT * _QUICK_RUNS * _LANES else _MOST_RUNS
    return _with_team(view, min(max(next_power_of_two(ceil_div(quads, runs)), _LEAST_TEAM), THREADS))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[MatrixVector]:
    view, usual = Reduction(kernel), default(kernel, spec)
    teams = (1 << n for n in range(THREADS.bit_length()))
    fitting = (team for team in teams if usual.team <= 8 * team and team * _LANES < 2 * view.length)
    return nearest_first(usual, (_with_team(view, team) for team in fitting))
