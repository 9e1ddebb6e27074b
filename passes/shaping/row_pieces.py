"""The work on a product's result that can be done for a few of its rows at a time, and doing it so."""

import math
from typing import NamedTuple

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.program import Program, Value, needed
from ...ir.types import Shape, with_rank
from .split_reductions import PAIRWISE

# The neighbouring axes of a value that together count the product's rows.
Rows = range


class Region(NamedTuple):
    """values  in order, from the product to the last readers of anything as large
    rows    of each value that has them
    totals  the others, which reduce over the rows
    """

    values: list[Value]
    rows: dict[Value, Rows]
    totals: set[Value]


class Obstacle(NamedTuple):
    value: Value
    why: str


def is_wide(x: Value, product: Value) -> bool:
    return 2 * x.type.size > product.type.size


def region_of(product: Value, program: Program) -> Region | Obstacle:
    """Nothing as large may be a result, or be needed again after rows have met or another product."""
    rows, later, readers = {product: range(1)}, {product}, []
    wide = {product}
    for value in program.values:
        if later.isdisjoint(value.args):
            continue
        later.add(value)
        follows = all(x in rows and (x.op != "matmul" or x is product) for x in value.args if x in later)
        if follows and (found := _rows_of(value, rows)):
            rows[value] = found
        if not wide.isdisjoint(value.args):
            if not follows:
                return Obstacle(value, f"{value.op} needs them again, after work on all their rows")
            if value not in rows and not _is_total(value, rows):
                return Obstacle(value, f"{value.op} moves or mixes their rows")
            readers.append(value)
            if value in rows and is_wide(value, product):
                wide.add(value)
    for slot, value in program.results.items():
        if value in wide:
            return Obstacle(value, f"they, or something as large, go to {slot}")
    inside = needed(readers) & later
    values = [value for value in program.values if value in inside]
    return Region(values, {x: rows[x] for x in values if x in rows}, inside.difference(rows))


def _moved(rows: Rows, by: int) -> Rows:
    return range(rows.start + by, rows.stop + by)


def _rows_of(value: Value, rows: dict[Value, Rows]) -> Rows | None:
    """Where the operands' rows are in `value`, if each of them stays apart from the others."""
    given = [(x, rows[x]) for x in value.args if x in rows]
    x, axes = given[0]
    if value.kind is Kind.POINTWISE or value.op == "broadcast_to":
        found = {_moved(each, len(value.shape) - len(arg.shape)) for arg, each in given}
        (place, *others), sizes = found, x.shape[axes.start : axes.stop]
        return place if not others and value.shape[place.start : place.stop] == sizes else None
    if value.kind is Kind.REDUCE:
        return None if any(axis in axes for axis in value.attrs["axes"]) else axes
    if value.op == "matmul" and len(value.shape) == 2 and len(given) == 1:
        return axes if axes.start == value.args.index(x) and len(axes) == 1 else None
    if value.op == "gather":
        return axes if value.attrs["axis"] not in axes and all(each == axes for _, each in given) else None
    if value.op == "transpose":
        first = value.attrs["axes"].index(axes.start)
        together = value.attrs["axes"][first : first + len(axes)] == tuple(axes)
        return _moved(axes, first - axes.start) if together else None
    if value.op in ("slice", "place"):
        spans = list(zip(value.attrs["starts"], value.attrs["steps"], value.shape, strict=True))
        return axes if all(spans[axis] == (0, 1, x.shape[axis]) for axis in axes) else None
    if value.op == "reshape":
        before = [math.prod(value.shape[:axis]) for axis in range(len(value.shape) + 1)]
        outer, through = math.prod(x.shape[: axes.start]), math.prod(x.shape[: axes.stop])
        if outer in before and through in before:
            return range(before.index(outer) + before.count(outer) - 1, before.index(through))
    return None


def _is_total(value: Value, rows: dict[Value, Rows]) -> bool:
    if value.kind is Kind.REDUCE:
        return all(axis in value.attrs["axes"] for axis in rows[value.args[0]])
    if value.op != "matmul" or len(value.shape) != 2:
        return False
    return all(rows[x] == range(1 - n, 2 - n) for n, x in enumerate(value.args) if x in rows)


def _with_rows(shape: Shape, rows: Rows, count: int) -> Shape:
    return (*shape[: rows.start], *(1,) * (len(rows) - 1), count, *shape[rows.stop :])


