"""Operands broadcast as in NumPy."""

import math
import numbers
from typing import Any

import numpy as np

from ...ir.dtypes import is_half
from ...ir.ops.base import broadcast
from ..arguments import INT_MAX, as_dtype, as_real, need
from ..recorder import operator
from ..tensor import Operand, Tensor
from .functions import Functions


class Pointwise(Functions):
    def _pair(self, op: str, a: Operand, b: Operand) -> Tensor:
        a, b = self._alike(a, b)
        need(a.dtype == b.dtype, "operands of one dtype (convert with g.cast)", a, b)
        return self._emit(op, a, b)

    @operator
    def add(self, a: Operand, b: Operand) -> Tensor:
        """`a + b`."""
        return self._pair("add", a, b)

    @operator
    def sub(self, a: Operand, b: Operand) -> Tensor:
        """`a - b`."""
        return self._pair("sub", a, b)

    @operator
    def mul(self, a: Operand, b: Operand) -> Tensor:
        """`a * b`."""
        return self._pair("mul", a, b)

    @operator
    def div(self, a: Operand, b: Operand) -> Tensor:
        """`a / b`, of floats."""
        return self._emit("div", self._tensor(a, "float32"), self._tensor(b, "float32"))

    @operator
    def neg(self, x: Operand) -> Tensor:
        """`-x`."""
        return self._emit("neg", self._tensor(x))

    @operator
    def abs(self, x: Operand) -> Tensor:
        """The absolute value. Its gradient at 0 is 0."""
        return self._emit("abs", self._tensor(x))

    @operator
    def exp(self, x: Operand) -> Tensor:
        """The exponential."""
        return self._emit("exp", self._float(x))

    @operator
    def log(self, x: Operand) -> Tensor:
        """The natural logarithm."""
        return self._emit("log", self._float(x))

    @operator
    def sqrt(self, x: Operand) -> Tensor:
        """The square root."""
        return self._emit("sqrt", self._float(x))

    @operator
    def rsqrt(self, x: Operand) -> Tensor:
        """`1 / sqrt(x)`."""
        return self._emit("rsqrt", self._float(x))

    @operator
    def recip(self, x: Operand) -> Tensor:
        """`1 / x`."""
        return 1.0 / self._float(x)

    @operator
    def pow(self, x: Operand, exponent: Operand) -> Tensor:
        """`x ** exponent`. A negative base needs a whole exponent."""
        x = self._float(x)
        if isinstance(exponent, numbers.Real):
            if exponent in (1, 2, 3):
                return x if exponent == 1 else x * x if exponent == 2 else x * x * x
            if exponent in (0.5, -0.5, -1):
                return {0.5: self.sqrt, -0.5: self.rsqrt, -1.0: self.recip}[float(exponent)](x)
        return self._emit("pow", x, self._float(exponent))

    @operator
    def sin(self, x: Operand) -> Tensor:
        """The sine."""
        return self._emit("sin", self._float(x))

    @operator
    def cos(self, x: Operand) -> Tensor:
        """The cosine."""
        return self._emit("cos", self._float(x))

    @operator
    def erf(self, x: Operand) -> Tensor:
        """The error function."""
        return self._emit("erf", self._float(x))

    @operator
    def tanh(self, x: Operand) -> Tensor:
        """The hyperbolic tangent."""
        return self._emit("tanh", self._float(x))

    @operator
    def sigmoid(self, x: Operand) -> Tensor:
        """`1 / (1 + exp(-x))`, without overflow."""
        return self._emit("sigmoid", self._float(x))

    @operator
    def relu(self, x: Operand) -> Tensor:
        """`max(x, 0)`. Its gradient at 0 is 0."""
        return self._emit("relu", self._float(x))

    @operator
    def leaky_relu(self, x: Operand, negative_slope: float = 0.01) -> Tensor:
        """`x` above zero, and `negative_slope * x` elsewhere."""
        x = self._float(x)
        return self.where(x > 0.0, x, x * as_real(negative_slope, "negative_slope"))

    @operator
    def gelu(self, x: Operand, approximate: str = "none") -> Tensor:
        """`x` times the normal distribution function of `x`. GPT-2 uses `approximate="tanh"`."""
        x = self._float(x)
        need(approximate in ("none", "tanh"), 'approximate to be "none" or "tanh"', approximate)
        if approximate == "none":
            return x * (self.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision far below zero.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * self.sigmoid(x * (x * x * (0.044715 * scale) + scale))

    @operator
    def silu(self, x: Operand) -> Tensor:
        """`x * sigmoid(x)`."""
        x = self._float(x)
        return x * self.sigmoid(x)

    @operator
    def swiglu(self, gate: Operand, up: Operand) -> Tensor:
        """`silu(gate) * up`."""
        return self.silu(gate) * self._float(up)

    @operator
    def softplus(self, x: Operand) -> Tensor:
        """`log(1 + exp(x))`, without overflow."""
        return self._emit("softplus", self._float(x))

    @operator
    def maximum(self, a: Operand, b: Operand) -> Tensor:
        """The larger, or NaN if either is. At a tie each gets half of the gradient."""
        return self._pair("maximum", a, b)

    @operator
    def minimum(self, a: Operand, b: Operand) -> Tensor:
        """The smaller, or NaN if either is. At a tie each gets half of the gradient."""
        return self._pair("minimum", a, b)

    @operator
    def clip(self, x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
        """`x` held between the bounds. On a bound, `x` gets the whole gradient."""
        need(min is not None or max is not None, "at least one bound", min, max)
        for op, beyond, bound in (("maximum", "less", min), ("minimum", "greater", max)):
            if bound is not None:
                x, bound = self._alike(x, bound)
                chosen = self.where(self._emit(beyond, x, bound), bound, x)
                x = self._emit("surrogate", self._emit(op, x, bound), chosen)
        return x

    @operator
    def greater(self, a: Operand, b: Operand) -> Tensor:
        """`a > b`, as bool."""
        return self._pair("greater", a, b)

    @operator
    def less(self, a: Operand, b: Operand) -> Tensor:
        """`a < b`, as bool."""
        return self._pair("less", a, b)

    @operator
    def equal(self, a: Operand, b: Operand) -> Tensor:
        """Whether the elements are equal, as bool."""
        a, b = self._alike(a, b)
        if a.dtype == b.dtype == "bool":
            a, b = self.cast(a, "int32"), self.cast(b, "int32")
        return self._emit("equal", a, b)

    @operator
    def _less_equal(self, a: Operand, b: Operand) -> Tensor:
        """Not the opposite of `greater`, which would hold for a NaN."""
        return self.less(a, b) | self.equal(a, b)

    @operator
    def _greater_equal(self, a: Operand, b: Operand) -> Tensor:
        return self.greater(a, b) | self.equal(a, b)

    @operator
    def _and(self, a: Operand, b: Operand) -> Tensor:
        return self._pair("and", a, b)

    @operator
    def _or(self, a: Operand, b: Operand) -> Tensor:
        return self._pair("or", a, b)

    @operator
    def _not(self, x: Tensor) -> Tensor:
        return self._emit("not", x)

    @operator
    def where(self, cond: Operand, a: Operand, b: Operand) -> Tensor:
        """`a` where the bool `cond` holds, and `b` elsewhere."""
        return self._emit("where", self._tensor(cond, "bool"), *self._alike(a, b))

    @operator
    def cast(self, x: Operand, dtype: Any) -> Tensor:
        """Converts to "float32", "int32" (towards zero) or "bool" (whether it is not zero).

        "float16" and "bfloat16" round to that type and give float32. The gradient passes unchanged.
        """
        name = "float16" if dtype is np.float16 else str(dtype)
        if is_half(name):
            x = self.cast(x, "float32")
            return self._emit(
                "surrogate", self._emit("cast", self._emit("cast", x, dtype=name), dtype="float32"), x
            )
        x, dtype = self._tensor(x), as_dtype(dtype)
        if x.dtype == dtype:
            return x
        return self._emit("not", self.equal(x, 0)) if dtype == "bool" else self._emit("cast", x, dtype=dtype)

    @operator
    def bias_add(self, x: Operand, bias: Operand) -> Tensor:
        """`x + bias`, for a bias that broadcasts to the shape of `x`."""
        x, bias = self._float(x), self._float(bias)
        fits = broadcast("bias_add", x.shape, bias.shape) == x.shape
        need(fits, "a bias that broadcasts to the first operand's shape", x, bias)
        return x + bias

    @operator
    def stop_gradient(self, x: Operand) -> Tensor:
        """`x`, treated as a constant by every gradient."""
        return self._emit("stop_gradient", self._tensor(x))

    @operator
    def dropout(self, x: Operand, p: float = 0.5) -> Tensor:
        """In training, zeroes each element with probability `p` and divides the rest by `1 - p`."""
        x, p = self._float(x), as_real(p, "p", 0, 1)
        if p == 0:
            return x
        kept = self._random_bits(x.shape) > min(round(p * 2**31) - 1, INT_MAX)
        dropped = self.where(kept, x * (1 / (1 - p) if p < 1 else 0.0), 0.0)
        return self._node("by_mode", (dropped, x), x._type)
