"""What a GPU template works with: one block of threads, its shared memory and its operands."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tvm import tirx

from ...ir.device import BLOCK_THREADS
from ...ir.dtypes import is_float, is_half
from ...ir.kernel import Kernel
from ...ir.plan import TensorMap
from ..tir.evaluator import Evaluator, Operands, Store
from ..tir.index import Guard, Index
from ..tir.scalar import Math
from ..tir.skips import branches
from ..tir.writer import Array, Expr, Writer, integer

# One size for every template but a SoloSettings, so that any kernels can share a launch.
THREADS = BLOCK_THREADS


@dataclass
class Block:
    """`shared(size, dtype)` gives a new array of shared memory, uninitialised.

    `reserve_dynamic(nbytes, resident)` asks for CUDA's dynamic shared memory, and for so few registers that
    this many blocks fit a multiprocessor.

    `tensor_map(map)` gives a map's address. Its `parameter` is the number of the kernel's operand.

    `await_inputs()` is for a SoloSettings, which calls it once, in all threads, before it touches an operand.
    """

    writer: Writer
    math: Math
    evaluator: Evaluator
    number: Index
    thread: Index
    shared: Callable[[int, str], Array]
    reserve_dynamic: Callable[[int, int], None]
    tensor_map: Callable[[TensorMap], Expr]
    await_inputs: Callable[[], None]

    def barrier(self) -> None:
        """Every thread of the block must reach it."""
        self.writer.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def skipping(self, total: int, rows: int, compute: Callable[[], None], blank: Callable[[], None]) -> None:
        """For blocks that each have `rows` of the `total`. All the threads of one go the same way."""
        if not self.evaluator.kernel.skips.rows:
            return compute()
        guards = branches(self.evaluator, total, self.number * rows, rows)
        for guard, write in zip(guards, (compute, blank), strict=True):
            with self.writer.when(guard):
                write()


class Settings(Protocol):
    """A template with its settings chosen."""

    def blocks(self, kernel: Kernel) -> int: ...

    def emit(self, kernel: Kernel, block: Block) -> None: ...


@runtime_checkable
class SoloSettings(Settings, Protocol):
    """One that never shares a launch. It sets its block's size, and itself awaits its inputs."""

    @property
    def threads(self) -> int: ...


def pack(values: Sequence[Expr]) -> Expr:
    return tirx.Shuffle(list(values), [integer(lane) for lane in range(len(values))])


def unpack(quad: Expr) -> list[Expr]:
    return [tirx.Shuffle([quad], [integer(lane)]) for lane in range(4)]


class SingleOperands(Operands):
    """`view(operand, lanes)` sees a buffer in groups of elements. Groups of halves are unsigned integers.

    Where buffers hold only words, a half is read from its pair. The back end makes storing one safe.
    """

    def __init__(self, writer: Writer, math: Math, kernel: Kernel, view: Callable[[int, int], Array]) -> None:
        super().__init__(writer, math, lambda operand: view(operand, 1))
        self._types, self.view = kernel.operands, view

    def guarded(self, loaded: Expr, guard: Guard, zero: Expr) -> Expr:
        return self.writer.let(tirx.if_then_else(self.writer.holds(guard), loaded, zero) if guard else loaded)

    def load(self, operand: int, position: Index, guard: Guard) -> Expr:
        dtype, u = self._types[operand].dtype, self.math.unsigned
        if not is_half(dtype):
            return super().load(operand, position, guard)
        if self.math.words_only:
            pair, side = divmod(position, 2)
            word = self.guarded(self.view(operand, 2)[pair], guard, u(0))
            bits = (word >> tirx.Cast("uint32", self.writer.index(side * 16))) & u(0xFFFF)
        else:
            bits = self.guarded(tirx.Cast("uint32", self.array(operand)[position]), guard, u(0))
        return self.math.widen(bits, dtype)

    def store(self, stores: Sequence[Store]) -> None:
        for store in stores:
            dtype = self._types[store.operand].dtype
            if is_half(dtype):
                bits = self.math.narrow(store.value, dtype)
                store = store._replace(value=bits if self.math.words_only else tirx.Cast("uint16", bits))
            super().store([store])


