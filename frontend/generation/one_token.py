"""Attention of a single token, written out as sums.

On a GPU the tiles of the attention kernels would be all but empty. A sum reads each element once, where it
lies, spreads over a whole device, and fuses with what follows it. Values are [batch, heads, dim, positions].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Graph
from ..tensor import Tensor

_LOWEST = -3.4028234663852886e38


class Scoring(NamedTuple):
    """`extras` are bool masks and float biases. A `window` of 0 is none."""

    scale: float
    softcap: float | None
    window: int
    extras: Sequence[Tensor]


def to_past(
    g: Graph,
    q: Tensor,
    keys: tuple[Tensor, Tensor],
    values: tuple[Tensor, Tensor],
    position: Tensor,
    scoring: Scoring,
) -> Tensor:
    """Keys and values come as the cache and this token's own, so nothing waits for the cache's writes."""
    behind = position - g._iota(keys[0].shape[2])
    earlier, own = (_scores(g, q, k, scoring) for k in keys)
    scores = _masked(g, g.where(behind > 0, earlier, own), scoring)
    scores = g.where(behind < 0, -math.inf, scores)
    if scoring.window:
        scores = g.where(behind < scoring.window, scores, -math.inf)
    return _mixed(g, scores, g.where(behind > 0, *values), scoring)


def to_others(g: Graph, q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    return _mixed(g, _masked(g, _scores(g, q, keys, scoring), scoring), values, scoring)


def _scores(g: Graph, q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    """[batch, heads of keys, heads that share those, positions]"""
    batch, kv_heads, _, dim = k.shape
    scores = g.sum(g.reshape(q, (batch, kv_heads, -1, 1, dim)) * k[:, :, None], -1) * scoring.scale
    return g.tanh(scores / scoring.softcap) * scoring.softcap if scoring.softcap else scores


def _masked(g: Graph, scores: Tensor, scoring: Scoring) -> Tensor:
    for extra in sorted(scoring.extras, key=lambda x: x.dtype == "bool"):
        heads = (1, 1) if extra.shape[1] == 1 else scores.shape[1:3]
        extra = g.reshape(extra, (extra.shape[0], *heads, extra.shape[3]))
        scores = g.where(extra, scores, -math.inf) if extra.dtype == "bool" else scores + extra
    return scores


def _mixed(g: Graph, scores: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    if scoring.extras:
        # A query that sees no key gives zeros. Any other has a total of 1 or more.
        largest = g.maximum(g.max(scores, -1, True), _LOWEST)
        powers = g.exp(g.minimum(scores, largest) - largest)
        total = g.maximum(g.sum(powers, -1, True), 1.0)
    else:
        powers = g.exp(g._shifted(scores, -1))
        total = g.sum(powers, -1, True)
    mixed = g.sum((powers * g.recip(total))[:, :, :, None] * values[:, :, None], -1)
    return g.reshape(mixed, (mixed.shape[0], -1, 1, mixed.shape[-1]))
