"""Finding, on the device, the integers that outgrow 32 bits, and the divisors that are zero.

An element that overflows carries a fault code through the integer arithmetic that follows it. The code counts
only once the element is put to use, since models compute branches that `where` then discards.
No test relies on a result that has wrapped, which a compiler may assume never happens.
"""

from collections.abc import Callable, Sequence

from ...ir.ops import OPS, Kind
from ...ir.program import Builder, Value
from ..analysis.ranges import INT32, Range, Ranges
from ..arguments import INT_MAX, INT_MIN
from ..tensor import Tensor

_REARRANGES = ("reshape", "transpose", "broadcast_to", "slice")
_SAME_VALUE = ("alias", "by_mode", "required", "stop_gradient", "surrogate")


def _outside(b: Builder, x: Value, low: Value | float, high: Value | float) -> Value:
    return b.emit("or", b.emit("less", x, low), b.emit("greater", x, high))


def _add(b: Builder, result: Value, x: Value, y: Value) -> Value:
    return _outside(b, x, INT_MIN - b.emit("minimum", y, 0), INT_MAX - b.emit("maximum", y, 0))


def _sub(b: Builder, result: Value, x: Value, y: Value) -> Value:
    return _outside(b, x, INT_MIN + b.emit("maximum", y, 0), INT_MAX + b.emit("minimum", y, 0))


def _mul(b: Builder, result: Value, x: Value, y: Value) -> Value:
    """Compares one factor with the limit divided by the other. A negative product may go one further."""
    small, large = sorted((x, y), key=lambda each: each.type.size)
    divisor, size = (b.emit("abs", b.emit("maximum", each, -INT_MAX)) for each in (small, large))
    divisor = b.emit("maximum", divisor, 1)
    room, signs = INT_MAX - divisor, [b.emit("cast", b.emit("less", v, 0), dtype="int32") for v in (x, y)]
    limit = b.emit(
        "where", b.emit("equal", *signs), *(b.emit("quotient", each, divisor) for each in (room, room + 1))
    )
    lowest, minus_one = b.emit("minimum", x, y), b.emit("maximum", x, y)
    negates_lowest = b.emit("and", b.emit("equal", lowest, INT_MIN), b.emit("equal", minus_one, -1))
    return b.emit("or", b.emit("greater", size - 1, limit), negates_lowest)


def _sum(b: Builder, result: Value, x: Value) -> Value:
    """A sum of floats decides. Where that is too close to call, it shows whether the result is 2^32 off."""
    rough = b.emit(result.op, b.emit("cast", x, dtype="float32"), **result.attrs)
    error = rough - b.emit("cast", result, dtype="float32")
    far = b.emit("greater", b.emit("abs", rough), 2.0**31 * 1.001)
    return b.emit("or", far, b.emit("greater", b.emit("abs", error), 2.0**31))


def _cast(b: Builder, result: Value, x: Value) -> Value:
    """NaN fails both comparisons. The lower bound is the float just below the lowest integer."""
    return b.emit("not", b.emit("and", b.emit("greater", x, INT_MIN - 256.0), b.emit("less", x, 2.0**31)))


_TESTS: dict[str, Callable[..., Value]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "sum": _sum,
    "cumsum": _sum,
    "cast": _cast,
    **dict.fromkeys(("neg", "abs"), lambda b, result, x: b.emit("equal", x, INT_MIN)),
}


class Overflows:
    """Follows a lowering node by node. `codes` has the fault code of each node that must fit."""

    def __init__(self, b: Builder, codes: dict[Tensor, int], report: Callable[[Value], None]) -> None:
        self._b, self._codes, self._report = b, codes, report
        self._ranges = Ranges(b.values)
        # For each element a fault code or zero, in a shape that broadcasts to the node's.
        self._carried: dict[Tensor, Value] = {}

    def follow(self, node: Tensor, operands: Sequence[Tensor], args: Sequence[Value], result: Value) -> None:
        if not self._codes:
            return
        b, codes = self._b, self._inherited(node, operands, args, result)
        if node in self._codes and node._op == "alias":
            if self._ranges.of(result).holds(0):
                codes.append(b.emit("where", b.emit("equal", result, 0), self._code(node), 0))
        elif node in self._codes and not self._ranges.exact(result).within(INT32):
            codes.append(b.emit("where", _TESTS[result.op](b, result, *args), self._code(node), 0))
        while len(codes) > 1:
            codes.append(b.emit("maximum", codes.pop(), codes.pop()))
        if codes:
            self._carried[node] = codes[0]

    def checked(self, ids: Value, low: int, high: int, ignore: int | None) -> None:
        """The run fails anyway unless the ids are within these bounds."""
        if self._codes:
            allowed = (low, high - 1) if ignore is None else (low, high - 1, ignore)
            self._ranges.narrow(ids, Range(min(allowed), max(allowed)))

    def use(self, nodes: Sequence[Tensor]) -> None:
        for node in nodes:
            if node in self._carried:
                self._report(self._carried.pop(node))

    def _code(self, node: Tensor) -> Value:
        return self._b.full(self._codes[node], dtype="int32")

    def _inherited(
        self, node: Tensor, operands: Sequence[Tensor], args: Sequence[Value], result: Value
    ) -> list[Value]:
        b, op, carried = self._b, node._op, self._carried
        codes = [carried[each] for each in operands if each in carried]
        if not codes or op in _SAME_VALUE:
            return codes
        if op in _REARRANGES:
            whole = b.broadcast_to(codes[0], args[0].shape)
            return [whole if result is args[0] else b.emit(op, whole, **result.attrs)]
        if op not in OPS or OPS[op].kind is not Kind.POINTWISE or node.dtype == "float32":
            self.use(operands)
            return []
        if op != "where":
            return codes
        condition, first, second = (carried.get(each) or b.full(0, dtype="int32") for each in operands)
        return [b.emit("where", args[0], first, second), *[condition] * (operands[0] in carried)]
