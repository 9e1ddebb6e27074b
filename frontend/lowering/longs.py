"""Arithmetic on 64-bit integers as pairs of words, which every device has. It wraps, as PyTorch's does."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir.ops.base import with_size
from ...ir.program import Builder, Value
from ..analysis.ranges import Range
from ..arguments import INT_MIN

_WORD, _FRACTION = 2.0**32, 23
# An estimate of a quotient is lowered by more than float32 can be off by, so it gains this many bits.
_MARGIN, _BITS_GAINED = 1 - 2.0**-19, 18


class Long(NamedTuple):
    """Both words are int32, in shapes that broadcast to each other."""

    low: Value
    high: Value


def _is_zero(word: Value) -> bool:
    return word.op == "full" and word.attrs["value"] == 0


class Longs:
    """A method with the name of an operator is that operator."""

    def __init__(self, b: Builder) -> None:
        self._b, self._emit = b, b.emit

    def _word(self, value: int) -> Value:
        return self._b.full(value, dtype="int32")

    def number(self, value: int) -> Long:
        return Long(self._word(value), self._word(value >> 32))

    def extended(self, word: Value, signed: bool = True) -> Long:
        return Long(word, self._emit("shift_right", word, 31) if signed else self._word(0))

    def each(self, op: str, *operands: Long, **attrs: Any) -> Long:
        """For an operator that treats the two words alike."""
        return Long(*(self._emit(op, *words, **attrs) for words in zip(*operands, strict=True)))

    def where(self, condition: Value, x: Long, y: Long) -> Long:
        return Long(*(self._emit("where", condition, *words) for words in zip(x, y, strict=True)))

    def _flipped(self, word: Value) -> Value:
        """It has as a signed number the order that the word has as an unsigned one, and the other way."""
        return self._emit("bit_xor", word, INT_MIN)

    def _below(self, a: Value, b: Value) -> Value:
        return self._emit("less", self._flipped(a), self._flipped(b))

    def _total(self, *words: Value) -> Value:
        total, *others = [word for word in words if not _is_zero(word)] or words[:1]
        for word in others:
            total = self._emit("wrapping_add", total, word)
        return total

    def add(self, x: Long, y: Long) -> Long:
        low = self._emit("wrapping_add", x.low, y.low)
        return Long(low, self._total(x.high, y.high, self._b.cast(self._below(low, x.low), "int32")))

    def sub(self, x: Long, y: Long) -> Long:
        taken = self._total(y.high, self._b.cast(self._below(x.low, y.low), "int32"))
        return self.each("wrapping_sub", x, Long(y.low, taken))

    def mul(self, x: Long, y: Long) -> Long:
        crossed = [(x.low, y.high), (y.low, x.high)]
        highs = [self._emit("wrapping_mul", low, high) for low, high in crossed if not _is_zero(high)]
        low, carried = (self._emit(op, x.low, y.low) for op in ("wrapping_mul", "mul_high"))
        return Long(low, self._total(carried, *highs))

    def neg(self, x: Long) -> Long:
        return self.sub(self.number(0), x)

    def _is_negative(self, x: Long) -> Value:
        return self._emit("less", x.high, 0)

    def _negated_if(self, condition: Value, x: Long) -> Long:
        return self.where(condition, self.neg(x), x)

    def abs(self, x: Long) -> Long:
        return x if _is_zero(x.high) else self._negated_if(self._is_negative(x), x)

    def less(self, x: Long, y: Long) -> Value:
        tied = self._emit("and", self._emit("equal", x.high, y.high), self._below(x.low, y.low))
        return self._emit("or", self._emit("less", x.high, y.high), tied)

    def greater(self, x: Long, y: Long) -> Value:
        return self.less(y, x)

    def equal(self, x: Long, y: Long) -> Value:
        return self._emit("and", *self.each("equal", x, y))

    def maximum(self, x: Long, y: Long) -> Long:
        return self.where(self.less(x, y), y, x)

    def minimum(self, x: Long, y: Long) -> Long:
        return self.where(self.less(x, y), x, y)

    def fits(self, x: Long) -> Value:
        """Whether the low word alone is the number."""
        return self._emit("equal", x.high, self.extended(x.low).high)

    def _count(self, count: Long, beyond: int) -> Value:
        small = self._emit("and", self._emit("equal", count.high, 0), self._below(count.low, self._word(64)))
        return self._emit("where", small, count.low, beyond)

    def shift_left(self, x: Long, count: Long) -> Long:
        """A word that is shifted by a negative count is zero, which saves choosing between cases."""
        n, emit = self._count(count, 64), self._emit
        crossing = emit(
            "bit_or", emit("shift_right_unsigned", x.low, 32 - n), emit("shift_left", x.low, n - 32)
        )
        return Long(emit("shift_left", x.low, n), emit("bit_or", emit("shift_left", x.high, n), crossing))

    def shift_right(self, x: Long, count: Long) -> Long:
        n, emit = self._count(count, 63), self._emit
        near = emit("bit_or", emit("shift_right_unsigned", x.low, n), emit("shift_left", x.high, 32 - n))
        low = emit("where", emit("less", n, 32), near, emit("shift_right", x.high, n - 32))
        return Long(low, emit("shift_right", x.high, n))

    def _bits_from(self, x: Long, start: int, count: int | None = None) -> Value:
        """With no `count`, the low word of all that are left, with their sign."""
        emit = self._emit
        if start >= 32:
            word = emit("shift_right", x.high, start - 32)
        elif start:
            parts = emit("shift_right_unsigned", x.low, start), emit("shift_left", x.high, 32 - start)
            word = emit("bit_or", *parts)
        else:
            word = x.low
        return word if count is None else emit("bit_and", word, 2**count - 1)

    def summed(self, add_up: Callable[[Value], Value], x: Long, terms: int, bounds: Range) -> Long:
        """In digits so short that no sum of that many `terms` outgrows a word."""
        width = max(31 - terms.bit_length(), 1)
        starts, total = range(0, bounds.bits + 1, width), self.number(0)
        for start in starts:
            digits = self._bits_from(x, start, None if start == starts[-1] else width)
            part = self.extended(add_up(digits))
            total = self.add(total, self.shift_left(part, self.number(start))) if start else part
        return total

    def running(self, x: Long, restarts: Value | None = None, *, axis: int, reduction: str) -> Long:
        """Each round doubles how far back an element has looked, until it meets a start."""
        b, shape, reach = self._b, x.low.shape, 1
        combine = {"sum": self.add, "prod": self.mul, "max": self.maximum, "min": self.minimum}[reduction]
        places = b.emit("iota", shape=(shape[axis], *(1 for _ in shape[axis + 1 :])))
        starts = b.full(0, shape, "int32") if restarts is None else b.emit("where", restarts, places, 0)
        behind = places - (
            starts if restarts is None else b.emit("running", starts, axis=axis, reduction="max")
        )
        while reach < shape[axis]:
            kept, offset = (
                with_size(shape, axis, shape[axis] - reach),
                with_size((0,) * len(shape), axis, reach),
            )
            earlier = Long(*(b.pad(b.crop(word, kept), shape, 0, offset) for word in x))
            x, reach = self.where(b.emit("less", behind, reach), x, combine(earlier, x)), 2 * reach
        return x

    def extreme(self, op: str, x: Long, **attrs: Any) -> Long:
        high = self._emit(op, x.high, **attrs)
        neutral = INT_MIN if op == "max" else ~INT_MIN
        rivals = self._emit("where", self._emit("equal", x.high, high), self._flipped(x.low), neutral)
        return Long(self._flipped(self._emit(op, rivals, **attrs)), high)

    def to_float(self, x: Long, bounds: Range) -> Value:
        """Two parts that are exact as floats, so that their sum is rounded once."""
        b, emit = self._b, self._emit

        def joined(start: int, lower: Value) -> Value:
            upper = b.cast(self._bits_from(x, start + 24), "float32")
            return (upper * 2.0**24 + b.cast(lower, "float32")) * 2.0**start

        small = joined(0, self._bits_from(x, 0, 24))
        if bounds.bits <= 47:
            return small
        # Of the lowest bits, it matters only whether any is set.
        sticky = emit("minimum", self._bits_from(x, 0, 16), 1)
        large = joined(16, emit("bit_or", self._bits_from(x, 16, 24), sticky))
        is_small = emit("equal", emit("shift_right", x.high, 15), emit("shift_right", x.high, 31))
        return emit("where", is_small, small, large)

    def _truncated(self, size: Value) -> Long:
        """Of a float from 0 to 2^64. By its bits, since shader compilers regroup sums of floats."""
        emit, word = self._emit, self._emit("float_word", size)
        digits = emit("bit_or", emit("bit_and", word, 2**_FRACTION - 1), 2**_FRACTION)
        exponent = emit("bit_and", emit("shift_right_unsigned", word, _FRACTION), 255) - (127 + _FRACTION)

        def moved(up: Value) -> Value:
            return emit("bit_or", emit("shift_left", digits, up), emit("shift_right_unsigned", digits, -up))

        return Long(moved(exponent), moved(exponent - 32))

    def from_float(self, x: Value) -> Long:
        return self._negated_if(self._emit("less", x, 0.0), self._truncated(self._emit("abs", x)))

    def _roughly(self, size: Long) -> Value:
        """An unsigned number as a float."""

        def unsigned(word: Value) -> Value:
            signed = self._b.cast(word, "float32")
            return self._emit("where", self._emit("less", word, 0), signed + _WORD, signed)

        return unsigned(size.low) if _is_zero(size.high) else unsigned(size.high) * _WORD + unsigned(size.low)

    def divided(self, x: Long, y: Long, largest: int, rest: bool, floor: bool) -> Long:
        """Takes away float estimates of the quotient, which is at most `largest` in size."""
        emit, zero, one = self._emit, self.number(0), self.number(1)
        left, divisor, whole = self.abs(x), self.abs(y), zero
        divisor = Long(emit("where", self.equal(y, zero), 1, divisor.low), divisor.high)
        scale = _MARGIN / self._roughly(divisor)
        for _ in range(largest.bit_length() // _BITS_GAINED + 1):
            estimate = self._truncated(self._roughly(left) * scale)
            left, whole = self.sub(left, self.mul(estimate, divisor)), self.add(whole, estimate)
        done = self.less(*(Long(each.low, self._flipped(each.high)) for each in (left, divisor)))
        left, whole = (
            self.where(done, left, self.sub(left, divisor)),
            self.where(done, whole, self.add(whole, one)),
        )
        opposed = emit("less", emit("bit_xor", x.high, y.high), 0)
        result = self._negated_if(self._is_negative(x), left) if rest else self._negated_if(opposed, whole)
        if not floor:
            return result
        stops_short = emit("and", opposed, emit("not", self.equal(left, zero)))
        return self.where(stops_short, self.add(result, y) if rest else self.sub(result, one), result)
