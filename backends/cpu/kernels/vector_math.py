"""Arithmetic on scalars and vectors alike, with polynomials where the C library would go lane by lane."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from ...tir.scalar import Math, float_bits
from ...tir.writer import Expr, integer
from .lanes import LaneWriter, element_of, intrinsic, lanes_of, like, matched

# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# Few enough bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# The same for a quarter turn, in float64, and for angles up to _LARGEST_ANGLE.
_QUARTER_HIGH = round(math.pi / 2 * 2**31) / 2**31
_QUARTER_LOW = math.cos(_QUARTER_HIGH)
_LARGEST_ANGLE = 2**20

_TANH_SMALL = 0.55
_ERF_SMALL, _ERF_ONE = 0.9, 4.0

# name: (function, from, to, degree)
_CURVES: dict[str, tuple[Callable[[float], float], float, float, int]] = {
    "exp": (lambda r: (math.expm1(r) - r) / r**2, -0.347, 0.348, 4),
    "log": (lambda z: 2 * (math.atanh(z**0.5) / z**0.5 - 1) / z, 0, 0.0295, 3),
    "sin": (lambda z: (math.sin(z**0.5) / z**0.5 - 1) / z, 0, 0.62, 3),
    "cos": (lambda z: (math.cos(z**0.5) - 1) / z, 0, 0.62, 3),
    "tanh": (lambda z: (math.tanh(z**0.5) / z**0.5 - 1) / z, 0, _TANH_SMALL**2, 4),
    "erf": (lambda z: math.erf(z**0.5) / z**0.5 - 1, 0, _ERF_SMALL**2, 6),
    "erfc": (lambda t: math.log(math.erfc(t + _ERF_SMALL)), 0, _ERF_ONE - _ERF_SMALL, 9),
}


@functools.cache
def _coefficients(name: str) -> list[float]:
    """Highest power first. Interpolation at Chebyshev's points is within a bit of the best fit."""
    function, low, high, degree = _CURVES[name]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def _lanewise(constructor: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda _, *xs: constructor(*matched(*xs))


class VectorMath(Math):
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

    def to_bits(self, x: Expr) -> Expr:
        return tirx.call_intrin(like(x, "uint32"), "tirx.reinterpret", x)

    def _signed_bits(self, x: Expr) -> Expr:
        return tirx.call_intrin(like(x, "int32"), "tirx.reinterpret", x)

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

    def _curve(self, name: str, x: Expr) -> Expr:
        first, *rest = map(self.real, _coefficients(name))
        return functools.reduce(lambda total, c: self.let(self.fma(total, x, c)), rest, first)

    def _at_most(self, x: Expr, bound: float) -> Expr:
        return self.let(self.select(self.less(self.real(bound), x), self.real(bound), x))

    def exp(self, x: Expr) -> Expr:
        x = self._at_most(self.let(x), 89)
        # Far below the least float the answer is zero; working it out would be slow on some processors.
        vanishes = self.let(self.less(x, self.real(-104)))
        x = self.let(self.select(vanishes, self.real(0), x))
        shifted = self.let(self.fma(x, self.real(1 / math.log(2)), self.real(_ROUNDER)))
        n = self.let(shifted - self.real(_ROUNDER))
        r = self.let(self.fma(n, self.real(-_LN2_LOW), self.fma(n, self.real(-_LN2_HIGH), x)))
        near_one = self.fma(self.mul(r, r), self._curve("exp", r), r) + self.real(1)
        # Two factors reach both the subnormal numbers and infinity. Each is 2 ** (biased - 127).
        biased = self.let((self._signed_bits(shifted) & integer(0x7FFFFF)) + integer(254 - 2**22))
        half = self.let(biased >> integer(1))
        for exponent in (half, biased - half):
            near_one = self.mul(near_one, self.from_bits(exponent << integer(23)))
        return self.select(vanishes, self.real(0), near_one)

    def log(self, x: Expr) -> Expr:
        x = self.let(x)
        subnormal = self.let(self.less(x, self.real(2.0**-126)))
        bits = self._signed_bits(self.abs(self.select(subnormal, self.mul(x, self.real(2**23)), x)))
        # x = (1 + f) * 2 ** n, with 1 + f between the square roots of a half and of two.
        root = integer(float_bits(0.5**0.5))
        moved = self.let(bits - root)
        n = self.let(
            self.cast((moved >> integer(23)) - self.select(subnormal, integer(23), integer(0)), "float32")
        )
        f = self.let(self.from_bits((moved & integer(0x7FFFFF)) + root) - self.real(1))
        s = self.let(self.div(f, f + self.real(2)))
        z = self.let(self.mul(s, s))
        tail = self.fma(s, self.mul(z, self._curve("log", z)) - f, self.mul(n, self.real(_LN2_LOW)))
        result = self.fma(n, self.real(_LN2_HIGH), f + tail)
        result = self.select(self.less(x, self.real(math.inf)), result, x)
        beyond = self.select(self.equal(x, self.real(0)), self.real(-math.inf), self.real(math.nan))
        return self.select(self.less(self.real(0), x), result, beyond)

    def log1p(self, x: Expr) -> Expr:
        whole = self.let(x + self.real(1))
        lost = self.let(self.div(x - (whole - self.real(1)), whole))
        return self.log(whole) + self.select(self.is_nan(lost), self.real(0), lost)

    def sin(self, x: Expr) -> Expr:
        return self._wave("sin", self.let(x), 0)

    def cos(self, x: Expr) -> Expr:
        return self._wave("cos", self.let(x), 1)

    def _wave(self, function: str, x: Expr, quarters: int) -> Expr:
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
        z = self.let(self.mul(r, r))
        sine = self.fma(self.mul(r, z), self._curve("sin", z), r)
        cosine = self.fma(z, self._curve("cos", z), self.real(1))
        size = self.let(self.select(self.equal(turn & integer(1), integer(0)), sine, cosine))
        signed = self.select(self.equal(turn & integer(2), integer(0)), size, -size)
        far = tirx.if_then_else(intrinsic("bool", "vector.reduce.and", modest), x, self.call(function, x))
        return self.select(modest, signed, far)

    def tanh(self, x: Expr) -> Expr:
        size, z = self.let(self.abs(x)), self.let(self.mul(x, x))
        small = self.fma(self.mul(size, z), self._curve("tanh", z), size)
        large = self.real(1) - self.div(self.real(2), self.exp(size + size) + self.real(1))
        return self.call("copysign", self.select(self.less(size, self.real(_TANH_SMALL)), small, large), x)

    def erf(self, x: Expr) -> Expr:
        size = self._at_most(self.abs(x), _ERF_ONE)
        small = self.fma(size, self._curve("erf", self.let(self.mul(x, x))), size)
        large = self.real(1) - self.exp(self._curve("erfc", self.let(size - self.real(_ERF_SMALL))))
        return self.call("copysign", self.select(self.less(size, self.real(_ERF_SMALL)), small, large), x)


def _wrapping(x: Expr) -> Expr:
    """TVM promises LLVM that unsigned sums and products never overflow, but a hash needs them to wrap."""
    if isinstance(x, tirx.Add | tirx.Mul) and element_of(x) == "uint32":
        a, b = (tirx.Cast(like(x, "uint64"), _wrapping(each)) for each in (x.a, x.b))
        return tirx.Cast(like(x, "uint32"), type(x)(a, b))
    return x
