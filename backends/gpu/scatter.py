"""The template for scatter_add. It uses no atomics, so the same ids always give the same bits.

A block owns some rows and columns of the result. Its threads first test the ids together, each noting in one
word which of its ids fall in the block's rows. Then they add up the updates of those ids alone.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.types import ceil_div
from ..tir.index import Index, below, flatten, unflatten, within
from ..tir.views import Lines
from ..tir.writer import Expr, integer
from .block import THREADS, Block, next_power_of_two, pack, unpack

# A word has a bit for each id that its thread tested, and above those their count.
_WORD_IDS = 24

# A summary says whether any of this many words has a bit set.
_SUMMARY_WORDS = 16


class _Extents:
    """The result as [outer, rows, inner], and the updates as [outer, ids, inner].

    A column is a run of `width` neighbours along inner, at one place along outer.
    """

    def __init__(self, kernel: Kernel) -> None:
        node = kernel.nodes[kernel.anchors[0]]
        lines = Lines(kernel)
        self.outer, self.rows, self.inner = lines.outer, lines.length, lines.inner
        self.ids = kernel.nodes[node.args[1]].type.size
        self.width = 4 if self.inner % 4 == 0 else 1
        self.columns = self.outer * self.inner // self.width
        self.rounds = ceil_div(self.ids, THREADS * _WORD_IDS)
        self.word_ids = ceil_div(self.ids, THREADS * self.rounds)


@dataclass(frozen=True)
class Scatter:
    """lanes    threads side by side along the columns
    slices   groups of threads that share out the ids, for rows that many ids name
    rows     the rows that one thread holds in registers

    The first two are powers of two. The threads left over are bands, each with rows of its own.
    """

    lanes: int
    slices: int
    rows: int

    @property
    def bands(self) -> int:
        return THREADS // (self.lanes * self.slices)

    def grid(self, extents: _Extents) -> tuple[int, int]:
        return ceil_div(extents.rows, self.bands * self.rows), ceil_div(extents.columns, self.lanes)

    def blocks(self, kernel: Kernel) -> int:
        return math.prod(self.grid(_Extents(kernel)))

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, kernel, block).emit()


class _Emitter:
    def __init__(self, settings: Scatter, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block = settings, kernel, block
        self.writer, self.math, self.evaluator = block.writer, block.math, block.evaluator
        self.extents = extents = _Extents(kernel)
        self.base, self.ids, self.updates = kernel.nodes[kernel.anchors[0]].args
        row_tile, column_tile = unflatten(block.number, settings.grid(extents))
        self.slice, band, lane = unflatten(block.thread, (settings.slices, settings.bands, settings.lanes))
        self.block_row = row_tile * (settings.bands * settings.rows)
        self.first_row = self.block_row + band * settings.rows
        self.column, self.has_column = within(column_tile * settings.lanes + lane, extents.columns)
        self.sums = self.writer.array(settings.rows * extents.width)
        self.words = block.shared(THREADS + THREADS // _SUMMARY_WORDS, "int32")

    def emit(self) -> None:
        for i in range(self.settings.rows * self.extents.width):
            self.sums[i] = self.math.real(0)
        with self.writer.loop(self.extents.rounds) as round:
            first_id = round * (THREADS * self.extents.word_ids)
            self._test_ids(first_id)
            for word in self._words_of_slice():
                self._add_hits(first_id + word, self.writer.let(self.words[word]))
            if self.extents.rounds > 1:
                self.block.barrier()
        if self.settings.slices > 1:
            self._join_slices()
        with self.writer.when(below(self.slice, 1)):
            self._store()

    def _positions(self, row: Index, rows: int) -> list[Index]:
        extents = self.extents
        outer, inner = unflatten(self.column, (extents.outer, extents.inner // extents.width))
        shape = extents.outer, rows, extents.inner
        return [flatten((outer, row, inner * extents.width + i), shape) for i in range(extents.width)]

    def _id_among(self, id: Expr, first: Index, count: int) -> Expr:
        """Rows past the last are never stored, so an id that names one needs no test of its own."""
        return tirx.And(tirx.GE(id, self.writer.index(first)), tirx.LT(id, self.writer.index(first + count)))

    def _test_ids(self, first_id: Index) -> None:
        word = self.writer.array(1, "int32")
        word[0] = integer(0)
        with self.writer.loop(self.extents.word_ids) as bit:
            position, guard = within(first_id + bit * THREADS + self.block.thread, self.extents.ids)
            id = self.evaluator.masked(self.ids, position, guard, fill=-1)
            hit = self._id_among(id, self.block_row, self.settings.bands * self.settings.rows)
            mark = (integer(1) << self.writer.index(bit)) + integer(1 << _WORD_IDS)
            word[0] = word[0] + self.math.select(hit, mark, integer(0))
        self.words[self.block.thread] = word[0]
        self.block.barrier()

    def _words_of_slice(self) -> Iterator[Index]:
        """Yields once, inside the loops over this thread's share of the words."""
        writer, count = self.writer, THREADS // self.settings.slices
        if count < 2 * _SUMMARY_WORDS:
            with writer.loop(count) as word:
                yield self.slice * count + word
            return
        summary, guard = within(self.block.thread, THREADS // _SUMMARY_WORDS)
        with writer.when(guard):
            words = (self.words[summary * _SUMMARY_WORDS + i] for i in range(_SUMMARY_WORDS))
            self.words[summary + THREADS] = functools.reduce(lambda a, b: a | b, words)
        self.block.barrier()
        with writer.loop(count // _SUMMARY_WORDS) as step:
            summary = self.slice * (count // _SUMMARY_WORDS) + step
            any_hit = tirx.NE(self.words[summary + THREADS], integer(0))
            with writer.when(any_hit), writer.loop(_SUMMARY_WORDS) as word:
                yield summary * _SUMMARY_WORDS + word

    def _add_hits(self, first_id: Index, word: Expr) -> None:
        writer, math, extents = self.writer, self.math, self.extents
        left = writer.array(1, "int32")
        left[0] = word
        with writer.loop(Index.variable(writer.let(word >> integer(_WORD_IDS)), extents.word_ids + 1)):
            lowest = writer.let(left[0] & -left[0])
            left[0] = left[0] - lowest
            # Its number is its exponent as a float, which every target can find.
            exponent = math.cast(math.to_bits(math.cast(lowest, "float32")) >> math.unsigned(23), "int32")
            bit = Index.variable(writer.let(exponent - 127), extents.word_ids)
            hit = Index.variable(writer.let(writer.index(first_id + bit * THREADS)), extents.ids)
            if self.settings.bands * self.settings.rows == 1:
                self._add(hit, [None])
                return
            id = self.evaluator.value(self.ids, hit)
            with writer.when(self._id_among(id, self.first_row, self.settings.rows)):
                self._add(
                    hit, [tirx.EQ(id, writer.index(self.first_row + i)) for i in range(self.settings.rows)]
                )

    def _add(self, hit: Index, matches: list[Expr]) -> None:
        for lane, position in enumerate(self._positions(hit, self.extents.ids)):
            update = self.evaluator.value(self.updates, position, self.has_column)
            for row, match in enumerate(matches):
                at = row * self.extents.width + lane
                added = tirx.Add(self.sums[at], update)
                self.sums[at] = added if len(matches) == 1 else self.math.select(match, added, self.sums[at])

    def _join_slices(self) -> None:
        """Leaves the totals with the first slice."""
        partials, stride = self.block.shared(THREADS, "float32x4"), THREADS // self.settings.slices
        count = self.settings.rows * self.extents.width
        for first in range(0, count, 4):
            own = range(first, min(first + 4, count))
            if first:
                self.block.barrier()
            partials[self.block.thread] = pack([self.sums[min(first + i, count - 1)] for i in range(4)])
            self.block.barrier()
            seat, guard = within(self.block.thread, stride)
            with self.writer.when(guard), self.writer.loop(self.settings.slices, 1) as other:
                for i, part in zip(
                    own, unpack(self.writer.let(partials[other * stride + seat])), strict=False
                ):
                    self.sums[i] = tirx.Add(self.sums[i], part)

    def _store(self) -> None:
        for i in range(self.settings.rows):
            row, guard = within(self.first_row + i, self.extents.rows, self.has_column)
            for lane, position in enumerate(self._positions(row, self.extents.rows)):
                base = self.evaluator.value(self.base, position, guard)
                self.evaluator.hold(
                    {self.kernel.anchors[0]: tirx.Add(base, self.sums[i * self.extents.width + lane])}
                )
                self.evaluator.queue(range(len(self.kernel.outputs)), position, guard)
            self.evaluator.flush()


def candidates(kernel: Kernel) -> Iterator[Scatter]:
    extents, powers = _Extents(kernel), [1 << n for n in range(THREADS.bit_length())]
    for lanes, slices, rows in itertools.product(powers, powers, (1, 2, 4, 8)):
        # Fewer than eight lanes would waste most of each line that is read.
        narrowest, widest = min(8, next_power_of_two(extents.columns)), next_power_of_two(extents.columns)
        if narrowest <= lanes <= widest and lanes * slices <= THREADS and rows < 2 * extents.rows:
            yield Scatter(lanes, slices, rows)


def default(kernel: Kernel, spec: DeviceSpec) -> Scatter:
    return ranked(kernel, spec)[0]


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Scatter]:
    extents = _Extents(kernel)

    def cost(settings: Scatter) -> tuple[float, float]:
        """By how much it could pass the driver's loop limit, and then a rough time in microseconds."""
        words = extents.rounds * THREADS / settings.slices
        iterations = words * (extents.word_ids + 3) + extents.rounds * (extents.word_ids + 20) + 8 * THREADS
        excess = max(0, iterations - spec.max_iterations) if spec.max_iterations else 0
        hits = extents.ids * min(1, settings.bands * settings.rows / extents.rows) / settings.slices
        sums = settings.rows * extents.width
        work = 8 * extents.ids / THREADS + words / 4 + hits * (20 + 2 * sums) + sums * (8 + settings.slices)
        # Real ids are skewed, and the updates of the commonest row are read one after another.
        longest = max(hits, extents.ids / 32 / settings.slices)
        return excess, math.prod(settings.grid(extents)) * THREADS * work / spec.flops_per_us + 0.4 * longest

    return sorted(candidates(kernel), key=cost)
