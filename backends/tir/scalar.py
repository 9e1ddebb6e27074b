"""Scalar arithmetic, as the operator table's `code` entries ask for it. Each back end adjusts it."""

import functools
import math
from typing import Any

import numpy as np
from tvm import tirx

from ...ir.dtypes import DTYPES, is_half, rounded
from .writer import Expr, Writer, dtype_of, integer


def float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


class Math:
    """A value of a half type is held as the float32 that equals it. Its bits are the low half of a uint32."""

    # Whether the target's buffers can only hold 32-bit words.
    words_only = False

    # Whether every result is rounded to a half type, which hides an error of a few units in f32's last place.
    coarse = False

    # The threads in each run of a block that can `shuffle` among themselves.
    subgroup_size = 1

    def __init__(self, writer: Writer) -> None:
        self.let = writer.let
        self._half_bits: dict[tuple[int, str], tuple[Expr, Expr]] = {}

    def real(self, value: float) -> Expr:
        nearest = float(np.uint32(float_bits(value)).view(np.float32))
        if math.isfinite(nearest):
            return tirx.FloatImm("float32", nearest)
        return self.from_bits(self.unsigned(float_bits(value)))

    def unsigned(self, value: int) -> Expr:
        return integer(value, "uint32")

    def literal(self, value: Any, dtype: str) -> Expr:
        if dtype == "float32":
            return self.real(value)
        if is_half(dtype):
            # Most are zeros, and the first rounding to bfloat16 takes half a second to import its library.
            return self.real(float(rounded(value, dtype) if value else value))
        return tirx.const(bool(value), "bool") if dtype == "bool" else integer(int(value), dtype)

    def from_bits(self, bits: Expr) -> Expr:
        return tirx.call_intrin("float32", "tirx.reinterpret", bits)

    def to_bits(self, x: Expr, dtype: str = "uint32") -> Expr:
        return tirx.call_intrin(dtype, "tirx.reinterpret", x)

    def zero_like(self, x: Expr) -> Expr:
        return self.literal(0, dtype_of(x))

    def cast(self, x: Expr, dtype: str) -> Expr:
        if dtype_of(x) == dtype:
            return x
        if dtype == "bool":
            return self.negate(self.equal(x, self.zero_like(x)))
        if dtype_of(x) == "bool":
            return self.select(x, self.literal(1, dtype), self.literal(0, dtype))
        return tirx.Cast(dtype, x)

    def convert(self, x: Expr, dtype: str) -> Expr:
        """`cast`, to any type of the IR."""
        if not is_half(dtype):
            return self.cast(x, dtype)
        return self.widen(self.narrow(self.cast(x, "float32"), dtype), dtype)

    def narrow(self, x: Expr, dtype: str) -> Expr:
        """The bits of the nearest half."""
        known = self._half_bits.get((id(x), dtype))
        return known[1] if known else self.let(self._narrow(self.let(x), dtype))

    def widen(self, bits: Expr, dtype: str) -> Expr:
        bits = self.let(bits)
        value = self.let(self._widen(bits, dtype))
        # The entry keeps the value alive, so that its id stays its own.
        self._half_bits[id(value), dtype] = value, bits
        return value

    def round_tf32(self, x: Expr) -> Expr:
        dropped = DTYPES["tf32"].dropped
        return self.from_bits(self._upper_bits(self.let(x), dropped) << self.unsigned(dropped))

    def _shift_to_even(self, bits: Expr, shift: Expr) -> Expr:
        one = self.unsigned(1)
        return self.let(bits + ((one << (shift - one)) - one) + ((bits >> shift) & one)) >> shift

    def _upper_bits(self, x: Expr, dropped: int) -> Expr:
        """Rounding would carry some NaNs into the sign, and cut others down to an infinity."""
        nearest = self._shift_to_even(self.let(self.to_bits(x)), self.unsigned(dropped))
        return self.select(self.is_nan(x), self.unsigned(0x7FC00000 >> dropped), nearest)

    def _narrow(self, x: Expr, dtype: str) -> Expr:
        if dtype == "bfloat16":
            return self._upper_bits(x, DTYPES[dtype].dropped)
        u, bits = self.unsigned, self.let(self.to_bits(x))
        size = self.let(bits & u(0x7FFFFFFF))
        exponent = self.let(tirx.min(tirx.max(size >> u(23), u(96)), u(113)))
        # Below the least normal exponent, the leading one is shifted into the fraction.
        rebased = self.let(size - ((tirx.min(size >> u(23), u(113)) - u(1)) << u(23)))
        nearest = tirx.min(self._shift_to_even(rebased, self.let(u(126) - exponent)), u(0x7C00))
        return self.select(self.is_nan(x), u(0x7E00), nearest | ((bits >> u(16)) & u(0x8000)))

    def _widen(self, bits: Expr, dtype: str) -> Expr:
        u = self.unsigned
        if dtype == "bfloat16":
            return self.from_bits(bits << u(16))
        size = self.let(bits & u(0x7FFF))
        normal = self.let(
            (size << u(13)) + self.select(self.less(size, u(0x7C00)), u(112 << 23), u(224 << 23))
        )
        small = self.to_bits(self.mul(self.cast(self.cast(size, "int32"), "float32"), self.real(2**-24)))
        unsigned = self.select(self.less(size, u(0x400)), small, normal)
        return self.from_bits(unsigned | ((bits & u(0x8000)) << u(16)))

    # The constructors, unlike Python's operators, never fold x * 0 and so lose a NaN.
    def mul(self, a: Expr, b: Expr) -> Expr:
        return tirx.Mul(a, b)

    def div(self, a: Expr, b: Expr) -> Expr:
        return tirx.Div(a, b)

    def true_divide(self, a: Expr, b: Expr) -> Expr:
        """The operator, whose result a program may round down or compare."""
        return self.div(a, b)

    def remainder(self, a: Expr, b: Expr) -> Expr:
        return tirx.Mod(a, b)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return tirx.Add(tirx.Mul(a, b), c)

    def less(self, a: Expr, b: Expr) -> Expr:
        return tirx.LT(a, b)

    def equal(self, a: Expr, b: Expr) -> Expr:
        return tirx.EQ(a, b)

    def both(self, a: Expr, b: Expr) -> Expr:
        return tirx.And(a, b)

    def either(self, a: Expr, b: Expr) -> Expr:
        return tirx.Or(a, b)

    def negate(self, x: Expr) -> Expr:
        return tirx.Not(x)

    def select(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return tirx.Select(condition, a, b)

    def is_nan(self, x: Expr) -> Expr:
        """By its bits, since simplifiers and shader compilers take x != x to be false."""
        return self.less(self.unsigned(0x7F800000), self.to_bits(x) & self.unsigned(0x7FFFFFFF))

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return self._pick(a, b, self.less(b, a))

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return self._pick(a, b, self.less(a, b))

    def _pick(self, a: Expr, b: Expr, first_wins: Expr) -> Expr:
        if dtype_of(a) == "float32":
            first_wins = self.either(first_wins, self.is_nan(a))
        return self.select(first_wins, a, b)

    def abs(self, x: Expr) -> Expr:
        return self.call("fabs", x) if dtype_of(x) == "float32" else tirx.Max(x, -x)

    def sign(self, x: Expr) -> Expr:
        zero = self.real(0)
        return self.select(
            self.less(zero, x), self.real(1), self.select(self.less(x, zero), self.real(-1), x)
        )

    def sigmoid(self, x: Expr) -> Expr:
        small = self.let(self.exp(self.let(-self.abs(x))))
        return self.div(self.select(self.less(x, self.real(0)), small, self.real(1)), self.real(1) + small)

    def call(self, function: str, *args: Expr) -> Expr:
        return tirx.call_intrin("float32", f"tirx.{function}", *args)

    def function(self, name: str, *args: Expr) -> Expr:
        """One of the C library's rarer functions."""
        return self.call(name, *args)

    def exp(self, x: Expr) -> Expr:
        return self.call("exp", x)

    def log(self, x: Expr) -> Expr:
        return self.call("log", x)

    def log1p(self, x: Expr) -> Expr:
        return self.call("log1p", x)

    def sqrt(self, x: Expr) -> Expr:
        return self.call("sqrt", x)

    def pow(self, a: Expr, b: Expr) -> Expr:
        return self.call("pow", a, b)

    def sin(self, x: Expr) -> Expr:
        return self.call("sin", x)

    def cos(self, x: Expr) -> Expr:
        return self.call("cos", x)

    def erf(self, x: Expr) -> Expr:
        return self.call("erf", x)

    def tanh(self, x: Expr) -> Expr:
        return self.call("tanh", x)

    def shuffle(self, x: Expr, mask: int) -> Expr:
        """The x of the thread whose number differs in these bits. All of the subgroup must ask."""
        raise NotImplementedError

    def identity(self, reduction: str, dtype: str) -> Expr:
        """Where a reduction starts."""
        low, high = (-math.inf, math.inf) if dtype == "float32" else (-(2**31), 2**31 - 1)
        return self.literal({"sum": 0, "max": low, "min": high}[reduction], dtype)

    def combine(self, reduction: str, a: Expr, b: Expr) -> Expr:
        if reduction == "sum":
            return tirx.Add(a, b)
        return (self.maximum if reduction == "max" else self.minimum)(self.let(a), self.let(b))

    def combine_all(self, reduction: str, terms: list[Expr]) -> Expr:
        """In pairs, which is both more accurate and a shorter chain."""
        combine = functools.partial(self.combine, reduction)
        while len(terms) > 1:
            terms = [functools.reduce(combine, terms[i : i + 2]) for i in range(0, len(terms), 2)]
        return terms[0]
