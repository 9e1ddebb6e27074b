"""Dropout of a matrix that is never stored, at one multiplication for each element.

From a seed, each row and each column gets a random odd word. An element is kept where the product of its two
words, modulo 2^32, reaches a threshold. An odd factor permutes the words, so along any row or column the
draws are as independent as the words are. A kernel may hold either kind of word while the other streams by.
"""

from typing import Any

import numpy as np

from ..types import TensorType
from .base import Kind, Op, broadcast, require
from .pointwise import MIX_MULTIPLIERS

ROW, COLUMN = 0, 1
# 2^32 over the golden ratio, which keeps the counters of neighbouring seeds far apart.
_STRIDE = 0x9E3779B9


def survivor_factor(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _threshold(dropout: float) -> int:
    return min(round(dropout * 2**32), 2**32 - 1)


def word(m: Any, seed: Any, position: Any, side: int) -> Any:
    """The uint32 word of a ROW or a COLUMN, from int32 scalars. `m` is the back end's Math."""
    counter = m.cast(position, "uint32") * m.unsigned(2) + m.unsigned(side)
    x = m.let(counter * m.unsigned(_STRIDE) + m.cast(seed, "uint32"))
    x = m.let((x ^ (x >> m.unsigned(16))) * m.unsigned(MIX_MULTIPLIERS[0]))
    x = m.let((x ^ (x >> m.unsigned(15))) * m.unsigned(MIX_MULTIPLIERS[1]))
    return m.let((x ^ (x >> m.unsigned(16))) | m.unsigned(1))


def is_kept(m: Any, one_word: Any, other_word: Any, dropout: float) -> Any:
    return one_word * other_word >= m.unsigned(_threshold(dropout))


def pair_kept(seed: np.ndarray, row: np.ndarray, column: np.ndarray, dropout: float) -> np.ndarray:
    def words(position: np.ndarray, side: int) -> np.ndarray:
        x = ((position.astype("int64") * 2 + side) * _STRIDE + seed).astype("uint32")
        x = (x ^ (x >> 16)) * np.uint32(MIX_MULTIPLIERS[0])
        x = (x ^ (x >> 15)) * np.uint32(MIX_MULTIPLIERS[1])
        return (x ^ (x >> 16)) | 1

    with np.errstate(over="ignore"):
        return words(row, ROW) * words(column, COLUMN) >= _threshold(dropout)


def _code(m: Any, seed: Any, row: Any, column: Any, dropout: float) -> Any:
    return is_kept(m, word(m, seed, row, ROW), word(m, seed, column, COLUMN), dropout)


def _infer(*operands: TensorType, dropout: float) -> TensorType:
    require(all(x.dtype == "int32" for x in operands), "pair_kept", "int32 operands", *operands)
    return TensorType(broadcast("pair_kept", *(x.shape for x in operands)), "bool")


OPS = [Op("pair_kept", Kind.POINTWISE, _infer, pair_kept, code=_code, flops=20)]
