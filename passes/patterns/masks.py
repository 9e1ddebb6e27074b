"""Takes a mask or a bias apart into terms: bool tensors that must all be true for a key to be seen."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir.ops import Kind
from ...ir.program import Value
from ...ir.state import slots
from ...ir.support.reachable import reachable
from ...ir.types import with_rank
from .search import Search, number, unreshaped
from .true_places import axis_terms, is_bounds_mask, zeroed

# A score this low has no weight beside any that a model computes. -10000 is not low enough to be sure.
HIDES = -1e9
_DEEPEST = 24


class Parts(NamedTuple):
    """A bias as the sum of `rest` where all `terms` hold. Each place that hides keys has one of `fills`."""

    terms: tuple[Value, ...] = ()
    fills: tuple[float, ...] = ()
    rest: tuple[Value, ...] = ()


def _is_view(x: Value) -> bool:
    """Whether what holds for its operand's terms holds for its own, with at most other axes of size 1."""
    if x.op in ("reshape", "slice"):
        in_order = x.op == "reshape" or all(step == 1 for step in x.attrs["steps"])
        return in_order and [n for n in x.shape if n != 1] == [n for n in x.args[0].shape if n != 1]
    return x.op in ("broadcast_to", "edge")


def _through(s: Search, view: Value, inner: Sequence[Value]) -> tuple[Value, ...]:
    def outer(x: Value) -> Value:
        if view.op == "edge":
            return s.b.emit("edge", x, **view.attrs) if x.args else x
        source = view.args[0].shape
        sizes = (n for n, whole in zip(with_rank(x.shape, len(source)), source, strict=True) if whole != 1)
        return s.b.reshape(x, tuple(1 if whole == 1 else next(sizes) for whole in view.shape))

    return tuple(inner if view.op == "broadcast_to" else map(outer, inner))


def terms_of(s: Search, x: Value, holds: bool = True, depth: int = 0) -> tuple[Value, ...]:
    """Those of the bool `x`, or of its opposite."""
    if depth < _DEEPEST:
        inside = functools.partial(terms_of, s, depth=depth + 1)
        if _is_view(x):
            return _through(s, x, inside(x.args[0], holds))
        if x.op == "not":
            return inside(x.args[0], not holds)
        if x.op == ("and" if holds else "or"):
            return inside(x.args[0], holds) + inside(x.args[1], holds)
        if x.op == "equal" and number(x.args[1]) == 0 and x.args[0].shape == x.shape:
            tested = x.args[0]
            if tested.op == "cast" and tested.args[0].dtype == "bool":
                return inside(tested.args[0], not holds)
            if holds and tested.dtype == "float32" and not (parts := parts_of(s, tested, depth + 1)).rest:
                return parts.terms
    return (x if holds else s.b.emit("not", x),)


def parts_of(s: Search, x: Value, depth: int = 0) -> Parts:
    if depth >= _DEEPEST:
        return Parts(rest=(x,))
    inside = functools.partial(parts_of, s, depth=depth + 1)
    if _is_view(x):
        terms, fills, rest = inside(x.args[0])
        return Parts(_through(s, x, terms), fills, _through(s, x, rest))
    if x.op == "add":
        one, other = map(inside, x.args)
        if one.terms or other.terms:
            return Parts(one.terms + other.terms, one.fills + other.fills, one.rest + other.rest)
    if is_bounds_mask(x) and number(x.args[2]) == 0:
        # Beyond the true sizes a term may say anything, but what is added must be finite.
        terms, fills, rest = inside(x.args[1])
        if terms:
            return Parts(terms, fills, tuple(zeroed(s, each, axis_terms(x)) for each in rest))
    if x.op == "where":
        for holds, kept, filled in ((True, x.args[1], x.args[2]), (False, x.args[2], x.args[1])):
            if (fill := number(filled)) is not None and fill <= HIDES:
                terms, fills, rest = inside(kept)
                return Parts(terms_of(s, x.args[0], holds, depth + 1) + terms, (fill, *fills), rest)
    choices = s.known.choices(x)
    if choices is None or not ((choices == 0) | (choices <= HIDES)).all():
        return Parts(rest=(x,))
    fills = tuple(choices[choices != 0].tolist())
    return Parts((s.b.emit("equal", x, 0.0),), fills) if fills else Parts()


def may_hide(bias: Value) -> bool:
    """False for one that is made of modest numbers, integers, products and rows of learned tables."""

    def sources(x: Value) -> Sequence[Value]:
        is_table = (
            x.op == "take" and x.args[0].op == "slot" and x.args[0].attrs["slot"].startswith(slots.PARAMETERS)
        )
        ends = is_table or x.kind is Kind.CONTRACTION
        return () if ends else [arg for arg in x.args if arg.dtype == "float32"]

    def is_suspect(x: Value) -> bool:
        if x.op in ("full", "constant"):
            return not np.abs(x.attrs["value"] if x.op == "full" else x.attrs["data"].array).max() < 1e6
        return x.op in ("slot", "log", "log1p", "div", "pow", "exp") and not _divides_by_number(x)

    return any(map(is_suspect, reachable([bias], sources)))


def _divides_by_number(x: Value) -> bool:
    return x.op == "div" and abs(number(x.args[1]) or 0) > 1e-3


def joined(s: Search, op: str, values: Sequence[Value]) -> Value | None:
    """Of the rank of the scores. The smallest come first, so that as little as possible is large."""
    ordered = sorted(dict.fromkeys(values), key=lambda x: x.type.size) if op == "and" else values
    whole = [s.b.reshape(x, with_rank(x.shape, 4)) for x in ordered]
    return functools.reduce(functools.partial(s.b.emit, op), whole) if whole else None


def blind_rows(s: Search, terms: Sequence[Value]) -> Value | None:
    """Which queries see no key, or None if it is sure that all see one."""
    written = [x for x in terms if unreshaped(x).op != "within"]
    seen = joined(s, "and", written)
    if seen is None:
        return None
    # Of keys whose number is known only at run time, the first is sure to be there.
    sure = None if len(written) == len(terms) else 1
    if (array := s.known(seen)) is not None and array[..., :sure].any(-1).all():
        return None
    varying = joined(s, "and", [x for x in terms if (array := s.known(x)) is None or not array.all()])
    assert varying
    return s.b.emit("equal", s.b.emit("max", s.b.cast(varying, "int32"), axes=(3,)), 0)


def unless_blind(s: Search, terms: Sequence[Value], blind: Value) -> Value:
    """The mask under which a query that would see no key sees them all."""
    varying = joined(s, "and", [x for x in terms if (array := s.known(x)) is None or not array.all()])
    return s.b.emit("or", varying, blind) if varying else s.b.full(1, (1,) * 4, "bool")
