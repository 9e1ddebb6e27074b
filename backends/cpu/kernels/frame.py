"""What a template writes a kernel with."""

from collections.abc import Callable, Iterable, Sequence

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel, Span
from ....ir.ops import OPS, Kind
from ....ir.support.errors import DeviceError
from ....ir.types import ceil_div, round_up
from ...tir.evaluator import Evaluator
from ...tir.index import ALWAYS, Guard, Index, Integer
from ...tir.skips import true_count
from ...tir.writer import Array, Expr
from ..binary import SCRATCH_BYTES
from ..host import INSTRUCTION_SETS
from .axes import Block, Choice, Needed, best_run
from .lanes import LaneWriter
from .routines import Matrix, panel_vectors
from .vector_access import Buffer, VectorOperands
from .vector_math import VectorMath

# Less work than this, in operations on one element, is not worth handing to another thread.
TASK_WORK = 100_000
TASKS_PER_THREAD = 4
LONG_LOOP = 3
_LEAST_PERIOD = 32


def task_count(work: float, spec: DeviceSpec) -> int:
    """A few for each thread, so that one that falls behind can be relieved."""
    return max(min(int(work / TASK_WORK), TASKS_PER_THREAD * spec.cores), 1)


def task_counts(spec: DeviceSpec) -> list[int]:
    """Those that tuning tries."""
    return sorted({1, ceil_div(spec.cores, 2), *(spec.cores * each for each in (1, 2, 4, 8, 16))})


def run_for(spans: Sequence[Span], extent: int, run: int) -> int:
    """Where the run is the whole axis, one that ends with each stretch that may be skipped."""
    periods = (span.period for span in spans if span.period >= _LEAST_PERIOD and extent % span.period == 0)
    return min(periods, default=run) if run == extent else run


def element_work(kernel: Kernel) -> int:
    """Rough operations for each element of the domain, counting memory traffic."""
    moved = sum(min(operand.size / kernel.domain.size, 1) for operand in kernel.operands)
    return (
        int(4 * moved) + sum(OPS[node.op].flops for node in kernel.nodes if node.kind is Kind.POINTWISE) + 1
    )


class _Evaluator(Evaluator):
    """Works out single numbers, such as an optimizer's rate, before any loop.

    LLVM cannot move them there itself: for all it knows, each store changes what they are loaded from.
    """

    def __init__(self, kernel: Kernel, operands: VectorOperands) -> None:
        super().__init__(kernel, operands)
        self._numbers: dict[int, Expr] = {}
        for n, node in enumerate(kernel.nodes):
            if node.type.size == 1 and not kernel.sources[n]:
                value = self.value(n, Index())
                # A load must still give zero where its guard fails.
                if node.kind is Kind.POINTWISE:
                    self._numbers[n] = value

    def value(self, n: int, position: Index, guard: Guard = ALWAYS) -> Expr:
        return self._numbers[n] if n in self._numbers else super().value(n, position, guard)


class Frame:
    """One kernel's function. A template sets `work`, in operations, and `tasks` by asking for `task`."""

    def __init__(self, kernel: Kernel, spec: DeviceSpec) -> None:
        table, self._task, scratch = self.parameters = task_parameters()
        self.kernel, self.tasks, self.work = kernel, 0, 0.0
        self.shapes = {node.type.shape for node in kernel.nodes}
        self.w = LaneWriter(INSTRUCTION_SETS[spec.arch])
        self.w.serve(kernel)
        self.math = VectorMath(self.w)
        operands = VectorOperands(self.w, self.math, table, kernel.operands)
        self.e, self.buffers = _Evaluator(kernel, operands), operands.buffers
        floats = SCRATCH_BYTES // 4
        self._scratch, self._used = (
            Buffer(self.w, self.w.view(scratch, floats, "float32"), floats, "float32"),
            0,
        )

    def task(self, count: int) -> Index:
        self.tasks = self.w.counted(count)
        return Index.variable(self._task, count)

    def matrix(self, rows: int, columns: int) -> Matrix:
        """Scratch memory, padded to whole vectors both ways."""
        return self.planes(round_up(rows, self.w.lanes), columns)

    def planes(self, rows: int, columns: int) -> Matrix:
        """A matrix that is never transposed, and so needs no further rows."""
        # An odd number of vectors to a row spreads a column over the cache's sets.
        return self._rows(rows, (ceil_div(columns, self.w.lanes) | 1) * self.w.lanes)

    def panel(self, rows: int) -> Matrix:
        """A matrix as wide as the register tile, with no gaps between its rows."""
        return self._rows(round_up(rows, self.w.lanes), panel_vectors(self.w.isa) * self.w.lanes)

    def _rows(self, rows: int, row: int) -> Matrix:
        start, self._used = self._used, self._used + rows * row
        if self._used > self._scratch.size:
            raise DeviceError(
                f"{self.kernel.name} of {self.kernel.domain} needs more than the "
                f"{SCRATCH_BYTES >> 20} MiB of scratch memory that a CPU thread has"
            )
        return Matrix(self._scratch, Index.of(start), row)

    def integers(self, count: int) -> Array:
        """The scratch memory as int32, for a template that takes no matrix."""
        self._rows(1, count)
        return self.w.view(self.parameters[2], count, "int32")

    def best_run(self, extent: int, body: Callable[[Index, Guard], object]) -> Choice:
        return best_run(self.w, self.shapes, extent, body)

    def fill(
        self, target: Matrix, rows: Block, columns: Block, read: Callable[[Index, Index, Guard], Expr]
    ) -> None:
        """Evaluates a block of an operand, with vectors along its columns."""
        if rows.axis.group >= LONG_LOOP:
            with columns.walk(vectors=True) as j, rows.walk_across() as i:
                target[i.local, j.local] = read(i.index, j.index, j.guard)
        else:
            with rows.walk(vectors=False) as i, columns.walk(vectors=True) as j:
                target[i.local, j.local] = read(i.index, j.index, j.guard)

    def blank(self, outputs: Iterable[int], position: Index, guard: Guard) -> None:
        self.e.blank(outputs, position, guard)
        self.e.flush()

    def needed(self, spans: Sequence[Span], total: int, first: Integer = 0) -> Needed | None:
        """For an Axis that begins at `first` of the `total` positions that the Spans count."""
        if not spans:
            return None
        return lambda start, count: true_count(self.e, spans, total, start + first, count)

    def finish(self, outputs: Iterable[int], position: Index, guard: Guard) -> None:
        """Computes and stores some outputs, with every load before the first store."""
        self.e.queue(outputs, position, guard)
        self.e.flush()

    @property
    def outputs(self) -> range:
        return range(len(self.kernel.outputs))


def task_parameters() -> tuple[Expr, Expr, Expr]:
    return tirx.Var("operands", "handle"), tirx.Var("task", "int32"), tirx.Var("scratch", "handle")
