"""What is known of where a Graph's parameters came from, for reading files of weights into them."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .graph import Graph


@dataclass
class Provenance:
    # As in TorchNames.
    linear: set[str] = field(default_factory=set)
    aliases: dict[str, str] = field(default_factory=dict)
    fixed: dict[str, int | None] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    # Why an imported parameter would not train as the source's does, and the remedy.
    untrainable: dict[str, str] = field(default_factory=dict)
    # For checkpoints of earlier ONNX imports: the weight that each was merged with, the weight that each
    # copy is now tied to, those that did not train, and those of them that were not parameters at all.
    parted: dict[str, str] = field(default_factory=dict)
    tied_copies: dict[str, str] = field(default_factory=dict)
    once_fixed: set[str] = field(default_factory=set)
    once_constant: set[str] = field(default_factory=set)

    def __copy__(self) -> "Provenance":
        return Provenance(**copy.deepcopy(vars(self)))


def provenance_of(graph: "Graph") -> Provenance:
    return graph._provenance
