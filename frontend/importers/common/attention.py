"""Attention as PyTorch and ONNX have it, through Graph's fused operator."""

import math

import numpy as np

from ....ir.ops.base import broadcast
from ....ir.support.reachable import reachable
from ...graph import Graph
from ...recorder import known_values
from ...tensor import Tensor

_REARRANGES = ("alias", "reshape", "transpose", "broadcast_to", "slice", "concat", "add", "stop_gradient")


def _only_hides(bias: Tensor) -> bool:
    """Whether every element is sure to be 0 or -inf, as when a bool mask has been turned into floats."""

    def sources(node: Tensor) -> tuple[Tensor, ...]:
        return node._args[1:] if node._op == "where" else node._args if node._op in _REARRANGES else ()

    leaves = [known_values(node) for node in reachable([bias], sources) if not sources(node)]
    return all(values is not None and np.isin(values, (0, -math.inf)).all() for values in leaves)


def _with_heads(g: Graph, x: Tensor, lead: tuple[int, ...], spread: bool) -> Tensor:
    """As [batch, heads, rows, columns], with the axes `lead` merged into the batch."""
    x = g.reshape(x, (1,) * (len(lead) + 3 - len(x.shape)) + x.shape)
    if spread or math.prod(x.shape[:-3]) not in (1, math.prod(lead)):
        x = g.broadcast_to(x, lead + x.shape[-3:])
    return g.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))


def attend(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """On [..., heads, seq, dim]. A float mask is added to the scores. `dropout` acts on the weights."""
    rank, lead = (
        max(len(x.shape) for x in (q, k, v)),
        broadcast("attention", *(x.shape[:-3] for x in (q, k, v))),
    )
    q, k, v = (_with_heads(g, x, lead, True) for x in (q, k, v))
    if mask is not None:
        hides = mask.dtype == "float32" and _only_hides(mask)
        mask = _with_heads(g, g.equal(mask, 0.0) if hides else mask, lead, False)
    mask, bias = (mask, None) if mask is None or mask.dtype == "bool" else (None, mask)
    result = g.attention(q, k, v, causal, mask=mask, scale=scale, dropout=dropout, bias=bias, softcap=softcap)
    return g.reshape(result, (*lead, *result.shape[1:])[-rank:])
