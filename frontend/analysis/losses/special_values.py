"""The values of its inputs that a graph treats specially, and so might be padded with."""

import itertools
from collections import defaultdict
from typing import Any

from ....ir.support.reachable import reachable
from ...recorder import known_values
from ...tensor import Tensor
from .stand_in import StandIn

ByInput = defaultdict[str, list[Any]]

# Each passes on the values of its operands.
_CARRYING = (
    *("alias", "by_mode", "checked", "required", "stop_gradient", "cast"),
    *("reshape", "transpose", "broadcast_to", "slice", "place", "concat"),
)


def inputs_of(model: StandIn) -> dict[str, Tensor]:
    return {x._attrs["name"]: x for x in model.nodes if x._op == "input"}


def special_values(model: StandIn) -> tuple[ByInput, ByInput]:
    """The classes that a loss ignores, and the other numbers that an input is compared with."""
    ignored, compared = ByInput(list), ByInput(list)

    def note(found: ByInput, x: Tensor, value: Any) -> None:
        for source in reachable([x], lambda y: model.args(y) if y._op in _CARRYING else ()):
            if source._op == "input":
                found[source._attrs["name"]].append(value)

    for node in model.nodes:
        args = model.args(node)
        if node._op == "checked" and node._attrs["ignore"] is not None:
            note(ignored, args[0], node._attrs["ignore"])
        for x, other in itertools.permutations(args) if node._op == "equal" else ():
            if (known := known_values(other)) is not None and known.size == 1:
                note(compared, x, known.item())
    return ignored, compared
