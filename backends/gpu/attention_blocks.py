"""Which rows of attention a block makes, and which of the other side's tiles it meets on the way."""

import math

import numpy as np
from tvm import tirx

from ...ir.types import ceil_div
from ..tir.index import Index, unflatten
from ..tir.views import Attention
from ..tir.writer import Writer, integer

# Where a running maximum starts. Being finite, it can be subtracted from itself.
LOWEST = float(np.finfo("float32").min)


def other_length(view: Attention) -> int:
    return view.queries if view.owns_keys else view.keys


def _grid(view: Attention, own: int) -> tuple[int, int, int]:
    heads, length = (view.kv_heads, view.keys) if view.owns_keys else (view.heads, view.queries)
    return view.batch, heads, ceil_div(length, own)


def block_count(view: Attention, own: int) -> int:
    """Where each makes `own` rows."""
    return math.prod(_grid(view, own))


def rows_of(number: Index, view: Attention, own: int) -> tuple[Index, Index, Index]:
    """That block's batch, head and first row."""
    grid = _grid(view, own)
    batch, head, tile = unflatten(number, grid)
    # Under a causal mask the last queries have the most to do, so they start first.
    return batch, head, (tile if view.owns_keys else grid[2] - 1 - tile) * own


def tiles_in_reach(view: Attention, writer: Writer, start: Index, own: int, size: int) -> tuple[Index, Index]:
    """The first of the other side's tiles that `own` rows from `start` on may meet, and their number."""
    count = ceil_div(other_length(view), size)
    reach = max(view.queries, view.keys)
    reach = min(view.window or reach, reach) - 1
    back, ahead = (0 if view.causal and side == view.owns_keys else reach for side in (True, False))

    def bounded(tile: Index) -> Index:
        if tile.hi <= 0 or tile.lo >= count:
            return Index.of(0 if tile.hi <= 0 else count)
        clamped = tirx.Max(tirx.Min(writer.index(tile), integer(count)), integer(0))
        return Index.variable(writer.let(clamped), count + 1)

    first = bounded((start - back) // size)
    trips = bounded((start + (own - 1 + ahead)) // size + 1) - first
    return first, Index.variable(writer.let(writer.index(trips)), count + 1) if trips.terms else trips


def typical_trips(view: Attention, own: int, size: int) -> int:
    """For estimates, how many such tiles a block meets. Those that the diagonal crosses are partly wasted."""
    other: float = other_length(view)
    if view.causal or view.window:
        other = min(other, min(other / 2, view.window or other) + (own + size) / 2)
    return math.ceil(other / size)
