"""The inverse and hyperbolic functions and the exact remainder, built on the elementary ones."""

import math

from .elementary import ElementaryMath
from .scalar import float_bits
from .writer import Expr, integer

_INFINITY, _NAN = 0x7F800000, 0x7FC00000
# From here up, x * x + 1 and x * x - 1 round to x * x.
_FAR = 2.0**13
# From here up, exp(x) is too near overflow and exp(-x) does not count.
_STEEP = 80.0


class RarerMath(ElementaryMath):
    def function(self, name: str, *args: Expr) -> Expr:
        return getattr(self, name)(*map(self.let, args))

    def _beyond(self, x: Expr, size: float) -> Expr:
        """Whether |x| is above `size`, or is NaN."""
        return self.let(self.less(integer(float_bits(size)), self._magnitude(x)))

    def _unless(self, special: Expr, bits: int, y: Expr) -> Expr:
        return self.from_bits(self.select(special, self.unsigned(bits), self.to_bits(y)))

    def _odd(self, x: Expr, y: Expr) -> Expr:
        """An odd function of x, which is y at |x|."""
        return self._unless(self.is_nan(x), _NAN, self._flipped(y, self.to_bits(x)))

    def _expm1_near_zero(self, x: Expr) -> Expr:
        return self.fma(self.mul(x, x), self._curve("expm1", x), x)

    def expm1(self, x: Expr) -> Expr:
        y = self.select(self._beyond(x, 0.7), self.exp(x) - self.real(1), self._expm1_near_zero(x))
        return self._unless(self.is_nan(x), _NAN, y)

    def _half_powers(self, x: Expr) -> tuple[Expr, Expr]:
        """exp(|x|) / 2 and exp(-|x|) / 2."""
        steep, size, half = self._beyond(x, _STEEP), self.let(self.abs(x)), self.real(0.5)
        power = self.let(self.exp(self.select(steep, self.mul(size, half), size)))
        rising = self.mul(self.let(self.mul(power, half)), self.select(steep, power, self.real(1)))
        return rising, self.select(steep, self.real(0), self.div(half, power))

    def cosh(self, x: Expr) -> Expr:
        rising, falling = self._half_powers(x)
        return self._unless(self.is_nan(x), _NAN, rising + falling)

    def sinh(self, x: Expr) -> Expr:
        (rising, falling), z = self._half_powers(x), self.let(self.mul(x, x))
        size = self.let(self.abs(x))
        small = self.fma(self.mul(size, z), self._curve("sinh", z), size)
        return self._odd(x, self.select(self._beyond(x, 1), rising - falling, small))

    def atan2(self, y: Expr, x: Expr) -> Expr:
        let, select, real = self.let, self.select, self.real
        up, across = self._magnitude(y), self._magnitude(x)
        steep = let(self.less(across, up))
        low, high = let(select(steep, across, up)), let(select(steep, up, across))
        ratio = select(self.equal(low, high), real(1), self.div(self.from_bits(low), self.from_bits(high)))
        t = let(select(self.equal(low, integer(0)), real(0), ratio))
        z = let(self.mul(t, t))
        angle = let(self.fma(self.mul(t, z), self._curve("atan", z), t))
        angle = let(select(steep, real(math.pi / 2) - angle, angle))
        angle = select(self.less(self.to_bits(x, "int32"), integer(0)), real(math.pi) - angle, angle)
        return self._unless(self.less(integer(_INFINITY), high), _NAN, self._flipped(angle, self.to_bits(y)))

    def _other_leg(self, x: Expr) -> Expr:
        return self.let(self.sqrt(self.mul(self.real(1) - x, self.real(1) + x)))

    def asin(self, x: Expr) -> Expr:
        return self._unless(self._beyond(x, 1), _NAN, self.atan2(x, self._other_leg(x)))

    def acos(self, x: Expr) -> Expr:
        return self._unless(self._beyond(x, 1), _NAN, self.atan2(self._other_leg(x), x))

    def _area(self, size: Expr, near: Expr) -> Expr:
        """log1p(near), which far from zero is log(2 * size)."""
        far = self._beyond(size, _FAR)
        logarithm = self.log1p(self.let(self.select(far, size - self.real(1), near)))
        return logarithm + self.select(far, self.real(math.log(2)), self.real(0))

    def asinh(self, x: Expr) -> Expr:
        size, z, one = self.let(self.abs(x)), self.let(self.mul(x, x)), self.real(1)
        return self._odd(x, self._area(size, size + self.div(z, one + self.sqrt(one + z))))

    def acosh(self, x: Expr) -> Expr:
        above = self.let(x - self.real(1))
        y = self._area(x, above + self.sqrt(self.mul(above, x + self.real(1))))
        below = self.less(self.to_bits(x, "int32"), integer(float_bits(1)))
        return self._unless(self.either(below, self.is_nan(x)), _NAN, y)

    def atanh(self, x: Expr) -> Expr:
        size = self.let(self.abs(x))
        y = self.mul(self.log1p(self.let(self.div(size + size, self.real(1) - size))), self.real(0.5))
        y = self._unless(self.equal(self._magnitude(x), integer(float_bits(1))), _INFINITY, y)
        return self._unless(self._beyond(x, 1), _NAN, self._flipped(y, self.to_bits(x)))

    def _digits(self, size: Expr) -> tuple[Expr, Expr]:
        """d and n, where the float with these bits is d * 2 ** (n - 150)."""
        u, size = self.unsigned, self.let(self.to_bits(size))
        n = self.let(self.select(self.less(size, u(2**23)), u(1), size >> u(23)))
        return self.let(size - ((n - u(1)) << u(23))), n

    def _product_modulo(self, a: Expr, b: Expr, modulus: Expr) -> Expr:
        """Of numbers below a modulus of 24 bits. Floats find the quotient to within 8, and words the rest."""
        x, y, z = (self.cast(self.to_bits(each, "int32"), "float32") for each in (a, b, modulus))
        estimate = self.let(self.div(self.mul(x, y), z) - self.real(9))
        low = self.select(self.less(estimate, self.real(0)), self.real(0), estimate)
        taken = self.let(
            self.let(self.to_bits(self.cast(low, "int32"))) * self.let(~modulus + self.unsigned(1))
        )
        return self.let(self.remainder(self.let(self.let(a * b) + taken), modulus))

    def fmod(self, a: Expr, b: Expr) -> Expr:
        """The digits of a, times a power of two, modulo the digits of b."""
        let, select, u = self.let, self.select, self.unsigned
        dividend, divisor = self._magnitude(a), self._magnitude(b)
        (digits, upper), (modulus, lower) = self._digits(dividend), self._digits(divisor)
        modulus = let(select(self.equal(modulus, u(0)), u(1), modulus))
        shift = let(select(self.less(upper, lower), lower, upper) - lower)
        power = let(self.remainder(u(1) << (shift >> u(4)), modulus))
        for bit in (3, 2, 1, 0):
            doubled = let(self._product_modulo(power, power, modulus) << ((shift >> u(bit)) & u(1)))
            power = let(doubled - select(self.less(doubled, modulus), u(0), modulus))
        rest = self._product_modulo(let(self.remainder(digits, modulus)), power, modulus)
        exponent = self.to_bits(lower, "int32") - integer(150)
        size = self._scaled(let(self.cast(self.to_bits(rest, "int32"), "float32")), exponent)
        y = self._flipped(self._unless(self.equal(rest, u(0)), 0, size), self.to_bits(a))
        y = self.from_bits(select(self.less(dividend, divisor), self.to_bits(a), self.to_bits(y)))
        no_divisor = self.either(self.equal(divisor, integer(0)), self.less(integer(_INFINITY), divisor))
        return self._unless(self.either(no_divisor, self.less(integer(_INFINITY - 1), dividend)), _NAN, y)
