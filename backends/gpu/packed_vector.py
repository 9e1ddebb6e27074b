"""The template for a matrix of int8 or NF4 codes times a vector, as sums along the matrix's rows.

With so few bytes to read, the limits are instructions and waiting. So a thread keeps its part of the vector
in registers, and takes 16 bytes of codes from row after row, loading the next while it works on these.
A scale multiplies the sum of its block's products.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.state.storage import BLOCK, INT8_ZERO, NF4_LEVELS, Blocks
from ...ir.types import ceil_div
from ..settings import nearest_first
from ..tir.index import Guard, Index, below, within
from ..tir.views import Reduction
from ..tir.writer import Expr, integer
from .block import THREADS, Block, next_power_of_two

_QUAD = 4
# Of four words each, that a thread has under way.
_LOADS = 4
_LEAST_TEAM, _MOST_TURNS = 8, 8
# Of a thread's registers, those that may hold operands while two blocks fit a multiprocessor.
_MOST_HELD = 112
# That a block keeps in shared memory.
_MOST_SUMS = 2048


class _Product(NamedTuple):
    """The nodes of a sum's two factors: the weight's words, and the vector."""

    words: int
    blocks: Blocks
    vector: int


def _products(kernel: Kernel) -> dict[int, _Product]:
    """By reduction, those that are laid out as the first is. Any other is evaluated element by element."""
    nodes, shape, found = kernel.nodes, kernel.domain.shape, dict[int, _Product]()
    for n in kernel.reductions:
        terms = nodes[nodes[n].args[0]]
        for weight, vector in (terms.args, terms.args[::-1]) if terms.op == "mul" else ():
            node = nodes[weight]
            if (
                node.op == "unpack"
                and node.type == (shape, "float32")
                and nodes[vector].type.size == shape[-1]
            ):
                blocks = Blocks.of(shape, node.attr["storage"])
                alike = all(blocks == other.blocks for other in found.values())
                if alike and blocks.padded == shape[-1] == nodes[vector].type.shape[-1]:
                    found[n] = _Product(node.args[0], blocks, vector)
    return found


def _scales(blocks: Blocks) -> int:
    """How many the codes in four neighbouring words have between them."""
    return blocks.width * blocks.per_word // BLOCK


def _is_common(kernel: Kernel, n: int) -> bool:
    """Whether all rows have the same sum."""
    terms = kernel.nodes[kernel.nodes[n].args[0]]
    spread = kernel.nodes[terms.args[0]].type if terms.op == "broadcast_to" else None
    return spread is not None and (spread.size, *spread.shape[-1:]) == kernel.domain.shape[-1:] * 2


@dataclass(frozen=True)
class PackedVector:
    """In each of its `turns`, a `team` of threads shares `rows` rows."""

    team: int
    rows: int
    turns: int

    @property
    def block_rows(self) -> int:
        return THREADS // self.team * self.rows * self.turns

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(Reduction(kernel).rows, self.block_rows)

    def held(self, kernel: Kernel) -> int:
        """How many registers hold codes, scales and vectors."""
        products = _products(kernel).values()
        words = sum(_QUAD + _scales(x.blocks) for x in products) * self.rows * min(self.turns, 2)
        return words + sum(_QUAD * blocks.per_word for blocks, _ in {x[1:] for x in products})

    def emit(self, kernel: Kernel, block: Block) -> None:
        PackedEmitter(self, kernel, block, block.math.subgroup_size).emit()


class PackedEmitter:
    """Runs of `subgroup` threads can shuffle. What each run has added up goes to shared memory."""

    def __init__(self, settings: PackedVector, kernel: Kernel, block: Block, subgroup: int) -> None:
        self.settings, self.kernel, self.block, self.view = settings, kernel, block, Reduction(kernel)
        self.w, self.m, self.e = block.writer, block.math, block.evaluator
        self.products = _products(kernel)
        self.first = next(iter(self.products.values()))
        self.layout = self.first.blocks
        self.common = [n for n in kernel.reductions if _is_common(kernel, n)]
        self.by_row = [n for n in kernel.reductions if n not in self.common]
        self.seat, self.member = divmod(block.thread, settings.team)
        self.subgroup, self.span = subgroup, min(subgroup, settings.team)
        self.parts = settings.team // self.span
        self.sums = block.shared(self.parts * len(self.by_row) * settings.block_rows, "float32")

    def shuffle(self, x: Expr, mask: int) -> Expr:
        return self.m.shuffle(x, mask)

    def keep_levels(self) -> None:
        """Each is in a bank of its own, so threads never queue for them."""
        self.levels = self.block.shared(NF4_LEVELS.size, "float32")
        with self.w.when(below(self.block.thread, NF4_LEVELS.size)):
            self.levels[self.block.thread % NF4_LEVELS.size] = self.own_level()
        self.block.barrier()

    def own_level(self) -> Expr:
        place = self.block.thread % NF4_LEVELS.size + self.layout.first_level
        return self.w.let(self.m.from_bits(self.e.value(self.first.words, place)))

    def level(self, word: Expr, plane: int) -> Expr:
        code = (word >> integer(plane * self.layout.bits)) & integer(2**self.layout.bits - 1)
        if self.layout.bits == 8:
            # As the low bits of 2^23, which is quicker than a conversion.
            offset = self.w.let(self.m.from_bits(code | integer(0x4B000000)))
            return self.w.let(offset - self.m.real(2**23 + INT8_ZERO))
        return self.w.let(self.levels[Index.variable(self.w.let(code), NF4_LEVELS.size)])

    def emit(self) -> None:
        """Each row's epilogue has a thread of its own."""
        count, quads = self.settings.block_rows, self.layout.row_words // _QUAD
        own, leader = within(self.block.thread, count)
        row, leader = within(self.block.number * count + own, self.view.rows, leader)
        self.e.prefetch(self.view.row_outputs, row, leader)
        shares = {n: self._share(n) for n in self.common}
        if self.layout.bits == 4:
            self.keep_levels()
        with self.w.loop(ceil_div(quads, self.settings.team)) as trip:
            self._trip(trip, *within(trip * self.settings.team + self.member, quads))
        cells = {n: self._published(share) for n, share in shares.items()}
        for i, n in enumerate(self.by_row):
            firsts = (self._cell(Index.of(part), Index.of(i)) for part in range(self.parts))
            cells[n] = [self.sums[first + own] for first in firsts]
        self.block.barrier()
        with self.w.when(leader):
            self.e.hold({n: self.m.combine_all("sum", terms) for n, terms in cells.items()})
            self.e.queue(self.view.row_outputs, row, leader)
            self.e.flush()

    def _share(self, n: int) -> Expr:
        """This thread's part of a common sum, which the whole block makes once."""
        total, quads = self.w.array(1), self.view.length // _QUAD
        total[0] = self.m.real(0)
        with self.w.loop(ceil_div(quads, THREADS)) as trip:
            quad, guard = within(trip * THREADS + self.block.thread, quads)
            total[0] = total[0] + self._plain_sum(n, [quad * _QUAD + i for i in range(_QUAD)], guard)
        return self.w.let(total[0])

    def _published(self, share: Expr) -> list[Expr]:
        """The terms of a common sum, to be read after a barrier."""
        array = self.block.shared(THREADS // self.subgroup, "float32")
        (total,) = self._across_lanes([share], self.subgroup)
        run, lane = divmod(self.block.thread, self.subgroup)
        with self.w.when(below(lane, 1)):
            array[run] = total
        return [array[run] for run in range(THREADS // self.subgroup)]

    def _plain_sum(self, n: int, positions: list[Index], guard: Guard) -> Expr:
        terms = [self.e.value(self.kernel.nodes[n].args[0], at, guard) for at in positions]
        return self._masked(self.m.combine_all("sum", terms), guard)

    def _masked(self, x: Expr, guard: Guard) -> Expr:
        x = self.w.let(x)
        return self.w.let(self.m.select(self.w.holds(guard), x, self.m.real(0))) if guard else x

    def _trip(self, trip: Index, quad: Index, guard: Guard) -> None:
        """All the block's rows, at the columns whose codes lie in one `quad` of words."""
        width, planes, turns = self.layout.width, self.layout.per_word, self.settings.turns
        group, place = divmod(quad, width // _QUAD)
        columns = [(group * planes + p) * width + place * _QUAD + i for p in range(planes) for i in range(4)]
        first = self._load(Index(), quad, guard)
        coming = {key: [self.w.array(1, "int32") for _ in words] for key, words in first.items()}

        def keep(loaded: dict[tuple[int, int], list[Expr]]) -> None:
            for key, words in loaded.items():
                for register, word in zip(coming[key], words, strict=True):
                    register[0] = word

        keep(first)
        vectors = {n: [self.e.value(x.vector, c, guard) for c in columns] for n, x in self.products.items()}
        with self.w.loop(turns, kind="rolled") as turn:
            held = {key: [self.w.let(register[0]) for register in own] for key, own in coming.items()}
            if turns > 1:
                after, goes_on = within(turn + 1, turns)
                with self.w.when(goes_on):
                    keep(self._load(after, quad, guard))
            sums = []
            for n, (r, row, inside) in itertools.product(self.by_row, self._rows(turn, guard)):
                if n in self.products:
                    sums.append(self._masked(self._product(vectors[n], held[n, r]), guard))
                else:
                    sums.append(self._plain_sum(n, [row * self.view.length + c for c in columns], inside))
            self._add(trip, turn, sums)

    def _first_row(self, turn: Index) -> Index:
        """Of this team, within the block."""
        return (turn * (THREADS // self.settings.team) + self.seat) * self.settings.rows

    def _rows(self, turn: Index, guard: Guard) -> Iterator[tuple[int, Index, Guard]]:
        first = self.block.number * self.settings.block_rows + self._first_row(turn)
        return ((r, *within(first + r, self.view.rows, guard)) for r in range(self.settings.rows))

    def _load(self, turn: Index, quad: Index, guard: Guard) -> dict[tuple[int, int], list[Expr]]:
        """For each product and row, four words of codes and then the scales of their blocks."""
        layout, loaded = self.layout, {}
        count = _scales(layout)
        for r, row, inside in self._rows(turn, guard):
            scale = layout.first_scale + row * layout.row_blocks + quad // (layout.width // _QUAD) * count
            places = [row * layout.row_words + quad * _QUAD + i for i in range(_QUAD)]
            places += [scale + i for i in range(count)]
            for n, product in self.products.items():
                loaded[n, r] = [self.e.value(product.words, place, inside) for place in places]
        return loaded

    def _product(self, vector: list[Expr], words: list[Expr]) -> Expr:
        total, scales = self.m.real(0), words[_QUAD:]
        each = len(vector) // len(scales)
        for first, scale in zip(range(0, len(vector), each), scales, strict=True):
            partial = None
            for i in range(first, first + each):
                factors = self.level(words[i % _QUAD], i // _QUAD), vector[i]
                partial = self.w.let(
                    self.m.mul(*factors) if partial is None else self.m.fma(*factors, partial)
                )
            total = self.w.let(self.m.fma(partial, self.m.from_bits(scale), total))
        return total

    def _cell(self, part: Index, reduction: Index) -> Index:
        return (part * len(self.by_row) + reduction) * self.settings.block_rows

    def _add(self, trip: Index, turn: Index, sums: list[Expr]) -> None:
        """A cell is the same thread's on every trip."""
        part, lane = divmod(self.member, self.span)
        padded = sums + [self.m.real(0)] * (next_power_of_two(len(sums)) - len(sums))
        for i, total in enumerate(self._across_lanes(padded, self.span)):
            number, guard = within(lane + i * self.span, len(sums))
            reduction, r = divmod(number, self.settings.rows)
            cell = self._cell(part, reduction) + self._first_row(turn) + r
            with self.w.when(guard | below(trip, 1)):
                self.sums[cell] = total
            if trip.hi:
                with self.w.when(guard | below(0 - trip, 0)):
                    self.sums[cell] = self.sums[cell] + total

    def _across_lanes(self, sums: list[Expr], span: int) -> list[Expr]:
        """While there are several sums, partners each keep half of them, and hand over the other half.

        So a lane is left with the sum of its own number, and with every `span`th after that.
        """
        for step in range(span.bit_length() - 1):
            kept, given = sums, sums
            if len(sums) > 1:
                even = self.w.holds(below(self.block.thread // (1 << step) % 2, 1))
                pairs = list(zip(sums[::2], sums[1::2], strict=True))
                kept = [self.m.select(even, a, b) for a, b in pairs]
                given = [self.m.select(even, b, a) for a, b in pairs]
            sums = [self.w.let(a + self.shuffle(b, 1 << step)) for a, b in zip(kept, given, strict=True)]
        return sums


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    view, reductions = Reduction(kernel), (kernel.nodes[n] for n in kernel.reductions)
    sums = all((node.op, node.type.dtype) == ("sum", "float32") for node in reductions)
    along_rows = view.inner and view.length == view.run == kernel.domain.shape[-1]
    return sums and along_rows and len(view.stages) == 1 and not view.full_outputs and bool(_products(kernel))


def _fits(settings: PackedVector, kernel: Kernel, subgroup: int) -> bool:
    sums = ceil_div(settings.team, max(subgroup, 1)) * len(kernel.reductions) * settings.block_rows
    return settings.block_rows <= THREADS and sums <= _MOST_SUMS and settings.held(kernel) <= _MOST_HELD


def filling(kernel: Kernel, cores: int, subgroup: int, loads: int) -> PackedVector:
    """A team spans a row if it can. It takes more rows, then more turns, while the blocks fill the device."""
    products = _products(kernel)
    quads = next(iter(products.values())).blocks.row_words // _QUAD
    chosen = PackedVector(min(max(next_power_of_two(quads), _LEAST_TEAM), THREADS), 1, 1)
    while chosen.turns < _MOST_TURNS:
        if 2 * chosen.rows * len(products) <= loads:
            larger = replace(chosen, rows=2 * chosen.rows)
        else:
            larger = replace(chosen, turns=2 * chosen.turns)
        if not _fits(larger, kernel, subgroup) or larger.blocks(kernel) < 1.5 * cores:
            break
        chosen = larger
    return chosen


def around(usual: PackedVector, kernel: Kernel, subgroup: int) -> list[PackedVector]:
    found = (replace(usual, rows=rows, turns=turns) for rows in (1, 2, 4, 8) for turns in (1, 2, 4, 8))
    return nearest_first(usual, (each for each in found if each == usual or _fits(each, kernel, subgroup)))


def default(kernel: Kernel, spec: DeviceSpec) -> PackedVector:
    return filling(kernel, spec.cores, spec.subgroup_size, _LOADS)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[PackedVector]:
    return around(default(kernel, spec), kernel, spec.subgroup_size)
