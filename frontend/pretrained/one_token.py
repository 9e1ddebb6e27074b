"""Products and attention of a single token, written out as sums.

On a GPU the tiles of the matmul and attention kernels would be all but empty. A sum reads each element once,
where it lies, spreads over a whole device, and fuses with what follows it. On the CPU too it is quicker than
the template for thin products, most of all with half-precision weights.
"""

import math

from ...ir.dtypes import is_half
from ..graph import Graph
from ..tensor import Tensor

# A matrix that is summed down its columns is read so many rows at a time, from end to end.
_BAND = 8


def row_product(g: Graph, x: Tensor, weight: Tensor, transposed: bool, dtype: str) -> Tensor:
    """`x @ weight` or `x @ weight.T`, for `x` of [1, n]. A half `dtype` reads the weight's half copy."""
    if is_half(dtype):
        weight = g.cast(g._node("factor", (weight,), weight._type), dtype)
    if transposed:
        return g.sum(weight * x, 1)[None]
    terms = weight * g.reshape(x, (-1, 1))
    if terms.shape[0] % _BAND == 0:
        terms = g.sum(g.reshape(terms, (-1, _BAND, terms.shape[1])), 1)
    return g.sum(terms, 0, True)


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
