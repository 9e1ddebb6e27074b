"""The template for sorts, merges and searches. A block sorts whole rows, by Batcher's bitonic network."""

from dataclasses import dataclass

from tvm import tirx

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.ops.ordering import LAST_KEY
from ...ir.types import ceil_div
from ..settings import nearest_first
from ..tir import sorted_runs
from ..tir.index import Index, below, within
from ..tir.writer import Array, Expr, integer
from .block import THREADS, Block, next_power_of_two


def _length(kernel: Kernel) -> int:
    return kernel.nodes[kernel.nodes[kernel.anchors[0]].args[0]].type.shape[-1]


@dataclass(frozen=True)
class Sort:
    """A block holds `cells` keys, in rows that are padded to a power of two."""

    cells: int

    def blocks(self, kernel: Kernel) -> int:
        rows = kernel.domain.size // kernel.domain.shape[-1]
        return ceil_div(rows * next_power_of_two(_length(kernel)), self.cells)

    def emit(self, kernel: Kernel, block: Block) -> None:
        w, e = block.writer, block.evaluator
        source, payload = kernel.nodes[kernel.anchors[0]].args
        length, count = _length(kernel), kernel.domain.shape[-1]
        rows, width = kernel.domain.size // count, next_power_of_two(length)
        seats, keys, places = self.cells // width, *(block.shared(self.cells, "int32") for _ in range(2))
        for first in range(0, self.cells, THREADS):
            seat, place = divmod(block.thread + first, width)
            row, guard = within(block.number * seats + seat, rows)
            column, guard = within(place, length, guard)
            keys[block.thread + first] = e.masked(source, row * length + column, guard, LAST_KEY)
            places[block.thread + first] = w.index(place)
        block.barrier()
        if width > 1:
            with w.loop(width.bit_length() - 1) as level, w.loop(level + 1) as step:
                gap = w.let(integer(1) << w.index(level - step))
                # A level first sets its two halves against each other, from the outside in.
                flipped = block.math.select(w.holds(below(step, 1)), gap + gap - integer(1), gap)
                self._exchange(block, keys, places, gap, w.let(flipped))
        for first in range(0, seats * count, THREADS):
            number, guard = within(block.thread + first, seats * count)
            seat, place = divmod(number, count)
            row, guard = within(block.number * seats + seat, rows, guard)
            with w.when(guard):
                cell = seat * width + place
                at = row * length + Index.variable(w.let(places[cell]), length)
                sorted_runs.hold_sorted(e, keys[cell], lambda at=at: e.value(payload, at))  # type: ignore[misc]
                e.queue(range(len(kernel.outputs)), row * count + place)
                e.flush()

    def _exchange(self, block: Block, keys: Array, places: Array, gap: Expr, flipped: Expr) -> None:
        """Orders each cell whose bit `gap` is clear and the one that differs from it in the bits `flipped`.

        Equal keys go by their first places, which keeps the sort stable and the padding last.
        """
        w, m = block.writer, block.math
        for first in range(0, self.cells // 2, THREADS):
            pair = w.let(w.index(block.thread + first))
            lower = w.let(pair + (pair & -gap))
            low, high = (Index.variable(each, self.cells) for each in (lower, w.let(lower ^ flipped)))
            a, b, of_a, of_b = (w.let(array[cell]) for array in (keys, places) for cell in (low, high))
            with w.when(m.either(m.less(b, a), m.both(tirx.EQ(a, b), m.less(of_b, of_a)))):
                keys[low], keys[high], places[low], places[high] = b, a, of_b, of_a
        block.barrier()


@dataclass(frozen=True)
class Merge:
    """A thread makes `run` consecutive elements."""

    run: int

    def _runs(self, kernel: Kernel) -> tuple[int, int]:
        """In all, and in a row."""
        count = kernel.domain.shape[-1]
        return kernel.domain.size // count * ceil_div(count, self.run), ceil_div(count, self.run)

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(self._runs(kernel)[0], THREADS)

    def emit(self, kernel: Kernel, block: Block) -> None:
        runs, in_row = self._runs(kernel)
        number, guard = within(block.number * THREADS + block.thread, runs)
        with block.writer.when(guard):
            row, run = divmod(number, in_row)
            sorted_runs.merge(kernel, block.evaluator, row, run * self.run, self.run)


@dataclass(frozen=True)
class Search:
    """A thread makes `runs` elements, whose loads overlap."""

    runs: int

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(kernel.domain.size, THREADS * self.runs)

    def emit(self, kernel: Kernel, block: Block) -> None:
        for run in range(self.runs):
            place = within((block.number * self.runs + run) * THREADS + block.thread, kernel.domain.size)
            sorted_runs.search(kernel, block.evaluator, *place)
            block.evaluator.queue(range(len(kernel.outputs)), *place)
        block.evaluator.flush()


def default(kernel: Kernel, spec: DeviceSpec) -> Sort | Merge | Search:
    op = kernel.nodes[kernel.anchors[0]].op
    if op == "sort":
        return Sort(max(next_power_of_two(_length(kernel)), 2 * THREADS))
    return Merge(4) if op == "merge" else Search(1)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Sort | Merge | Search]:
    usual = default(kernel, spec)
    if isinstance(usual, Sort):
        return [usual, *(Sort(cells) for cells in (4 * THREADS,) if cells > usual.cells)]
    return nearest_first(usual, map(type(usual), (1, 2, 4, 8, 16) if isinstance(usual, Merge) else (1, 2)))
