"""Tiles in shared memory as tensor cores read them, and the way results get back to the epilogue.

A tile's rows are cut into chunks of 16 bytes, and eight chunks of every row make a panel. Within a panel a
chunk's place is XORed with its row, which is the 128-byte swizzle that wgmma expects and which keeps
ldmatrix free of bank conflicts.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir.support.errors import CompileError
from ....ir.types import ceil_div
from ...gpu.block import Block
from ...gpu.chunks import Element, chunk_sources
from ...tir.index import Guard, Index, Integer, unflatten, within
from ...tir.probes import Load
from ...tir.writer import Array, Expr, dtype_of, integer
from .instructions import address, do, get

ROW_BYTES = 128


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    format: str

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return 4 if self.format == "tf32" else 8

    @property
    def chunks(self) -> int:
        return self.columns // self.chunk

    @property
    def nbytes(self) -> int:
        return ceil_div(self.chunks, 8) * self.rows * ROW_BYTES


class Panels:
    """A block's dynamic shared memory. Offsets are in bytes, and a tile's is a multiple of 1024."""

    def __init__(self, block: Block, nbytes: int, resident: int) -> None:
        block.reserve_dynamic(nbytes + 1024, resident)
        self._nbytes, self._resident, self._threads = nbytes, resident, block.thread.hi + 1
        self.block, self.writer = block, block.writer
        self.warp, self.lane = divmod(block.thread, 32)
        self._start = get(self.writer, "uint32", "shared_start")

    def at(self, offset: Integer) -> Expr:
        return self._start + tirx.Cast("uint32", self.writer.index(offset))

    def _chunk(self, tile: Tile, offset: Integer, row: Index, chunk: Index) -> Expr:
        panel, place = divmod(chunk, 8)
        swizzled = self.writer.once(
            ("swizzle", place, row % 8),
            lambda: self.writer.let(
                tirx.Cast("uint32", (self.writer.index(place) ^ self.writer.index(row % 8)) * 16)
            ),
        )
        return self.at((panel * tile.rows + row) * ROW_BYTES + offset) + swizzled

    def fill(
        self,
        tile: Tile,
        offset: Integer,
        element: Element,
        copied: bool,
        by_rows: bool = True,
        cached: bool = False,
    ) -> None:
        """Starts bringing a tile in. Chunks that lie whole in memory are copied asynchronously.

        The others are computed and stored at once. `by_rows` says that memory runs along the tile's rows,
        and `cached` that the block will soon copy the same bytes again.
        """
        if Index.of(offset).hi + tile.nbytes > self._nbytes:
            raise CompileError(f"{tile} does not fit the {self._nbytes} bytes of shared memory reserved")
        computed = []
        for first in range(0, tile.rows * tile.chunks, self._threads):
            number, guard = within(self.block.thread + first, tile.rows * tile.chunks)
            row, chunk = divmod(number, tile.chunks) if by_rows else divmod(number, tile.rows)[::-1]
            if by_rows and tile.chunks % 8 == 0:
                # A thread keeps to few rows, whose places in memory may be dear to find.
                panel, row, place = unflatten(number, (tile.chunks // 8, tile.rows, 8))
                chunk = panel * 8 + place
            columns = [chunk * tile.chunk + i for i in range(tile.chunk)]
            target = self._chunk(tile, offset, row, chunk)
            sources = chunk_sources(self.block, element, row, columns) if copied and by_rows else None
            if sources:
                with self.writer.when(guard):
                    self._copy(target, sources, "copy_cached" if cached else "copy_async")
            else:
                values = [element(self.block.evaluator, row, column, guard) for column in columns]
                computed.append((target, guard, values))
        for target, guard, values in computed:
            with self.writer.when(guard):
                do(self.writer, "store_chunk", target, *self.words(values, tile.format))

    def words(self, values: Sequence[Expr], format: str) -> list[Expr]:
        if format == "tf32":
            return [self.block.math.to_bits(value) for value in values]
        pairs = zip(values[::2], values[1::2], strict=True)
        return [get(self.writer, "uint32", "pack", *pair, variant=[format]) for pair in pairs]

    def _copy(self, target: Expr, sources: list[Load], how: str) -> None:
        writer, array = self.writer, self.block.evaluator.operands.array
        if len(sources) == 1:
            operand, position, guard = sources[0]
            index, size = writer.offset(position), integer(16)
            if guard:
                # A copy of no bytes fills the chunk with zeros.
                index, size = (
                    tirx.Select(writer.holds(guard), x, integer(0, dtype_of(x))) for x in (index, size)
                )
            do(
                writer,
                how,
                target,
                tirx.address_of(tirx.BufferLoad(array(operand).buffer, [index])),
                size,
            )
            return
        for operand, position, guard in sources:
            with writer.when(guard):
                do(writer, how, target, address(array(operand), position), integer(16))
        with writer.when(tirx.Not(functools.reduce(tirx.Or, [writer.holds(each[2]) for each in sources]))):
            do(writer, "store_chunk", target, *[integer(0, "uint32")] * 4)

    def _matrices(self, tile: Tile, offset: Integer, row: Index, chunk: Index, turned: bool) -> list[Expr]:
        registers = self.writer.array(4, "uint32")
        source = self._chunk(tile, offset, row, chunk)
        do(
            self.writer,
            "load_matrices",
            address(registers, 0),
            source,
            variant=["turned" if turned else "plain"],
        )
        return [registers[i] for i in range(4)]

    def left(self, tile: Tile, offset: Integer, m: Index, k: int, turned: bool = False) -> list[Expr]:
        """mma's left operand: 16 rows from m, and two chunks from chunk k. A turned tile has k for rows."""
        if turned:
            row = self.lane // 16 * 8 + self.lane % 8 + k * 8
            return self._matrices(tile, offset, row, m // 8 + self.lane // 8 % 2, True)
        return self._matrices(tile, offset, m + self.lane % 16, self.lane // 16 + k, False)

    def right(self, tile: Tile, offset: Integer, n: Index, k: int, turned: bool = False) -> list[Expr]:
        """Two right operands, one after the other: 8 columns from n, and four chunks from chunk k."""
        if turned:
            return self._matrices(tile, offset, self.lane + k * 8, n // 8, True)
        return self._matrices(tile, offset, n + self.lane % 8, self.lane // 8 + k, False)

    def multiply(
        self, format: str, sums: Array, at: int, left: Sequence[Expr], right: Sequence[Expr]
    ) -> None:
        """Adds to the four sums from `at`: two columns of the lane's row, and of the row eight below."""
        do(self.writer, "mma", address(sums, at), *left, *right, variant=[format])

    def zeros(self, count: int) -> Array:
        sums = self.writer.array(count)
        for i in range(count):
            sums[i] = self.block.math.real(0)
        return sums

    def spill(self, columns: int, patches: Iterable[tuple[Index, Index, Sequence[Expr]]]) -> None:
        """Puts a tile of sums, which each warp gives as 16 x 8 patches by their corners, over the operands.

        From there the epilogue's threads get runs of neighbouring columns.
        """
        stride = result_bytes(1, columns)
        self.block.barrier()
        for row, column, sums in patches:
            corner = (row + self.lane // 4) * stride + (column + self.lane % 4 * 2) * 4
            do(self.writer, "store_pair", self.at(corner), *sums[:2])
            do(self.writer, "store_pair", self.at(corner + 8 * stride), *sums[2:])
        self.block.barrier()

    def spilled(self, columns: int, row: Index, quad: Index) -> list[Expr]:
        values = self.writer.array(4)
        do(self.writer, "load_quad", address(values, 0), self.at(row * result_bytes(1, columns) + quad * 16))
        return [values[lane] for lane in range(4)]

    def together(self, quads: int, anchor: int) -> int:
        """How many of a thread's quads to finish at once: as many loads in flight as the registers allow."""
        kernel = self.block.evaluator.kernel
        width = sum(type.size == kernel.nodes[anchor].type.size for type in kernel.operands)
        return max(n for n in range(1, 9) if quads % n == 0 and (n == 1 or n * width * self._resident <= 36))

    def finish(
        self,
        shape: tuple[int, int],
        patches: Iterable[tuple[Index, Index, Sequence[Expr]]],
        anchor: int,
        outputs: Sequence[int],
        place: Callable[[Index, Index], tuple[Index, Guard]],
    ) -> None:
        """Runs the epilogue on a tile of sums."""
        (rows, columns), evaluator = shape, self.block.evaluator
        self.spill(columns, patches)
        runs = rows * columns // 4 // self._threads
        together = self.together(runs, anchor)
        with self.writer.loop(runs // together) as trip:
            for run in range(together):
                row, quad = divmod((trip * together + run) * self._threads + self.block.thread, columns // 4)
                for lane, value in enumerate(self.spilled(columns, row, quad)):
                    evaluator.hold({anchor: value})
                    evaluator.queue(outputs, *place(row, quad * 4 + lane))
            evaluator.flush()


def result_bytes(rows: int, columns: int) -> int:
    return rows * (columns + 8) * 4
