"""How tensor-core attention is cut up: which rows a block owns, which it streams, and where they all lie.

Queries own and keys stream for the forward pass and dq, and the reverse for dk and dv. One block makes all of
its results, so nothing is summed across blocks.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.ops.packed_masks import SKIP_ROWS, WORD_BITS
from ....ir.types import ceil_div, with_rank
from ...gpu.block import Block, next_power_of_two
from ...tir.index import Index, unflatten, within
from ...tir.views import Attention
from ...tir.writer import integer
from .panels import Tile, result_bytes


@dataclass(frozen=True)
class Streaming:
    """width      rows that are streamed at a time
    stages     such tiles in shared memory
    resident   blocks that share a multiprocessor, which limits a thread's registers
    rows       that a block owns, 16 to a warp
    wgmma      or else mma.sync
    tma        the copy engine brings the tiles, and not the threads
    """

    width: int
    stages: int
    resident: int = 1

    # Not fields, since tuning records name the fields and mma.sync has no choice in these.
    rows = 128
    wgmma = tma = False


class Geometry:
    """Shared memory holds the owned tiles, the stages, each warp's statistics and the stages' barriers."""

    def __init__(self, settings: Streaming, kernel: Kernel) -> None:
        self.settings, self.kernel, self.view = settings, kernel, (view := Attention(kernel))
        self.keys_own = view.owns_keys
        queries, keys = [view.q] if view.forward else [view.q, view.gradient], [view.k, view.v]
        self.own_nodes, self.streamed_nodes = (keys, queries) if self.keys_own else (queries, keys)
        _, self.heads, own_length, _ = kernel.nodes[self.own_nodes[0]].type.shape
        self.length = view.queries if self.keys_own else view.keys
        self.own_tiles = ceil_div(own_length, settings.rows)
        self.dim = max(32, next_power_of_two(max(view.dim, view.value_dim)))
        # Registers cannot hold two results of the widest heads, so there a block makes only some columns.
        self.columns = min(self.dim, 128) if self.keys_own else self.dim
        self.parts = self.dim // self.columns
        self.blocks = view.batch * self.heads * self.own_tiles * self.parts
        # A thread's: those of the results, and for each streamed row those of the scores, their slopes,
        # and the cap's tangent or a bias that differs from score to score.
        biased = view.bias is not None
        self.bias_sizes = (
            (1, 1) if view.bias is None else with_rank(kernel.nodes[view.bias].type.shape, 4)[2:]
        )
        tiles = len(self.own_nodes) + (
            self.bias_sizes[not self.keys_own] > 1 or (bool(view.softcap) and not view.forward)
        )
        self.sums = (self.columns * (1 + self.keys_own) + settings.width * tiles) // 2
        # The numbers of each streamed row that a warp shares out.
        self.statistics = (2 + biased) * self.keys_own + bool(view.dropout)
        format = kernel.nodes[view.q].type.dtype
        self.own, self.streamed = (Tile(rows, self.dim, format) for rows in (settings.rows, settings.width))
        self.stages_at = len(self.own_nodes) * self.own.nbytes
        self.statistics_at = self.stages_at + settings.stages * 2 * self.streamed.nbytes
        statistics = settings.rows // 16 * self.statistics * settings.width * 4
        # At the end the results take the place of all but the barriers.
        self.barriers_at = max(self.statistics_at + statistics, result_bytes(settings.rows, self.columns))
        self.shared_bytes = self.barriers_at + 16 * settings.stages * settings.tma


class Step(NamedTuple):
    """A trip of the main loop: the heads that meet, the first streamed row and where its two tiles lie."""

    query_head: Index
    streamed_head: Index
    start: Index
    offsets: tuple[Index, Index]


class Route:
    """The rows of the block, and the streamed tiles that they meet."""

    def __init__(self, geometry: Geometry, block: Block) -> None:
        self.geometry, self.writer, view, settings = geometry, block.writer, geometry.view, geometry.settings
        number, self.part = divmod(block.number, geometry.parts)
        tile, self.batch, self.head = unflatten(number, (geometry.own_tiles, view.batch, geometry.heads))
        # Under a causal mask the first keys and the last queries have the most to do, so they start first.
        self.first = (tile if geometry.keys_own else geometry.own_tiles - 1 - tile) * settings.rows
        self.repeats = view.sharing if geometry.keys_own else 1
        # A kernel waits once, and as late as it can.
        self.await_inputs = functools.cache(block.await_inputs)
        if view.skips is not None:
            self.await_inputs()
            self.first_word, self.end_word = self._unskipped_words(block, view.skips)
        self._low, self._high = self._span(self.first, settings.rows)
        self.trips = self.trips_of(0, settings.rows)

    def _unskipped_words(self, block: Block, n: int) -> tuple[Index, Index]:
        count, at = ceil_div(self.geometry.length, WORD_BITS), (self.batch, 0, self.first // SKIP_ROWS)
        given = (block.evaluator.at(n, (*at, side)) for side in (0, 1))
        bounded = (self.writer.let(tirx.max(tirx.min(each, integer(count)), integer(0))) for each in given)
        before, after = (Index.variable(each, count + 1) for each in bounded)
        return before, Index.of(count) - after

    def _span(self, first: Index, rows: int) -> tuple[Index, Index]:
        """The first and the last streamed tile that these rows can see. Rows that see none get one."""
        geometry, view, index = self.geometry, self.geometry.view, self.writer.index
        low, high, width = integer(0), integer(geometry.length - 1), geometry.settings.width
        if view.causal and geometry.keys_own:
            low = index(first)
        elif view.window:
            low = tirx.max(low, index(first - view.window + 1))
        if view.causal and not geometry.keys_own:
            high = tirx.min(high, index(first + rows - 1))
        elif view.window:
            high = tirx.min(high, index(first + rows + view.window - 2))
        if view.skips is not None:
            low = tirx.max(low, index(self.first_word * WORD_BITS))
            high = tirx.min(high, tirx.max(index(self.end_word * WORD_BITS - 1), integer(0)))
        ends = (self.writer.let(tirx.Div(each, integer(width))) for each in (tirx.min(low, high), high))
        low, high = (Index.variable(each, ceil_div(geometry.length, width)) for each in ends)
        return low, high

    def trips_of(self, first: Index | int, rows: int) -> Index:
        """The stream runs towards the diagonal, so that some of the block's rows can stop sooner."""
        low, high = self._span(self.first + first, rows)
        tiles = self.writer.index((self._high - low if self.geometry.keys_own else high - self._low) + 1)
        if self.geometry.view.skips is not None:
            tiles = tirx.min(tiles, self.writer.index(self._high - self._low + 1))
        # Told that there is a trip, the compiler keeps no path for none.
        return Index.variable(self.writer.let(tirx.max(tiles, integer(1))), high.hi + 1, 1) * self.repeats

    def step(self, trip: Index) -> Step:
        geometry, nbytes = self.geometry, self.geometry.streamed.nbytes
        tile, member = divmod(trip, self.repeats)
        tile = within(self._high - tile if geometry.keys_own else self._low + tile, self._high.hi + 1)[0]
        stage = trip % geometry.settings.stages * 2 * nbytes + geometry.stages_at
        head = self.head * self.repeats + member
        streamed_head = head if geometry.keys_own else head // geometry.view.sharing
        return Step(head, streamed_head, tile * geometry.settings.width, (stage, stage + nbytes))
