"""The gamma, error and Bessel functions that Graph has no method for, from those that it has.

A branch that is not taken gets a harmless operand, or its gradient of zero could become NaN.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ....graph import Graph
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30}
# Beyond it, the series' coefficients leave float32's range.
_HIGHEST_ORDER = 12
# From here up, erfc is zero in float32.
_ERFC_ENDS = 10.1
_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def _polynomial(g: Graph, x: Tensor, coefficients: Iterable[float]) -> Tensor:
    """The constant comes first."""
    *lower, highest = map(float, coefficients)
    total = g.scalar(highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient if coefficient else total * x
    return total


def _fitted(g: Graph, x: Tensor, function: Callable[[float], float], low: float, high: float) -> Tensor:
    """A smooth function between two bounds, as the polynomial that meets it at Chebyshev's points."""
    middle, reach = (high + low) / 2, (high - low) / 2
    fit = Chebyshev.interpolate(np.vectorize(lambda u: function(middle + reach * u)), 10)
    return _polynomial(g, (x - middle) * (1 / reach), fit.convert(kind=Polynomial).coef)


def _reflected(g: Graph, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where `x` is negative; `1 - x` there and `x` elsewhere; and an angle with the tangent of `pi * x`."""
    negative = x < 0.0
    return negative, g.where(negative, 1.0 - x, x), g.where(negative, x - g.round(x), 0.5) * math.pi


def _log_gamma(g: Graph, x: Tensor) -> Tensor:
    """Stirling's series, four steps up for what is below 4."""
    negative, z, angle = _reflected(g, x)
    small = z < 4.0
    w, low = g.where(small, z + 4.0, z), g.where(small, z, 1.0)
    steps = g.where(small, g.log(low * (low + 1.0) * (low + 2.0) * (low + 3.0)), 0.0)
    series = _polynomial(g, g.recip(w) ** 2, (b / (k * (k - 1)) for k, b in _BERNOULLI.items())) / w
    y = (w - 0.5) * (g.log(w) - 1.0) + (math.log(2 * math.pi) - 1) / 2 + series - steps
    y = g.where(negative, math.log(math.pi) - g.log(g.abs(g.sin(angle))) - y, y)
    exact = g.where(g.equal(x, 1.0) | g.equal(x, 2.0), 0.0, g.where(g.equal(x, -math.inf), math.inf, y))
    return g._emit("surrogate", exact, y)


def _polygamma(g: Graph, x: Tensor, n: int) -> Tensor:
    """The derivatives of that series, and of the reflection's cotangent."""
    refuse_unless(0 <= n <= _HIGHEST_ORDER, f"only the orders 0 to {_HIGHEST_ORDER} are supported")
    (negative, z, angle), steps, factorial = _reflected(g, x), 4 + n, math.factorial
    r = g.recip(z + float(steps))
    terms = [factorial(n - 1) if n else 0, factorial(n) / 2]
    for k, b in _BERNOULLI.items():
        terms += [b * factorial(k + n - 1) / factorial(k), 0]
    y = _polynomial(g, r, [0] * n + terms[:-1])
    y = y if n else y - g.log(z + float(steps))
    for step in reversed(range(steps)):
        y = y + g.recip(z + float(step) if step else z) ** (n + 1) * float(factorial(n))
    slope = Polynomial([0, math.pi])
    for _ in range(n):
        slope = slope.deriv() * Polynomial([-math.pi, 0, -math.pi])
    mirrored = -y - _polynomial(g, g.cos(angle) / g.sin(angle), slope.coef)
    mirrored = mirrored if n else g.where(g.equal(angle, 0.0), math.nan, mirrored)
    return g.where(negative, mirrored, y if n % 2 else -y)


def _erfc(g: Graph, x: Tensor) -> Tensor:
    """`1 - erf(x)` would lose the tail, but has the right gradient."""

    def scaled(t: float) -> float:
        size = 2 / t - 2
        return math.erfc(size) * math.exp(size * size) / t

    t = 2.0 / (g.minimum(g.abs(x), _ERFC_ENDS) + 2.0)
    tail = g.exp(-x * x) * t * _fitted(g, t, scaled, 2 / (_ERFC_ENDS + 2), 1)
    return g._emit("surrogate", g.where(x > 0.5, tail, 1.0 - g.erf(x)), -g.erf(x))


def _erfinv(g: Graph, x: Tensor) -> Tensor:
    """Two of Newton's steps, from Winitzki's approximation or the start of the series."""

    def inverse(x: Tensor) -> Tensor:
        size = g.abs(x)
        near, logarithm = size < 0.5, g.log((1.0 - size) * (1.0 + size))
        b = logarithm * 0.5 + 2 / (math.pi * 0.147)
        y = g.sqrt(g.sqrt(b * b - logarithm / 0.147) - b)
        y = g.where(near, size * _HALF_ROOT_PI * (1.0 + size * size * (math.pi / 12)), y)
        for _ in range(2):
            excess = g.where(near, g.erf(y) - size, (1.0 - size) - _erfc(g, y))
            y = y - excess * _HALF_ROOT_PI * g.exp(y * y)
        return g.where(g.equal(size, 1.0), math.inf, y) * g.sign(x)

    return g.custom_gradient(inverse, lambda incoming, y, _: incoming * _HALF_ROOT_PI * g.exp(y * y))(x)


def _bessel(g: Graph, x: Tensor) -> Tensor:
    """I0: its power series up to 6, and from there a correction to its asymptote."""
    near = g.abs(x) < 6.0
    small, large = g.where(near, x, 0.0), g.where(near, 6.0, g.abs(x))
    series = _polynomial(g, small * small * 0.25, (math.factorial(k) ** -2 for k in range(14)))
    correction = _fitted(g, g.recip(large), lambda r: np.i0(1 / r) * math.exp(-1 / r) / r**0.5, 1 / 99, 1 / 6)
    return g.where(near, series, g.exp(large) * correction * g.rsqrt(large))


def _of_floats(function: Callable[[Graph, Tensor], Tensor]) -> Converter:
    return lambda c: function(c.g, c.tensor("self", "float32"))


def _of_order(c: Call) -> Tensor:
    return _polygamma(c.g, c.tensor("self", "float32"), c.args.get("n", 0))


SPECIAL: dict[str, Converter] = {
    "lgamma.default": _of_floats(_log_gamma),
    "digamma.default": _of_order,
    "polygamma.default": _of_order,
    "erfc.default": _of_floats(_erfc),
    "erfinv.default": _of_floats(_erfinv),
    "i0.default": _of_floats(_bessel),
}
