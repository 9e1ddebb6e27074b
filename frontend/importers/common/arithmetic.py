"""Arithmetic that other frameworks have, in terms of Graph's."""

import numpy as np

from ...graph import Graph
from ...sizes import Size
from ...tensor import Tensor


def differ(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    return ~g.equal(a, b)


def reversed_order(x: Tensor) -> Tensor:
    """What was least becomes largest. Negation would leave the lowest integer as it is."""
    return -x if x.dtype == "float32" else -1 - x


def sign(g: Graph, x: Tensor) -> Tensor:
    return g._emit("sign", x) if x.dtype == "float32" else g.clip(x, -1, 1)


def root(g: Graph, total: Tensor, order: float = 2) -> Tensor:
    """Its gradient at zero is zero, as that of PyTorch's norms and deviations is."""
    zero = g.equal(total, 0.0)
    return g.where(zero, 0.0, g.where(zero, 1.0, total) ** (1 / order))


def hard_sigmoid(g: Graph, x: Tensor, slope: float, offset: float) -> Tensor:
    """Unlike a clip, it has no gradient at its corners."""
    line = x * slope + offset
    # Comparing `x` itself finds the corners however the line is rounded.
    low, high = sorted(float(np.float32((end - offset) / slope)) for end in (0, 1)) if slope else (0.0, 0.0)
    return g._emit("surrogate", g.clip(line, 0.0, 1.0), g.where((x > low) & (x < high), line, 0.0))


def hard_swish(g: Graph, x: Tensor) -> Tensor:
    inner = g.where(g.abs(x) >= 3.0, 0.0, x)
    return g.where(x >= 3.0, x, inner * (inner + 3.0) / 6.0)


def elu(g: Graph, x: Tensor, alpha: float, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    # The branch not taken must stay finite, or its gradient of zero becomes NaN.
    below = g.expm1(g.where(x > 0.0, 0.0, x) * input_scale) * alpha
    return g.where(x > 0.0, x, below) * scale


def power(g: Graph, x: Tensor, exponent: Tensor) -> Tensor:
    """Of a base of any dtype, which the result has."""
    fixed = exponent._attrs["value"] if exponent._op == "full" and exponent.shape == () else None
    if x.dtype == "float32":
        return g.pow(x, g.cast(exponent, "float32") if fixed is None or isinstance(fixed, Size) else fixed)
    if exponent.dtype == "float32":
        # A float's power may fall just short of a whole number.
        whole, rounded = g.cast(exponent, "int32"), g.cast(g.pow(g.cast(x, "float32"), exponent), "int32")
        return g.where(g.equal(g.cast(whole, "float32"), exponent), power(g, x, whole), rounded)
    result, square, left = g.scalar(1, "int32"), x, g.abs(exponent)
    for _ in range(max(fixed.bit_length(), 1) if isinstance(fixed, int) else 31):
        half = g._emit("quotient", left, g.scalar(2, "int32"))
        result, square, left = g.where(left > half * 2, result * square, result), square * square, half
    return g.where((exponent < 0) & ((x > 1) | (x < -1)), 0, result)
