"""Computes any node of a fused kernel at any position. This is how templates get prologues and epilogues."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tvm import tirx

from ...ir.dtypes import is_float, is_half
from ...ir.kernel import Kernel, Node
from ...ir.ops import OPS, Kind
from ...ir.state.storage import BLOCK, INT8_ZERO, NF4_LEVELS, Blocks
from ...ir.types import Shape, with_rank
from .index import ALWAYS, NEVER, Guard, Index, exact_quotient, flatten, unflatten, within
from .scalar import Math
from .writer import Array, Expr, Writer, converted, dtype_of, integer

# Where their guard fails, these give what their operand gives.
_PLAIN_MOVES = ("reshape", "transpose", "broadcast_to", "slice")


class Store(NamedTuple):
    operand: int
    position: Index
    guard: Guard
    value: Expr


class Operands:
    """A kernel's buffers, one element at a time. `array` gives the buffer of an operand, by number.

    Subclasses load and store the half types too, as float32 values.
    """

    def __init__(self, writer: Writer, math: Math, array: Callable[[int], Array]) -> None:
        self.writer, self.math, self.array = writer, math, array

    def load(self, operand: int, position: Index, guard: Guard) -> Expr:
        """Zero where the guard fails."""
        loaded = self.array(operand)[position]
        if guard:
            loaded = tirx.if_then_else(self.writer.holds(guard), loaded, self.math.zero_like(loaded))
        return self.writer.let(loaded)

    def level(self, operand: int, first: int, code: Expr) -> Expr:
        """One of the sixteen floats whose bits start at word `first`."""
        place = Index.variable(self.writer.let(code), NF4_LEVELS.size) + first
        return self.math.from_bits(self.load(operand, place, ALWAYS))

    def store(self, stores: Sequence[Store]) -> None:
        for operand, position, guard, value in stores:
            with self.writer.when(guard):
                self.array(operand)[position] = value


class Evaluator:
    """Positions are row-major offsets into a node's shape, and must be in range wherever the guard holds.

    Where the guard fails nothing is read, and the value is meaningless unless it comes from `masked`.
    Values are remembered for as long as the Writer's scope stays open.
    """

    def __init__(self, kernel: Kernel, operands: Operands) -> None:
        self.kernel, self.operands = kernel, operands
        self.writer, self.math = operands.writer, operands.math
        self._held: dict[int, Expr] = {}
        self._stores: list[Store] = []
        self._broadcasts: dict[tuple[Index, Shape, Shape], Index] = {}

    def hold(self, anchors: Mapping[int, Expr]) -> None:
        """Gives the anchors' values for the element, or the row, that is evaluated next."""
        self._held.update({n: self.writer.let(value) for n, value in anchors.items()})

    def value(self, n: int, position: Index, guard: Guard = ALWAYS) -> Expr:
        if n in self.kernel.anchors:
            return self._held[n]
        if guard >= NEVER:
            return self.math.literal(0, self.kernel.nodes[n].type.dtype)
        held = tuple([id(self._held[anchor]) for anchor in self.kernel.sources[n]])
        # The entry keeps the held values alive, so that their ids stay theirs.
        entry = self.writer.once(
            (self, n, position, guard, held),
            lambda: (self.writer.let(self._compute(n, position, guard)), dict(self._held)),
        )
        return entry[0]

    def at(self, n: int, coordinates: Iterable[Index | int], guard: Guard = ALWAYS) -> Expr:
        """`masked`, by coordinates."""
        return self.masked(n, flatten(coordinates, self.kernel.nodes[n].type.shape), guard)

    def masked(self, n: int, position: Index, guard: Guard, fill: float = 0) -> Expr:
        """The value where the guard holds, and `fill` elsewhere."""
        value, source = self.value(n, position, guard), before_moves(self.kernel, n)
        if not guard or (source.op == "slot" and fill == 0):
            return value
        other = self.math.literal(fill, source.type.dtype)
        return self.writer.let(self.math.select(self.writer.holds(guard), value, other))

    def prefetch(self, outputs: Iterable[int], position: Index, guard: Guard = ALWAYS) -> None:
        """Evaluates now what an epilogue needs besides its anchor, so that its loads overlap the anchor."""
        pending, seen = [self.kernel.outputs[output] for output in outputs], set(self.kernel.anchors)
        while pending:
            n = pending.pop()
            if n in seen:
                continue
            seen.add(n)
            node = self.kernel.nodes[n]
            if not self.kernel.sources[n]:
                self.value(n, position, guard)
            for arg in node.args if self.kernel.sources[n] else ():
                if self.kernel.nodes[arg].type.size == node.type.size:
                    pending.append(arg)
                elif not self.kernel.sources[arg]:
                    self._broadcast(arg, node.type.shape, position, guard)

    def queue(self, outputs: Iterable[int], position: Index, guard: Guard = ALWAYS) -> None:
        """Computes one element of these outputs (numbered from 0). `flush`, in this scope, stores it."""
        for output in outputs if not guard >= NEVER else ():
            value = self.value(self.kernel.outputs[output], position, guard)
            stored = self.writer.let(self.math.cast(value, "int32")) if dtype_of(value) == "bool" else value
            self._stores.append(Store(self.kernel.inputs + output, position, guard, stored))

    def blank(self, outputs: Iterable[int], position: Index, guard: Guard = ALWAYS) -> None:
        """`queue`, with zeros."""
        for operand in (self.kernel.inputs + output for output in outputs if not guard >= NEVER):
            dtype = self.kernel.operands[operand].dtype
            zero = self.math.literal(0, "float32" if is_float(dtype) else "int32")
            self._stores.append(Store(operand, position, guard, zero))

    def flush(self) -> None:
        stores, self._stores = self._stores, []
        self.operands.store(stores)

    def _compute(self, n: int, position: Index, guard: Guard) -> Expr:
        node = self.kernel.nodes[n]
        if node.op == "slot":
            loaded = self.operands.load(n, position, guard)
            return loaded if is_half(node.type.dtype) else self.math.cast(loaded, node.type.dtype)
        if node.op == "full":
            return self.math.literal(node.attr["value"], node.type.dtype)
        if node.op == "iota":
            # Only random bits read one that wraps.
            return converted(self.writer.offset(position), "int32")
        if node.op == "reshape":
            return self.value(node.args[0], position, guard)
        if node.op == "broadcast_to":
            return self._broadcast(node.args[0], node.type.shape, position, guard)
        if node.op == "unpack":
            return self.math.convert(self._unpacked(node, position, guard), node.type.dtype)
        if node.kind is Kind.POINTWISE:
            code = OPS[node.op].code
            assert code is not None
            args = [self._broadcast(arg, node.type.shape, position, guard) for arg in node.args]
            if (
                node.op in ("quotient", "remainder")
                and guard
                and self.kernel.nodes[node.args[1]].op != "full"
            ):
                # A load that the guard skipped gives zero, and processors trap on dividing by that.
                args[1] = self.math.select(self.writer.holds(guard), args[1], self.math.literal(1, "int32"))
            return code(self.math, *args, **node.attr)
        return getattr(self, f"_{node.op}")(node, unflatten(position, node.type.shape), guard, **node.attr)

    def _shape(self, n: int) -> Shape:
        return self.kernel.nodes[n].type.shape

    def _broadcast(self, n: int, shape: Shape, position: Index, guard: Guard) -> Expr:
        if (narrow := self._shape(n)) != shape:
            if (moved := self._broadcasts.get(key := (position, shape, narrow))) is None:
                moved = self._broadcasts[key] = broadcast_position(*key)
            position = moved
        return self.value(n, position, guard)

    def _read(self, n: int, coordinates: Iterable[Index], guard: Guard) -> Expr:
        return self.value(n, flatten(coordinates, self._shape(n)), guard)

    def _unpacked(self, node: Node, position: Index, guard: Guard) -> Expr:
        words, blocks = node.args[0], Blocks.of(node.type.shape, node.attr["storage"])
        word, plane, scale = places_of(blocks, position)
        shifted = self.value(words, word, guard) >> self.writer.index(plane * blocks.bits)
        code = shifted & integer(2**blocks.bits - 1)
        if blocks.bits == 8:
            level = self.math.cast(self.writer.let(code - integer(INT8_ZERO)), "float32")
        else:
            level = self.operands.level(words, blocks.first_level, code)
        return self.math.mul(level, self.math.from_bits(self.value(words, scale, guard)))

    def _transpose(self, node: Node, at: list[Index], guard: Guard, axes: Shape) -> Expr:
        return self._read(node.args[0], (at[axes.index(axis)] for axis in range(len(axes))), guard)

    def _slice(
        self, node: Node, at: list[Index], guard: Guard, starts: Shape, steps: Shape, **_: Shape
    ) -> Expr:
        moved = (i * step + start for i, start, step in zip(at, starts, steps, strict=True))
        return self._read(node.args[0], moved, guard)

    def _place(
        self,
        node: Node,
        at: list[Index],
        guard: Guard,
        starts: Shape,
        steps: Shape,
        shape: Shape,
        fill: float,
    ) -> Expr:
        source = []
        for i, start, step, size in zip(at, starts, steps, self._shape(node.args[0]), strict=True):
            i, guard = exact_quotient((i - start) * (1 if step > 0 else -1), abs(step), guard)
            i, guard = within(i, size, guard)
            source.append(i)
        return self.masked(node.args[0], flatten(source, self._shape(node.args[0])), guard, fill)

    def _concat(self, node: Node, at: list[Index], guard: Guard, axis: int) -> Expr:
        result, start = None, 0
        for part in node.args:
            size = self._shape(part)[axis]
            i, inside = within(at[axis] - start, size, guard)
            start += size
            if not inside >= NEVER:
                value = self._read(part, [*at[:axis], i, *at[axis + 1 :]], inside)
                result = (
                    value if result is None else self.math.select(self.writer.holds(inside), value, result)
                )
        return self.math.literal(0, node.type.dtype) if result is None else result

    def _take(self, node: Node, at: list[Index], guard: Guard, axis: int) -> Expr:
        after = axis + len(self._shape(node.args[1]))
        return self._looked_up(node, at[:axis], at[axis:after], at[after:], guard)

    def _gather(self, node: Node, at: list[Index], guard: Guard, axis: int) -> Expr:
        return self._looked_up(node, at[:axis], at, at[axis + 1 :], guard)

    def _looked_up(
        self, node: Node, before: list[Index], of_id: list[Index], after: list[Index], guard: Guard
    ) -> Expr:
        table, ids = node.args
        position, size = flatten(of_id, self._shape(ids)), self._shape(table)[len(before)]

        def bounded() -> Index:
            """A wild index stays out of range but becomes small, so that testing it cannot overflow."""
            id = tirx.max(tirx.min(self.value(ids, position, guard), integer(size)), integer(-1))
            return Index.variable(self.writer.let(id), size + 2, -1)

        id, inside = within(self.writer.once((self, "id", ids, size, position, guard), bounded), size, guard)
        return self.masked(table, flatten([*before, id, *after], self._shape(table)), inside)

    def _windows(
        self,
        node: Node,
        at: list[Index],
        guard: Guard,
        window: Shape,
        stride: Shape,
        padding: Shape,
        fill: float,
    ) -> Expr:
        shape, source = self._shape(node.args[0]), at[:2]
        for axis in (0, 1):
            i, guard = within(
                at[2 + axis] * stride[axis] + at[4 + axis] - padding[axis], shape[2 + axis], guard
            )
            source.append(i)
        return self.masked(node.args[0], flatten(source, shape), guard, fill)

    def _overlaps(
        self, node: Node, at: list[Index], guard: Guard, size: Shape, stride: Shape, padding: Shape
    ) -> Expr:
        shape, windows, taps = self._shape(node.args[0]), [], []
        for axis in (0, 1):
            nearest, offset = divmod(at[2 + axis] + padding[axis], stride[axis])
            window, guard = within(nearest - at[4 + axis], shape[2 + axis], guard)
            tap, guard = within(offset + at[4 + axis] * stride[axis], shape[4 + axis], guard)
            windows.append(window)
            taps.append(tap)
        return self.masked(node.args[0], flatten([*at[:2], *windows, *taps], shape), guard)


