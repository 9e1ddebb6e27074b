"""Moves what depends only on weights out of a module's programs, into one that runs when weights are set.

It works on rewritten programs, so it also finds the merged and half-precision weights that passes ask for.
"""

from typing import Any

from ...ir.ops import ANCHORS, Kind
from ...ir.program import Builder, Program, Value, read
from ...ir.state import slots
from ..module.contents import FOLDED, slot

# Kernels read through these for nothing, so a copy would only cost memory.
_VIEWS = ("reshape", "broadcast_to")


class Folder:
    """The programs for all of a module's sizes go through one Folder, and share what they have in common."""

    def __init__(self) -> None:
        self._b = Builder()
        self.slots: dict[Value, str] = {}

    def fold(self, module: Any) -> Any:
        """`module`, reading a slot wherever it computed something from weights alone."""
        program = _with_one_scale(read(module))
        fixed, b = _fixed_values(program), Builder()
        once: dict[Value, Value] = {}
        for value in fixed:
            once[value] = self._b.copy(value, once)
        needed, stored = set(program.results.values()), set()
        for value in reversed(program.values):
            if value in needed and _is_worth_storing(value, fixed):
                stored.add(value)
            elif value in needed:
                needed.update(value.args)
        copies: dict[Value, Value] = {}
        for value in filter(needed.__contains__, program.values):
            if value in stored:
                name = self.slots.setdefault(once[value], slot(FOLDED, len(self.slots)))
                copies[value] = b.slot(name, value.type)
            else:
                copies[value] = b.copy(value, copies)
        return b.finish({name: copies[value] for name, value in program.results.items()})

    def finish(self) -> Any:
        """The program that fills those slots."""
        return self._b.finish({name: value for value, name in self.slots.items()})


def _fixed_values(program: Program) -> dict[Value, int]:
    """The values that no run changes, in order, each with the most elements that it can hold of data."""
    fixed: dict[Value, int] = {}
    for value in program.values:
        if value.op == "slot":
            name = value.attrs["slot"]
            if name.startswith(slots.parameter("")) and name not in program.results:
                fixed[value] = value.type.size
        elif value.kind is Kind.LEAF:
            fixed[value] = value.type.size
        elif all(arg in fixed for arg in value.args):
            data = value.type.size if value.kind in ANCHORS else sum(fixed[arg] for arg in value.args)
            fixed[value] = min(data, value.type.size)
    return fixed


def _is_worth_storing(value: Value, fixed: dict[Value, int]) -> bool:
    """Not what is spread out from less data, as a mask is: it is cheaper to make again than to read."""
    return bool(value.args) and value.op not in _VIEWS and fixed.get(value) == value.type.size


def _with_one_scale(program: Program) -> Program:
    """Batch norm's `x * rsqrt(variance) * weight`, with the last two multiplied first.

    The mean is still subtracted beforehand. Folding it into the bias would cancel digits where it is large.
    """
    fixed, b = _fixed_values(program), Builder()
    copies: dict[Value, Value] = {}

    def factors(value: Value) -> list[Value]:
        """Of a product that is not fixed, with a fixed one last."""
        found = sorted(value.args, key=fixed.__contains__)
        return found if value.op == "mul" and found[0] not in fixed and found[1] in fixed else []

    for value in program.values:
        outer = factors(value)
        inner = factors(outer[0]) if outer else []
        if inner and inner[1].op == "rsqrt" and inner[1].shape == outer[1].shape:
            b.origin = value.origin
            copies[value] = copies[inner[0]] * (copies[inner[1]] * copies[outer[1]])
        else:
            copies[value] = b.copy(value, copies)
    return Program(b.values, {name: copies[value] for name, value in program.results.items()})
