"""The optional operands of attention and of its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple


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
