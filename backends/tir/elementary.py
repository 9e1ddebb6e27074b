"""The elementary functions, for targets whose own go lane by lane or promise too little.

They are made of products, sums, quotients and integer arithmetic. Special values are told by their bits.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from .scalar import Math, float_bits
from .writer import Expr, integer

_INFINITY, _NAN, _SIGN, _ONE = 0x7F800000, 0x7FC00000, 0x80000000, 0x3F800000
# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# Few enough bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# 2 / pi in words, from the one before the point.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)

_TANH_SMALL = 0.55
_ERF_SMALL, _ERF_ONE = 0.9, 4.0

# name: (function, from, to, degree)
_CURVES: dict[str, tuple[Callable[[float], float], float, float, int]] = {
    "exp": (lambda r: (math.expm1(r) - r) / r**2, -0.347, 0.348, 4),
    "expm1": (lambda r: (math.expm1(r) - r) / r**2, -0.7, 0.71, 6),
    "atan": (lambda z: (math.atan(z**0.5) / z**0.5 - 1) / z, 0, 1, 9),
    "sinh": (lambda z: (math.sinh(z**0.5) / z**0.5 - 1) / z, 0, 1, 3),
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


class ElementaryMath(Math):
    # Whether the target's compiler may regroup arithmetic, so that no step can rely on how another rounds.
    regroups = False

    def _curve(self, name: str, x: Expr) -> Expr:
        first, *rest = map(self.real, _coefficients(name))
        return functools.reduce(lambda total, c: self.let(self.fma(total, x, c)), rest, first)

    def _at_most(self, x: Expr, bound: float) -> Expr:
        return self.let(self.select(self.less(self.real(bound), x), self.real(bound), x))

    def _magnitude(self, x: Expr) -> Expr:
        return self.let(self.to_bits(x, "int32") & integer(0x7FFFFFFF))

    def _flipped(self, x: Expr, sign: Expr) -> Expr:
        """Negated, if the top bit of `sign` is set."""
        return self.from_bits(self.to_bits(x) ^ (sign & self.unsigned(_SIGN)))

    def _nearest(self, x: Expr, factor: float) -> tuple[Expr, Expr]:
        """The whole number nearest the product, as a float and as an integer."""
        if self.regroups:
            n = self.let(self.call("round", self.mul(x, self.real(factor))))
            return n, self.cast(n, "int32")
        shifted = self.let(self.fma(x, self.real(factor), self.real(_ROUNDER)))
        low_bits = self.to_bits(shifted, "int32") & integer(0x7FFFFF)
        return self.let(shifted - self.real(_ROUNDER)), low_bits - integer(2**22)

    def _scaled(self, x: Expr, n: Expr) -> Expr:
        """x * 2 ** n, for x near one. Two factors reach both the subnormal numbers and infinity."""
        biased = self.let(n + integer(254))
        half = self.let(biased >> integer(1))
        if self.regroups:
            x = self.from_bits(self.to_bits(x, "int32") + ((half - integer(127)) << integer(23)))
        else:
            x = self.mul(x, self.from_bits(half << integer(23)))
        return self.mul(x, self.from_bits((biased - half) << integer(23)))

    def exp_near_zero(self, r: Expr, n: Expr, tiny: float) -> Expr:
        """exp(r + n * tiny)."""
        r = self.let(self.fma(n, self.real(tiny), r))
        return self.fma(self.mul(r, r), self._curve("exp", r), r) + self.real(1)

    def rough_exp(self, x: Expr) -> Expr:
        """For where the error may grow with the argument's size."""
        return self.exp(x)

    def exp(self, x: Expr) -> Expr:
        x = self._at_most(self.let(x), 89)
        # Far below the least float the answer is zero; working it out would be slow on some processors.
        vanishes = self.let(self.less(x, self.real(-104)))
        x = self.let(self.select(vanishes, self.real(0), x))
        n, whole = self._nearest(x, 1 / math.log(2))
        near_one = self.exp_near_zero(self.fma(n, self.real(-_LN2_HIGH), x), n, -_LN2_LOW)
        return self.select(vanishes, self.real(0), self._scaled(near_one, whole))

    def _split(self, size: Expr) -> tuple[Expr, Expr]:
        """n and f, where the float with these bits is (1 + f) * 2 ** n and 1 + f is within sqrt(2) of one."""
        subnormal, root = self.let(self.less(size, integer(2**23))), integer(float_bits(0.5**0.5))
        moved = self.let(
            self.select(subnormal, self.to_bits(self.cast(size, "float32"), "int32"), size) - root
        )
        n = self.cast((moved >> integer(23)) - self.select(subnormal, integer(149), integer(0)), "float32")
        return self.let(n), self.let(self.from_bits((moved & integer(0x7FFFFF)) + root) - self.real(1))

    def _log_near_one(self, f: Expr, plus: Expr) -> Expr:
        s = self.let(self.div(f, f + self.real(2)))
        z = self.let(self.mul(s, s))
        tail = self.mul(z, self._curve("log", z))
        return self.fma(s, tail + self.real(2), plus) if self.regroups else f + self.fma(s, tail - f, plus)

    def log(self, x: Expr) -> Expr:
        bits = self.let(self.to_bits(x, "int32"))
        size = self.let(bits & integer(0x7FFFFFFF))
        n, f = self._split(size)
        result = self.fma(n, self.real(_LN2_HIGH), self._log_near_one(f, self.mul(n, self.real(_LN2_LOW))))
        y = self.select(self.less(bits, integer(_INFINITY)), self.to_bits(result, "int32"), bits)
        beyond = self.select(self.equal(size, integer(0)), integer(-(2**23)), integer(_NAN))
        return self.from_bits(self.select(self.less(integer(0), bits), y, beyond))

    def log1p(self, x: Expr) -> Expr:
        whole = self.let(x + self.real(1))
        if self.regroups:
            small = self.less(self._magnitude(x), integer(float_bits(0.29)))
            return self.select(small, self._log_near_one(x, self.real(-0.0)), self.log(whole))
        lost = self.let(self.div(x - (whole - self.real(1)), whole))
        return self.log(whole) + self.select(self.is_nan(lost), self.real(0), lost)

    def tanh(self, x: Expr) -> Expr:
        size, z = self.let(self.abs(x)), self.let(self.mul(x, x))
        small = self.fma(self.mul(size, z), self._curve("tanh", z), size)
        large = self.real(1) - self.div(self.real(2), self.rough_exp(size + size) + self.real(1))
        return self._flipped(
            self.select(self.less(size, self.real(_TANH_SMALL)), small, large), self.to_bits(x)
        )

    def erf(self, x: Expr) -> Expr:
        size = self._at_most(self.abs(x), _ERF_ONE)
        small = self.fma(size, self._curve("erf", self.let(self.mul(x, x))), size)
        large = self.real(1) - self.rough_exp(self._curve("erfc", self.let(size - self.real(_ERF_SMALL))))
        return self._flipped(
            self.select(self.less(size, self.real(_ERF_SMALL)), small, large), self.to_bits(x)
        )

    def sin(self, x: Expr) -> Expr:
        return self._flipped(self._turned(x, 0), self.to_bits(x))

    def cos(self, x: Expr) -> Expr:
        return self._turned(x, 1)

    def wave(self, r: Expr, quarters: Expr) -> Expr:
        """sin(r + quarters * pi / 2), for r within an eighth of a turn."""
        z = self.let(self.mul(r, r))
        sine = self.fma(self.mul(r, z), self._curve("sin", z), r)
        cosine = self.fma(z, self._curve("cos", z), self.real(1))
        size = self.select(self.equal(quarters & integer(1), integer(0)), sine, cosine)
        return self._flipped(size, self.to_bits(quarters) << self.unsigned(30))

    def _upper_word(self, a: Expr, b: Expr) -> Expr:
        """Of a * b, for a below 2 ** 24."""
        mask, half = self.unsigned(0xFFFF), self.unsigned(16)
        middle = self.let((a & mask) * (b >> half) + (self.let((a & mask) * (b & mask)) >> half))
        other = self.let((a >> half) * (b & mask) + (middle & mask))
        return self.let((a >> half) * (b >> half) + (middle >> half) + (other >> half))

    def _turned(self, x: Expr, quarters: int) -> Expr:
        """sin(|x| + quarters * pi / 2). The angle is reduced in integers, against 96 bits of 2 / pi."""
        u, let, size = self.unsigned, self.let, self.let(self.to_bits(self._magnitude(x)))
        small = let(self.less(size, u(float_bits(math.pi / 4))))
        first = let(self.select(small, u(120), size >> u(23)) - u(120))
        words, shift = [*map(u, _TWO_OVER_PI[:4])], let(first & u(31))
        for at in range(1, 5):
            here = let(self.equal(first >> u(5), u(at)))
            words = [let(self.select(here, u(_TWO_OVER_PI[at + n]), word)) for n, word in enumerate(words)]
        a, b, c = (let((words[n] << shift) | (words[n + 1] >> u(1) >> (u(31) - shift))) for n in range(3))
        digits = let((size & u(0x7FFFFF)) | u(0x800000))
        carried = self._upper_word(digits, c)
        low = let(digits * b + carried)
        high = let(digits * a + self._upper_word(digits, b) + self.cast(self.less(low, carried), "uint32"))
        upper = self.cast(self.to_bits((high << u(2)) | (low >> u(30)), "int32"), "float32")
        left = self.fma(self.cast(low << u(2), "float32"), self.real(2**-32), upper)
        r = let(self.select(small, self.abs(x), self.mul(left, self.real(math.pi / 2**33))))
        turn = let(
            self.to_bits(self.select(small, u(0), let(high + u(2**29)) >> u(30)) + u(quarters), "int32")
        )
        return self.from_bits(
            self.select(self.less(size, u(_INFINITY)), self.to_bits(self.wave(r, turn)), u(_NAN))
        )

    def pow(self, a: Expr, b: Expr) -> Expr:
        let, less, equal, either, both = self.let, self.less, self.equal, self.either, self.both
        base, power, infinity = self._magnitude(a), self._magnitude(b), integer(_INFINITY)
        a_bits, b_bits = let(self.to_bits(a, "int32")), let(self.to_bits(b, "int32"))
        whole = let(either(less(integer(float_bits(2**23)), power), equal(self.call("floor", b), b)))
        odd = both(
            less(power, integer(float_bits(2**24))), equal(self.cast(b, "int32") & integer(1), integer(1))
        )
        n, f = self._split(base)
        rest = let(self.mul(self._log_near_one(f, self.real(-0.0)), self.real(1 / math.log(2))))
        # The upper half of b times the exponent is exact.
        upper = let(self.from_bits(b_bits & integer(-4096)))
        exact = let(self.mul(upper, n))
        fraction = let(self.call("fract", exact) + self.fma(b - upper, n, self.mul(b, rest)))
        carried, _ = self._nearest(fraction, 1)
        near_one = self.call("exp2", fraction - carried)
        y = self.to_bits(
            self._scaled(near_one, self.cast(self.call("floor", exact) + carried, "int32")), "int32"
        )
        extremes = equal(base, integer(0)), equal(base, infinity), equal(power, infinity)
        extreme = functools.reduce(either, extremes, less(self.real(200), self.abs(self.mul(b, n + rest))))
        grows = less(integer(0), self.select(less(integer(_ONE), base), b_bits, ~b_bits))
        negative = both(less(a_bits, integer(0)), both(less(integer(0), base), less(base, infinity)))
        no_number = either(
            either(less(infinity, base), less(infinity, power)), both(negative, self.negate(whole))
        )
        for case, bits in (
            (extreme, self.select(grows, infinity, integer(0))),
            (equal(base, integer(_ONE)), base),
            (no_number, integer(_NAN)),
        ):
            y = let(self.select(case, bits, y))
        y = self.to_bits(self._flipped(y, self.select(both(whole, odd), self.to_bits(a), self.unsigned(0))))
        for count in (1, 2, 3):
            product = self.to_bits(functools.reduce(self.mul, [a] * count))
            y = let(self.select(equal(b_bits, integer(float_bits(count))), product, y))
        is_one = either(equal(power, integer(0)), equal(a_bits, integer(_ONE)))
        return self.from_bits(self.select(is_one, self.unsigned(_ONE), y))
