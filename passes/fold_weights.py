"""Moves what depends only on weights out of an export's programs, into one that runs when weights are set.

It works on rewritten programs, so it also finds the merged and half-precision weights that passes ask for.
"""

from collections.abc import Callable

from ..ir.copier import Copier
from ..ir.ops import ANCHORS, Kind
from ..ir.program import Builder, IRModule, Program, Value, read
from ..ir.state import slots
from ..ir.support.reachable import reachable
from .context import PassContext

# Kernels read through these for nothing, so a copy would only cost memory.
_VIEWS = ("reshape", "broadcast_to")


class FoldedWeights:
    """What the programs for all of an export's sizes share. `slots` names each value by `slot(number)`."""

    def __init__(self, slot: Callable[[int], str]) -> None:
        self.b, self._slot = Builder(), slot
        self.slots: dict[Value, str] = {}

    def slot_of(self, value: Value) -> str:
        return self.slots.setdefault(value, self._slot(len(self.slots)))

    def finish(self) -> IRModule:
        """The program that fills the slots."""
        return self.b.finish({name: value for value, name in self.slots.items()})


def fold_weights(ir_module: IRModule, context: PassContext) -> IRModule:
    """`ir_module`, reading a slot wherever it computed something from weights alone."""
    program, folded = _with_one_scale(read(ir_module)), context.folded
    assert folded
    fixed, once = _fixed_values(program), dict[Value, Value]()
    for value in fixed:
        once[value] = folded.b.copy(value, once)
    widened = _made_from_storage(fixed)
    stored = {value for value in fixed if value not in widened and _is_worth_storing(value, fixed)}
    live = reachable(program.results.values(), lambda value: () if value in stored else value.args)
    b = Copier(Program([value for value in program.values if value in live], program.results))
    return b.finish(b.run(lambda x: b.slot(folded.slot_of(once[x]), x.type) if x in stored else None))


def _fixed_values(program: Program) -> dict[Value, int]:
    """The values that no run changes, in order, each with the most elements that it can hold of data."""
    fixed: dict[Value, int] = {}
    for value in program.values:
        if value.op == "slot":
            name = value.attrs["slot"]
            if name.startswith(slots.PARAMETERS) and name not in program.results:
                fixed[value] = value.type.size
        elif value.kind is Kind.LEAF:
            fixed[value] = value.type.size
        elif all(arg in fixed for arg in value.args):
            data = value.type.size if value.kind in ANCHORS else sum(fixed[arg] for arg in value.args)
            fixed[value] = min(data, value.type.size)
    return fixed


def _made_from_storage(fixed: dict[Value, int]) -> set[Value]:
    """A weight that is stored in fewer bits stays so: a wide copy would undo the saving."""
    found: set[Value] = set()
    for value in fixed:
        if (value.op == "slot" and value.dtype != "float32") or not found.isdisjoint(value.args):
            found.add(value)
    return found


def _is_worth_storing(value: Value, fixed: dict[Value, int]) -> bool:
    """Not what is spread out from less data, as a mask or a widened half is: making it again is cheaper."""
    if value.op == "cast" and value.type.nbytes > value.args[0].type.nbytes:
        return False
    return bool(value.args) and value.op not in _VIEWS and fixed.get(value) == value.type.size


def _with_one_scale(program: Program) -> Program:
    """Batch norm's `x * rsqrt(variance) * weight`, with the last two multiplied first.

    The mean is still subtracted beforehand. Folding it into the bias would cancel digits where it is large.
    """
    fixed, b = _fixed_values(program), Copier(program)

    def factors(value: Value) -> list[Value]:
        """Of a product that is not fixed, with a fixed one last."""
        found = sorted(value.args, key=fixed.__contains__)
        return found if value.op == "mul" and found[0] not in fixed and found[1] in fixed else []

    def regrouped(value: Value) -> Value | None:
        outer = factors(value)
        inner = factors(outer[0]) if outer else []
        if inner and inner[1].op == "rsqrt" and inner[1].shape == outer[1].shape:
            return b.copies[inner[0]] * (b.copies[inner[1]] * b.copies[outer[1]])
        return None

    return Program(b.values, b.run(regrouped))
