"""Initial values for `init=`, imported with `from gradkiln.frontend import initializers`.

An initializer is any function `(generator, shape) -> array`. Its NumPy generator is seeded by the
Session's seed and the parameter's name, so a value does not depend on what else the graph holds.
"""

import functools
import hashlib
import math
from collections.abc import Callable

import numpy as np

from ..ir.support.errors import ShapeError
from ..ir.types import Shape
from .arguments import Needs, as_real

Initializer = Callable[["np.random.Generator", Shape], np.ndarray]


def generator_for(name: str, seed: int) -> "np.random.Generator":
    digest = hashlib.sha256(f"{seed}:{name}".encode(errors="surrogatepass")).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


def _number(initializer: str, value: float, name: str, least: float = -math.inf) -> float:
    try:
        return as_real(value, name, least)
    except Needs as error:
        raise ShapeError(f"{initializer} {error}") from None


def is_stock(init: object) -> bool:
    """Whether it was made here, and so touches nothing but its own generator."""
    return callable(init) and getattr(init, "func", init) in (
        _normal,
        _uniform,
        _kaiming_normal,
        _xavier_uniform,
    )


def normal(std: float = 1.0, mean: float = 0.0) -> Initializer:
    """Gaussian values."""
    std, mean = _number("normal", std, "std", 0), _number("normal", mean, "mean")
    return functools.partial(_normal, std, mean)


def _normal(std: float, mean: float, generator: "np.random.Generator", shape: Shape) -> np.ndarray:
    return generator.standard_normal(shape, np.float32) * std + mean


def uniform(low: float, high: float) -> Initializer:
    """Values spread evenly from `low` to `high`."""
    low = _number("uniform", low, "low")
    high = _number("uniform", high, "high", low)
    return functools.partial(_uniform, low, high)


def _uniform(low: float, high: float, generator: "np.random.Generator", shape: Shape) -> np.ndarray:
    return generator.random(shape, np.float32) * (high - low) + low


def _fans(shape: Shape) -> tuple[int, int]:
    """A matrix is [in, out], and a convolution's weights are [out, in, *window]."""
    if len(shape) > 2:
        return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
    return (shape[0], shape[-1]) if shape else (1, 1)


def kaiming_normal() -> Initializer:
    """Gaussian values of variance 2 / fan-in, for a layer that feeds a ReLU."""
    return _kaiming_normal


def _kaiming_normal(generator: "np.random.Generator", shape: Shape) -> np.ndarray:
    return _normal(math.sqrt(2 / _fans(shape)[0]), 0.0, generator, shape)


def xavier_uniform() -> Initializer:
    """Uniform values of variance 2 / (fan-in + fan-out)."""
    return _xavier_uniform


def _xavier_uniform(generator: "np.random.Generator", shape: Shape) -> np.ndarray:
    bound = math.sqrt(6 / sum(_fans(shape)))
    return _uniform(-bound, bound, generator, shape)
