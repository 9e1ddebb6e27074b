"""Attention and its gradients. No kernel for them stores the score matrix.

q is [batch, heads, queries, dim], and k and v are [batch, kv heads, keys, dim or value dim]. The attributes
are `scale`, `causal` (query i sees keys up to i) and `window` (it sees keys j with |i - j| < window; 0 for no
limit). q, k, v and the result's gradient may be of one half type; all else is float32 regardless.

The last operands are the optional `Extras`, and two more attributes are absent unless they are used. A score
is scale * q.k, then `softcap` * tanh(that / `softcap`), plus the bias. `dropout` acts on the weights.
For tensor cores, a late pass replaces the mask as `packed_masks.py` describes.

`attention`'s second result is log(sum(exp(scores))) as [batch, heads, queries, 1], which is zero for a query
that sees no key. A bias may be so large that it would absorb the logarithm, so with one the last axis has two
parts: the highest score, and log(sum(exp(scores - highest))). The gradient operators take q, k, v, the first
result's gradient, the second result, sum(first result * its gradient, -1) and the extras.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dtypes import is_float
from ..types import TensorType, show
from .attention_extras import Extras, extras_of
from .attention_gradients import attention_gradient, dkv_gradient, dq_gradient
from .axes import Fate, Fates, Role, broadcast_into, kept, mixed, reduced
from .base import Cost, Kind, Op, broadcast, require
from .full_precision import with_full_precision
from .packed_masks import PACKED, unpacked, without_packed
from .pair_dropout import pair_kept, survivor_factor


def _infer(
    q: TensorType, k: TensorType, v: TensorType, *rest: TensorType, result: int = 0, **attrs: Any
) -> TensorType:
    fits = all(len(x.shape) == 4 and x.dtype == q.dtype and is_float(x.dtype) for x in (q, k, v))
    require(fits, "attention", "float32 [batch, heads, seq, dim]", q, k, v)
    fits = k.shape[:3] == v.shape[:3] and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3]
    require(fits, "attention", "one batch size, q and k of one dim, and a value for each key", q, k, v)
    require(q.shape[1] % k.shape[1] == 0, "attention", "query heads that divide among the key heads", q, k)
    given = without_packed(rest, attrs)
    scores, extras = (*q.shape[:3], k.shape[2]), extras_of(given)
    dtypes = [dtype for dtype, x in zip(("bool", "float32", "int32"), extras, strict=True) if x is not None]
    seeds = TensorType((*q.shape[:2], 1, 1), "int32") if attrs.get("dropout") else None
    fits = [x.dtype for x in given] == dtypes and extras.seeds == seeds
    require(fits, "attention", "a bool mask, a float32 bias and dropout's seeds, in that order", *rest)
    for name, x in ("bool mask", extras.mask), ("bias", extras.bias):
        if x is not None:
            fits = broadcast(f"attention's {name.split()[-1]}", x.shape, scores) == scores
            require(fits, "attention", f"a {name} that broadcasts to {show(scores)}", x)
    return TensorType((*q.shape[:3], 1 + (extras.bias is not None) if result else v.shape[3]))


def _per_query_head(x: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.repeat(x, q.shape[1] // x.shape[1], axis=1)


def _per_key_head(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    return x.reshape(*k.shape[:2], -1, *x.shape[2:]).sum(axis=2)


def _plain_extras(
    q: np.ndarray, k: np.ndarray, rest: Sequence[np.ndarray], packed: int, by_keys: bool
) -> Extras:
    if not packed:
        return extras_of(rest)
    *others, words, skips = rest
    rows, columns = (k, q) if by_keys else (q, k)
    mask = unpacked(words, skips, rows.shape[2], columns.shape[2])
    return extras_of([mask.mT if by_keys else mask, *others])


def _scores(
    q: np.ndarray,
    k: np.ndarray,
    extras: Extras,
    scale: float,
    causal: bool,
    window: int,
    softcap: float = 0.0,
    dropout: float = 0.0,
) -> tuple[np.ndarray, Any, Any]:
    """With their slopes by the dot products, and the factors that dropout gives their weights."""
    queries, keys = np.arange(q.shape[2])[:, None], np.arange(k.shape[2])
    ahead = keys - queries
    visible = ((ahead <= 0) | (not causal)) & ((abs(ahead) < window) | (not window))
    scores, slopes = scale * q @ _per_query_head(k, q).mT, scale
    if softcap:
        squashed = np.tanh(scores / softcap)
        scores, slopes = softcap * squashed, scale * (1 - squashed**2)
    scores = scores if extras.bias is None else scores + extras.bias
    visible = visible if extras.mask is None else visible & extras.mask
    factors = pair_kept(extras.seeds, queries, keys, dropout) * survivor_factor(dropout) if dropout else 1
    return np.where(visible, scores, -np.inf), slopes, factors


def _weights(scores: np.ndarray, lse: np.ndarray) -> np.ndarray:
    return np.exp(functools.reduce(np.subtract, np.split(lse, lse.shape[3], 3), scores))


def _attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, *rest: np.ndarray, result: int = 0, **attrs: Any
) -> np.ndarray:
    extras = _plain_extras(q, k, rest, attrs.pop(PACKED, 0), False)
    scores, _, factors = _scores(q, k, extras, **attrs)
    peak = np.nan_to_num(scores.max(axis=-1, keepdims=True), nan=np.nan, neginf=0.0)
    above = np.logaddexp.reduce(scores - peak, axis=-1, keepdims=True)
    above = np.where(above == -np.inf, 0.0, above)
    lse = peak + above if extras.bias is None else np.concatenate([peak, above], 3)
    return lse if result else (_weights(scores, lse) * factors) @ _per_query_head(v, q)


def _axes(
    y: TensorType, *operands: TensorType, causal: bool, window: int, result: int = 0, **attrs: Any
) -> Fates:
    if PACKED in attrs:
        return mixed(y, *operands)
    q, k, _v, *extras = operands
    (batch,), heads = kept(0), Fate(Role.KEPT if q.shape[1] == k.shape[1] else Role.MIXED, 1)
    queries = keys = Fate(Role.ORDERED if causal else Role.WINDOWED, 2)
    if not causal and not window:
        queries, keys = *kept(2), *reduced(1)
    width = Fate(Role.MIXED) if result else Fate(Role.KEPT, 3)
    scores = batch, heads, queries, keys
    masks = [broadcast_into((*q.shape[:3], k.shape[2]), each) for each in extras]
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
        q, k, v, g, lse, delta, *rest = operands
        extras = _plain_extras(q, k, rest, attrs.pop(PACKED, 0), first > 0)
        scores, slopes, factors = _scores(q, k, extras, **attrs)
        weights = _weights(scores, lse)
        d_scores = slopes * weights * (factors * (g @ _per_query_head(v, q).mT) - delta)
        if first == 0:
            return d_scores @ _per_query_head(k, q)
        return _per_key_head((weights * factors).mT @ g if result else d_scores.mT @ q, k)

    least = functools.partial(_least, products)
    rule = dkv_gradient if first else dq_gradient
    return Op(
        name, Kind.ATTENTION, infer, reference, rule, axes=mixed, work=_work, least=least, results=results
    )


_OPS = [
    Op(
        "attention",
        Kind.ATTENTION,
        _infer,
        _attention,
        attention_gradient,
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
