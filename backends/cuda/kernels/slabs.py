"""How a warp's sums reach the epilogue: through shared memory, a slab of 16 rows of 128 bytes at a time.

Each thread then has runs of neighbouring columns, and a warp reads and writes whole lines of memory.
"""

import functools
from collections.abc import Callable, Iterator

from tvm import tirx

from ....ir.dtypes import is_float, is_half
from ....ir.kernel import Kernel
from ...gpu.block import Block, OctetOperands, QuadOperands
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, Integer
from ...tir.probes import loads_of
from ...tir.writer import Array, Expr, integer
from .instructions import address, do, get
from .panels import ROW_BYTES

SLAB_ROWS = 16
SLAB_BYTES = SLAB_ROWS * ROW_BYTES

# From a row and a column of a slab to the position in the product.
Place = Callable[[Index, Index], tuple[Index, Guard]]
_Group = list[tuple[int, tuple[Index, Index]]]


@functools.lru_cache(maxsize=1024)
def staged_type(kernel: Kernel) -> str:
    """A half type, if the epilogue rounds the sums to it before it does anything else."""
    sums, uses = {kernel.anchors[0]}, set()
    for n, node in enumerate(kernel.nodes):
        if node.op == "reshape" and node.args[0] in sums:
            sums.add(n)
        elif sums.intersection(node.args):
            uses.add(node.type.dtype if node.op == "cast" else "float32")
    rounded = len(uses) == 1 and all(map(is_half, uses)) and sums.isdisjoint(kernel.outputs)
    return uses.pop() if rounded else "float32"


def slab_columns(kernel: Kernel) -> int:
    return ROW_BYTES // _width(staged_type(kernel))


@functools.lru_cache(maxsize=1024)
def streamed_inputs(kernel: Kernel) -> tuple[int, ...]:
    """The inputs that the epilogue reads a float of for each sum, in the product's own order."""
    position = Index.variable(tirx.Var("position", "int32"), kernel.domain.size)
    loads = loads_of(kernel, lambda e: e.prefetch(range(len(kernel.outputs)), position))
    found = {load.operand for load in loads if load.position == position and not load.guard}
    return tuple(n for n in sorted(found) if is_float(kernel.operands[n].dtype))


def run_length(kernel: Kernel) -> int:
    """A thread takes as many neighbouring columns as make 16 bytes of the widest type."""
    full = (*(kernel.operands[n] for n in streamed_inputs(kernel)), *kernel.operands[kernel.inputs :])
    return 8 if all(map(is_half, {staged_type(kernel), *(type.dtype for type in full)})) else 4


def queue_bytes(kernel: Kernel) -> int:
    """A slab's worth of the streamed inputs."""
    return sum(
        SLAB_ROWS * slab_columns(kernel) * _width(kernel.operands[n].dtype) for n in streamed_inputs(kernel)
    )


def _width(dtype: str) -> int:
    return 2 if is_half(dtype) else 4


class _Queued(OctetOperands):
    """`arrived` has the elements that came through shared memory.

    A position holds only under its guard: in a product of one row, all of a slab's rows have the same.
    """

    arrived: dict[tuple[int, Index, Guard], Expr]

    def load(self, operand: int, position: Index, guard: Guard) -> Expr:
        found = self.arrived.get((operand, position, guard))
        return super().load(operand, position, guard) if found is None else found


