"""Describes a program to the rules in terms.egg."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...ir.ops import Kind
from ...ir.program import Program, Value
from ...ir.state import slots
from ...ir.types import Origin, Shape, TensorType
from .folding import fold

Operator = tuple[str, tuple[tuple[str, Any], ...]]


class Loaded:
    """The rows that define each term, and what their numbers stand for.

    terms      the number of each value of the program
    origins    by number
    leaves     the values that the rules take as given, by number
    operators  those that the rules do not look into
    """

    def __init__(self, program: Program) -> None:
        self.facts: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self.terms: dict[Value, int] = {}
        self.origins: list[Origin | None] = []
        self.leaves: dict[int, Value] = {}
        self.operators: dict[Operator, int] = {}
        self._lists: dict[tuple[int, ...], int] = {(): 0}
        self._origin: Origin | None = None
        known: dict[Value, Value] = {}
        self.folded = 0
        for value in program.values:
            self._origin = value.origin
            folded = fold(value.op, [known.get(arg, arg) for arg in value.args], value.attrs, value.type)
            if folded:
                known[value] = Value(None, folded[0], (), folded[1], value.type, value.origin)
                self.folded += 1
            self.terms[value] = self._load(known.get(value, value))

    def _list(self, entries: Sequence[int]) -> int:
        """Lists start at the last axis."""
        key = tuple(entries)
        if key not in self._lists:
            rest = self._list(key[:-1])
            self._lists[key] = len(self._lists)
            self.facts["cons-row"].append((self._lists[key], key[-1], rest))
        return self._lists[key]

    def _term(self, constructor: str, type: TensorType | None, *columns: Any) -> int:
        number = len(self.origins)
        self.origins.append(self._origin)
        self.facts[f"{constructor}-row"].append((number, *columns))
        if type is not None:
            self.facts["shape-row"].append((number, self._list(type.shape)))
            if type.dtype == "float32":
                self.facts["float-row"].append((number,))
        return number

    def _leaf(self, value: Value) -> int:
        number = self._term("leaf", value.type)
        self.leaves[number] = value
        # A product of the forward pass must not be merged with one that waits for a gradient.
        if not value.attrs.get("slot", "").startswith(slots.INCOMING):
            self.facts["weight-row"].append((number,))
        return number

    def _load(self, value: Value) -> int:
        op, attrs, type = value.op, value.attrs, value.type
        args, last = [self.terms[arg] for arg in value.args], len(value.shape) - 1
        if op == "full":
            return self._literal(value)
        if not args:
            return self._leaf(value)
        if op == "cast":
            return self._term("unary", type, f"cast {attrs['dtype']}", *args)
        if op == "matmul":
            self.facts["dtype-row"] += [(arg, value.args[0].dtype) for arg in args]
        # A matmul in full precision must not be merged with others, so the rules do not see it as one.
        if op in ("where", "matmul") and not attrs:
            return self._term(op, type, *args)
        if value.kind is Kind.POINTWISE and not attrs and len(args) <= 2 and op != "barrier":
            return self._term("unary" if len(args) == 1 else "binary", type, op, *args)
        if op in ("reshape", "broadcast_to"):
            return self._term(op.removesuffix("_to"), type, *args, self._list(type.shape))
        if op == "transpose":
            return self._term(op, type, *args, self._list([last - axis for axis in attrs["axes"]]))
        if value.kind is Kind.REDUCE:
            mask = [int(axis in attrs["axes"]) for axis in range(last + 1)]
            return self._term("reduce", type, op, *args, self._list(mask))
        if op == "concat":
            return self._concat(args, last - attrs["axis"])
        if op == "slice" or (op == "place" and repr(attrs["fill"]) in ("0", "0.0")):
            axis = _only_axis(value.args[0].shape, value.shape, attrs["steps"])
            if axis is not None:
                return self._term(op, type, *args, last - axis, attrs["starts"][axis], value.shape[axis])
        operands = self._term("last", None, args[-1])
        for arg in reversed(args[:-1]):
            operands = self._term("more", None, arg, operands)
        operator = self.operators.setdefault((op, tuple(sorted(attrs.items()))), len(self.operators))
        return self._term("other", type, operator, operands)

    def _literal(self, value: Value) -> int:
        number, scalar = value.attrs["value"], TensorType((), value.dtype)
        # egglog takes -0.0 for 0.0, so only ordinary numbers are shown to it.
        if value.dtype == "float32" and math.isfinite(number) and repr(number) != "-0.0":
            term = self._term("real", scalar, float(number))
        elif value.dtype == "int32":
            term = self._term("whole", scalar, number)
        else:
            term = self._leaf(Value(None, "full", (), {**value.attrs, "shape": ()}, scalar))
        return self._term("broadcast", value.type, term, self._list(value.shape)) if value.shape else term

    def _concat(self, parts: list[int], axis: int) -> int:
        """A balanced tree, so that a slice finds its part in few steps."""
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            parts = [self._term("concat", None, *pair, axis) for pair in pairs] + parts[len(parts) // 2 * 2 :]
        return parts[0]


def _only_axis(before: Shape, after: Shape, steps: Shape) -> int | None:
    """The axis along which a slice or a place takes one run of elements, if it leaves the others alone."""
    changed = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    if len(changed) > 1 or set(steps) != {1}:
        return None
    return changed[0] if changed else 0
