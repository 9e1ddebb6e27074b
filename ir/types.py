"""Tensor types, and where in the user's program a value was made."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .dtypes import DTYPES, is_integer

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**40
# Ids and positions are int32, so no axis is longer. A kernel needs 64-bit offsets only for more elements.
MAX_INDEX = 2**31 - 1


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

    @property
    def in_words(self) -> "TensorType":
        """Its memory as kernels see it: an int64 is two words, the low one first."""
        if not is_integer(self.dtype):
            return self
        return TensorType((*self.shape, 2) if self.dtype == "int64" else self.shape, "int32")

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


def in_words(array: np.ndarray) -> np.ndarray:
    """An int64 array as `TensorType.in_words` has it."""
    return np.ascontiguousarray(array, "<i8").view("<i4").reshape(*array.shape, 2)


def show(shape: Sequence[int | str]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def with_rank(shape: Shape, rank: int) -> Shape:
    """As broadcasting sees it among that many axes."""
    return (1,) * (rank - len(shape)) + shape
