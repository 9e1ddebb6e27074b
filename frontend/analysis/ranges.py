"""Range analysis: bounds that hold for every element of a value, whatever the inputs and weights are."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.ops import Kind
from ...ir.program import Value
from ..arguments import INT_MAX, INT_MIN

# Far more than one float32 operation can be off by on any device.
_ROUNDING = 2.0**-16
# Floats are followed only while they are nowhere near overflow.
_LARGEST = 2.0**64


class Range(NamedTuple):
    """Both ends are included. Those of a float are finite only if it cannot be NaN."""

    low: float
    high: float

    def within(self, other: "Range") -> bool:
        return other.low <= self.low and self.high <= other.high

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high


INT32, _BOOL, _ANY = Range(INT_MIN, INT_MAX), Range(0, 1), Range(-math.inf, math.inf)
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
}


class Ranges:
    """Of the values in a Builder's list, which may grow between questions."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._values = values
        self._held: dict[Value, Range] = {}

    def of(self, value: Value) -> Range:
        """What the device holds. An integer that may have wrapped can be anything."""
        for new in self._values[len(self._held) :]:
            self._held[new] = _as_held(self._exact(new), new.dtype)
        return self._held[value]

    def exact(self, value: Value) -> Range:
        """What its operator would give on integers of any width."""
        self.of(value)
        return self._exact(value)

    def narrow(self, value: Value, to: Range) -> None:
        """For a value that is checked to lie there."""
        known = self.of(value)
        low, high = max(known.low, to.low), min(known.high, to.high)
        self._held[value] = Range(low, high) if low <= high else known

    def _exact(self, value: Value) -> Range:
        op, attrs, operands = value.op, value.attrs, [self._held[arg] for arg in value.args]
        if op == "where":
            condition, first, second = operands
            return first if condition.low else _hull(first, second) if condition.high else second
        if op == "take":
            return _hull(operands[0], _ZERO)
        if _ANY in operands or op == "grad":
            return _ANY
        match op:
            case "full":
                return Range(attrs["value"], attrs["value"])
            case "constant":
                return Range(attrs["data"].array.min().item(), attrs["data"].array.max().item())
            case "iota":
                return Range(0, value.type.size - 1)
            case "cast" if value.dtype == "int32":
                return Range(*map(math.trunc, operands[0]))
            case "cast" if value.dtype == "float32":
                return operands[0]
            case "sum" if value.dtype == "int32":
                return Range(*(end * (value.args[0].type.size // value.type.size) for end in operands[0]))
            case "cumsum" if value.dtype == "int32":
                return _hull(_ZERO, Range(*(end * value.shape[attrs["axis"]] for end in operands[0])))
            case "max" | "min" | "reshape" | "transpose" | "broadcast_to" | "slice" | "concat":
                return _hull(*operands)
            case "place" | "windows":
                return _hull(Range(attrs["fill"], attrs["fill"]), operands[0])
        if value.kind is Kind.MARKER:
            return operands[0]
        return _POINTWISE[op](*operands) if op in _POINTWISE else _ANY


def _as_held(exact: Range, dtype: str) -> Range:
    if dtype in ("int32", "bool"):
        whole = INT32 if dtype == "int32" else _BOOL
        return exact if exact.within(whole) else whole
    if not exact.within(Range(-_LARGEST, _LARGEST)):
        return _ANY
    slack = max(-exact.low, exact.high, 1 / _LARGEST) * _ROUNDING
    return Range(exact.low - slack, exact.high + slack)
