"""What is known of where a Graph's parameters came from, for reading files of weights into them."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .graph import Graph


class Base(NamedTuple):
    """The published model that a Graph was loaded from."""

    name: str
    folder: Path
    from_hub: bool
    # What transformers puts before the names of a file that was saved without its output layer.
    prefix: str = ""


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
    base: Base | None = None

    def __copy__(self) -> "Provenance":
        return Provenance(**copy.deepcopy(vars(self)))


def provenance_of(graph: "Graph") -> Provenance:
    return graph._provenance
