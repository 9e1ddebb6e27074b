"""Gives the attention operator the least that it needs."""

import math
from typing import Any

from ...ir.ops.attention import extras_of
from ...ir.ops.base import RESULT
from ...ir.program import Value
from .bands import Band, narrowed
from .heads import unrepeated
from .masks import blind_rows, joined, may_hide, parts_of, terms_of, unless_blind
from .search import Search


def lean_attention(s: Search, y: Value) -> Value | None:
    """Repeated heads become groups, a bias that hides becomes a mask, and a fixed mask a band."""
    if RESULT in y.attrs or any(user is not y and user.call == y.call for user in s.users.get(y.args[0], ())):
        return None
    (q, k, v), (mask, bias, seeds) = y.args[:3], extras_of(y.args[3:])
    fewer_k, fewer_v = unrepeated(s, k, 1), unrepeated(s, v, 1)
    if fewer_k and fewer_v and fewer_k.shape[1] == fewer_v.shape[1]:
        s.fired["grouped-heads"] += 1
        k, v = fewer_k, fewer_v
    key = Band(q.shape[2], k.shape[2], y.attrs["causal"], y.attrs["window"]), mask, bias
    if key not in s.memo:
        s.memo[key] = _least_masking(s, *key)
    band, mask, bias = s.memo[key]
    if (band, mask, bias) != key:
        s.fired["mask"] += 1
    elif k is y.args[1]:
        return None
    attrs: dict[str, Any] = y.attrs | {"causal": band.causal, "window": band.window}
    return s.b.emit("attention", q, k, v, *filter(None, (mask, bias, seeds)), **attrs)


def _least_masking(
    s: Search, given: Band, mask: Value | None, bias: Value | None
) -> tuple[Band, Value | None, Value | None]:
    terms, before = list(terms_of(s, mask) if mask else ()), bias
    if bias:
        hiding, fills, rest = parts_of(s, bias)
        is_exact = all(fill == -math.inf for fill in fills)
        if is_exact or not any(map(may_hide, rest)):
            blind = None if is_exact else blind_rows(s, [*given.terms(s), *terms, *hiding])
            if blind is None:
                terms += hiding
                bias = joined(s, "add", rest) if hiding or not rest else bias
            elif len(fills) == 1 and not rest:
                # A row that a finite number hides whole sees every key, under that number.
                terms.append(unless_blind(s, hiding, blind))
                bias = s.b.emit("where", blind, fills[0], 0.0)
            elif narrowed(s, given, hiding)[0] != given:
                # The bias must stay as it is, but a mask beside it lets blocks be skipped.
                terms.append(unless_blind(s, hiding, blind))
    band, left = narrowed(s, given, terms)
    least = joined(s, "and", left)
    is_same = band == given and bias is before and len(left) == len(terms) and _size(least) == _size(mask)
    return (given, mask, before) if is_same else (band, least, bias)


def _size(mask: Value | None) -> int:
    return mask.type.size if mask else 0
