"""What peft calls a Graph's parameters and adapters, and how it lays them out."""

import numpy as np

from ...frontend.graph import Graph
from ...frontend.provenance import Adapter, provenance_of
from ...ir.support.errors import GraphError
from ...ir.types import Shape

PREFIX = "base_model.model."
# Stands between a layer that has an adapter and its own parameters.
WRAPPED = ".base_layer"
OF_LAYERS, OF_TABLES = (".lora_A.weight", ".lora_B.weight"), (".lora_embedding_A", ".lora_embedding_B")

Factors = tuple[np.ndarray, np.ndarray]


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


class Layout:
    def __init__(self, g: Graph) -> None:
        self._known = known = provenance_of(g)
        self._shapes = {name: x.shape for name, x in g.parameters.items()}
        renamed = known.base.names if known.base else {}
        # By the name in PyTorch. A tied parameter has several.
        self.parameters = {renamed.get(name, name): name for name in g.parameters} | known.aliases

    def names(self, parameter: str) -> list[str]:
        return [name for name, owner in self.parameters.items() if owner == parameter]

    def layers(self) -> set[str]:
        """All, those that only hold others too."""
        parts = (name.split(".") for name in self.parameters)
        return {".".join(each[:end]) for each in parts for end in range(1, len(each))}

    def shape(self, parameter: str) -> Shape:
        return self._shapes[parameter][:: -1 if parameter in self._known.linear else 1]

    def turned(self, parameter: str, values: np.ndarray) -> np.ndarray:
        """From either side's layout to the other's."""
        return values.T if parameter in self._known.linear else values

    def roles(self, name: str) -> tuple[str, str]:
        """How the names of the factors end, for the weight that PyTorch calls `name`."""
        weight = self.parameters[name]
        uses, tables = self._known.adapters[weight].uses, self._known.tables
        if not name.endswith(".weight") or not (uses or name in tables):
            raise GraphError(
                f"peft cannot adapt {name!r}, which is of no linear layer, table or plain convolution"
            )
        if uses > {"look-up"} and not tables.intersection(self.names(weight)):
            raise GraphError(f"peft has no adapter like that of {name!r}, which is both a table and a matrix")
        return OF_TABLES if name in tables or uses == {"look-up"} else OF_LAYERS

    def to_peft(self, name: str, factors: Factors) -> Factors:
        a, b = self._for_tables(name, factors)
        shape = self._shapes[self.parameters[name]]
        if len(shape) == 2:
            return a, b
        return a.reshape(len(a), *shape[1:]), b.reshape(*b.shape, *[1] * (len(shape) - 2))

    def from_peft(self, name: str, factors: Factors) -> Factors:
        a, b = (x.reshape(len(x), -1) for x in factors)
        return self._for_tables(name, (a, b))

    def _for_tables(self, name: str, factors: Factors) -> Factors:
        """A table's `A` is over its rows in peft. Here it is over the columns if a product reads them."""
        adapter: Adapter = self._known.adapters[self.parameters[name]]
        a, b = factors
        return (b.T, a.T) if self.roles(name) == OF_TABLES and not adapter.inputs_first else (a, b)
