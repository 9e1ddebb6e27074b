"""Faults of single integers: a divisor of zero, a cast of a NaN, a number too long for what reads it.

Such an element carries a fault code through the integer arithmetic that follows it. The code counts only
once the element is put to use, since models compute branches that `where` then discards.
"""

from collections.abc import Callable, Sequence

from ...ir.ops import OPS, Kind
from ...ir.program import Builder, Value
from ..analysis.ranges import SAME_VALUE
from ..tensor import Tensor

# Lowers a node as Graph's own operator, on these operands.
Plain = Callable[[list[Value]], Value]
# Takes a node, and fault codes for its elements.
Report = Callable[[Tensor, Value], None]

_REARRANGES = ("reshape", "transpose", "broadcast_to", "slice")


class PendingFaults:
    def __init__(self, b: Builder, report: Report) -> None:
        self._b, self._report = b, report
        # For each element a fault code or zero, in a shape that broadcasts to the node's.
        self._carried: dict[Tensor, Value] = {}

    def add(self, node: Tensor, faulty: Value, code: int) -> None:
        self._carry(node, self._b.emit("where", faulty, self._b.full(code, dtype="int32"), 0))

    def inherit(self, node: Tensor, operands: Sequence[Tensor], args: Sequence[Value], plain: Plain) -> None:
        for codes in self._inherited(node, operands, args, plain):
            self._carry(node, codes)

    def use(self, nodes: Sequence[Tensor]) -> None:
        for node in nodes:
            if node in self._carried:
                self._report(node, self._carried.pop(node))

    def _carry(self, node: Tensor, codes: Value) -> None:
        earlier = self._carried.get(node)
        self._carried[node] = codes if earlier in (None, codes) else self._b.emit("maximum", codes, earlier)

    def _inherited(
        self, node: Tensor, operands: Sequence[Tensor], args: Sequence[Value], plain: Plain
    ) -> list[Value]:
        b, op, carried = self._b, node._op, self._carried
        codes = [carried[each] for each in operands if each in carried]
        if not codes or op in (*SAME_VALUE, "wrapped", "divided"):
            return codes
        if op in _REARRANGES:
            return [plain([b.broadcast_to(codes[0], args[0].shape)])]
        if op not in OPS or OPS[op].kind is not Kind.POINTWISE or node.dtype == "float32":
            self.use(operands)
            return []
        if op != "where":
            return codes
        condition, first, second = (carried.get(each) or b.full(0, dtype="int32") for each in operands)
        return [b.emit("where", args[0], first, second), *[condition] * (operands[0] in carried)]
