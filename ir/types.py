"""Tensor types, and where in the user's program a value was made."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .dtypes import DTYPES

Shape = tuple[int, ...]

# Kernels index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1


class TensorType(NamedTuple):
    shape: Shape
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """In whole words, which is how devices bind and copy memory."""
        return round_up(self.size * DTYPES[self.dtype].storage.itemsize, 4)

    def __str__(self) -> str:
        return f"{self.dtype}{show(self.shape)}"


class Origin(NamedTuple):
    file: str
    line: int


class Constant:
    """A read-only array that hashes and compares by content, so that it can be an attribute."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, order="C")
        self.array.flags.writeable = False
        self.type = TensorType(self.array.shape, self.array.dtype.name)
        self.digest = hashlib.sha256(str(self.type).encode() + self.array.tobytes()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.digest == self.digest

    def __repr__(self) -> str:
        return f"Constant({self.type}, {self.digest})"


def show(shape: Sequence[int | str]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def with_rank(shape: Shape, rank: int) -> Shape:
    """As broadcasting sees it among that many axes."""
    return (1,) * (rank - len(shape)) + shape