class Slabs:
    """`at(offset)` is an address in shared memory, where a slab's chunks of 16 bytes are swizzled by row.

    With a `queue`, an offset there of this warp's own, the streamed inputs are copied in a slab ahead of
    their use. A load that is only issued when it is needed waits behind the last slab's stores.
    """

    def __init__(
        self, kernel: Kernel, block: Block, at: Callable[[Integer], Expr], queue: Index | None
    ) -> None:
        self.kernel, self.writer, self.math, self._at = kernel, block.writer, block.math, at
        self.dtype, self.columns, self.lane = staged_type(kernel), slab_columns(kernel), block.thread % 32
        assert isinstance(block.evaluator.operands, QuadOperands)
        self._operands = _Queued(self.writer, self.math, kernel, block.evaluator.operands.view)
        self._operands.arrived = {}
        self._evaluator, self._queue, self._run = Evaluator(kernel, self._operands), queue, run_length(kernel)
        firsts = range(0, SLAB_ROWS * self.columns // self._run, 32)
        places = (divmod(self.lane + first, self.columns // self._run) for first in firsts)
        runs = [(row, run * self._run) for row, run in places]
        # The row and first column of each of this thread's runs, in the groups that are finished together.
        size = 8 // self._run if queue is not None else len(runs)
        self._groups = [list(enumerate(runs))[i : i + size] for i in range(0, len(runs), size)]

    def _address(self, slab: Integer, row: Index, byte: Index) -> Expr:
        chunk, rest = divmod(byte, 16)
        # Rows of float32 are written two chunks at a time.
        key = row % 8 if is_half(self.dtype) else row % 4 * 2
        swizzled = (self.writer.index(chunk) ^ self.writer.index(key)) * 16
        return self._at(row * ROW_BYTES + rest + slab * SLAB_BYTES) + tirx.Cast("uint32", swizzled)

    def write(self, slab: Integer, sums: Array, first: int, stop: int) -> None:
        """These columns of the 16 rows that wgmma leaves with a warp."""
        writer, lane = self.writer, self.lane
        if is_half(self.dtype):
            for column in range(first, stop, 16):
                pairs = ((sums[column // 2 + i], sums[column // 2 + i + 1]) for i in range(0, 8, 2))
                words = [get(writer, "uint32", "pack", *pair, variant=[self.dtype]) for pair in pairs]
                to = self._address(slab, lane % 16, (lane // 16 * 8 + column - first) * 2)
                do(writer, "store_matrices", to, *words)
        else:
            for column in range(first, stop, 8):
                for half in (0, 1):
                    to = self._address(slab, lane // 4 + 8 * half, (lane % 4 * 2 + column - first) * 4)
                    do(writer, "store_pair", to, *(sums[column // 2 + 2 * half + i] for i in (0, 1)))
        do(writer, "sync_warp")

    def _read_run(self, source: Expr, dtype: str) -> list[Expr]:
        count = self._run * _width(dtype) // 4
        array = self.writer.array(count, "uint32")
        do(self.writer, "load_words", address(array, 0), source, variant=[count])
        words = [array[i] for i in range(count)]
        if is_half(dtype):
            return self._operands.widened(words, dtype)
        return [self.writer.let(self.math.from_bits(word)) for word in words]

    def read(self, slab: Integer) -> list[list[Expr]]:
        """This thread's runs of sums. The slab may then be written again."""
        places = (place for group in self._groups for _, place in group)
        sources = (self._address(slab, row, column * _width(self.dtype)) for row, column in places)
        runs = [self._read_run(source, self.dtype) for source in sources]
        do(self.writer, "sync_warp")
        return runs

    def _queued(self, number: int) -> Iterator[tuple[int, str, Expr]]:
        """Each streamed input, its type, and the place in the queue of this thread's run of that number."""
        start = self._queue
        assert start is not None
        for n in streamed_inputs(self.kernel):
            dtype = self.kernel.operands[n].dtype
            yield n, dtype, self._at((self.lane + 32 * number) * self._run * _width(dtype) + start)
            start += SLAB_ROWS * self.columns * _width(dtype)

    def _enqueue(self, group: _Group, place: Place | None) -> None:
        if place:
            for number, (row, column) in group:
                self._enqueue_run(number, *place(row, column))
        do(self.writer, "commit_copies")

    def _enqueue_run(self, number: int, position: Index, guard: Guard) -> None:
        with self.writer.when(guard):
            for n, dtype, to in self._queued(number):
                source = address(self._operands.array(n), position)
                if self._run * _width(dtype) == 16:
                    do(self.writer, "copy_async", to, source, integer(16))
                else:
                    do(self.writer, "copy_half_chunk", to, source)

    def begin(self, place: Place) -> None:
        """Before a slab that no `finish` has been told of."""
        for group in self._groups if self._queue is not None else ():
            self._enqueue(group, place)

    def finish(self, sums: list[list[Expr]], place: Place, following: Place | None) -> None:
        """Runs the epilogue. `following` is of the slab that this warp will finish next."""
        for group in self._groups:
            if self._queue is not None:
                do(self.writer, "await_copies", variant=[len(self._groups) - 1])
                for number, (row, column) in group:
                    for n, dtype, source in self._queued(number):
                        for i, value in enumerate(self._read_run(source, dtype)):
                            self._operands.arrived[n, *place(row, column + i)] = value
                self._enqueue(group, following)
            for number, (row, column) in group:
                for i, value in enumerate(sums[number]):
                    self._evaluator.hold({self.kernel.anchors[0]: value})
                    self._evaluator.queue(range(len(self.kernel.outputs)), *place(row, column + i))
            self._evaluator.flush()

    def prefetch(self, place: Place) -> None:
        """Starts bringing what the epilogue will read for a slab into the L2 cache."""
        position, guard = place(self.lane // 2, self.lane % 2 * (self.columns // 2))
        with self.writer.when(guard):
            for operand in streamed_inputs(self.kernel):
                do(self.writer, "prefetch_line", address(self._operands.array(operand), position))
