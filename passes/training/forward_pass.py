"""Telling the forward pass from the backward one, between autodiff and the update."""

from ...ir.program import Program, Value, needed
from ...ir.state import slots


def forward_values(program: Program) -> set[Value]:
    """Those that some result needs which is no gradient."""
    return needed(x for slot, x in program.results.items() if not slot.startswith(slots.GRADIENTS))
