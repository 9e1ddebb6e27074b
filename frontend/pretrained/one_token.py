"""Attention of a single token, written out as sums.

On a GPU the tiles of the attention kernels would be all but empty. A sum reads each element once, where it
lies, spreads over a whole device, and fuses with what follows it.
"""

import math

from ..graph import Graph
from ..tensor import Tensor


def attention(
    g: Graph,
    q: Tensor,
    keys: tuple[Tensor, Tensor],
    values: tuple[Tensor, Tensor],
    position: Tensor,
    window: int,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Causal attention of one query for each head. The values are [batch, heads, dim, positions].

    Keys and values come as the cache and this token's own, so that nothing waits for the cache to be written.
    """
    batch, kv_heads, capacity, dim = keys[0].shape
    q, behind = g.reshape(q, (batch, kv_heads, -1, 1, dim)), position - g._iota(capacity)
    earlier, own = (g.sum(q * k[:, :, None], -1) * scale for k in keys)
    if softcap:
        earlier, own = (g.tanh(x / softcap) * softcap for x in (earlier, own))
    scores = g.where(behind > 0, earlier, g.where(behind < 0, -math.inf, own))
    if window:
        scores = g.where(behind < window, scores, -math.inf)
    powers = g.exp(g._shifted(scores, -1))
    weights = powers * g.recip(g.sum(powers, -1, True))
    mixed = g.sum(weights[:, :, :, None] * g.where(behind > 0, *values)[:, :, None], -1)
    return g.reshape(mixed, (batch, -1, 1, mixed.shape[-1]))
