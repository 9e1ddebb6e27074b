"""Tiles in shared memory, the cooperative matrices that are read from them, and how operands get there.

Shared memory is one array of cells, each of 16 bytes: eight halves, or four floats.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir.device import DeviceSpec, MatrixShape
from ...gpu.block import Block, QuadOperands, pack, unpack
from ...gpu.chunks import Element, chunk_sources
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, Integer, unflatten, within
from ...tir.writer import Array, Expr, extern, integer

CELL_BYTES, HALVES, FLOATS = 16, 8, 4

_MULTIPROCESSOR_BYTES, _MULTIPROCESSOR_REGISTERS = 48 * 1024, 65536


def resident_blocks(cells: int, registers: float, threads: int, spec: DeviceSpec) -> int:
    """That fit a multiprocessor. By an H200's timings, they have 48 KiB of shared memory between them."""
    by_memory = max(spec.shared_bytes, _MULTIPROCESSOR_BYTES) // (cells * CELL_BYTES)
    return max(1, min(by_memory, int(_MULTIPROCESSOR_REGISTERS / (min(registers, 255) * threads))))


@dataclass(frozen=True)
class Tile:
    """A matrix from cell `start` on, with `per_cell` elements to a cell.

    One that is `turned` is stored column by column. An odd pitch spreads neighbouring lines over the banks.
    """

    rows: int
    columns: int
    per_cell: int = HALVES
    turned: bool = False
    start: Integer = 0

    @property
    def lines(self) -> int:
        return self.columns if self.turned else self.rows

    @property
    def length(self) -> int:
        """Of a line, in cells."""
        return (self.rows if self.turned else self.columns) // self.per_cell

    @property
    def pitch(self) -> int:
        return self.length | 1

    @property
    def cells(self) -> int:
        return self.lines * self.pitch

    def cell(self, row: Integer, column: Integer) -> Index:
        line, along = (column, row) if self.turned else (row, column)
        return Index.of(line) * self.pitch + Index.of(along) // self.per_cell + self.start

    def at(self, start: Integer) -> "Tile":
        return Tile(self.rows, self.columns, self.per_cell, self.turned, start)

    @property
    def transposed(self) -> "Tile":
        """The same memory."""
        return Tile(self.columns, self.rows, self.per_cell, not self.turned, self.start)


class Matrices:
    """A matrix is spread over a subgroup in a way that only the driver knows, and is an element of an Array.

    Every thread of the subgroup must make each call, with the same arguments.
    """

    def __init__(self, block: Block, shape: MatrixShape, subgroup_size: int, cells: int) -> None:
        self.block, self.writer, self.shape = block, block.writer, shape
        self.subgroup, self.lane = divmod(block.thread, subgroup_size)
        self.shared = block.shared(cells, "uint32x4")
        self._sum_type = f"matrix_float32_Accumulator_{shape.m}x{shape.n}"

    def lefts(self, count: int) -> Array:
        return self.writer.array(count, stem=f"matrix_{self.shape.dtype}_A_{self.shape.m}x{self.shape.k}_")

    def rights(self, count: int) -> Array:
        return self.writer.array(count, stem=f"matrix_{self.shape.dtype}_B_{self.shape.k}x{self.shape.n}_")

    def zeros(self, count: int) -> Array:
        sums = self.writer.array(count, stem=f"{self._sum_type}_")
        for i in range(count):
            sums[i] = extern("float32", self._sum_type, self.block.math.real(0))
        return sums

    def _move(self, function: str, matrix: Expr, tile: Tile, row: Integer, column: Integer) -> None:
        where = self.shared.buffer.data, self.writer.index(tile.cell(row, column)), integer(tile.pitch)
        self.writer.emit(tirx.Evaluate(extern("int32", function, matrix, *where, integer(int(tile.turned)))))

    def load(self, matrix: Expr, tile: Tile, row: Integer, column: Integer) -> None:
        self._move("coopMatLoad", matrix, tile, row, column)

    def store(self, matrix: Expr, tile: Tile, row: Integer, column: Integer) -> None:
        self._move("coopMatStore", matrix, tile, row, column)

    def multiply(self, sums: Array, at: int, left: Expr, right: Expr) -> None:
        sums[at] = extern("float32", "coopMatMulAdd", left, right, sums[at])

    def barrier(self) -> None:
        """Among the threads of the subgroup."""
        self.writer.emit(tirx.Evaluate(extern("int32", "subgroup_barrier")))

    def floats(self, tile: Tile, row: Integer, column: Integer) -> list[Expr]:
        """A thread's own copy of the cell that starts there."""
        words = unpack(self.writer.let(self.shared[tile.cell(row, column)]))
        return [self.writer.let(self.block.math.from_bits(word)) for word in words]


class Cargo:
    """A thread's share of a tile of halves. It waits in registers, so that loads overlap the products.

    `copied` says that each element is one in memory, and `runs` that memory runs along the tile's lines.
    """

    def __init__(self, matrices: Matrices, tile: Tile, copied: bool, runs: bool = True) -> None:
        self._matrices, self._block, self.tile = matrices, matrices.block, tile
        # Without room for more views of its buffers, a launch reads single elements.
        self._copied = copied and runs and isinstance(self._block.evaluator.operands, QuadOperands)
        thread, count = self._block.thread, tile.lines * tile.length
        numbers = [within(thread + first, count) for first in range(0, count, thread.hi + 1)]
        self._places = [(*self._place(number, runs), guard) for number, guard in numbers]
        self._held = self._block.writer.array(len(numbers), "uint32x4")

    def _place(self, number: Index, runs: bool) -> tuple[Index, Index]:
        """A line, and a cell along it."""
        if not runs:
            return divmod(number, self.tile.lines)[::-1]
        if self.tile.length == 4:
            # Eight threads store together, and with this pitch lines that are four apart fill all banks.
            eight, line, half, cell = unflatten(number, (self.tile.lines // 8, 4, 2, 4))
            return eight * 8 + half * 4 + line, cell
        return divmod(number, self.tile.length)

    def fetch(self, element: Element) -> None:
        def along(e: Evaluator, line: Index, at: Index, guard: Guard) -> Expr:
            return element(e, at, line, guard) if self.tile.turned else element(e, line, at, guard)

        for i, (line, cell, guard) in enumerate(self._places):
            self._held[i] = self._cell(along, line, [cell * HALVES + j for j in range(HALVES)], guard)

    def _cell(self, element: Element, line: Index, run: list[Index], guard: Guard) -> Expr:
        block, operands = self._block, self._block.evaluator.operands
        if sources := self._copied and chunk_sources(block, element, line, run):
            assert isinstance(operands, QuadOperands)
            # At most one part of a concatenation has it. Merging the parts would wait for their loads.
            found = pack([block.math.unsigned(0)] * 4)
            for operand, position, inside in sources:
                loaded, wanted = operands.view(operand, HALVES)[position // HALVES], guard | inside
                found = tirx.if_then_else(block.writer.holds(wanted), loaded, found) if wanted else loaded
            return block.writer.let(found)
        values = [element(block.evaluator, line, at, guard) for at in run]
        return halves_cell(block, [block.math.narrow(value, self._matrices.shape.dtype) for value in values])

    def deliver(self, start: Integer) -> None:
        for i, (line, cell, guard) in enumerate(self._places):
            with self._block.writer.when(guard):
                self._matrices.shared[line * self.tile.pitch + cell + start] = self._held[i]


def halves_cell(block: Block, bits: Sequence[Expr]) -> Expr:
    pairs = zip(bits[::2], bits[1::2], strict=True)
    return pack([low | (high << block.math.unsigned(16)) for low, high in pairs])
