"""Values that sum up all rows of a batch in a way that still lets a check be made on any part of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...recorder import known_values
from ...tensor import Tensor

# "any" and "all" are never negative, and are above zero if a value of each row's own is in any, or in all.
# "max" and "min" are the extremes of such values.
_OPPOSITE = {"any": "all", "all": "any"}
_ABOVE_A_BOUND = {"max": "any", "min": "all"}
_BELOW_A_BOUND = {"max": "all", "min": "any"}
_OR_EQUAL = (["greater", "equal"], ["less", "equal"])


def _is_zero(x: Tensor) -> bool:
    values = known_values(x)
    return values is not None and not values.any()


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a._op == b._op == "full" and a._attrs == b._attrs)


def verdict_of(
    node: Tensor, args: Sequence[Tensor], rows: Mapping[Tensor, Any], verdicts: Mapping[Tensor, str]
) -> str | None:
    """Of a node that mixes rows. `rows` has those that do not, with None for one that all rows share."""
    op, kinds = node._op, [verdicts.get(arg) for arg in args]
    if op in ("max", "min", "sum") and rows.get(args[0]):
        if args[0]._op == "cast" and args[0]._args[0].dtype == "bool":
            return "all" if op == "min" else "any"
        return None if op == "sum" else op
    if op == "or" and [x._op for x in args] in _OR_EQUAL and all(map(_is_same, args[0]._args, args[1]._args)):
        return kinds[0]
    own = {kind for arg, kind in zip(args, kinds, strict=True) if rows.get(arg, True) is not None}
    kind = own.pop() if len(own) == 1 else None
    if kind is None or op in ("reshape", "alias", "stop_gradient"):
        return kind
    if op == "cast":
        return kind if args[0].dtype == "bool" else None
    if op == "not" or (op == "equal" and _is_zero(args[1])):
        return _OPPOSITE.get(kind)
    if op in ("and", "or"):
        return kind if None in kinds or (op, kind) in (("and", "all"), ("or", "any")) else None
    if op in ("greater", "less") and None in kinds:
        is_above = (op == "greater") == (kinds[1] is None)
        if is_above and kind in _OPPOSITE and _is_zero(args[kinds.index(None)]):
            return kind
        return (_ABOVE_A_BOUND if is_above else _BELOW_A_BOUND).get(kind)
    return kind if (op, kind) in (("max", "max"), ("max", "any"), ("min", "min"), ("min", "all")) else None
