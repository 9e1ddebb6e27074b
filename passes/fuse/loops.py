"""A loop is a kernel of its own, so fusion sees its operands as results and its results as leaves."""

from collections.abc import Hashable

from ...ir.copier import Copier
from ...ir.kernel import Kernel, Node
from ...ir.ops import Kind
from ...ir.ops.base import RESULT, for_result
from ...ir.ops.loops import OPS
from ...ir.program import IRModule, Program, Value, read
from ...ir.state import slots

_ENTERING, _LEFT = "entering:", "left:"


class LoopCut:
    """`program` has no loops. A leaf that stands for a result has a later `turn` than the loop's operands."""

    def __init__(self, whole: Program) -> None:
        self.program = whole
        self._left: dict[str, Value] = {}
        self._entering: dict[Value, str] = {}
        calls = {value.call for value in whole.values if value.op == "scan"}
        if not calls:
            return
        copies: dict[Value, Value] = {}
        turns: dict[Value, int] = {}
        for value in whole.values:
            op, args, attrs = value.op, [copies[arg] for arg in value.args], value.attrs
            # There is room for all the loops between one exchange among ranks and the next.
            given = attrs.get("turn") or attrs.get("slot", "").startswith(slots.INCOMING)
            turns[value] = max([given * (len(calls) + 1), *(turns[arg] for arg in value.args)])
            if op == "scan":
                self._note_operands(value)
                self._left[slot := f"{_LEFT}{len(self._left)}"] = value
                turns[value] += 1
                op, args, attrs = "slot", [], {"slot": slot}
            if op == "slot" and turns[value]:
                attrs = attrs | {"turn": turns[value]}
            copies[value] = Value(None, op, args, attrs, value.type, value.origin)
        results = whole.results | {slot: value for value, slot in self._entering.items()}
        self.program = Program(list(copies.values()), {slot: copies[x] for slot, x in results.items()})
        self._results = list(whole.results)

    def _note_operands(self, result: Value) -> None:
        """Trips are bound to rows of a sequence, which only scratch memory allows."""
        first = result.attrs["carries"]
        for n, x in enumerate(result.args):
            is_sequence = first <= n < first + result.attrs["sequences"]
            if x.op != "scan" and (is_sequence or x.kind is not Kind.LEAF):
                self._entering.setdefault(x, f"{_ENTERING}{len(self._entering)}")

    def mend(self, ir_module: IRModule) -> IRModule:
        """Puts the loops back, between the kernels that `program` has become."""
        if not self._left:
            return ir_module
        b, made = Copier(read(ir_module)), dict[Hashable, list[Value]]()

        def loop_operand(x: Value) -> Value:
            if x in self._entering:
                return b.copies[b.program.results[self._entering[x]]]
            return loop_result(x) if x.op == "scan" else b.copy(x, {})

        def loop_result(x: Value) -> Value:
            if x.call not in made:
                operands = [loop_operand(arg) for arg in x.args]
                made[x.call] = b.call(_kernel(x), operands, [x.origin] if x.origin else [])
            return made[x.call][x.attrs.get(RESULT, 0)]

        def operand(x: Value) -> Value:
            slot = x.attrs.get("slot")
            return loop_result(self._left[slot]) if slot in self._left else b.copies[x]

        results = b.run(
            lambda x: b.call_again(x, x.attrs["kernel"], map(operand, x.args)) if x.op == "fused" else None
        )
        return b.finish({slot: results[slot] for slot in self._results})


def _kernel(result: Value) -> Kernel:
    (op,), types = OPS, [x.type for x in result.args]
    nodes, args = [Node("slot", (), (), type) for type in types], tuple(range(len(types)))
    for attrs in (for_result(result.attrs, n) for n in range(op.result_count(result.attrs))):
        nodes.append(Node(op.name, args, tuple(sorted(attrs.items())), op.infer(*types, **attrs)))
    return Kernel(tuple(nodes), len(args), tuple(range(len(args), len(nodes))))
