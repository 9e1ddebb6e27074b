"""Proving that whatever looks along the text gives no weight to later positions."""

import functools
import math

import numpy as np

from ...ir.ops import OPS, Kind
from .causality import Causality, Use
from .model import VIEWS, refusal
from .tables import Tables

# A score this low has no weight beside any that a model computes.
HIDES = -1e9
_PASSING = (*VIEWS, "surrogate", "required", "asserted")


class Masking:
    def __init__(self, causality: Causality, tables: Tables) -> None:
        self._causality, self._model, self._tables = causality, causality.model, tables
        self._ahead = functools.cache(self._found_ahead)

    def check(self) -> None:
        for use in self._causality.looks_back():
            if not self._is_causal(use):
                raise refusal(use.node, "may mix positions: it is not causal, since nothing hides later ones")

    def _is_causal(self, use: Use) -> bool:
        node, args = use.node, self._causality.operands(use)
        if node._op == "attention":
            return node._attrs["causal"] or any(
                self._ahead(x) == 0 if x.node.dtype == "bool" else _hides(self._ahead(x)) for x in args[3:]
            )
        terms = [self._ahead(x) for x in args if len(x.spans) == 2]
        return any(map(_hides, terms)) if node._op == "max" else 0 in terms

    def window(self, extra: Use) -> int | None:
        """For a mask or bias that only hides the keys so far behind or more. It is 0 if that is none."""
        while extra.node._op in VIEWS:
            (extra,) = self._causality.operands(extra)
        if not self._model.is_table(extra.node):
            return None
        pairs = len(extra.spans) == 2
        table = self._tables.pairs(extra).by_distance if pairs else self._tables.whole(extra.node)
        if table is None or table.size != (self._tables.length if pairs else 1):
            return None
        seen, hidden = (table, ~table) if table.dtype == bool else (table == 0, table <= HIDES)
        count = int(seen.sum())
        is_band = count and seen.flat[:count].all() and hidden.flat[count:].all()
        return count % table.size if is_band else None

    def _found_ahead(self, use: Use) -> float | None:
        """The one number that it holds for keys after the query. A sum that hides them counts as -inf."""
        node, model = use.node, self._model
        if model.is_table(node) and len(use.spans) == 2:
            return self._tables.pairs(use).ahead
        if node in model.known and (model.is_table(node) or node not in model.timed):
            values = self._tables.whole(node)
            return float(values.item()) if values.size == 1 else None
        is_pointwise = node._op in OPS and OPS[node._op].kind is Kind.POINTWISE and len(use.spans) == 2
        if not (is_pointwise or (node._op in _PASSING and not self._causality.is_cached(use))):
            return None
        uses = self._causality.operands(use)
        if node._op in _PASSING:
            return self._ahead(uses[0])
        args = [self._ahead(x) for x in uses]
        if None not in args:
            given = (
                np.array(x, "float64" if "float" in y.node.dtype else y.node.dtype)
                for x, y in zip(args, uses, strict=True)
            )
            with np.errstate(all="ignore"):
                return float(OPS[node._op].reference(*given, **node._attrs))
        return _partly_known(node._op, args)


def _hides(value: float | None) -> bool:
    return value is not None and value <= HIDES


def _partly_known(op: str, args: list[float | None]) -> float | None:
    match op:
        case "where" if args[0] is not None:
            return args[1] if args[0] else args[2]
        case "where" if _hides(args[1]) and _hides(args[2]):
            return -math.inf
        case "where":
            return args[1] if args[1] == args[2] else None
        case "add" | "minimum" if any(map(_hides, args)):
            return -math.inf
        case "sub" if _hides(args[0]):
            return -math.inf
        case "mul" | "and" if 0 in args:
            return 0
        case "div" if args[0] == 0:
            return 0
        case "or" if 1 in args:
            return 1
    return None
