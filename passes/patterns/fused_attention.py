"""Attention that is spelt out becomes the operator."""

import math

from ...ir.ops.full_precision import precision_of
from ...ir.program import Value
from ...ir.support.reachable import reachable
from ...ir.types import Shape, with_rank
from .lean_attention import lean_attention
from .masks import HIDES, blind_rows, joined, may_hide, parts_of, terms_of, unless_blind
from .search import Search, either_way, number, unreshaped
from .spelt_out import SpeltOut, hidden_weights, read_weights
from .true_places import axis_terms, is_bounds_mask, within, zeroed

# With fewer queries or keys the scores are small, and the operator's tiles would be mostly empty.
_FEWEST_ROWS = 16
WIDEST_HEAD = 256
_STORES = "softmax between two products stores its scores"


class _Missed(Exception):
    """Why attention that is spelt out must stay so."""


def fused_attention(s: Search, mixed: Value) -> Value | None:
    if len(mixed.shape) == 2:
        return None
    found = read_weights(mixed.args[0])
    if found is None:
        if (hidden := hidden_weights(mixed)) and min(with_rank(hidden[0].shape, 2)[-2:]) >= _FEWEST_ROWS:
            s.miss(hidden[0], f"{_STORES}: {hidden[1]}")
        return None
    if min(mixed.args[0].shape[-2:]) < _FEWEST_ROWS:
        return None
    try:
        result = _fused(s, mixed, found)
    except _Missed as why:
        s.miss(found.weights, f"{_STORES}: {why}")
        return None
    s.fired["attention"] += 1
    if found.dropout:
        s.redrawn.add(mixed)
    return s.b.reshape(result, mixed.shape)


def _fused(s: Search, mixed: Value, found: SpeltOut) -> Value:
    b, product = s.b, found.product
    if product is None:
        raise _Missed("they are not a product that is only scaled, capped, biased and masked")
    _require_private(s, mixed, product, found)
    q, turned, v = *product.args, mixed.args[1]
    if max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD:
        raise _Missed(f"its heads are wider than {WIDEST_HEAD}")
    if precision_of(product.attrs) != precision_of(mixed.attrs):
        raise _Missed("the products differ in precision")
    shape = batch, heads, *_ = _scores_shape(found, product)
    groups, spare = divmod(math.prod(product.shape[:-2]), batch)
    if spare or heads % groups or math.prod(mixed.shape[:-2]) != batch * groups:
        raise _Missed("the products group the heads differently")
    scale, softcap, biases, hidden = _scoring(s, found, shape)
    (q, q_scale), (turned, k_scale) = _unscaled(q), _unscaled(turned)
    k, more_scale = _unscaled(_swapped(s, turned))
    q, k, v = _as_heads(s, q, batch, heads), _as_heads(s, k, batch, groups), _as_heads(s, v, batch, groups)
    true = _true_places(s, found, shape, groups)
    rows, columns = [x for x in true if x.shape[3] == 1], [x for x in true if x.shape[3] > 1]
    keys = [within(s, columns)] if columns else []
    if true:
        # The operator needs finite operands. A product that has a mask has zeros in its own already.
        of_keys = [s.b.reshape(x, (*x.shape[:2], x.shape[3], 1)) for x in true if x.shape[2] == 1]
        if not any(mask.args[1] is product for mask in found.masks):
            q, k = zeroed(s, q, rows), zeroed(s, k, of_keys)
        if not is_bounds_mask(unreshaped(mixed.args[0])):
            v = zeroed(s, v, of_keys)
    terms, fills = [x for each, _ in hidden for x in each], {fill for _, fill in hidden}
    bias = joined(s, "add", [zeroed(s, each, true) for each in biases])
    if fills - {-math.inf}:
        if bias and may_hide(bias):
            raise _Missed("a bias may hide keys that a finite fill does not; fill with -inf")
        if blind := blind_rows(s, terms + keys):
            if bias or len(fills) > 1:
                raise _Missed("a row may be masked whole by a finite fill and another term; fill with -inf")
            # Such a row weighs all keys alike, and its scores get no gradient.
            q, terms = b.emit("where", blind, 0.0, q), [unless_blind(s, terms, blind)]
    attrs = {"scale": scale * q_scale * k_scale * more_scale, "causal": False, "window": 0}
    attrs |= precision_of(mixed.attrs) | ({"softcap": softcap} if softcap else {})
    extras = [x for x in (joined(s, "and", terms + keys), bias) if x]
    if found.bits:
        attrs["dropout"] = found.dropout
        extras.append(b.emit("random_bits", *found.bits.args[:3], b.emit("iota", shape=(batch, heads, 1, 1))))
    draft = b.emit("attention", q, k, v, *extras, **attrs)
    result = zeroed(s, lean_attention(s, draft) or draft, rows)
    blind = None if found.zeros else _infinite_rows(s, keys + (terms if -math.inf in fills else []), bias)
    # The softmax of a row of -inf is NaN, where the operator gives zeros.
    return b.emit("mul", result, b.emit("where", blind, math.nan, 1.0)) if blind else result


def _require_private(s: Search, mixed: Value, product: Value, found: SpeltOut) -> None:
    if mixed in s.differentiated_twice:
        raise _Missed("its gradient is differentiated again")
    starts = [product, *([found.bits] if found.bits else [])]
    after = reachable(starts, lambda x: [user for user in s.users[x] if user is not mixed])
    outside = [*s.program.results.values(), mixed.args[1], *(step.operand for step in found.steps)]
    if not after.isdisjoint(outside):
        raise _Missed("the scores or the weights are read elsewhere")


