"""Range analysis: bounds that hold for every element of a tensor, whatever the inputs and weights are."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import is_integer
from ...ir.ops import OPS, Kind
from ..graph import Graph
from ..sizes import Dim, Size, resolve
from ..tensor import Tensor
from .traversal import operands

# Far more than one float32 operation can be off by on any device.
_ROUNDING = 2.0**-16
# Floats are followed only while they are nowhere near overflow.
_LARGEST = 2.0**64

# These have the value of their first operand, or in one mode of the only one.
SAME_VALUE = ("alias", "by_mode", "required", "stop_gradient", "surrogate")
KEEPS_VALUE = (*SAME_VALUE, "asserted")


class Range(NamedTuple):
    """Both ends are included. Those of a float are finite only if it cannot be NaN."""

    low: float
    high: float

    def within(self, other: "Range") -> bool:
        return other.low <= self.low and self.high <= other.high

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high

    @property
    def least_size(self) -> int:
        return int(max(self.low, -self.high, 0))

    @property
    def largest_size(self) -> int:
        return int(max(-self.low, self.high))

    @property
    def bits(self) -> int:
        """How many an integer in it needs, besides the sign."""
        return max(~int(self.low), int(self.high), 0).bit_length()


def range_of(dtype: str) -> Range:
    return Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


INT32, INT64, _BOOL, _ANY = range_of("int32"), range_of("int64"), Range(0, 1), Range(-math.inf, math.inf)
_ZERO = Range(0, 0)


def _hull(*ranges: Range) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def _corners(function: Callable[..., float]) -> Callable[..., Range]:
    """For a function whose extremes lie where each operand is at an end of its range."""

    def rule(*operands: Range) -> Range:
        results = list(itertools.starmap(function, itertools.product(*operands)))
        return Range(min(results), max(results))

    return rule


def _equal(a: Range, b: Range) -> Range:
    return Range(a.low == a.high == b.low == b.high, a.low <= b.high and b.low <= a.high)


def _any_bits(a: Range, b: Range) -> Range:
    limit = 2 ** _hull(a, b).bits
    return Range(0 if min(a.low, b.low) >= 0 else -limit, limit - 1)


def _common_bits(a: Range, b: Range) -> Range:
    masks = [each.high for each in (a, b) if each.low >= 0]
    return Range(0, min(masks)) if masks else _any_bits(a, b)


def _shifted(shift: Callable[[int, int], int]) -> Callable[..., Range]:
    def rule(x: Range, count: Range) -> Range:
        counts = Range(min(max(count.low, 0), 64), min(count.high, 64) if count.low >= 0 else 64)
        return _corners(lambda x, count: shift(int(x), int(count)))(x, counts)

    return rule


def _divided(a: Range, b: Range, rest: bool, floor: bool) -> Range:
    """A divisor of zero counts as one."""
    if rest and floor:
        return Range(min(b.low + 1, 0), max(b.high - 1, 0))
    if rest:
        most = max(b.largest_size - 1, 0)
        return Range(max(min(a.low, 0), -most), min(max(a.high, 0), most))
    divide = (lambda a, b: a // b) if floor else lambda a, b: abs(a) // abs(b) * (1 if a * b > 0 else -1)
    sides = [Range(max(b.low, 1), max(b.high, 1))] * (b.high >= 0) + [Range(b.low, min(b.high, -1))] * (
        b.low < 0
    )
    return _hull(*(_corners(divide)(a, side) for side in sides))


def _running(x: Range, count: int, reduction: str) -> Range:
    if reduction == "prod":
        limit = max(x.largest_size, 1) ** min(count, 64)
        return Range(0 if x.low >= 0 else -limit, limit)
    return _hull(x, Range(x.low * count, x.high * count)) if reduction == "sum" else x


_POINTWISE: dict[str, Callable[..., Range]] = {
    "add": _corners(lambda a, b: a + b),
    "sub": _corners(lambda a, b: a - b),
    "mul": _corners(lambda a, b: a * b),
    "neg": _corners(lambda x: -x),
    "div": lambda a, b: _ANY if b.holds(0) else _corners(lambda a, b: a / b)(a, b),
    "abs": lambda x: Range(max(x.low, -x.high, 0), max(-x.low, x.high)),
    # These two are only ever given a dividend that is not negative and a positive divisor.
    "quotient": lambda a, b: Range(max(a.low, 0) // max(b.high, 1), max(a.high, 0) // max(b.low, 1)),
    "remainder": lambda a, b: Range(0, max(min(a.high, b.high - 1), 0)),
    "less": _corners(lambda a, b: a < b),
    "greater": _corners(lambda a, b: a > b),
    "equal": _equal,
    "not": _corners(lambda x: 1 - x),
    **dict.fromkeys(("maximum", "or"), _corners(max)),
    **dict.fromkeys(("minimum", "and"), _corners(min)),
    "bit_and": _common_bits,
    **dict.fromkeys(("bit_or", "bit_xor"), _any_bits),
    "shift_left": _shifted(lambda x, count: x << count),
    "shift_right": _shifted(lambda x, count: x >> count),
}
_MOVES = ("max", "min", "reshape", "transpose", "broadcast_to", "slice", "concat", "as_integer", "as_output")
# The operators whose result can have 64 bits.
_GIVE_LONG = {
    *(_POINTWISE.keys() - {"quotient", "remainder"}),
    *_MOVES,
    *KEEPS_VALUE,
    *("where", "take", "gather", "place", "windows", "sum", "cumsum", "running", "cast", "divided"),
}


class Ranges:
    """Of a graph's nodes at some named sizes. It follows them, operands first.

    Where the sizes are only bounds, `span` gives what a size can be.
    """

    def __init__(
        self, graph: Graph, sizes: Mapping[str, int], span: Callable[[Dim], Range] | None = None
    ) -> None:
        self._graph, self._sizes, self._span_of = graph, sizes, span
        self.held: dict[Tensor, Range] = {}

    def follow(self, node: Tensor, args: Sequence[Tensor]) -> Range:
        """Gives what its operator would on integers of any width. One that may wrap is held as anything."""
        exact = self._exact(node, args)
        if not is_integer(node.dtype):
            self.held[node] = _as_held(exact, node.dtype)
            return exact
        source = self._graph._must_fit.get(node)
        is_long = node._op in _GIVE_LONG and ((source and source.bits == 64) or any(map(self.is_long, args)))
        whole = INT64 if is_long else range_of(node.dtype)
        self.held[node] = exact if exact.within(whole) else whole
        if node._op == "checked":
            self._narrow(node)
        return exact

    def follow_blindly(self, node: Tensor) -> None:
        self.held[node] = INT32 if is_integer(node.dtype) else _as_held(_ANY, node.dtype)

    def is_long(self, node: Tensor) -> bool:
        """Whether it is an integer that may need more than 32 bits."""
        return is_integer(node.dtype) and not self.held[node].within(INT32)

    def _narrow(self, checked: Tensor) -> None:
        """The run fails anyway unless the ids are within their bounds."""
        low, high = self._span(checked._attrs["low"]).low, self._span(checked._attrs["high"]).high
        ignore = checked._attrs["ignore"]
        allowed, node = (low, high - 1) if ignore is None else (low, high - 1, ignore), checked
        while True:
            known = self.held[node]
            low, high = max(known.low, min(allowed)), min(known.high, max(allowed))
            self.held[node] = Range(low, high) if low <= high else known
            if node._op not in ("checked", "alias"):
                return
            node = operands(self._graph, node)[0]

    def _span(self, size: Dim) -> Range:
        if self._span_of and isinstance(size, Size):
            return self._span_of(size)
        return Range(*[resolve(size, self._sizes)] * 2)

    def _count(self, x: Tensor, axes: Sequence[int]) -> int:
        return math.prod(resolve(x.shape[axis], self._sizes) for axis in axes)

    def _exact(self, node: Tensor, args: Sequence[Tensor]) -> Range:
        op, attrs, given = node._op, node._attrs, [self.held[arg] for arg in args]
        if op == "where":
            condition, first, second = given
            return first if condition.low else _hull(first, second) if condition.high else second
        if op in ("take", "gather"):
            return _hull(given[0], _ZERO)
        if op == "search":
            return Range(0, self._count(args[0], [-1]))
        if _ANY in given or op in ("grad", "incoming", "joint"):
            return _ANY
        match op:
            case "full":
                return self._span(attrs["value"])
            case "constant":
                return Range(attrs["data"].array.min().item(), attrs["data"].array.max().item())
            case "iota":
                return Range(0, self._count(node, range(len(node.shape))) - 1)
            case "cast" if node.dtype == "int32":
                return Range(*map(math.trunc, given[0]))
            case "cast" if node.dtype == "float32":
                return given[0]
            case "sum" if node.dtype == "int32":
                terms = self._span(math.prod(args[0].shape[axis] for axis in attrs["axes"]))
                return _POINTWISE["mul"](given[0], terms)
            case "cumsum" if node.dtype == "int32":
                return _hull(_ZERO, Range(*(end * self._count(node, [attrs["axis"]]) for end in given[0])))
            case "running" if node.dtype == "int32":
                return _running(given[0], self._count(node, [attrs["axis"]]), attrs["reduction"])
            case "sort" | "merge":
                # A key that does not fit is an error.
                moved = given[attrs.get("result", 0)]
                return moved if moved.within(INT32) else INT32
            case "place" | "windows":
                return _hull(Range(attrs["fill"], attrs["fill"]), given[0])
            case "wrapped":
                return given[0] if given[0].within(range_of(attrs["dtype"])) else range_of(attrs["dtype"])
            case "divided":
                exact = _divided(given[1], given[2], **attrs)
                # In 32 bits the one quotient that does not fit is computed apart, as a negation.
                return (
                    exact
                    if any(map(self.is_long, args[1:]))
                    else Range(exact.low, min(exact.high, INT32.high))
                )
        if op in _MOVES or op == "by_mode":
            return _hull(*given)
        if op in (*KEEPS_VALUE, "checked") or (op in OPS and OPS[op].kind is Kind.MARKER):
            return given[0]
        return _POINTWISE[op](*given) if op in _POINTWISE else _ANY


def _as_held(exact: Range, dtype: str) -> Range:
    if dtype == "bool":
        return exact if exact.within(_BOOL) else _BOOL
    if not exact.within(Range(-_LARGEST, _LARGEST)):
        return _ANY
    slack = max(-exact.low, exact.high, 1 / _LARGEST) * _ROUNDING
    return Range(exact.low - slack, exact.high + slack)
