"""The fused calls that PyTorch's transformer layers make in evaluation, which it cannot decompose."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

_PADDING_MASK = 1


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """Whatever is not zero in the mask is hidden."""
    projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    mixed, weights = functional.scaled_dot_product_attention(q, k, v, seen), None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if seen is None else scores.where(seen, -torch.inf)).softmax(-1)
        weights = weights.mean(1) if average_attn_weights else weights
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attended(h: Any) -> Any:
        options: Any = (*projections, mask, False, False, mask_type)
        return _attention(h, h, h, width, heads, *options)[0]

    def fed_forward(h: Any) -> Any:
        inner = functional.linear(h, *dense[:2])
        return functional.linear(functional.gelu(inner) if gelu else inner.relu(), *dense[2:])

    for part, norm in ((attended, norms[:2]), (fed_forward, norms[2:])):
        if norm_first:
            x = x + part(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + part(x), [width], *norm, eps)
    return x


FAST_PATHS: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
