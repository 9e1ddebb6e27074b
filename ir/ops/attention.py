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
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import is_float
from ..types import TensorType, show
from .axes import Fate, Fates, Role, broadcast_into, kept, mixed, reduced
from .base import Cost, Kind, Op, broadcast, require
from .full_precision import precision_of, with_full_precision
from .packed_masks import PACKED, unpacked, without_packed
from .pair_dropout import pair_kept, survivor_factor


class Extras(NamedTuple):
    """Operands that broadcast to [batch, heads, queries, keys]. They come in this order, or are left out.

    mask   bool: false hides the key from the query
    bias   float32: added to the scores, where -inf hides the key
    seeds  int32 [batch, heads, 1, 1], with `dropout`: `pair_kept(seed, query, key)` says which weights stay
    """

    mask: Any = None
    bias: Any = None
    seeds: Any = None


def extras_of(operands: Sequence[Any], dtypes: Sequence[Any] | None = None) -> Extras:
    """Tells them apart by their dtypes, which are the operands' own unless given."""
    dtypes = [x.dtype for x in operands] if dtypes is None else dtypes
    by_kind = {str(dtype)[0]: x for x, dtype in zip(operands, dtypes, strict=True)}
    return Extras(*map(by_kind.get, "bfi"))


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
    return Op(name, Kind.ATTENTION, infer, reference, axes=mixed, work=_work, least=least, results=results)


def _bias_gradient(b: Any, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """It is as large as the scores, so plain operators make it. It lives only until it is summed."""
    q, k, v, g, lse, delta, *rest = operands
    (mask, bias, seeds), shape = extras_of(rest), (*q.shape[:3], k.shape[2])

    def dots(x: Any, y: Any) -> Any:
        grouped = b.reshape(x, (*y.shape[:2], x.shape[1] // y.shape[1] * x.shape[2], x.shape[3]))
        turned = b.emit("transpose", y, axes=(0, 1, 3, 2))
        return b.reshape(b.emit("matmul", grouped, turned, **precision_of(attrs)), shape)

    scores, d_weights = dots(q, k) * attrs["scale"], dots(g, v)
    if softcap := attrs.get("softcap"):
        scores = b.emit("tanh", scores * (1 / softcap)) * softcap
    peak, above = (
        b.emit("slice", lse, starts=(0, 0, 0, i), steps=(1,) * 4, shape=delta.shape) for i in (0, 1)
    )
    weights = b.emit("exp", scores + bias - peak - above)
    queries, keys = b.emit("iota", shape=(shape[2], 1)), b.emit("iota", shape=(shape[3],))
    tests = [] if mask is None else [mask]
    if attrs["causal"] or attrs["window"]:
        tests.append(b.emit("less", keys - queries, 1 if attrs["causal"] else attrs["window"]))
    if attrs["window"]:
        tests.append(b.emit("less", queries - keys, attrs["window"]))
    for visible in tests:
        weights = b.emit("where", visible, weights, 0.0)
    if dropout := attrs.get("dropout"):
        stays = b.emit("pair_kept", seeds, queries, keys, dropout=dropout)
        d_weights = b.emit("where", stays, d_weights * survivor_factor(dropout), 0.0)
    return weights * (d_weights - delta)


def _attention_gradient(
    b: Any, gs: Any, ys: Any, q: Any, k: Any, v: Any, *rest: Any, **attrs: Any
) -> list[Any]:
    (y, lse), (g, g_lse), bias = ys, gs, extras_of(rest).bias
    assert g_lse is None or bias is None, "the parts of a biased log-sum-exp are only for the gradients"
    g = g or b.full(0.0, y.shape)
    delta = b.emit("sum", y * g, axes=(3,))
    operands = q, k, v, g, lse, delta - g_lse if g_lse else delta, *rest
    dq = b.emit("attention_dq", *operands, **attrs)
    dk, dv = b.emit_all("attention_dkv", *operands, **attrs)
    return [dq, dk, dv, *(_bias_gradient(b, operands, attrs) if x is bias else None for x in rest)]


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
