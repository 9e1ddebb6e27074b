"""Routines on scratch memory that kernels share, so that they are compiled only once."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import ir, tirx

from ...tir.index import Index, Integer, at_least, below
from ...tir.writer import Array, Expr, extern, integer
from ..host import InstructionSet
from .lanes import LaneWriter
from .vector_access import Buffer
from .vector_math import VectorMath

MULTIPLY, TRANSPOSE = "gradkiln_multiply", "gradkiln_transpose"
MULTIPLY_PATCHES = "gradkiln_multiply_patches"
_LARGE = 2**30
MOST_ROWS = 8


class Matrix(NamedTuple):
    """Element (i, j) is at `start + i * row + j * column` in the scratch memory."""

    scratch: Buffer
    start: Index
    row: int
    column: int = 1

    def at(self, i: Integer, j: Integer) -> Index:
        return self.start + i * self.row + j * self.column

    def __getitem__(self, where: tuple[Integer, Integer]) -> Expr:  # type: ignore[override]
        return self.scratch.load(self.at(*where))

    def __setitem__(self, where: tuple[Integer, Integer], value: Expr) -> None:
        self.scratch.store(self.at(*where), value)

    @property
    def address(self) -> Expr:
        return self.scratch.address(self.start)

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.scratch, self.start, self.column, self.row)


class Staged(NamedTuple):
    """A matrix whose element (i, k) is at `row_offsets[i] + term_offsets[k]` in the image."""

    image: Matrix
    row_offsets: Array
    term_offsets: Array


def function(name: str, parameters: Sequence[Expr], w: LaneWriter) -> tirx.PrimFunc:
    return tirx.PrimFunc(list(parameters), w.body(), ir.TupleType([])).with_attr("global_symbol", name)


def call(w: LaneWriter, name: str, *args: Integer | Expr) -> None:
    values = (w.index(arg) if isinstance(arg, int | Index) else arg for arg in args)
    w.called.add(name)
    w.emit(tirx.Evaluate(extern("void", name, *values)))


def multiply(
    c: Matrix, a: Matrix, b: Matrix, rows: Integer, columns: Integer, depth: Integer, add: Integer = 0
) -> None:
    """c = a @ b, or c += a @ b if `add` is not zero. Rows of b and c are dense, and used in whole vectors."""
    w = c.scratch.w
    vectors = (Index.of(columns) + w.lanes - 1) // w.lanes
    call(
        w, MULTIPLY, rows, vectors, depth, add, a.address, a.row, a.column, b.address, b.row, c.address, c.row
    )


def multiply_patches(
    c: Matrix, a: Staged, b: Matrix, rows: Integer, columns: Integer, depth: Integer, add: Integer
) -> None:
    """Like `multiply`, where b and c are panels. Up to `MOST_ROWS` further rows of c are overwritten."""
    w = c.scratch.w
    vectors = (Index.of(columns) + w.lanes - 1) // w.lanes
    tables = (tirx.address_of(table[0]) for table in (a.row_offsets, a.term_offsets))
    call(w, MULTIPLY_PATCHES, rows, vectors, depth, add, a.image.address, *tables, b.address, c.address)


def transpose(target: Matrix, source: Matrix, rows: Integer, columns: Integer) -> None:
    """`rows` and `columns` are the source's. Both are rounded up to whole vectors."""
    call(source.scratch.w, TRANSPOSE, rows, columns, source.address, source.row, target.address, target.row)


def panel_vectors(isa: InstructionSet) -> int:
    """The width of the register tile."""
    return isa.registers // 8


class _Parameters:
    def __init__(self, w: LaneWriter) -> None:
        self.w = w
        self.all: list[Expr] = []

    def number(self) -> Expr:
        self.all.append(tirx.Var(self.w.name("n"), "int32"))
        return self.all[-1]

    def memory(self, dtype: str = "float32") -> Buffer:
        self.all.append(tirx.Var(self.w.name("p"), "handle"))
        return Buffer(self.w, self.w.view(self.all[-1], _LARGE, dtype), _LARGE, dtype)


def _unbounded(x: Expr) -> Index:
    return Index.variable(x, _LARGE)


