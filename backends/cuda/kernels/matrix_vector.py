"""The template for a matrix times a vector, written as sums along the matrix's rows.

Such a kernel reads each weight once and is over in a microsecond or two, so its time is mostly waiting: for
the kernel before it, for memory, and at barriers. So it has its operands brought into the L2 cache while the
kernel before it still runs, starts all of a row's loads before it uses any, and adds up within a warp.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from ....ir.device import DeviceSpec
from ....ir.dtypes import DTYPES, is_half
from ....ir.kernel import Kernel
from ....ir.ops import Kind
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
# Runs that a thread has under way, in all of its rows, where those share a softmax.
_SHARED_RUNS = 8

# A reduction, and which of a team's rows it is for.
_Result = tuple[int, int]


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
    """A team has that many neighbouring `rows`, and does only once what they have in common."""

    rows: int = 1

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(Reduction(kernel).rows, THREADS // self.team * self.rows)

    def emit(self, kernel: Kernel, block: Block) -> None:
        # However full the device is, so that the next kernel's prefetches overlap this one's work.
        instructions.do(block.writer, "release_dependents")
        _Emitter(self, kernel, block).emit()


class _Emitter(RowEmitter):
    def __init__(self, settings: MatrixVector, kernel: Kernel, block: Block) -> None:
        super().__init__(settings, kernel, block)
        self.count = settings.rows
        group, self.guard = within(block.number * self.rows + self.seat, self.view.rows // self.count)
        self.row = group * self.count
        self.common = _common(kernel)

    def emit(self) -> None:
        """Member `r` of a team ends its row `r`."""
        e, writer = self.block.evaluator, self.block.writer
        if self.trips == 1:
            for r, (position, guard) in itertools.product(range(self.count), self._elements(Index())):
                self._load(position + r * self.view.length, guard)
        own = self.member % self.count
        row, leader = self.row + own, self.guard | below(self.member, self.count)
        e.prefetch(self.view.row_outputs, row, leader)
        found: dict[_Result, Expr] = {}
        for number, stage in enumerate(self.view.stages):
            found |= self._across_team(number, self._partial(stage, found))
        ours = self._of_row(found, 0)
        for (n, r), value in found.items():
            if r:
                ours[n] = writer.let(self.block.math.select(writer.holds(below(own, r)), ours[n], value))
        e.hold(ours)
        with writer.when(leader):
            e.queue(self.view.row_outputs, row, leader)
            e.flush()

    def _of_row(self, found: dict[_Result, Expr], row: int) -> dict[int, Expr]:
        return {n: value for (n, r), value in found.items() if r == row or n in self.common}

    def _partial(self, stage: list[int], found: dict[_Result, Expr]) -> dict[_Result, Expr]:
        writer, math, e, nodes = self.block.writer, self.block.math, self.block.evaluator, self.kernel.nodes
        wanted = [(n, r) for n in stage for r in range(1 if n in self.common else self.count)]
        totals = {(n, r): writer.array(1, nodes[n].type.dtype) for n, r in wanted}
        identities = {n: math.identity(nodes[n].op, nodes[n].type.dtype) for n in stage}
        for (n, _), total in totals.items():
            total[0] = identities[n]
        for elements in self._sweep():
            for (n, r), total in totals.items():
                e.hold(self._of_row(found, r))
                values = [(e.value(nodes[n].args[0], at + r * self.view.length, g), g) for at, g in elements]
                terms = [
                    value if guard == self.guard else math.select(writer.holds(guard), value, identities[n])
                    for value, guard in values
                ]
                total[0] = math.combine(nodes[n].op, total[0], self._fold(n, terms))
        return {key: writer.let(total[0]) for key, total in totals.items()}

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

    def _across_team(self, stage: int, partial: dict[_Result, Expr]) -> dict[_Result, Expr]:
        team, writer, nodes = self.settings.team, self.block.writer, self.kernel.nodes
        for step in range(min(team, _WARP).bit_length() - 1):
            partial = {
                (n, r): writer.let(self.block.math.combine(nodes[n].op, x, self._from_lane(x, 1 << step)))
                for (n, r), x in partial.items()
            }
        warps = team // _WARP
        if warps <= 1:
            return partial
        arrays = {(n, r): self._scratch(stage, warps, i, n) for i, (n, r) in enumerate(partial)}
        warp, lane = divmod(self.member, _WARP)
        with writer.when(below(lane, 1)):
            for key, array in arrays.items():
                array[self._cell(warp, warps)] = partial[key]
        self.block.barrier()
        cells = [self._cell(Index.of(i), warps) for i in range(warps)]
        return {(n, r): self._fold(n, [array[cell] for cell in cells]) for (n, r), array in arrays.items()}

    def _from_lane(self, value: Expr, flip: int) -> Expr:
        everyone = integer(2**_WARP - 1, "uint32")
        return self.block.writer.let(
            extern(dtype_of(value), "__shfl_xor_sync", everyone, value, integer(flip))
        )


def _common(kernel: Kernel) -> set[int]:
    """The nodes that are the same all along their last axis but one."""
    found: set[int] = set()
    for n, node in enumerate(kernel.nodes):
        keeps_axes = node.op == "broadcast_to" or node.kind in (Kind.POINTWISE, Kind.REDUCE)
        is_flat = not kernel.sources[n] and node.type.shape[-2:-1] in ((), (1,))
        if is_flat or (keeps_axes and node.args and found.issuperset(node.args)):
            found.add(n)
    return found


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


def _with_team(view: Reduction, team: int, rows: int = 1) -> MatrixVector:
    runs = ceil_div(view.length, team * _LANES)
    return MatrixVector(team, _LANES, runs if runs <= _MOST_RUNS else _MOST_RUNS // 2, rows)


def _with_runs(view: Reduction, runs: int, rows: int = 1) -> MatrixVector:
    team = next_power_of_two(ceil_div(view.length // _LANES, runs))
    return _with_team(view, min(max(team, _LEAST_TEAM), THREADS), rows)


def _row_counts(kernel: Kernel) -> list[int]:
    """A team's rows differ only along the last axis but one."""
    shape = kernel.domain.shape
    return [
        n for n in (1, 2, 4, 8) if n == 1 or (shape[-1] == Reduction(kernel).length and shape[-2] % n == 0)
    ]