class _Piece:
    """`made` has the region's values for `count` rows from `start`. They wait for the number `signal`."""

    def __init__(self, b: Copier, region: Region, start: int, count: int, signal: Value | None) -> None:
        self._b, self._region, self._start, self._count = b, region, start, count
        self._product = product = region.values[0]
        self._outer: dict[tuple[Value, Rows, Shape], Value] = {}
        b.origin = product.origin
        left = self._of(product.args[0], range(1), product.args[0].shape)
        left = b.emit("barrier", left, signal) if signal else left
        self.made = {product: b.emit("matmul", left, b.copies[product.args[1]], **product.attrs)}
        for value in region.values[1:]:
            b.origin = value.origin
            self.made[value] = self._again(value, region.rows.get(value))

    def _again(self, value: Value, rows: Rows | None) -> Value:
        if value.op == "matmul":
            args = [
                self.made.get(x) or (self._b.copies[x] if rows else self._of(x, range(1 - n, 2 - n), x.shape))
                for n, x in enumerate(value.args)
            ]
        else:
            assert rows or value.kind is Kind.REDUCE
            args = [self.made.get(x) or self._operand(x, rows or range(0), value.shape) for x in value.args]
        attrs = value.attrs
        if rows and "shape" in attrs:
            attrs = attrs | {"shape": _with_rows(value.shape, rows, self._count)}
        return self._b.emit(value.op, *args, **attrs)

    def _operand(self, x: Value, rows: Rows, whole: Shape) -> Value:
        """From outside the region. What is as large as the product, such as a mask, is computed in pieces."""
        is_computed = x.kind is Kind.POINTWISE or x.op == "broadcast_to"
        if not (is_computed and x.shape == whole and is_wide(x, self._product)):
            return self._of(x, rows, whole)
        if (x, rows, whole) not in self._outer:
            self._outer[x, rows, whole] = self._again(x, rows)
        return self._outer[x, rows, whole]

    def _of(self, x: Value, rows: Rows, whole: Shape) -> Value:
        """The piece's rows of `x`, which broadcasts to `whole`."""
        b, copy, shape = self._b, self._b.copies[x], with_rank(x.shape, len(whole))
        if all(shape[axis] == 1 for axis in rows):
            return copy
        spread = tuple(whole[axis] if axis in rows else size for axis, size in enumerate(shape))
        copy = b.reshape(b.broadcast_to(copy, spread), _with_rows(shape, rows, self._product.shape[0]))
        starts = tuple(self._start * (axis == rows[-1]) for axis in range(len(shape)))
        return b.crop(copy, _with_rows(shape, rows, self._count), starts)


def in_pieces(b: Copier, region: Region, length: int) -> dict[str, Value]:
    """Copies the program, with the region `length` rows at a time, one piece after another."""
    program, inside, count = b.program, set(region.values), region.values[0].shape[0]
    earlier = needed(inside) - inside
    for value in filter(earlier.__contains__, program.values):
        b.copies[value] = b.again(value)
    used = {arg for value in program.values if value not in inside for arg in value.args}
    leaving = [x for x in region.values if x in used or x in program.results.values()]
    parts: dict[Value, list[Value]] = {value: [] for value in leaving}
    signal = None
    for start in range(0, count, length):
        made = _Piece(b, region, start, min(length, count - start), signal).made
        for value, found in parts.items():
            if found and value in region.totals:
                found.append(b.emit(PAIRWISE.get(value.op, "add"), found.pop(), made[value]))
            else:
                found.append(made[value])
        signal = _after(b, [found[-1] for found in parts.values()])
    for value, found in parts.items():
        b.origin = value.origin
        whole = found[0] if len(found) == 1 else b.emit("concat", *found, axis=region.rows[value][-1])
        b.copies[value] = b.reshape(whole, value.shape)
    for value in program.values:
        if value not in earlier and value not in inside:
            b.copies[value] = b.again(value)
    return {slot: b.copies[value] for slot, value in program.results.items()}


def _after(b: Copier, values: list[Value]) -> Value:
    """A number that cannot be had before all of them."""
    signal, *others = (b.cast(b.reshape(b.crop(x, (1,) * len(x.shape)), ()), "float32") for x in values)
    for other in others:
        signal = b.emit("barrier", signal, other)
    return signal
