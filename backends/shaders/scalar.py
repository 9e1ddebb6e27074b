"""Scalar arithmetic that stays right under a graphics driver's compiler."""

import math
from typing import Any

from ..tir.scalar import Math, float_bits
from ..tir.writer import Expr, Writer, dtype_of, pure_extern

PREFIX = "gk_"
LOG2_E = 1 / math.log(2)

_INFINITY, _SIGN = 0x7F800000, 0x80000000
_BUILT_IN = {"fabs": "abs", "rint": "round"} | {
    name: name for name in ("sqrt", "exp2", "fma", "min", "round", "floor", "fract")
}


class ShaderMath(Math):
    """Metal compiles with fast math, and Vulkan allows it: a compiler may take every float to be finite.

    So whatever looks for an infinity or a NaN does so in the number's bits.
    """

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self._infinities: dict[int, tuple[Expr, int]] = {}

    def real(self, value: float) -> Expr:
        """By its bits. TVM prints seven digits, and WGSL rejects a constant expression such as 1.0 / 0.0."""
        bits = float_bits(value)
        made = self.from_bits(self.unsigned(bits))
        if bits & 0x7FFFFFFF == _INFINITY:
            # Once bound, it stays the same object wherever it is used. The entry keeps its id its own.
            made = self.let(made)
            self._infinities[id(made)] = made, bits
        return made

    def literal(self, value: Any, dtype: str) -> Expr:
        """Integers too, as WGSL cannot write the least one and rejects constant overflow."""
        if dtype == "int32":
            return self.to_bits(self.unsigned(int(value) % 2**32), "int32")
        return super().literal(value, dtype)

    def _infinite_bits(self, x: Expr) -> int | None:
        """Those of a literal infinity."""
        return self._infinities.get(id(x), (None, None))[1]

    def _has_bits(self, x: Expr, bits: int) -> Expr:
        return super().equal(self.to_bits(x), self.unsigned(bits))

    def less(self, a: Expr, b: Expr) -> Expr:
        for x, limit, bits in ((a, b, _INFINITY), (b, a, _INFINITY | _SIGN)):
            if self._infinite_bits(limit) == bits:
                x = self.let(x)
                return self.negate(self.either(self._has_bits(x, bits), self.is_nan(x)))
        return super().less(a, b)

    def _pick(self, a: Expr, b: Expr, first_wins: Expr) -> Expr:
        """A comparison may be turned round, and would then drop a NaN in `b`."""
        if dtype_of(a) == "float32":
            first_wins = self.both(first_wins, self.negate(self.is_nan(b)))
        return super()._pick(a, b, first_wins)

    def equal(self, a: Expr, b: Expr) -> Expr:
        """Drivers take x == x to be true."""
        if dtype_of(a) != "float32":
            return super().equal(a, b)
        for x, other in ((a, b), (b, a)):
            if bits := self._infinite_bits(other):
                return self._has_bits(x, bits)
        a = self.let(a)
        return self.both(super().equal(a, b), self.negate(self.is_nan(a)))

    def true_divide(self, a: Expr, b: Expr) -> Expr:
        """A card multiplies by the reciprocal, so 41 / 41 may be under 1. Whole quotients are put right."""
        a, b = self.let(a), self.let(b)
        rough = self.let(self.div(a, b))
        whole, equal = self.let(self.call("rint", rough)), super().equal
        has_exact_product = self.both(
            equal(self.call("rint", b), b), self.less(self.abs(a), self.real(2**24))
        )
        divides = self.both(equal(self.mul(whole, b), a), self.less(self.real(0), self.abs(whole)))
        return self.select(self.both(has_exact_product, divides), whole, rough)

    def call(self, function: str, *args: Expr) -> Expr:
        return pure_extern("float32", _BUILT_IN.get(function, PREFIX + function), *args)
