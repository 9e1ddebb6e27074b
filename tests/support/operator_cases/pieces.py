"""What the operator cases are made of."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    """`ours(g, *tensors)` and `theirs(torch, *tensors)` give one tensor, from tensors of the `operands`."""

    name: str
    ours: Callable
    theirs: Callable
    operands: tuple[np.ndarray, ...]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), "float32")

    def between(self, low, high, *shape):
        return np.asarray(self.rng.uniform(low, high, shape), "float32")

    def ids(self, low, high, *shape):
        return np.asarray(self.rng.integers(low, high, shape), "int32")

    def tied(self, *shape):
        """Few distinct values, with zero among them."""
        return self.ids(-2, 3, *shape).astype("float32")

    def flags(self, *shape):
        return np.asarray(self.rng.random(shape) < 0.6)


def fn(torch):
    return torch.nn.functional


def same(name, *operands, theirs=None, **options):
    """A method that PyTorch has with the same arguments, under the name `theirs`."""

    def oracle(t, *xs):
        return (getattr(fn(t), theirs or name, None) or getattr(t, theirs or name))(*xs, **options)

    label = name + "".join(f" {key}={value}" for key, value in options.items())
    return Case(label, lambda g, *xs: getattr(g, name)(*xs, **options), oracle, operands)


def paired(name, ours, theirs, *operands):
    return Case(name, ours, theirs, operands)


def syntax(name, expression, *operands):
    return Case(name, lambda g, *xs: expression(*xs), lambda t, *xs: expression(*xs), operands)