def _scores_shape(found: SpeltOut, product: Value) -> Shape:
    """As [batch, heads, queries, keys], where the model's own shapes say what those are."""
    shapes = [step.result.shape for step in found.steps if step.operand] or [found.weights.shape]
    if len({shape[-2:] for shape in shapes}) > 1:
        raise _Missed("its masks disagree on what the queries are")
    q = product.args[0]
    if q.op == "reshape" and q.args[0].shape[-2:] == (*shapes[0][-2:-1], q.shape[-1]):
        shapes.append((*q.args[0].shape[:-1], product.shape[-1]))
    shape = with_rank(longest := max(shapes, key=len), max(len(longest), 4))
    return math.prod(shape[:-3]), *shape[-3:]


def _true_places(s: Search, found: SpeltOut, shape: Shape, groups: int) -> list[Value]:
    """In a plan for bounds, the terms that hold within the true sizes of the scores."""
    if not found.masks:
        return []
    mask = min(found.masks, key=lambda x: (x.shape[-2:] != shape[-2:], x.shape != shape))
    if mask.shape[-2:] == shape[-2:]:
        terms = [_laid_over(s, x, mask.shape, shape) for x in axis_terms(mask)]
        if groups == shape[1] or all(x.shape[1] == 1 for x in terms):
            return terms
    raise _Missed("its heads are grouped along an axis whose size is known only at run time")


def _scoring(
    s: Search, found: SpeltOut, shape: Shape
) -> tuple[float, float, list[Value], list[tuple[tuple[Value, ...], float]]]:
    """The scale, the soft cap, the biases, and the terms of each mask with its fill."""
    scale, softcap, biases, hidden = 1.0, 0.0, list[Value](), list[tuple[tuple[Value, ...], float]]()
    for kind, result, factor, operand in found.steps:
        if kind == "tanh":
            if softcap or biases or hidden:
                raise _Missed("they are capped after a cap, a bias or a mask")
            softcap = 1.0
        elif operand is None:
            if not 0 < factor < math.inf:
                raise _Missed(f"they are scaled by {factor:g}")
            scale, softcap = scale * factor, softcap * factor
            biases = [s.b.emit("mul", each, factor) for each in biases]
            hidden = [(terms, fill * factor) for terms, fill in hidden]
        elif kind == "bias":
            bias = _laid_over(s, operand, result.shape, shape)
            biases.append(bias if factor == 1 else s.b.emit("neg", bias))
        elif factor <= HIDES:
            hidden.append((terms_of(s, _laid_over(s, operand, result.shape, shape), kind == "keep"), factor))
        else:
            raise _Missed(f"a fill of {factor:g} may not hide a key; use -inf")
    if any(fill > HIDES / 100 for _, fill in hidden):
        raise _Missed("a fill is scaled down until it may not hide a key; use -inf")
    return scale, softcap, biases, hidden


def _laid_over(s: Search, x: Value, scores: Shape, shape: Shape) -> Value:
    """`x`, which broadcasts to `scores`, for the same scores in another shape."""
    *lead, rows, columns = with_rank(x.shape, len(scores))
    if scores == shape or math.prod(lead) == 1:
        return s.b.reshape(x, with_rank(x.shape, 4)[-4:])
    if scores[-3] == shape[1] and math.prod(lead[:-1]) == 1:
        return s.b.reshape(x, (1, lead[-1], rows, columns))
    heads = lead[-1] if scores[-3] == shape[1] else scores[-3]
    spread = s.b.broadcast_to(x, (*scores[:-3], heads, rows, columns))
    return s.b.reshape(spread, (shape[0], spread.type.size // (shape[0] * rows * columns), rows, columns))


def _unscaled(x: Value) -> tuple[Value, float]:
    """A factor that the operator applies costs nothing."""
    ways = [(y, number(z)) for y, z in either_way(x, "mul")]
    if x.op == "div" and (divisor := number(x.args[1])):
        ways = [(x.args[0], 1 / divisor)]
    return next(((y, n) for y, n in ways if n and 0 < n < math.inf and y.shape == x.shape), (x, 1.0))


def _swapped(s: Search, x: Value) -> Value:
    rank = len(x.shape)
    axes = (*range(rank - 2), rank - 1, rank - 2)
    if x.op == "transpose" and x.attrs["axes"] == axes:
        return x.args[0]
    if x.op in ("reshape", "broadcast_to") and x.args[0].shape[-2:] == x.shape[-2:]:
        return s.b.emit(x.op, _swapped(s, x.args[0]), shape=tuple(x.shape[axis] for axis in axes))
    return s.b.emit("transpose", x, axes=axes)


def _as_heads(s: Search, x: Value, batch: int, heads: int) -> Value:
    return s.b.reshape(x, (batch, heads, x.type.size // (batch * heads * x.shape[-1]), x.shape[-1]))


def _infinite_rows(s: Search, terms: list[Value], bias: Value | None) -> Value | None:
    if bias and may_hide(bias):
        parts = parts_of(s, bias)
        if any(map(may_hide, parts.rest)) or (sum(parts.fills) < -3.41e38 and max(parts.fills) > -math.inf):
            terms = [*terms, s.b.emit("greater", bias, -math.inf)]
        elif -math.inf in parts.fills:
            terms = [*terms, *parts.terms]
    return blind_rows(s, terms)
