"""Reads attention that is written as two products and a softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.ops import Kind
from ...ir.program import Value
from .search import either_way, number, unreshaped
from .true_places import is_bounds_mask, unmasked

_MOST_STEPS = 12


class Step(NamedTuple):
    """What is done to the scores, giving `result`.

    scale   times `number`
    tanh
    bias    plus `operand` times `number`
    keep    `number` wherever `operand` is false
    drop    `number` wherever `operand` is true
    """

    kind: str
    result: Value
    number: float = 1.0
    operand: Value | None = None


@dataclass
class SpeltOut:
    """`bits` are dropout's random numbers. With `zeros`, a row whose scores are all -inf gives zeros.

    In a plan for bounds, `masks` are those on the scores and weights, along all their varying axes.
    """

    weights: Value
    product: Value | None = None
    steps: list[Step] = field(default_factory=list)
    dropout: float = 0.0
    bits: Value | None = None
    zeros: bool = False
    masks: list[Value] = field(default_factory=list)


def read_weights(x: Value) -> SpeltOut | None:
    """None unless `x` is a softmax over its last axis. There is no `product` if the scores are not one."""
    masks: list[Value] = []
    weights, dropout, bits = _before_dropout(_same_rows(x, masks))
    weights = _same_rows(weights, masks)
    blind = weights.args[0] if weights.op == "where" and number(weights.args[1]) == 0 else None
    scores = _softmax_of(unmasked(weights.args[2], masks) if blind else weights, masks)
    if scores and blind:
        scores = _guarded(unmasked(scores, masks), blind)
    if scores is None or scores.shape[-1] != x.shape[-1]:
        return None
    product, steps, more = _from_product(scores, _MOST_STEPS) or (None, [], [])
    return SpeltOut(weights, product, steps, dropout, bits, blind is not None, masks + more)


def hidden_weights(mixed: Value) -> tuple[Value, str] | None:
    """A softmax of one product that reaches another in a way that `read_weights` does not know, and how."""
    for side, operand in enumerate(mixed.args):
        path = _way_back(operand, lambda x: x.op == "div" and x.args[0].op == "exp")
        if not path or unreshaped(total := _unspread(path[-1].args[1], [])).op != "sum":
            continue
        *between, weights = path
        if not _way_back(weights.args[0], lambda x: x.op == "matmul" and len(x.shape) > 2):
            continue
        if total.shape[-1] > 1:
            return weights, "it is not over the last axis"
        if side or any(x.op == "transpose" for x in between):
            return weights, "its weights are transposed, or on the right of the second product"
        steps = dict.fromkeys(x.op for x in reversed(between) if x.op != "reshape" and not is_bounds_mask(x))
        return weights, f"its weights go through {', '.join(steps)}" if steps else "it is not a plain softmax"
    return None


def _way_back(x: Value, is_end: Callable[[Value], bool]) -> list[Value]:
    """From `x` to the nearest such value that it comes from element by element, or nothing."""
    paths = {x: [x]}
    for _ in range(_MOST_STEPS):
        if found := next((path for value, path in paths.items() if is_end(value)), None):
            return found
        paths = {
            arg: [*path, arg]
            for value, path in paths.items()
            if value.kind in (Kind.POINTWISE, Kind.MOVEMENT, Kind.MARKER)
            for arg in value.args
            if arg.dtype == "float32" and 2 * arg.type.size > x.type.size
        }
    return []


def _same_rows(x: Value, masks: list[Value]) -> Value:
    while (x := unmasked(x, masks)).op == "reshape" and x.args[0].shape[-1:] == x.shape[-1:]:
        x = x.args[0]
    return x


def _unspread(x: Value, masks: list[Value]) -> Value:
    """An operand that a plan for bounds broadcasts, in order to mask its gradient."""
    inner = unmasked(x, masks)
    return inner.args[0] if inner is not x and inner.op == "broadcast_to" else inner


def _before_dropout(x: Value) -> tuple[Value, float, Value | None]:
    if x.op == "where" and x.args[0].op == "greater" and x.args[1].op == "mul" and number(x.args[2]) == 0:
        (bits, threshold), (weights, factor) = x.args[0].args, x.args[1].args
        # It draws by position, which is a sum where sizes are known only at run time.
        each_draws = bits.op == "random_bits" and unreshaped(bits.args[3]).op in ("iota", "add")
        if each_draws and bits.args[3].shape == weights.shape == x.shape:
            dropout = ((number(threshold) or 0) + 1) / 2**31
            if math.isclose((number(factor) or 0) * (1 - dropout), 1, rel_tol=1e-6):
                return weights, dropout, bits
    return x, 0.0, None


def _along_rows(x: Value, op: str) -> Value | None:
    """The operand, if `x` is that reduction of its last axis."""
    inner = unreshaped(x)
    fits = inner.op == op and inner.shape == x.shape and inner.attrs["axes"] == (len(x.shape) - 1,)
    return unmasked(inner.args[0]) if fits else None


def _softmax_of(x: Value, masks: list[Value]) -> Value | None:
    if x.op != "div" or x.args[0].op != "exp":
        return None
    if _along_rows(_unspread(x.args[1], masks), "sum") is not x.args[0]:
        return None
    shifted = unmasked(x.args[0].args[0], masks)
    if shifted.op != "sub":
        return None
    scores, peak = shifted.args
    if scores.op == "surrogate" and scores.args[0].op == "minimum":
        scores = scores.args[1] if scores.args[0].args == (scores.args[1], peak) else scores
    peak = peak.args[0] if peak.op == "stop_gradient" else peak
    return scores if _along_rows(peak, "max") is unmasked(scores) else None


def _guarded(x: Value, blind: Value) -> Value | None:
    """The scores, if `blind` says which of their rows are all -inf, and `x` has zeros in those."""
    if x.op != "where" or x.args[0] is not blind or number(x.args[1]) != 0:
        return None
    if blind.op != "not" or blind.args[0].op != "equal" or number(blind.args[0].args[1]) != 0:
        return None
    each = _along_rows(blind.args[0].args[0], "min")
    test = each.args[0] if each and each.op == "cast" else blind
    fits = test.op == "equal" and test.args[0] is x.args[2] and number(test.args[1]) == -math.inf
    return x.args[2] if fits else None


def _from_product(x: Value, most: int) -> tuple[Value, list[Step], list[Value]] | None:
    masks: list[Value] = []
    x = _same_rows(x, masks)
    if x.op == "matmul":
        return x, [], masks
    for before, step in _last_steps(x) if most else ():
        if before.shape == x.shape and (found := _from_product(before, most - 1)):
            return found[0], [*found[1], step], [*found[2], *masks]
    return None


def _last_steps(x: Value) -> list[tuple[Value, Step]]:
    """Each way to read `x` as a step from earlier scores."""
    if x.op == "tanh":
        return [(x.args[0], Step("tanh", x))]
    if x.op == "sub":
        return [(x.args[0], Step("bias", x, -1.0, x.args[1]))]
    if x.op == "div" and (divisor := number(x.args[1])):
        return [(x.args[0], Step("scale", x, 1 / divisor))]
    if x.op == "where":
        ways = ("keep", x.args[1], x.args[2]), ("drop", x.args[2], x.args[1])
        return [(y, Step(kind, x, fill, x.args[0])) for kind, y, z in ways if (fill := number(z)) is not None]
    scales = [(y, Step("scale", x, factor)) for y, z in either_way(x, "mul") if (factor := number(z))]
    return scales + [(y, Step("bias", x, 1.0, z)) for y, z in either_way(x, "add")]
