"""The template for a matrix of int8 or NF4 codes times a vector, as sums along the matrix's rows.

With so few bytes to read, the limit is the pipe that loads and shuffles share. So a thread takes 16 bytes of
codes at a time from several rows, which share its part of the vector. An NF4 level is one shuffle from the
lane that holds it, and a scale multiplies the sum of its block's products.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.state.storage import NF4_LEVELS, Blocks
from ....ir.types import ceil_div
from ...gpu.block import THREADS, Block, next_power_of_two
from ...settings import nearest_first
from ...tir.evaluator import places_of
from ...tir.index import Guard, Index, below, within
from ...tir.views import Reduction
from ...tir.writer import Expr, integer
from . import instructions
from .matrix_vector import Prefetching

_WARP, _QUAD = 32, 4
_LEAST_TEAM, _ROWS = 8, 4
# Of four words each, that a thread has under way.
_MOST_LOADS = 8
# Blocks on a multiprocessor: with fewer, the products of a model of 1B weights need a second wave.
_RESIDENT = 4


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


@dataclass(frozen=True)
class PackedVector(Prefetching):
    """`team` threads share `rows` rows. In one trip each reads `runs` times four words of each."""

    team: int
    rows: int
    runs: int

    prefetched_bytes: ClassVar[int] = 24 * 2**20

    def blocks(self, kernel: Kernel) -> int:
        return ceil_div(Reduction(kernel).rows // self.rows, THREADS // self.team)

    def emit(self, kernel: Kernel, block: Block) -> None:
        instructions.do(block.writer, "release_dependents")
        if self.rows <= _ROWS:
            block.reserve_dynamic(0, _RESIDENT)
        _Emitter(self, kernel, block).emit()


class _Emitter:
    def __init__(self, settings: PackedVector, kernel: Kernel, block: Block) -> None:
        self.settings, self.kernel, self.block, self.view = settings, kernel, block, Reduction(kernel)
        self.w, self.m, self.e = block.writer, block.math, block.evaluator
        self.products = _products(kernel)
        self.layout = next(iter(self.products.values())).blocks
        self.seat, self.member = divmod(block.thread, settings.team)
        group = block.number * (THREADS // settings.team) + self.seat
        group, self.guard = within(group, self.view.rows // settings.rows)
        self.first_row = group * settings.rows

    def emit(self) -> None:
        """Member `r` of a team ends with the sums of its row `r`."""
        rows = self.settings.rows
        row, leader = self.first_row + self.member % rows, self.guard | below(self.member, rows)
        self.e.prefetch(self.view.row_outputs, row, leader)
        self.e.hold(self._across_warps({n: self._across_lanes(sums) for n, sums in self._sums().items()}))
        with self.w.when(leader):
            self.e.queue(self.view.row_outputs, row, leader)
            self.e.flush()

    def _sums(self) -> dict[int, list[Expr]]:
        """This thread's share of each reduction, by row. One that all rows have in common is made once."""
        team, runs, quads = self.settings.team, self.settings.runs, self.layout.row_words // _QUAD
        counts = {n: 1 if self._is_common(n) else self.settings.rows for n in self.kernel.reductions}
        totals = {(n, r): self.w.array(1) for n, count in counts.items() for r in range(count)}
        for total in totals.values():
            total[0] = self.m.real(0)
        levels = {n: self._own_level(product) for n, product in self.products.items()}
        with self.w.loop(ceil_div(quads, team * runs)) as trip:
            places = [within((trip * runs + run) * team + self.member, quads) for run in range(runs)]
            steps = [(self._columns(quad), guard | self.guard) for quad, guard in places]
            loaded = [
                {(n, r): self._load(n, r, *step) for n, r in totals if n in self.products} for step in steps
            ]
            for (columns, guard), words in zip(steps, loaded, strict=True):
                for (n, r), total in totals.items():
                    if n in self.products:
                        term = self._product(self.products[n].vector, levels[n], words[n, r], guard)
                    else:
                        positions = (self._position(r, column) for column in columns)
                        terms = [self.e.value(self.kernel.nodes[n].args[0], at, guard) for at in positions]
                        term = self.m.combine_all("sum", terms)
                    if guard != self.guard:
                        term = self.m.select(self.w.holds(guard), self.w.let(term), self.m.real(0))
                    total[0] = total[0] + term
        return {n: [self.w.let(totals[n, r][0]) for r in range(count)] for n, count in counts.items()}

    def _is_common(self, n: int) -> bool:
        terms = self.kernel.nodes[self.kernel.nodes[n].args[0]]
        spread = self.kernel.nodes[terms.args[0]].type if terms.op == "broadcast_to" else None
        return spread is not None and (spread.size, *spread.shape[-1:]) == (self.view.length,) * 2

    def _columns(self, quad: Index) -> list[Index]:
        """Those whose codes lie in four neighbouring words."""
        width, planes = self.layout.width, self.layout.per_word
        group, place = divmod(quad, width // _QUAD)
        return [(group * planes + p) * width + place * _QUAD + i for p in range(planes) for i in range(_QUAD)]

    def _position(self, r: int, column: Index) -> Index:
        return (self.first_row + r) * self.view.length + column

    def _own_level(self, product: _Product) -> Expr | None:
        if product.blocks.bits == 8:
            return None
        place = self.block.thread % NF4_LEVELS.size + product.blocks.first_level
        return self.w.let(self.m.from_bits(self.e.value(product.words, place)))

    def _load(self, n: int, r: int, columns: list[Index], guard: Guard) -> "list[_Block]":
        words, elements = self.products[n].words, defaultdict(list)
        for number, column in enumerate(columns):
            word, _, scale = places_of(self.layout, self._position(r, column))
            elements[scale].append((column, self.e.value(words, word, guard), number // _QUAD))
        return [_Block(self.e.value(words, scale, guard), own) for scale, own in elements.items()]

    def _product(self, vector: int, own_level: Expr | None, blocks: "list[_Block]", guard: Guard) -> Expr:
        total = self.m.real(0)
        for scale, elements in blocks:
            partial = None
            for column, word, plane in elements:
                if own_level is None:
                    level = instructions.get(self.w, "float32", "int8_level", word, integer(plane))
                else:
                    code = word >> integer(plane * self.layout.bits)
                    level = instructions.get(self.w, "float32", "level_of_lane", own_level, code)
                x = self.e.value(vector, column, guard)
                partial = self.w.let(
                    self.m.mul(level, x) if partial is None else self.m.fma(level, x, partial)
                )
            total = self.w.let(self.m.fma(partial, self.m.from_bits(scale), total))
        return total

    def _across_lanes(self, sums: list[Expr]) -> Expr:
        """While there are several rows, partners each keep half of them, and hand over the other half."""
        for step in range(min(self.settings.team, _WARP).bit_length() - 1):
            kept, given = sums, sums
            if len(sums) > 1:
                even = self.w.holds(below(self.member // (1 << step) % 2, 1))
                pairs = list(zip(sums[::2], sums[1::2], strict=True))
                kept = [self.m.select(even, a, b) for a, b in pairs]
                given = [self.m.select(even, b, a) for a, b in pairs]
            taken = [instructions.get(self.w, "float32", "from_lane", x, integer(1 << step)) for x in given]
            sums = [self.w.let(a + b) for a, b in zip(kept, taken, strict=True)]
        return sums[0]

    def _across_warps(self, sums: dict[int, Expr]) -> dict[int, Expr]:
        rows, warps = self.settings.rows, self.settings.team // _WARP
        if warps <= 1:
            return sums
        arrays = {n: self.block.shared(THREADS // _WARP * rows, "float32") for n in sums}
        warp, lane = divmod(self.block.thread, _WARP)
        with self.w.when(below(lane, rows)):
            for n, array in arrays.items():
                array[warp * rows + lane % rows] = sums[n]
        self.block.barrier()
        cells = [(self.seat * warps + i) * rows + lane % rows for i in range(warps)]
        return {n: self.m.combine_all("sum", [array[cell] for cell in cells]) for n, array in arrays.items()}


class _Block(NamedTuple):
    """A scale's bits, and the column, the word and the plane of each of its elements in a run."""

    scale: Expr
    elements: list[tuple[Index, Expr, int]]


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    view, reductions = Reduction(kernel), (kernel.nodes[n] for n in kernel.reductions)
    sums = all((node.op, node.type.dtype) == ("sum", "float32") for node in reductions)
    along_rows = view.inner and view.length == view.run == kernel.domain.shape[-1]
    return sums and along_rows and len(view.stages) == 1 and not view.full_outputs and bool(_products(kernel))


def _settings(kernel: Kernel, team: int, rows: int) -> PackedVector:
    products = _products(kernel)
    quads = next(iter(products.values())).blocks.row_words // _QUAD
    return PackedVector(team, rows, max(min(ceil_div(quads, team), _MOST_LOADS // (rows * len(products))), 1))


def _row_counts(kernel: Kernel, most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length()) if Reduction(kernel).rows % (1 << n) == 0]


def default(kernel: Kernel, spec: DeviceSpec) -> PackedVector:
    """One trip for each thread, and as many loads in it as still leave every multiprocessor two blocks."""
    products, rows = _products(kernel), _row_counts(kernel, _ROWS)[-1]
    quads = next(iter(products.values())).blocks.row_words // _QUAD
    team = min(max(next_power_of_two(quads), _LEAST_TEAM), THREADS)
    while team > _LEAST_TEAM:
        narrower = _settings(kernel, team // 2, rows)
        if narrower.team * narrower.runs < quads or narrower.blocks(kernel) < 2 * spec.cores:
            break
        team //= 2
    return _settings(kernel, team, rows)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[PackedVector]:
    usual = default(kernel, spec)
    teams = [team for team in (usual.team * 2**n // 4 for n in range(4)) if _LEAST_TEAM <= team <= THREADS]
    found = (_settings(kernel, team, rows) for team in teams for rows in _row_counts(kernel, 2 * _ROWS))
    return nearest_first(usual, found)