class QuadOperands(SingleOperands):
    """Moves four elements at once wherever a position provably lies in an aligned group of four.

    Templates ask for single elements. Neighbours then share one load, and their stores are merged.
    """

    def __init__(self, writer: Writer, math: Math, kernel: Kernel, view: Callable[[int, int], Array]) -> None:
        super().__init__(writer, math, kernel, view)
        # TVM's WGSL generator fails on integer vectors.
        self._codes = () if math.words_only else [x.args[0] for x in kernel.nodes if x.op == "unpack"]

    def _aligned(self, operand: int, position: Index, lanes: int) -> tuple[Index, int] | None:
        """Which run of `lanes` elements, and which of those. Only halves come in runs of eight."""
        type = self._types[operand]
        fits = is_float(type.dtype) or operand in self._codes if lanes == 4 else is_half(type.dtype)
        if not fits or type.size % lanes or any(c % lanes for c in position.terms.values()):
            return None
        run, lane = divmod(position, lanes)
        return run, lane.const

    def _whole_runs(
        self, stores: Sequence[Store], lanes: int, otherwise: Callable[[Sequence[Store]], None]
    ) -> Iterator[tuple[int, Guard, Index, list[Expr]]]:
        """The operand, guard, place and values of each run that is stored whole. `otherwise` gets others."""
        groups = defaultdict(list)
        for store in stores:
            place = self._aligned(store.operand, store.position, lanes)
            groups[store.operand, store.guard, place[0] if place else None].append(store)
        for (operand, guard, run), group in groups.items():
            if run is None or len(group) != lanes:
                otherwise(group)
            else:
                ordered = sorted(group, key=lambda store: store.position.const)
                yield operand, guard, run, [store.value for store in ordered]

    def load(self, operand: int, position: Index, guard: Guard) -> Expr:
        place = self._aligned(operand, position, 4)
        if place is None:
            return super().load(operand, position, guard)

        def load_quad() -> list[Expr]:
            if is_half(self._types[operand].dtype):
                return self._load_halves(operand, place[0], guard)
            zeros = pack([self.math.literal(0, self._types[operand].dtype)] * 4)
            return unpack(self.guarded(self.view(operand, 4)[place[0]], guard, zeros))

        return self.writer.once((self, operand, place[0], guard), load_quad)[place[1]]

    def store(self, stores: Sequence[Store]) -> None:
        for operand, guard, quad, values in self._whole_runs(stores, 4, super().store):
            with self.writer.when(guard):
                if is_half(self._types[operand].dtype):
                    self._store_halves(operand, quad, values)
                else:
                    self.view(operand, 4)[quad] = pack(values)

    def _load_halves(self, operand: int, quad: Index, guard: Guard) -> list[Expr]:
        u = self.math.unsigned
        if self.math.words_only:
            words = [self.guarded(self.view(operand, 2)[quad * 2 + i], guard, u(0)) for i in (0, 1)]
        else:
            both = self.guarded(self.view(operand, 4)[quad], guard, pack([u(0), u(0)]))
            words = [tirx.Shuffle([both], [integer(i)]) for i in (0, 1)]
        return self.widened(words, self._types[operand].dtype)

    def widened(self, words: Sequence[Expr], dtype: str) -> list[Expr]:
        u = self.math.unsigned
        return [self.math.widen(bits, dtype) for word in words for bits in (word & u(0xFFFF), word >> u(16))]

    def narrowed(self, values: Sequence[Expr], dtype: str) -> list[Expr]:
        bits = [self.math.narrow(value, dtype) for value in values]
        pairs = zip(bits[::2], bits[1::2], strict=True)
        return [self.writer.let(low | (high << self.math.unsigned(16))) for low, high in pairs]

    def _store_halves(self, operand: int, quad: Index, values: Sequence[Expr]) -> None:
        words = self.narrowed(values, self._types[operand].dtype)
        if self.math.words_only:
            for i, word in enumerate(words):
                self.view(operand, 2)[quad * 2 + i] = word
        else:
            self.view(operand, 4)[quad] = pack(words)


class OctetOperands(QuadOperands):
    """Moves halves eight at once, for a CUDA template whose threads each take runs of eight."""

    def load(self, operand: int, position: Index, guard: Guard) -> Expr:
        place, u = self._aligned(operand, position, 8), self.math.unsigned
        if place is None:
            return super().load(operand, position, guard)

        def load_octet() -> list[Expr]:
            words = unpack(self.guarded(self.view(operand, 8)[place[0]], guard, pack([u(0)] * 4)))
            return self.widened(words, self._types[operand].dtype)

        return self.writer.once((self, "octet", operand, place[0], guard), load_octet)[place[1]]

    def store(self, stores: Sequence[Store]) -> None:
        for operand, guard, octet, values in self._whole_runs(stores, 8, super().store):
            words = self.narrowed(values, self._types[operand].dtype)
            with self.writer.when(guard):
                self.view(operand, 8)[octet] = pack(words)


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
