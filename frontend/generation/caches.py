"""Caches of what earlier tokens gave.

They lie in pages, one after another, so the cache of a short text is the start of that of a long one. Plans
for several lengths then share them, and each passes over its own part alone.
"""

from typing import NamedTuple

from ...ir.ops.base import with_size
from ...ir.types import TensorType, ceil_div
from ..graph import Graph
from ..tensor import Tensor
from .state import kept

PAGE = 512


def plan_lengths(capacity: int) -> list[int]:
    """Those that there are steps for. Each is twice the one before, but for the last."""
    return [PAGE << n for n in range(capacity.bit_length()) if PAGE << n < capacity] + [capacity]


class Cached(NamedTuple):
    """For all positions, before and after the step's own are put in. Later ones are then zeros."""

    old: Tensor
    filled: Tensor


class Caches:
    """`nbytes` has the memory that each needs at the whole capacity."""

    def __init__(self, g: Graph, position: Tensor, length: int, capacity: int) -> None:
        self._g, self._position, self._length, self._capacity = g, position, length, capacity
        self._page = min(PAGE, capacity)
        self._writes: list[tuple[Tensor, Tensor]] = []
        self.nbytes: dict[str, int] = {}

    def add(self, x: Tensor, axis: int, dtype: str) -> Cached:
        """An earlier text's NaN would get past a mask, so the rows after the step's are cleared."""
        g, name, pages = self._g, f"cache.{len(self._writes)}", ceil_div(self._length, self._page)
        page = with_size(x.shape, axis, self._page)
        self.nbytes[name] = TensorType((ceil_div(self._capacity, self._page), *page), dtype).nbytes
        lead = (pages,) * (pages > 1)
        rows = g._iota(*lead, self._page) - self._position
        new, others = g._emit("take", x, rows, axis=axis), range(len(page) + 1)
        if lead:
            new = g.transpose(new, (axis, *(n for n in others if n != axis)))
        cache = kept(g, name, new.shape, dtype)
        old = self._as(cache, x.dtype)
        is_earlier = g.reshape(rows, (*lead, *with_size((1,) * len(page), axis, self._page))) < 0
        stored = self._as(g.where(is_earlier, old, new), dtype)
        self._writes.append((cache, stored))

        def in_order(paged: Tensor) -> Tensor:
            if lead:
                paged = g.transpose(paged, (*others[1 : axis + 1], 0, *others[axis + 1 :]))
                paged = g.reshape(paged, with_size(page, axis, pages * self._page))
            is_whole = paged.shape[axis] == self._length
            return paged if is_whole else paged[(*[slice(None)] * axis, slice(self._length))]

        return Cached(in_order(old), in_order(self._as(stored, x.dtype)))

    def _as(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype == dtype else self._g._emit("cast", x, dtype=dtype)

    def written(self, x: Tensor) -> Tensor:
        """`x`, which now carries the writes to all the caches."""
        for cache, stored in self._writes:
            x = self._g._write_state(x, cache, stored)
        return x
