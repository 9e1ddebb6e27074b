"""Arithmetic on scalars and vectors alike, with polynomials where the C library would go lane by lane."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from ...tir.rarer_functions import RarerMath
from ...tir.writer import Expr, integer
from .lanes import LaneWriter, element_of, intrinsic, lanes_of, like, matched

# A quarter turn in two float64s. The first's product with the quarters of a modest angle is exact.
_QUARTER_HIGH = round(math.pi / 2 * 2**31) / 2**31
_QUARTER_LOW = math.cos(_QUARTER_HIGH)
_LARGEST_ANGLE = 2**20


def _lanewise(constructor: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda _, *xs: constructor(*matched(*xs))


class VectorMath(RarerMath):
    mul, div, remainder = _lanewise(tirx.Mul), _lanewise(tirx.Div), _lanewise(tirx.Mod)
    less, equal, select = _lanewise(tirx.LT), _lanewise(tirx.EQ), _lanewise(tirx.Select)
    both, either = _lanewise(tirx.And), _lanewise(tirx.Or)

    def __init__(self, writer: LaneWriter) -> None:
        super().__init__(writer)
        self.let = lambda value: writer.let(_wrapping(value))
        self._converts_float16 = writer.isa.machine == "aarch64" or "F16C" in writer.isa.needs

    def literal(self, value: Any, dtype: str) -> Expr:
        return super().literal(value, dtype.partition("x")[0])

    def from_bits(self, bits: Expr) -> Expr:
        return tirx.call_intrin(like(bits, "float32"), "tirx.reinterpret", bits)

    def to_bits(self, x: Expr, dtype: str = "uint32") -> Expr:
        return tirx.call_intrin(like(x, dtype), "tirx.reinterpret", x)

    def cast(self, x: Expr, dtype: str) -> Expr:
        if element_of(x) == dtype:
            return x
        if dtype == "bool":
            return self.negate(self.equal(x, self.zero_like(x)))
        if element_of(x) == "bool":
            return self.select(x, self.literal(1, dtype), self.literal(0, dtype))
        if element_of(x) == "float32" and dtype == "int32":
            # LLVM's result for what does not fit is no number at all, and this one may become an index.
            x = self.select(self.less(self.abs(x), self.real(2**31)), x, self.real(-(2**31)))
        return tirx.Cast(like(x, dtype), x)

    def _narrow(self, x: Expr, dtype: str) -> Expr:
        if dtype != "float16" or not self._converts_float16:
            return super()._narrow(x, dtype)
        half = tirx.Cast(like(x, "float16"), x)
        return self.cast(tirx.call_intrin(like(x, "uint16"), "tirx.reinterpret", half), "uint32")

    def _widen(self, bits: Expr, dtype: str) -> Expr:
        if dtype != "float16" or not self._converts_float16:
            return super()._widen(bits, dtype)
        half = tirx.call_intrin(like(bits, "float16"), "tirx.reinterpret", self.cast(bits, "uint16"))
        return tirx.Cast(like(bits, "float32"), half)

    def call(self, function: str, *args: Expr) -> Expr:
        args = tuple(matched(*args))
        return intrinsic(like(args[0], "float32"), function, *args)

    def fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return self.call("fmuladd", a, b, c)

    def is_nan(self, x: Expr) -> Expr:
        return self.negate(self.equal(x, x))

    def _pick(self, a: Expr, b: Expr, first_wins: Expr) -> Expr:
        if element_of(a) == "float32":
            first_wins = self.either(first_wins, self.is_nan(a))
        return self.select(first_wins, a, b)

    def abs(self, x: Expr) -> Expr:
        return self.call("fabs", x) if element_of(x) == "float32" else tirx.Max(x, -x)

    def combine(self, reduction: str, a: Expr, b: Expr) -> Expr:
        return super().combine(reduction, *matched(a, b))

    def across(self, reduction: str, x: Expr) -> Expr:
        """Reduces a vector's lanes to one value."""
        while (half := lanes_of(x) // 2) >= 1:
            x = self.let(x)
            low, high = (tirx.Shuffle([x], [integer(n + start) for n in range(half)]) for start in (0, half))
            x = self.combine(reduction, low, high)
        return self.let(x)

    def pow(self, a: Expr, b: Expr) -> Expr:
        return self.call("pow", a, b)

    def sin(self, x: Expr) -> Expr:
        return self._turned_in_float64("sin", self.let(x), 0)

    def cos(self, x: Expr) -> Expr:
        return self._turned_in_float64("cos", self.let(x), 1)

    def _turned_in_float64(self, function: str, x: Expr, quarters: int) -> Expr:
        """The sine, some quarter turns on. Only a huge angle goes to the C library."""
        if lanes_of(x) == 1:
            return self.call(function, x)
        modest = self.let(self.less(self.abs(x), self.real(_LARGEST_ANGLE)))
        wide = self.let(self.cast(self.select(modest, x, self.real(0)), "float64"))
        rounder = tirx.FloatImm("float64", 1.5 * 2**52)
        n = self.let(self.let(wide * tirx.FloatImm("float64", 2 / math.pi) + rounder) - rounder)
        for part in (_QUARTER_HIGH, _QUARTER_LOW):
            wide = wide - n * tirx.FloatImm("float64", part)
        r, turn = self.let(self.cast(wide, "float32")), self.let(self.cast(n, "int32") + integer(quarters))
        signed = self.wave(r, turn)
        far = tirx.if_then_else(intrinsic("bool", "vector.reduce.and", modest), x, self.call(function, x))
        return self.select(modest, signed, far)


def _wrapping(x: Expr) -> Expr:
    """TVM promises LLVM that unsigned sums and products never overflow, but a hash needs them to wrap."""
    if isinstance(x, tirx.Add | tirx.Mul) and element_of(x) == "uint32":
        a, b = (tirx.Cast(like(x, "uint64"), _wrapping(each)) for each in (x.a, x.b))
        return tirx.Cast(like(x, "uint32"), type(x)(a, b))
    return x
