"""A small product with all that follows it, for a trip of a loop: its time is nearly all waiting.

The warps of a block share out the inner axis, so all of a block's loads are under way at once. A lane takes
eight neighbouring terms of both operands, in an order that is not mma's own but is the same on both sides.
What the kernel's `settled` inputs give is loaded and computed while the kernel before it still runs.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from tvm import tirx

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.short_products import DEPTH, ShortProduct
from ....ir.types import ceil_div
from ...gpu.block import THREADS, Block, SingleOperands, pack, unpack
from ...tir.evaluator import Evaluator
from ...tir.index import ALWAYS, Guard, Index, below, within
from ...tir.writer import Array, Expr, integer
from .instructions import address, do, get

_WARPS = THREADS // 32
# In shared memory, between a lane's four sums and between patches, such that the epilogue meets no conflict.
_SUM_STRIDE, _PATCH_STRIDE = 40, 176

_Wanted = tuple[int, Index, Guard]


@dataclass(frozen=True)
class TripProduct:
    """`tile` has the rows, and the columns of each part. With `early`, the next kernel starts at once."""

    tile: tuple[int, int]
    early: bool

    @property
    def instruction(self) -> str:
        return "mma.sync"

    @property
    def threads(self) -> int:
        return THREADS

    def blocks(self, kernel: Kernel) -> int:
        return _shape(kernel).blocks(self.tile)

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, kernel, block).emit()


def _shape(kernel: Kernel) -> ShortProduct:
    assert kernel.short_product
    return kernel.short_product


class _Epilogue(Evaluator):
    """Reads the product by position, and leaves to `like` all that does not wait for that."""

    def __init__(self, like: Evaluator, product: Callable[[Index], Expr]) -> None:
        super().__init__(like.kernel, like.operands)
        self._like, self._product = like, product
        self.hold({self.kernel.anchors[0]: self.math.real(0)})

    def value(self, n: int, position: Index, guard: Guard = ALWAYS) -> Expr:
        if n in self.kernel.anchors:
            return self._product(position)
        if self.kernel.sources[n]:
            return super().value(n, position, guard)
        return self._like.value(n, position, guard)


class _Emitter:
    def __init__(self, settings: TripProduct, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block, self.writer = settings, kernel, block, block.writer
        self.shape, (self.height, self.width) = _shape(kernel), settings.tile
        self.left, right = kernel.nodes[kernel.anchors[0]].args
        self.right, self.steps = kernel.nodes[right].args[0], ceil_div(self.shape.depth, DEPTH)
        self.warp, self.lane = divmod(block.thread, 32)
        across, down = divmod(block.number, ceil_div(self.shape.rows, self.height))
        self.corner = down * self.height, across * self.width
        self.bands = list(itertools.product(range(self.shape.parts), range(0, self.width, 8)))
        self.patches = self.height // 16 * len(self.bands)
        self.partial = block.shared(_WARPS * self.patches * _PATCH_STRIDE, "float32")
        block.reserve_dynamic(2 * self.height * self.steps * DEPTH + 1024, 2)
        self.start = get(self.writer, "uint32", "shared_start")

    def emit(self) -> None:
        block, early = self.block, self.kernel.settled or ()
        elements = [self._element(first) for first in range(0, self.height * self.width, THREADS)]
        free = self._free_values(elements)
        if self.right in early:
            weights = self._weights()
        self._evaluate([each for each in free if _inputs_of(self.kernel, each[0]) <= set(early)])
        block.await_inputs()
        if self.settings.early:
            do(self.writer, "release_dependents")
        self._copy_left()
        if self.right not in early:
            weights = self._weights()
        self._evaluate(free)
        self._share(self._multiply(weights))
        for cell, row, column, guard in elements:
            e = _Epilogue(block.evaluator, functools.partial(self._total, cell, row, column))
            self._queue(e, row, column, guard)
            e.flush()

    def _element(self, first: int) -> tuple[Index, Index, Index, Guard]:
        """Where a thread's sums are in shared memory, and their row and column, which stay whole terms."""
        number, count = self.block.thread + first, self.height * self.width
        (down, across), guard = divmod(number % count, self.width), below(number, count)
        patch = down // 16 * len(self.bands) + across // 8
        own = (down // 8 % 2 * 2 + across % 2) * _SUM_STRIDE + down % 8 * 4 + across % 8 // 2
        whole = []
        for at, size in zip((self.corner[0] + down, self.corner[1] + across), self.shape[:2], strict=True):
            guard = within(at, size, guard)[1]
            whole.append(Index.variable(self.writer.let(self.writer.index(at)), size))
        return patch * _PATCH_STRIDE + own, whole[0], whole[1], guard

    def _queue(self, e: Evaluator, row: Index, column: Index, guard: Guard) -> None:
        for output, type in enumerate(self.kernel.operands[self.kernel.inputs :]):
            for first in range(0, type.shape[1], self.shape.width):
                e.queue([output], row * type.shape[1] + first + column, guard)

    def _free_values(self, elements: list[tuple[Index, Index, Index, Guard]]) -> list[_Wanted]:
        """What the epilogue needs besides the product: first its loads, and then all else."""
        real, loads = self.block.evaluator, list[_Wanted]()

        class Noting(Evaluator):
            def value(self, n: int, position: Index, guard: Guard = ALWAYS) -> Expr:
                loads.append((n, position, guard))
                return super().value(n, position, guard)

        with self.writer.scope(lambda _: tirx.Evaluate(integer(0))):
            e = _Epilogue(Noting(self.kernel, real.operands), lambda _: self.block.math.real(0))
            for _, row, column, guard in elements:
                self._queue(e, row, column, guard)
        return sorted(dict.fromkeys(loads), key=lambda each: each[0] >= self.kernel.inputs)

    def _evaluate(self, wanted: list[_Wanted]) -> None:
        for each in wanted:
            self.block.evaluator.value(*each)

    def _run(self, row: Index, rows: int, step: int, first: int = 0) -> tuple[Index, Guard]:
        """Which run of eight elements a lane takes, from row `first + row` of an operand."""
        row, guard = within(row + self.lane // 4, rows)
        run, guard = within((self.warp * self.steps + step) * 4 + self.lane % 4, self.shape.depth // 8, guard)
        return (row + first) * (self.shape.depth // 8) + run, guard

    def _weights(self) -> list[list[list[Expr]]]:
        """By step and band, four words."""
        operands, width = cast("SingleOperands", self.block.evaluator.operands), self.shape.width
        runs, zeros = operands.view(self.right, 8), pack([self.block.math.unsigned(0)] * 4)

        def words(step: int, part: int, column: int) -> list[Expr]:
            run, guard = self._run(self.corner[1] + column, width, step, part * width)
            return unpack(operands.guarded(runs[run], guard, zeros))

        return [[words(step, *band) for band in self.bands] for step in range(self.steps)]

    def _slot(self, step: int, row: int) -> Expr:
        """In shared memory, where only this thread goes."""
        offset = (self.block.thread + (step * self.height + row) // 8 * THREADS) * 16
        return self.start + tirx.Cast("uint32", self.writer.index(offset))

    def _copy_left(self) -> None:
        writer, left = self.writer, self.block.evaluator.operands.array(self.left)
        for step, row in itertools.product(range(self.steps), range(0, self.height, 8)):
            run, guard = self._run(self.corner[0] + row, self.shape.rows, step)
            index, size = writer.index(run * 8), integer(16)
            if guard:
                # A copy of no bytes fills the slot with zeros.
                index, size = (tirx.Select(writer.holds(guard), x, integer(0)) for x in (index, size))
            source = tirx.address_of(tirx.BufferLoad(left.buffer, [index]))
            do(writer, "copy_async", self._slot(step, row), source, size)
        do(writer, "commit_copies")

    def _multiply(self, weights: list[list[list[Expr]]]) -> Array:
        writer, dtype = self.writer, self.kernel.nodes[self.left].type.dtype
        sums = writer.array(4 * self.patches)
        for n in range(4 * self.patches):
            sums[n] = self.block.math.real(0)
        do(writer, "await_copies", variant=[0])
        for step, row in itertools.product(range(self.steps), range(0, self.height, 16)):
            upper, lower = writer.array(4, "uint32"), writer.array(4, "uint32")
            for words, at in (upper, row), (lower, row + 8):
                do(writer, "load_words", address(words, 0), self._slot(step, at), variant=[4])
            for half, (band, right) in itertools.product((0, 2), enumerate(weights[step])):
                left = upper[half], lower[half], upper[half + 1], lower[half + 1]
                patch = address(sums, 4 * (row // 16 * len(self.bands) + band))
                do(writer, "mma", patch, *left, *right[half : half + 2], variant=[dtype])
        return sums

    def _share(self, sums: Array) -> None:
        for patch, n in itertools.product(range(self.patches), range(4)):
            cell = (self.warp * self.patches + patch) * _PATCH_STRIDE + n * _SUM_STRIDE + self.lane
            self.partial[cell] = sums[4 * patch + n]
        self.block.barrier()

    def _total(self, cell: Index, row: Index, column: Index, position: Index) -> Expr:
        first = position - row * (self.shape.parts * self.shape.width) - column
        assert not first.terms, "the epilogue reads the product only at its own place in each part"
        own = cell + first.const // self.shape.width * (self.width // 8) * _PATCH_STRIDE
        terms = [self.partial[own + warp * self.patches * _PATCH_STRIDE] for warp in range(_WARPS)]
        return self.writer.once(
            (self, own), lambda: self.writer.let(self.block.math.combine_all("sum", terms))
        )


@functools.lru_cache(maxsize=1024)
def _inputs_of(kernel: Kernel, n: int) -> frozenset[int]:
    own = frozenset([n] if n < kernel.inputs else [])
    return own.union(*(_inputs_of(kernel, arg) for arg in kernel.nodes[n].args))


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return kernel.settled is not None


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[TripProduct]:
    shape = _shape(kernel)

    def busiest(tile: tuple[int, int]) -> tuple[int, int]:
        """What a multiprocessor reads, of which the weights can mostly come early."""
        return ceil_div(shape.blocks(tile), spec.cores) * (4 * tile[0] + shape.parts * tile[1]), tile[0]

    return [
        TripProduct(tile, early) for tile in sorted(shape.tiles(), key=busiest) for early in (True, False)
    ]


def default(kernel: Kernel, spec: DeviceSpec) -> TripProduct:
    return ranked(kernel, spec)[0]