def _repeats_powers(kernel: Kernel) -> bool:
    return any(kernel.nodes[n].op == "exp" and kernel.sources[n] for n in _common(kernel))


def _gains_from_pairs(kernel: Kernel) -> bool:
    """Two matrices of halves, and nothing else to add up. With one matrix, pairs of rows are slower."""
    matrices = [x for x in kernel.operands[: kernel.inputs] if x.size == kernel.domain.size]
    return len(matrices) == len(kernel.reductions) == 2 and all(is_half(x.dtype) for x in matrices)


def default(kernel: Kernel, spec: DeviceSpec) -> MatrixVector:
    """Few loads for each thread while all blocks fit the device at once, and past that as many as can be."""
    view, counts = Reduction(kernel), _row_counts(kernel)
    if _repeats_powers(kernel):
        for shared in (_with_runs(view, 1, rows) for rows in counts[:0:-1]):
            if shared.rows * shared.runs <= _SHARED_RUNS and 2 * shared.blocks(kernel) >= spec.cores:
                return shared
    if kernel.domain.size <= spec.cores * _RESIDENT * _QUICK_RUNS * _LANES:
        return _with_runs(view, _QUICK_RUNS)
    paired = _with_runs(view, _MOST_RUNS, 2)
    if 2 in counts and _gains_from_pairs(kernel) and paired.blocks(kernel) >= 4 * spec.cores:
        return paired
    return _with_runs(view, _MOST_RUNS)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[MatrixVector]:
    view, usual = Reduction(kernel), default(kernel, spec)
    teams = (1 << n for n in range(THREADS.bit_length()))
    fitting = (team for team in teams if usual.team <= 8 * team and team * _LANES < 2 * view.length)
    found = [*(_with_team(view, team) for team in fitting), usual]
    found += [replace(usual, rows=rows) for rows in _row_counts(kernel) if rows <= 2 * usual.rows]
    return nearest_first(usual, dict.fromkeys(found))
