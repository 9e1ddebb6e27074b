"""PyTorch's norms, dropout, attention and embeddings."""

from typing import Any

from ....tensor import Tensor
from ...common.attention import attend
from ...common.refusals import refuse_unless
from .call import Call, Converter


def _eps(c: Call) -> Any:
    """PyTorch takes a negative one, which Graph's norms take only as a tensor."""
    eps = 2.0**-23 if c["eps"] is None else c["eps"]
    return eps if eps >= 0 else c.g.scalar(eps)


def _batch_norm(c: Call) -> Tensor:
    g, x, affine = c.g, c.x, (c.optional("weight"), c.optional("bias"))
    if c.args.get("running_mean") is None:
        return g.batch_norm(x, *affine, eps=_eps(c))
    mean, variance = c.tensor("running_mean"), c.tensor("running_var")
    if c.args.get("training"):
        refuse_unless(not c.evaluating, "updating the statistics in evaluation is not supported")
        return g.batch_norm(x, *affine, mean, variance, c["momentum"], _eps(c))
    ones = (1,) * (len(x.shape) - 2)
    normal = (x - g.reshape(mean, (-1, *ones))) * g.rsqrt(g.reshape(variance, (-1, *ones)) + c["eps"])
    return g._affine(normal, *affine, x.shape[1:2], len(ones))


def _trailing_norm(c: Call) -> Tensor:
    g, x, rank = c.g, c.x, len(c["normalized_shape"])
    options = {name: c.optional(name) for name in ("weight", "bias") if name in c.args}
    rows = x if any(each is not None for each in options.values()) else g.reshape(x, (*x.shape[:-rank], -1))
    norm = g.layer_norm if "bias" in c.args else g.rms_norm
    return g.reshape(norm(rows, **options, eps=_eps(c)), x.shape)


def _with_moments(c: Call, result: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Also the mean and the inverse deviation of each of the `rows`."""
    return result, c.g.mean(rows, -1), c.g.rsqrt(c.g.var(rows, -1) + c["eps"])


def _native_batch_norm(c: Call) -> tuple[Tensor, ...]:
    """Only training gives the batch's moments."""
    g, x, result = c.g, c.x, _batch_norm(c)
    if not c.args.get("training") or not any(user.args[1] in (1, 2) for user in c.node.users):
        return (result,)
    channels = g.transpose(g.stop_gradient(x), [1, 0, *range(2, len(x.shape))])
    return _with_moments(c, result, g.reshape(channels, (x.shape[1], -1)))


def _native_layer_norm(c: Call) -> tuple[Tensor, ...]:
    rank = len(c["normalized_shape"])
    rows = c.g.reshape(c.x, (*c.x.shape[:-rank], *(1,) * rank, -1))
    return _with_moments(c, _trailing_norm(c), c.g.stop_gradient(rows))


def _group_norm(c: Call, groups: int) -> Tensor:
    return c.g.group_norm(c.x, groups, c.optional("weight"), c.optional("bias"), _eps(c))


def _dropout(c: Call) -> Tensor:
    g, x = c.g, c.x
    if c["train"] is False or c["p"] == 0:
        return x
    channels = c.args.get("channels")
    dropped = g.dropout(
        g.broadcast_to(1.0, (*x.shape[:2], *(1 for _ in x.shape[2:]))) if channels else x, c["p"]
    )
    # A module that drops in evaluation too gets what Graph does in training.
    dropped = dropped._args[0] if c.evaluating else dropped
    return x * dropped if channels else dropped


def _attention(c: Call) -> Tensor:
    refuse_unless(not (c.evaluating and c["dropout_p"]), "dropout_p in evaluation is not supported")
    q, k, v = map(c.tensor, ("query", "key", "value"))
    return attend(c.g, q, k, v, c.optional("attn_mask"), c["is_causal"], c["scale"], c["dropout_p"])


def _embedding(c: Call) -> Tensor:
    refuse_unless(not c["scale_grad_by_freq"], "scale_grad_by_freq is not supported")
    g, ids = c.g, c.tensor("indices")
    rows = g.embedding(ids, c.x)
    if c["padding_idx"] < 0:
        return rows
    return g.where(g.equal(ids, c["padding_idx"])[..., None], g.stop_gradient(rows), rows)


LAYERS: dict[str, Converter] = {
    "_native_batch_norm_legit_functional.default": _native_batch_norm,
    "_native_batch_norm_legit_no_training.default": _native_batch_norm,
    "_native_batch_norm_legit.no_stats": _native_batch_norm,
    "layer_norm.default": _trailing_norm,
    "rms_norm.default": _trailing_norm,
    "group_norm.default": lambda c: _group_norm(c, c["num_groups"]),
    "native_layer_norm.default": _native_layer_norm,
    "native_group_norm.default": lambda c: _with_moments(
        c, _group_norm(c, c["group"]), c.g.reshape(c.x, (c["N"], c["group"], -1))
    ),
    "batch_norm.default": _batch_norm,
    "drop.default": _dropout,
    "native_dropout.default": lambda c: (_dropout(c),),
    "scaled_dot_product_attention.default": _attention,
    "embedding.default": _embedding,
}
