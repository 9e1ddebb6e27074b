"""Attention and its gradients. No kernel for them stores the score matrix.

q is [batch, heads, queries, dim], and k and v are [batch, kv heads, keys, dim or value dim]. An optional
last operand is a bool mask that broadcasts to [batch, heads, queries, keys]. The attributes are `scale`,
`causal` (query i sees keys up to i) and `window` (it sees keys j with |i - j| < window; 0 for no limit).
q, k, v and the result's gradient may be of one half type; all else is float32 regardless.

`attention`'s second result is log(sum(exp(scores))) as [batch, heads, queries, 1], which is zero for a query
that sees no key. The gradient operators take q, k, v, the first result's gradient, the second result,
sum(first result * its gradient, -1) and the mask.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dtypes import is_float
from ..types import TensorType, show
from .axes import Fate, Fates, Role, broadcast_into, kept, mixed, reduced
from .base import Cost, Kind, Op, broadcast, require
from .full_precision import with_full_precision


def _infer(
    q: TensorType, k: TensorType, v: TensorType, *mask: TensorType, result: int = 0, **_: Any
) -> TensorType:
    fits = all(len(x.shape) == 4 and x.dtype == q.dtype and is_float(x.dtype) for x in (q, k, v))
    require(fits, "attention", "float32 [batch, heads, seq, dim]", q, k, v)
    fits = k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3]
    require(fits, "attention", "one batch size, q and k of one dim, and a value for each key", q, k, v)
    require(q.shape[1] % k.shape[1] == 0, "attention", "query heads that divide among the key heads", q, k)
    scores = (*q.shape[:3], k.shape[2])
    for given in mask:
        fits = given.dtype == "bool" and broadcast("attention's mask", given.shape, scores) == scores
        require(fits, "attention", f"a bool mask that broadcasts to {show(scores)}", given)
    return TensorType((*q.shape[:3], 1 if result else v.shape[3]))


def _per_query_head(x: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.repeat(x, q.shape[1] // x.shape[1], axis=1)


def _per_key_head(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    return x.reshape(*k.shape[:2], -1, *x.shape[2:]).sum(axis=2)


def _scores(
    q: np.ndarray, k: np.ndarray, *mask: np.ndarray, scale: float, causal: bool, window: int
) -> np.ndarray:
    ahead = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    visible = ((ahead <= 0) | (not causal)) & ((abs(ahead) < window) | (not window))
    scores = scale * q @ _per_query_head(k, q).mT
    return np.where(visible & mask[0] if mask else visible, scores, -np.inf)


def _attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, *mask: np.ndarray, result: int = 0, **attrs: Any
) -> np.ndarray:
    scores = _scores(q, k, *mask, **attrs)
    lse = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    lse = np.where(lse == -np.inf, 0.0, lse)
    return lse if result else np.exp(scores - lse) @ _per_query_head(v, q)


def _axes(
    y: TensorType, *operands: TensorType, causal: bool, window: int, result: int = 0, **_: Any
) -> Fates:
    q, k, _v, *mask = operands
    (batch,), heads = kept(0), Fate(Role.KEPT if q.shape[1] == k.shape[1] else Role.MIXED, 1)
    queries = keys = Fate(Role.ORDERED if causal else Role.WINDOWED, 2)
    if not causal and not window:
        queries, keys = *kept(2), *reduced(1)
    width = Fate(Role.MIXED) if result else Fate(Role.KEPT, 3)
    scores = batch, heads, queries, keys
    masks = [broadcast_into((*q.shape[:3], k.shape[2]), each) for each in mask]
    return [
        (batch, heads, queries, *reduced(0)),
        (batch, heads, keys, *reduced(0)),
        (batch, heads, keys, width),
        *(tuple(_mask_fate(fate, scores) for fate in each) for each in masks),
    ]


def _mask_fate(fate: Fate, scores: tuple[Fate, ...]) -> Fate:
    assert fate.to is not None
    return scores[fate.to] if fate.role is Role.KEPT else Fate(Role.BROADCAST, scores[fate.to].to)


def _work(y: TensorType, *operands: TensorType) -> Cost:
    return Cost(4 * operands[0].size * operands[1].shape[2], [x.size for x in operands])


def _least(
    products: Sequence[Sequence[str]],
    y: TensorType,
    *operands: TensorType,
    causal: bool,
    window: int,
    result: int = 0,
    **_: Any,
) -> dict[str, int]:
    """`products` has, for each result, the matrix products over visible query-key pairs that it needs."""
    q, k, v = (x.shape for x in operands[:3])
    queries, window = np.arange(q[2]), window or q[2] + k[2]
    ends = np.minimum(queries + (1 if causal else window), k[2])
    pairs = q[0] * q[1] * int(np.maximum(ends - np.maximum(queries - window + 1, 0), 0).sum())
    return {name: 2 * pairs * (q if name in ("scores", "dq", "dk") else v)[3] for name in products[result]}


def _gradient_op(name: str, first: int, *products: Sequence[str], results: tuple[str, ...] = ()) -> Op:
    """Its results are the gradients of the operands from number `first` on."""

    def infer(*operands: TensorType, result: int = 0, **_: Any) -> TensorType:
        return TensorType(operands[first + result].shape)

    def reference(*operands: np.ndarray, result: int = 0, **attrs: Any) -> np.ndarray:
        q, k, v, g, lse, delta, *mask = operands
        weights = np.exp(_scores(q, k, *mask, **attrs) - lse)
        d_scores = attrs["scale"] * weights * (g @ _per_query_head(v, q).mT - delta)
        if first == 0:
            return d_scores @ _per_query_head(k, q)
        return _per_key_head(weights.mT @ g if result else d_scores.mT @ q, k)

    least = functools.partial(_least, products)
    return Op(name, Kind.ATTENTION, infer, reference, axes=mixed, work=_work, least=least, results=results)


def _attention_gradient(
    b: Any, gs: Any, ys: Any, q: Any, k: Any, v: Any, *mask: Any, **attrs: Any
) -> list[Any]:
    (y, lse), (g, g_lse) = ys, gs
    g = g or b.full(0.0, y.shape)
    delta = b.emit("sum", y * g, axes=(3,))
    operands = q, k, v, g, lse, delta - g_lse if g_lse else delta, *mask
    dq = b.emit("attention_dq", *operands, **attrs)
    return [dq, *b.emit_all("attention_dkv", *operands, **attrs), *[None] * len(mask)]


_OPS = [
    Op(
        "attention",
        Kind.ATTENTION,
        _infer,
        _attention,
        _attention_gradient,
        axes=_axes,
        work=_work,
        least=functools.partial(_least, [("scores", "values"), ("scores",)]),
        results=("attention", "attention_lse"),
    ),
    # These two sweep the scores along different axes, so that no two blocks add to one element.
    _gradient_op("attention_dq", 0, ("scores", "d weights", "dq")),
    _gradient_op(
        "attention_dkv",
        1,
        ("scores", "d weights", "dk"),
        ("scores", "dv"),
        results=("attention_dk", "attention_dv"),
    ),
]
OPS = [with_full_precision(op) for op in _OPS]
