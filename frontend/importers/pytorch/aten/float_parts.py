"""PyTorch's operators on the sign, exponent and digits of a float."""

import math

import numpy as np
import torch

from ....graph import Graph
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter, each

_LEAST_EXPONENT, _FRACTION_BITS = -149, 23
_POWERS = np.exp2(np.arange(_LEAST_EXPONENT, 128)).astype("float32")


def _floats(c: Call) -> tuple[Tensor, Tensor]:
    return c.tensor("self", "float32"), c.tensor("other", "float32")


def _sign_bit(g: Graph, x: Tensor) -> Tensor:
    """A NaN counts as positive."""
    return (x < 0.0) | (g.recip(x) < 0.0)


def _copysign(c: Call) -> Tensor:
    g, (x, other) = c.g, _floats(c)
    return g.abs(x) * g.where(_sign_bit(g, other), -1.0, 1.0)


def _hypot(c: Call) -> Tensor:
    """Scaled by the longer side, so that no square leaves the range."""
    g, (a, b) = c.g, _floats(c)
    longer = g.stop_gradient(g.maximum(g.abs(a), g.abs(b)))
    scale = g.clip(longer, 2.0**-120, 2.0**120)
    length = g.sqrt((a / scale) ** 2 + (b / scale) ** 2) * scale
    return g.where(g.equal(g.abs(a), math.inf) | g.equal(g.abs(b), math.inf), math.inf, length)


def _power_at(g: Graph, place: Tensor) -> Tensor:
    return g._emit("take", g.constant(_POWERS), g.clip(place, 0, len(_POWERS) - 1), axis=0)


def _exp2(g: Graph, x: Tensor) -> Tensor:
    """Exact at whole numbers."""
    whole = g.round(g.where(x > _LEAST_EXPONENT, g.minimum(x, 127.0), float(_LEAST_EXPONENT)))
    return g.exp((x - whole) * math.log(2)) * _power_at(g, g.cast(whole, "int32") - _LEAST_EXPONENT)


def _ldexp(c: Call) -> Tensor:
    """In two halves, since the power alone may be out of range where the product is not."""
    g, (x, exponent) = c.g, _floats(c)
    half = g.trunc(g.clip(exponent, -254.0, 254.0) * 0.5)
    return x * _exp2(g, half) * _exp2(g, exponent - half)


def _frexp(c: Call) -> tuple[Tensor, Tensor]:
    g, x = c.g, c.x
    count = g.searchsorted(g.constant(_POWERS), g.abs(x), right=True)
    ordinary = (g.abs(x) > 0.0) & (g.abs(x) < math.inf)
    fraction = g.where(ordinary, x / g.where(ordinary, _power_at(g, count - 1), 1.0) * 0.5, x)
    return fraction, g.where(ordinary, count + _LEAST_EXPONENT, 0)


def _nextafter(c: Call) -> Tensor:
    """Below a power of two the floats lie twice as close as above it."""
    refuse_unless(c._example.dtype is torch.float32, "only float32 is supported")
    g, (x, goal) = c.g, _floats(c)
    size, powers, largest = g.abs(x), g.constant(_POWERS), float(np.finfo("float32").max)
    outwards = g.equal(x < goal, x > 0.0)
    count = g.where(outwards, g.searchsorted(powers, size, right=True), g.searchsorted(powers, size))
    moved = x + _power_at(g, count - 1 - _FRACTION_BITS) * g.sign(g.stop_gradient(goal - x))
    moved = g._emit("surrogate", g.where(size > largest, g.sign(x - goal) * largest, moved), moved)
    return g.where(g.equal(x, goal), g.stop_gradient(goal), moved)


def _round_to_decimals(c: Call) -> Tensor:
    g, x, unit = c.g, c.x, 10.0 ** abs(c["decimals"])
    return g.round(x * unit) / unit if c["decimals"] >= 0 else g.round(x / unit) * unit


def _angle(c: Call) -> Tensor:
    g, x = c.g, c.tensor("self", "float32")
    return g.where(x < 0.0, math.pi, g.where(g.equal(x, x), 0.0, math.nan))


FLOAT_PARTS: dict[str, Converter] = {
    "signbit.default": lambda c: _sign_bit(c.g, c.tensor("self", "float32")),
    **each("copysign", _copysign, "Tensor", "Scalar"),
    "hypot.default": _hypot,
    "exp2.default": lambda c: _exp2(c.g, c.tensor("self", "float32")),
    "ldexp.Tensor": _ldexp,
    "frexp.Tensor": _frexp,
    "nextafter.default": _nextafter,
    "round.decimals": _round_to_decimals,
    "angle.default": _angle,
}
