"""The part of a mask that attention's `causal` and `window` can say."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir.program import Value
from ...ir.types import with_rank
from .known import MOST_ELEMENTS
from .search import Search


class Band(NamedTuple):
    queries: int
    keys: int
    causal: bool
    window: int

    def array(self) -> np.ndarray:
        queries, keys = np.arange(self.queries)[:, None], np.arange(self.keys)
        reach = self.window or self.queries + self.keys
        return (keys > queries - reach) & (keys < queries + (1 if self.causal else reach))

    def terms(self, s: Search) -> list[Value]:
        b = s.b
        queries, keys = b.emit("iota", shape=(self.queries, 1)), b.emit("iota", shape=(self.keys,))
        ends = [(keys, queries + (1 if self.causal else self.window))] if self.causal or self.window else []
        starts = [(queries, keys + self.window)] if self.window else []
        return [b.emit("less", *pair) for pair in ends + starts]


def narrowed(s: Search, band: Band, terms: Sequence[Value]) -> tuple[Band, list[Value]]:
    """The narrowest band that the known terms allow, and the terms that it leaves something to hide."""
    arrays = {x: each.reshape(with_rank(each.shape, 4)) for x in terms if (each := s.known(x)) is not None}
    square = [each.any((0, 1)) for each in arrays.values() if 1 not in each.shape[2:]]
    if not square or band.queries * band.keys > MOST_ELEMENTS:
        return band, [x for x in terms if x not in arrays or not arrays[x].all()]
    seen = functools.reduce(np.logical_and, square, band.array())
    rows = np.flatnonzero(seen.any(1))
    if rows.size:
        behind = int((rows - seen.argmax(1)[rows]).max())
        ahead = int((band.keys - 1 - seen[:, ::-1].argmax(1)[rows] - rows).max())
        causal, window = ahead <= 0, max(behind, ahead) + 1
        hides = window < (band.queries if causal else max(band.queries, band.keys))
        band = band._replace(causal=causal, window=window if hides else 0)
    outside = ~band.array()
    return band, [x for x in terms if x not in arrays or not (arrays[x] | outside).all()]
