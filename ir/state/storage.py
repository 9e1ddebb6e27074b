"""The types in which a frozen weight may be stored, and where each element then lies.

Modules and checkpoints hold these very words, so the layout is part of their formats.
"""

import math
from typing import NamedTuple

import numpy as np

from ..types import Shape, TensorType, round_up

HALVES = {"bf16": "bfloat16", "fp16": "float16"}
CODE_BITS = {"int8": 8, "nf4": 4}
STORAGES = (*HALVES, *CODE_BITS)

BLOCK = 64  # neighbours in a row that share a scale
INT8_ZERO = 128  # the code of zero
# QLoRA's quantiles of a normal distribution.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    "<f4",
)


class Blocks(NamedTuple):
    """A weight as `rows` of `length` codes, each row padded to whole blocks. An element is its code's level
    times its block's scale.

    The words hold the codes, then a float32 scale for each block, then the levels of a 4-bit code.
    A row's codes come in groups of `width` words. The lowest bits of those hold the group's first `width`
    elements, the next bits the next ones, and so on. So neighbouring elements lie in neighbouring words under
    one shift, which suits a processor's vectors and a GPU's wide loads alike.
    """

    rows: int
    length: int
    bits: int

    @staticmethod
    def of(shape: Shape, storage: str) -> "Blocks":
        """Last axes that blocks do not fill, as those of a convolution's weights, are taken together."""
        length = shape[-1] if shape[-1] % BLOCK == 0 else math.prod(shape[1:])
        return Blocks(math.prod(shape) // length, length, CODE_BITS[storage])

    @property
    def padded(self) -> int:
        return round_up(self.length, BLOCK)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def row_words(self) -> int:
        return self.padded // self.per_word

    @property
    def row_blocks(self) -> int:
        return self.padded // BLOCK

    @property
    def width(self) -> int:
        return math.gcd(self.row_words, 32)

    @property
    def first_scale(self) -> int:
        return self.rows * self.row_words

    @property
    def first_level(self) -> int:
        return round_up(self.first_scale + self.rows * self.row_blocks, NF4_LEVELS.size)

    @property
    def words(self) -> int:
        return self.first_level + NF4_LEVELS.size * (self.bits == 4)


def stored_type(shape: Shape, storage: str | None) -> TensorType:
    """A weight's memory as kernels see it. With no storage it is float32."""
    if storage in CODE_BITS:
        return TensorType((Blocks.of(shape, storage).words,), "int32")
    return TensorType(shape, HALVES[storage] if storage else "float32")
