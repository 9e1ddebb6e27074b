"""The gradient rules of attention and of its gradients.

Those of q, k and v are attention operators themselves. The bias's gradient is as large as the scores, and
second derivatives are rare, so plain operators make those from stored scores.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from .attention_extras import extras_of
from .full_precision import precision_of
from .pair_dropout import survivor_factor


class _Scores:
    """What the gradient operators with these operands keep in registers, as [batch, heads, queries, keys].

    weights   before dropout
    tangents  those of the cap, or None
    excess    the gradient of the weights, less its weighted mean
    """

    def __init__(self, b: Any, operands: Sequence[Any], attrs: dict[str, Any]) -> None:
        q, k, v, g, lse, delta, *rest = operands
        self.b, self._attrs, self._key_heads = b, attrs, k.shape[1]
        mask, bias, self._seeds = extras_of(rest)
        self._places = b.emit("iota", shape=(q.shape[2], 1)), b.emit("iota", shape=(k.shape[2],))
        scores, softcap = self.dots(q, k) * attrs["scale"], attrs.get("softcap")
        self.tangents = b.emit("tanh", scores * (1 / softcap)) if softcap else None
        scores = self.tangents * softcap if self.tangents else scores
        scores = scores + bias if bias else scores
        for part in range(lse.shape[3]):
            scores = scores - _part(b, lse, part)
        for visible in self._tests(mask):
            scores = b.emit("where", visible, scores, -math.inf)
        self.weights = b.emit("exp", scores)
        self.excess = self.dropped(self.dots(g, v)) - delta

    def _tests(self, mask: Any) -> list[Any]:
        (queries, keys), causal, window = self._places, self._attrs["causal"], self._attrs["window"]
        tests = [mask] if mask else []
        if causal or window:
            tests.append(self.b.emit("less", keys - queries, 1 if causal else window))
        if window:
            tests.append(self.b.emit("less", queries - keys, window))
        return tests

    def dropped(self, x: Any) -> Any:
        if not (dropout := self._attrs.get("dropout")):
            return x
        kept = self.b.emit("pair_kept", self._seeds, *self._places, dropout=dropout)
        return self.b.emit("where", kept, x * survivor_factor(dropout), 0.0)

    def dots(self, of_queries: Any, of_keys: Any) -> Any:
        return self.over_keys(of_queries, self._turned(of_keys))

    def over_keys(self, scores: Any, of_keys: Any) -> Any:
        product = self._product(self._grouped(scores), of_keys)
        return self.b.reshape(product, (*scores.shape[:3], of_keys.shape[3]))

    def over_queries(self, scores: Any, of_queries: Any) -> Any:
        return self._product(self._turned(self._grouped(scores)), self._grouped(of_queries))

    def _grouped(self, x: Any) -> Any:
        batch, heads, rows, columns = x.shape
        return self.b.reshape(x, (batch, self._key_heads, heads // self._key_heads * rows, columns))

    def _turned(self, x: Any) -> Any:
        return self.b.emit("transpose", x, axes=(0, 1, 3, 2))

    def _product(self, left: Any, right: Any) -> Any:
        return self.b.emit("matmul", left, right, **precision_of(self._attrs))


def _part(b: Any, lse: Any, number: int) -> Any:
    if lse.shape[3] == 1:
        return lse
    return b.emit("slice", lse, starts=(0, 0, 0, number), steps=(1,) * 4, shape=(*lse.shape[:3], 1))


def _total(*terms: Any) -> Any:
    return functools.reduce(lambda x, y: x + y, filter(None, terms))


def attention_gradient(
    b: Any, gs: Any, ys: Any, q: Any, k: Any, v: Any, *rest: Any, **attrs: Any
) -> list[Any]:
    """Only the sum of the log-sum-exp's parts matters to its readers, so the first of two is a constant."""
    (y, lse), (g, g_lse) = ys, gs
    g = g or b.full(0.0, y.shape)
    delta = b.emit("sum", y * g, axes=(3,))
    operands = q, k, v, g, lse, delta - _part(b, g_lse, 1) if g_lse else delta, *rest
    dq = b.emit("attention_dq", *operands, **attrs)
    found = [dq, *b.emit_all("attention_dkv", *operands, **attrs)]
    for x in rest:
        scores = _Scores(b, operands, attrs) if x.dtype == "float32" else None
        found.append(scores.weights * scores.excess if scores else None)
    return found


def dq_gradient(b: Any, g: Any, y: Any, *operands: Any, **attrs: Any) -> list[Any]:
    return _second_derivatives(b, (g, None, None), operands, attrs)


def dkv_gradient(b: Any, gs: Any, ys: Any, *operands: Any, **attrs: Any) -> list[Any]:
    return _second_derivatives(b, (None, *gs), operands, attrs)


def _second_derivatives(
    b: Any, given: Sequence[Any], operands: Sequence[Any], attrs: dict[str, Any]
) -> list[Any]:
    """`given` has the gradients of dq, dk and dv, or None. Here `to_x` is the gradient of x."""
    q, k, v, g, lse, _, *rest = operands
    # In a half precision, every product below then has halves for operands.
    to_dq, to_dk, to_dv = (b.emit("cast", x, dtype=q.dtype) if x and x.dtype != q.dtype else x for x in given)
    s, scale = _Scores(b, operands, attrs), attrs["scale"]
    slopes = (s.tangents * s.tangents - 1.0) * -scale if s.tangents else scale
    d_scores = s.weights * s.excess
    terms = to_dq and s.dots(to_dq, k), to_dk and s.dots(q, to_dk)
    to_d_scores = (_total(*terms) if any(terms) else b.full(0.0, d_scores.shape)) * slopes
    to_excess = to_d_scores * s.weights
    to_scores = s.weights * _total(to_d_scores * s.excess, to_dv and s.dropped(s.dots(g, to_dv)))
    to_dots = to_scores * slopes
    if s.tangents:
        to_dots = to_dots - to_d_scores * d_scores * s.tangents * (2 * scale / attrs["softcap"])
    return [
        _total(s.over_keys(to_dots, k), to_dk and s.over_keys(d_scores * slopes, to_dk)),
        _total(s.over_queries(to_dots, q), to_dq and s.over_queries(d_scores * slopes, to_dq)),
        s.over_queries(s.dropped(to_excess), g),
        _total(s.over_keys(s.dropped(to_excess), v), to_dv and s.over_keys(s.dropped(s.weights), to_dv)),
        b.broadcast_to(b.emit("neg", b.emit("sum", to_scores, axes=(3,))), lse.shape),
        b.emit("neg", b.emit("sum", to_excess, axes=(3,))),
        *(to_scores if x.dtype == "float32" else None for x in rest),
    ]
