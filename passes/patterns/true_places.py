"""Seeing through the masks that a plan for bounds has, which change nothing within the true sizes.

Their conditions are marked `within`. Each is made of terms that vary along one axis, and hold at its start.
"""

import functools
from collections.abc import Sequence

from ...ir.program import Value
from ...ir.types import with_rank
from .search import Search


def is_bounds_mask(x: Value) -> bool:
    return x.op == "where" and x.args[0].op == "within"


def unmasked(x: Value, seen: list[Value] | None = None) -> Value:
    """The masks that it passes are added to `seen`."""
    while is_bounds_mask(x):
        if seen is not None:
            seen.append(x)
        x = x.args[1]
    return x


def axis_terms(mask: Value) -> list[Value]:
    def split(x: Value) -> list[Value]:
        return [*split(x.args[0]), *split(x.args[1])] if x.op == "and" else [x]

    return split(mask.args[0].args[0])


def within(s: Search, terms: Sequence[Value]) -> Value:
    return s.b.emit("within", functools.reduce(functools.partial(s.b.emit, "and"), terms))


def zeroed(s: Search, x: Value, terms: Sequence[Value]) -> Value:
    """Beyond the true sizes of the axes that it has, and in the rank of the terms."""

    def fits(term: Value) -> bool:
        pairs = zip(term.shape, with_rank(x.shape, len(term.shape)), strict=True)
        return all(size in (1, whole) for size, whole in pairs)

    own = list(filter(fits, terms))
    return s.b.emit("where", within(s, own), x, 0.0) if own else x
