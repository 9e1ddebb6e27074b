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
    # What transformers calls each of its parameters. A file without the output layer has shorter names.
    names: dict[str, str]


class Adapter(NamedTuple):
    """The low-rank adapter of one weight."""

    rank: int
    alpha: float
    dropout: float
    # Whether the weight is [n_in, n_out].
    inputs_first: bool
    # Which of "product", "look-up" and "convolution" read the weight.
    uses: frozenset[str]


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
    # The names, aliases among them, that belong to an Embedding of PyTorch's.
    tables: set[str] = field(default_factory=set)
    # By the weight's name; and the parameters that were asked to train, or were loaded, along with them.
    adapters: dict[str, Adapter] = field(default_factory=dict)
    beside_adapters: set[str] = field(default_factory=set)
    # The entries of a generation_config.json.
    generation: dict[str, Any] = field(default_factory=dict)

    def __copy__(self) -> "Provenance":
        return Provenance(**copy.deepcopy(vars(self)))


def provenance_of(graph: "Graph") -> Provenance:
    return graph._provenance
