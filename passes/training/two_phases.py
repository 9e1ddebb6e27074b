"""Cuts a fused step in two, for a caller that has the results' gradients only after it has used the results.

Fusion has seen the whole, with no kernel across the arrival of those gradients. So what it chose to store is
what is saved in between, and what it chose to compute again is computed again.
"""

import functools
import hashlib
from collections.abc import Collection

from ...ir.kernel import Kernel, Node
from ...ir.ops import Kind
from ...ir.program import Builder, IRModule, Program, Value, read
from ...ir.state import slots
from ...ir.support.errors import CompileError
from ...ir.support.reachable import reachable
from ...ir.types import TensorType
from .custom_rules import is_linear

_Call = tuple[Value, ...]


def _calls(program: Program) -> dict[Value, _Call]:
    """For each output of a kernel, all the outputs of its call."""
    runs: list[list[Value]] = []
    for value in program.values:
        if value.op == "fused":
            runs += [[]] if value.attrs["output"] == 0 else []
            runs[-1].append(value)
    return {value: tuple(run) for run in runs for value in run}


def _copied(b: Builder, x: Value) -> Value:
    nodes = Node("slot", (), (), x.type), Node("reshape", (0,), (("shape", x.shape),), x.type)
    return b.call(Kernel(nodes, 1, (1,)), [x])[0]


class Phases:
    """`saved` has the slots that the forward phase writes for the backward one alone.

    `read` has all that must last from one to the other. Slots that are `fleeting` need not.
    """

    def __init__(self, fused: IRModule, fleeting: Collection[str] = ()) -> None:
        program = self._program = read(fused)
        calls = self._calls = _calls(program)
        self._gradients = {s: x for s, x in program.results.items() if s.startswith(slots.GRADIENTS)}
        results = self._results = {s: x for s, x in program.results.items() if s not in self._gradients}
        self._early = reachable(results.values(), lambda x: (*x.args, *calls.get(x, ())))
        if any(x.attrs.get("slot", "").startswith(slots.INCOMING) for x in self._early):
            raise CompileError("a result of the forward pass has come to depend on a gradient")
        late = reachable(self._gradients.values(), lambda x: () if x in self._early else x.args)
        homes = {x: slot for slot, x in results.items() if slot.startswith(slots.OUTPUTS)}
        # Where the backward phase finds each value that it does not compute.
        self._homes: dict[Value, str] = {}
        self.saved: dict[str, TensorType] = {}
        changing = {*results, *fleeting}
        for value in filter(late.__contains__, program.values):
            if value in homes:
                self._homes[value] = homes[value]
            elif value.attrs.get("slot") in changing or (value.op == "fused" and value in self._early):
                self._homes[value] = slots.saved(len(self.saved))
                self.saved[self._homes[value]] = value.type
        given = (x.attrs["slot"] for x in late if x.op == "slot" and x not in self._homes)
        self.read = {*self._homes.values(), *(slot for slot in given if not slot.startswith(slots.INCOMING))}

    @functools.cached_property
    def digest(self) -> str:
        """Of what each slot between the phases holds, since two processes may compile one phase each."""
        digests: dict[Value, str] = {}
        for x in self._program.values:
            own = (x.attrs["kernel"].digest, x.attrs["output"]) if x.op == "fused" else (x.op, x.attrs)
            digests[x] = hashlib.sha256(repr((own, [digests[arg] for arg in x.args])).encode()).hexdigest()
        held = [(slot, digests[x]) for x, slot in self._homes.items()]
        return hashlib.sha256(repr((held, sorted(self.read))).encode()).hexdigest()

    def forward(self) -> IRModule:
        """Still fused. What lies in a slot that may change is saved as a copy."""
        b, copies = Builder(), dict[Value, Value]()
        for value in self._program.values:
            if value.op != "fused":
                copies[value] = b.copy(value, copies)
            elif value in self._early and value.attrs["output"] == 0:
                made = b.call(value.attrs["kernel"], [copies[x] for x in value.args], value.attrs["origins"])
                copies.update(zip(self._calls[value], made, strict=True))
        results = {slot: copies[value] for slot, value in self._results.items()}
        # A loop's trips are bound to rows of its operands and results, which only scratch memory allows.
        loops = [x for x in self._early if x.op == "fused" and x.attrs["kernel"].kind is Kind.LOOP]
        taken = {*self._results.values(), *loops, *(arg for x in loops for arg in x.args)}
        for value, slot in self._homes.items():
            if slot in self.saved:
                results[slot] = (
                    _copied(b, copies[value]) if value in taken or value.op == "slot" else copies[value]
                )
        return b.finish(results)

    def backward(self, absent: Collection[str], wanted: Collection[str]) -> IRModule:
        """As operators that are yet to be fused. The incoming gradients that are `absent` cost nothing."""
        b, copies = _WithZeros(), dict[Value, Value]()
        for value in self._program.values:
            if value in self._homes:
                copies[value] = b.slot(self._homes[value], value.type)
            elif value.attrs.get("slot") in absent:
                copies[value] = b.zeros(value.type)
            elif value.op != "fused":
                copies[value] = b.copy(value, copies)
            elif value not in self._early and value.attrs["output"] == 0 and copies.keys() >= set(value.args):
                b.origin = next(iter(value.attrs["origins"]), None)
                made = b.unfused(value.attrs["kernel"], [copies[x] for x in value.args])
                copies.update(zip(self._calls[value], made, strict=True))
        return b.finish({slot: copies[x] for slot, x in self._gradients.items() if slot in wanted})


class _WithZeros(Builder):
    """Leaves out what is linear in an absent gradient, which as zeros could even give NaN."""

    def __init__(self) -> None:
        super().__init__()
        self._zeros: set[Value] = set()

    def zeros(self, type: TensorType) -> Value:
        self._zeros.add(value := self.full(0.0, type.shape, type.dtype))
        return value

    def unfused(self, kernel: Kernel, args: list[Value]) -> list[Value]:
        values = list(args)
        for node in kernel.nodes[kernel.inputs :]:
            values.append(self._operator(node, [values[n] for n in node.args]))
        return [values[n] for n in kernel.outputs]

    def _operator(self, node: Node, args: list[Value]) -> Value:
        if node.op == "round_tf32":
            return args[0]  # Its pass follows fusion again.
        value, zero = self.emit(node.op, *args, **node.attr), [x in self._zeros for x in args]
        if any(zero) and is_linear(value, zero):
            return self.zeros(value.type)
        if any(zero) and (node.op == "add" or (node.op == "sub" and zero[1])):
            return self.broadcast_to(args[zero[0]], value.shape)
        return value