def places_of(blocks: Blocks, position: Index) -> tuple[Index, Index, Index]:
    """The word that holds an element's code, which of its codes that is, and the word of its scale."""
    if blocks.padded > blocks.length:
        row, column = divmod(position, blocks.length)
        position = row * blocks.padded + column
    run, lane = divmod(position, blocks.width)
    group, plane = divmod(run, blocks.per_word)
    return group * blocks.width + lane, plane, position // BLOCK + blocks.first_scale


def before_moves(kernel: Kernel, n: int) -> Node:
    """The node whose elements node n only rearranges."""
    node = kernel.nodes[n]
    while node.op in _PLAIN_MOVES:
        node = kernel.nodes[node.args[0]]
    return node


def broadcast_position(position: Index, shape: Shape, narrow: Shape) -> Index:
    """Where a position in `shape` reads an operand of shape `narrow`."""
    padded = with_rank(narrow, len(shape))
    if padded == shape:
        return position
    if all(size == 1 for size in narrow):
        return Index()
    runs = merge_axes(shape, [size == 1 for size in padded])
    at = unflatten(position, [size for size, _ in runs])
    return flatten(at, [1 if spread else size for size, spread in runs])


def merge_axes(shape: Shape, marked: Sequence[bool]) -> list[tuple[int, bool]]:
    """(size, mark) for each run of neighbouring axes with one mark. Axes of size 1 are dropped."""
    runs: list[tuple[int, bool]] = []
    for size, mark in zip(shape, marked, strict=True):
        if size > 1:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == mark else size, mark))
    return runs
