"""Norms, dropout and attention."""

import functools

from ....tensor import Tensor
from ...common import arithmetic
from ...common.attention import attend
from ...common.refusals import refuse_unless
from ..node import Converter, Node


def _batch_norm(n: Node) -> tuple[Tensor, ...]:
    """With stored statistics it follows the Session's mode. With computed ones it follows the node's."""
    g, (x, weight, bias, mean, variance) = n.g, map(n.tensor, range(5))
    eps, kept = n.attrs.get("epsilon", 1e-5), n.attrs.get("momentum", 0.9)
    training = n.attrs.get("training_mode", len(n.outputs) > 1)
    if mean._op == variance._op == "parameter":
        return (g.batch_norm(x, weight, bias, mean, variance, min(max(1 - kept, 0), 1), eps),)
    if training:
        axes = (0, *range(2, len(x.shape)))
        moved = [old * kept + new(x, axes) * (1 - kept) for old, new in ((mean, g.mean), (variance, g.var))]
        return g.batch_norm(x, weight, bias, eps=eps), *moved
    weight, bias, mean, variance = (
        g.reshape(each, (-1, *(1 for _ in x.shape[2:]))) for each in (weight, bias, mean, variance)
    )
    return ((x - mean) * g.rsqrt(variance + eps) * weight + bias,)


def _trailing_norm(n: Node) -> tuple[Tensor, ...]:
    g, x, eps = n.g, n.tensor(0), n.attrs.get("epsilon", 1e-5)
    first = n.axis(-1)
    axes, weight, bias = range(first, len(x.shape)), n.tensor(1), n.optional(2)
    norm = g.rms_norm if n.op == "RMSNormalization" else g.layer_norm
    if weight.shape == x.shape[first:]:
        result = norm(x, weight, eps=eps)
    else:
        result = g.reshape(norm(g.reshape(x, (*x.shape[:first], -1)), eps=eps), x.shape) * weight
    result = result if bias is None else result + bias
    if len(n.outputs) == 1:
        return (result,)
    return result, g.mean(x, axes, True), g.rsqrt(g.var(x, axes, True) + eps)


def _instance_norm(n: Node) -> Tensor:
    x = n.tensor(0)
    return n.g.group_norm(x, x.shape[1], n.tensor(1), n.tensor(2), n.attrs.get("epsilon", 1e-5))


def _group_norm(n: Node) -> Tensor:
    """Before operator set 21, the weight and the bias have one element for each group."""
    g, (x, weight, bias), groups = n.g, n.tensors(), n.attrs["num_groups"]
    if n.opset < 21 and weight.shape == (groups,):
        weight, bias = (
            g.reshape(g.broadcast_to(each[:, None], (groups, x.shape[1] // groups)), -1)
            for each in (weight, bias)
        )
    return g.group_norm(x, groups, weight, bias, n.attrs.get("epsilon", 1e-5))


def _lp_norm(n: Node) -> Tensor:
    g, x, order = n.g, n.tensor(0), n.attrs.get("p", 2)
    refuse_unless(order in (1, 2), f"needs p to be 1 or 2, but got {order}")
    norm = arithmetic.root(g, g.sum(g.abs(x) ** order, n.axis(-1), True), order)
    return x / g.where(g.equal(norm, 0.0), 1.0, norm)


def _local_response_norm(n: Node) -> Tensor:
    g, x, size = n.g, n.tensor(0), n.attrs["size"]
    refuse_unless(size > 0, f"needs a positive size, but got {size}")
    before, after = (min(reach, x.shape[1] - 1) for reach in ((size - 1) // 2, size // 2))
    squares = g.pad(x * x, [(0, 0), (before, after), *((0, 0) for _ in x.shape[2:])])
    total = functools.reduce(g.add, (squares[:, at : at + x.shape[1]] for at in range(before + after + 1)))
    scale = total * (n.attrs.get("alpha", 1e-4) / size) + n.attrs.get("bias", 1.0)
    return x / scale ** n.attrs.get("beta", 0.75)


def _dropout(n: Node) -> tuple[Tensor, ...]:
    """It follows the Session's mode, whatever the node's is."""
    g, x, (ratio,) = n.g, n.tensor(0), n.setting("ratio", 1, [0.5])
    if len(n.outputs) == 1:
        return (g.dropout(x, ratio),)
    factors = g.dropout(g.broadcast_to(1.0, x.shape), ratio)
    return x * factors, factors > 0.0


def _attention(n: Node) -> tuple[Tensor, ...] | None:
    """None where the operator's own definition must serve."""
    g, q, k, v, mask = n.g, n.tensor(0), n.tensor(1), n.tensor(2), n.optional(3)
    windowed = any(n.attrs.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    if windowed or n.input(6) is not None or any(n.outputs[3:]):
        return None
    if n.attrs.get("softmax_precision", 1) != 1 or (mask is not None and mask.dtype == "int32"):
        return None
    counts, merged = [n.attrs.get(f"{kind}_num_heads") for kind in ("q", "kv", "kv")], len(q.shape) == 3
    if merged:
        split = zip((q, k, v), counts, strict=True)
        q, k, v = (g.transpose(g.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3)) for x, heads in split)
    causal, past = bool(n.attrs.get("is_causal")), n.input(4) is not None
    if past:
        k, v = g.concat([n.tensor(4), k], 2), g.concat([n.tensor(5), v], 2)
    if (causal and past) or (mask is not None and mask.shape[-1] != k.shape[2]):
        return None
    softcap = n.attrs["softcap"] if n.attrs.get("softcap", 0) > 0 else None
    result = attend(g, q, k, v, mask, causal, n.attrs.get("scale"), softcap=softcap)
    if merged:
        result = g.reshape(g.transpose(result, (0, 2, 1, 3)), (q.shape[0], q.shape[2], -1))
    return result, k, v


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _trailing_norm,
    "RMSNormalization": _trailing_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "Dropout": _dropout,
    "Attention": _attention,
}
