"""Attention's mask as tensor cores want it: a bit for each score, and the stretches that can be skipped.

With the attribute `packed`, two more int32 operands take the place of the mask, after all others. Their rows
are queries and their columns keys, but for `attention_dkv`, which has them the other way round.

    words  [batch, heads, rows, columns / 32]: bit c % 32 of word c // 32 is set where column c is hidden
    skips  [batch, 1, rows / 128, 2]: so many words at the start and at the end of these rows count as all set

Their first three axes may have size 1, and quotients are rounded up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

PACKED = "packed"
WORD_BITS = 32
SKIP_ROWS = 128


def without_packed(operands: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
    return operands[:-2] if PACKED in attrs else operands


def unpacked(words: np.ndarray, skips: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The bool mask that they stand for."""
    place, bit = np.divmod(np.arange(columns), WORD_BITS)
    skips = skips[:, :, np.arange(rows) // SKIP_ROWS % skips.shape[2]]
    inside = (place >= skips[..., :1]) & (place < words.shape[3] - skips[..., 1:])
    return inside & (words[..., place] >> bit & 1 == 0)