def _tallest(isa: InstructionSet, width: int) -> int:
    """Besides the sums, the registers hold a row of b and one element of a."""
    return min((isa.registers - width - 1) // width, MOST_ROWS)


def _tile(
    c: Buffer,
    starts: Sequence[Index],
    width: int,
    depth: Index,
    add: Index,
    row_of_b: Callable[[Index], list[Expr]],
    column_of_a: Callable[[Index], Iterator[Expr]],
) -> None:
    """Sums `width` vectors of the rows of c that begin at `starts`, in registers."""
    w, m = c.w, VectorMath(c.w)
    sums = {(i, j): w.array(1, c.vector) for i in range(len(starts)) for j in range(width)}
    for total in sums.values():
        total[0] = w.wide(m.real(0))
    with w.loop(depth) as k:
        row = row_of_b(k)
        for i, element in enumerate(column_of_a(k)):
            factor = w.let(w.wide(element))
            for j in range(width):
                sums[i, j][0] = m.fma(factor, row[j], sums[i, j][0])
    places = {(i, j): starts[i] + j * w.lanes + w.lane for i, j in sums}
    with w.when(at_least(add, 1)):
        for key, total in sums.items():
            total[0] = total[0] + c.load(places[key])
    for key, total in sums.items():
        c.store(places[key], total[0])


def _multiply(isa: InstructionSet) -> tirx.PrimFunc:
    w = LaneWriter(isa)
    p = _Parameters(w)
    rows, vectors, depth, add = (_unbounded(p.number()) for _ in range(4))
    a, a_row, a_column = p.memory(), p.number(), p.number()
    b, b_row, c, c_row = p.memory(), p.number(), p.memory(), p.number()

    def times(index: Index, stride: Expr) -> Index:
        return _unbounded(w.index(index) * stride)

    def tile(top: Index, left: Index, height: int, width: int) -> None:
        def row_of_b(k: Index) -> list[Expr]:
            return [b.load(times(k, b_row) + (left + j) * w.lanes + w.lane) for j in range(width)]

        def column_of_a(k: Index) -> Iterator[Expr]:
            return (a.load(times(top + i, a_row) + times(k, a_column)) for i in range(height))

        starts = [times(top + i, c_row) + left * w.lanes for i in range(height)]
        _tile(c, starts, width, depth, add, row_of_b, column_of_a)

    widest = panel_vectors(isa)
    with w.loop((vectors + widest - 1) // widest) as panel:
        remaining = w.least(vectors - panel * widest, widest)
        for width in range(1, widest + 1):
            tallest = _tallest(isa, width)
            with w.when(at_least(remaining, width) | below(remaining, width + 1)):
                done = Index()
                for height in (tallest, *(h for h in (4, 1) if h < tallest)):
                    count = _unbounded(w.let(tirx.Div(w.index(rows - done), integer(height))))
                    with w.loop(count) as n:
                        tile(done + n * height, panel * widest, height, width)
                    done += count * height
    return function(MULTIPLY, p.all, w)


def _multiply_patches(isa: InstructionSet) -> tirx.PrimFunc:
    w = LaneWriter(isa)
    p, widest = _Parameters(w), panel_vectors(isa)
    rows, vectors, depth, add = (_unbounded(p.number()) for _ in range(4))
    a, row_offsets, term_offsets = p.memory(), p.memory("int32"), p.memory("int32")
    b, c = p.memory(), p.memory()

    def row_of_a(i: Index) -> Array:
        """With a pointer of its own, or else LLVM adds the two offsets anew for every term."""
        start = row_offsets.load(_unbounded(tirx.Min(w.index(i), w.index(rows - 1))))
        buffer = tirx.decl_buffer((_LARGE,), "float32", w.name("row"), layout=None)
        w.emit(tirx.DeclBuffer(buffer, data=a.address(_unbounded(start))))
        return Array(w, buffer)

    def tile(top: Index, height: int, width: int) -> None:
        rows_of_a = [row_of_a(top + i) for i in range(height)]

        def row_of_b(k: Index) -> list[Expr]:
            return [b.load((k * widest + j) * w.lanes + w.lane) for j in range(width)]

        def column_of_a(k: Index) -> Iterator[Expr]:
            offset = _unbounded(term_offsets.load(k))
            return (row[offset] for row in rows_of_a)

        starts = [(top + i) * widest * w.lanes for i in range(height)]
        _tile(c, starts, width, depth, add, row_of_b, column_of_a)

    for width in range(1, widest + 1):
        tallest = _tallest(isa, width)
        with w.when(at_least(vectors, width) | below(vectors, width + 1)):
            # Tiles of two heights make up most counts of rows, and no low tile waits on its own sums.
            count = (rows + tallest - 1) // tallest
            tall = _unbounded(w.let(tirx.Max(w.index(rows - count * (tallest - 1)), integer(0))))
            with w.loop(tall) as n:
                tile(n * tallest, tallest, width)
            with w.loop(count - tall) as n:
                tile(tall * tallest + n * (tallest - 1), tallest - 1, width)
    return function(MULTIPLY_PATCHES, p.all, w)


def _transpose(isa: InstructionSet) -> tirx.PrimFunc:
    w = LaneWriter(isa)
    p, lanes = _Parameters(w), isa.lanes
    rows, columns = _unbounded(p.number()), _unbounded(p.number())
    source, source_row, target, target_row = p.memory(), p.number(), p.memory(), p.number()
    with w.loop((rows + lanes - 1) // lanes) as i, w.loop((columns + lanes - 1) // lanes) as j:
        starts = (_unbounded(w.index(i * lanes + n) * source_row) for n in range(lanes))
        square = [source.load(start + j * lanes + w.lane) for start in starts]
        # Each round swaps one bit of the row's number with that bit of the lane's.
        for bit in (1 << n for n in range(lanes.bit_length() - 1)):
            low = [integer(lanes + n - bit if n & bit else n) for n in range(lanes)]
            high = [integer(lanes + n if n & bit else n + bit) for n in range(lanes)]
            square = [
                w.let(tirx.Shuffle([square[n & ~bit], square[n | bit]], high if n & bit else low))
                for n in range(lanes)
            ]
        for n, vector in enumerate(square):
            target.store(_unbounded(w.index(j * lanes + n) * target_row) + i * lanes + w.lane, vector)
    return function(TRANSPOSE, p.all, w)


WRITERS = {MULTIPLY: _multiply, MULTIPLY_PATCHES: _multiply_patches, TRANSPOSE: _transpose}
