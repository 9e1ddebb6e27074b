"""Applying the gradient rules that users write.

Lowering leaves each as a result of its own, computed from `incoming` markers. Applying it computes it again
from the gradients that have arrived. Under loss scaling, what is linear in them stays scaled, so that halves
do not vanish. Anything else, such as a clip, sees their true size.
"""

import math
from collections.abc import Sequence

from ...ir.dtypes import is_float
from ...ir.ops import Kind
from ...ir.program import Program, Value
from ...ir.support.errors import GradientError
from ...ir.support.origins import describe
from ..precision.backward import BackwardCopier

_ADDING = ("add", "sub", "neg", "sum", "cumsum", "cast", "where")
# The number of a joint that lay inside a rule. Its own rule still reads that rule's markers.
_RULELESS = -1


def is_linear(value: Value, varying: Sequence[bool]) -> bool:
    """In the operands that are `varying`, all together."""
    if not is_float(value.dtype):
        return False
    if value.op == "mul" or value.kind is Kind.CONTRACTION:
        return sum(varying) == 1
    if value.op == "div":
        return not varying[1]
    if value.op in ("attention_dq", "attention_dkv"):
        return not any(varying[:3])
    others = (x for x, varies in zip(value.args, varying, strict=True) if not varies and is_float(x.dtype))
    adds = value.op in _ADDING or value.kind in (Kind.MOVEMENT, Kind.MARKER)
    return (
        adds and not value.attrs.get("fill") and all(x.op == "full" and not x.attrs["value"] for x in others)
    )


class RuleCopier(BackwardCopier):
    """The markers' own rules, in the operator table, call it."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._rules = {x.attrs["number"]: x for x in program.values if x.op == "rule"}
        self.start_sweep()

    def start_sweep(self) -> None:
        self.loss_scale: Value | None = None
        # By the number of a joint and the place of its output.
        self.arrived: dict[tuple[int, int], Value] = {}

    def by_rule(self, number: int, count: int) -> list[Value | None]:
        """The gradients of a joint's `count` inputs."""
        origin = self.origin
        if self._rules.get(number) not in self.copies:
            raise GradientError(
                "a custom gradient cannot be applied from inside a backward function, nor before its own is "
                f"declared\n  {describe(origin)}"
            )
        rule = self.copies[self._rules[number]]
        application = _Application(self, number)
        given = dict(zip(rule.attrs["places"], application.of(rule.args[1:]), strict=True))
        self.origin = origin
        return [given.get(place) for place in range(count)]


class _Application:
    def __init__(self, b: RuleCopier, number: int) -> None:
        self._b, self._number = b, number
        self._again: dict[Value, Value] = {}
        # Those that depend on the incoming gradients, and those of them whose copies are scaled.
        self._varying: set[Value] = set()
        self._scaled: set[Value] = set()
        self._unscaled = False

    def of(self, roots: Sequence[Value]) -> list[Value]:
        b = self._b
        for value in self._inside(roots):
            b.origin = value.origin
            self._again[value] = self._copy(value)
        results = [self._with_scale(x) for x in roots]
        return list(map(self._unless_overflowed, results)) if self._unscaled else results

    def _is_marker(self, value: Value) -> bool:
        return value.op == "saved" or (value.op == "incoming" and value.attrs["number"] == self._number)

    def _inside(self, roots: Sequence[Value]) -> list[Value]:
        found: set[Value] = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value not in found and value.args:
                found.add(value)
                pending += () if self._is_marker(value) else value.args
        return [value for value in self._b.values if value in found]

    def _copy(self, value: Value) -> Value:
        b = self._b
        if value.op == "saved":
            return value.args[0]
        if self._is_marker(value):
            self._varying.add(value)
            self._scaled.add(value)
            return b.arrived.get((self._number, value.attrs["place"])) or b.full(0.0, value.shape)
        varying = [x in self._varying for x in value.args]
        if any(varying):
            self._varying.add(value)
        if any(varying) and is_linear(value, varying):
            self._scaled.add(value)
            args = [
                self._with_scale(x) if varies and is_float(x.dtype) else self._without_scale(x)
                for x, varies in zip(value.args, varying, strict=True)
            ]
        else:
            args = list(map(self._without_scale, value.args))
        is_new_joint = value.op == "joint" and tuple(args) != value.args
        attrs = value.attrs | {"number": _RULELESS} if is_new_joint else value.attrs
        return b.emit(value.op, *args, **attrs)

    def _with_scale(self, value: Value) -> Value:
        x, scale = self._again.get(value, value), self._b.loss_scale
        return x if value in self._scaled or not scale else self._b.cast(x, "float32") * scale

    def _without_scale(self, value: Value) -> Value:
        x, scale = self._again.get(value, value), self._b.loss_scale
        if value not in self._scaled or not scale:
            return x
        self._unscaled = True
        return self._b.cast(x, "float32") * (1 / scale)

    def _unless_overflowed(self, result: Value) -> Value:
        """A clip would hide an overflow from the update, which must skip that step."""
        b = self._b
        for (number, _), gradient in b.arrived.items():
            if number == self._number:
                peak = b.emit("abs", gradient)
                if peak.type.size > 1:
                    peak = b.emit("max", peak, axes=tuple(range(len(peak.shape))))
                result = b.emit("where", b.emit("less", b.reshape(peak, ()), math.inf), result, math.inf)
        return result
