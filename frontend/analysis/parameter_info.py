"""A Graph's parameters: which are trained, rounded or written, and what they start as."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...ir.ops import OPS, Kind
from ...ir.ops.gather import LOOKUPS
from ...ir.state.packed import Streamed
from ...ir.support.errors import ShapeError
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ..arguments import Needs
from ..graph import Graph
from ..initializers import generator_for, is_stock
from ..operators.leaves import fit_initial
from ..tensor import Tensor
from .graph_info import output_tensors
from .traversal import operands, ordered


def trainable(graph: Graph) -> list[str]:
    return [name for name in graph._parameters if name not in graph._frozen]


def unchanging(graph: Graph) -> list[str]:
    """The frozen parameters, less those that the graph itself writes."""
    found = graph._frozen.difference(written(graph))
    return [name for name in graph._parameters if name in found]


def storages(graph: Graph) -> dict[str, str]:
    """A parameter that changes stays float32, whatever storage it was given."""
    return {name: graph._storage[name] for name in unchanging(graph) if name in graph._storage}


def reached(graph: Graph, loss: int) -> list[str]:
    """The parameters that a gradient of output number `loss` flows to in training."""

    def follow(node: Tensor) -> Iterable[Tensor]:
        if node._op == "stop_gradient":
            return ()
        if node._op == "custom":
            return operands(graph, node)[1:]
        args = operands(graph, node, True)
        if node in graph._rules:
            return (args[place] for place in graph._rules[node]._attrs["places"])
        return (
            x for x in (args[:1] if node._op in ("write_state", "grad") else args) if x.dtype == "float32"
        )

    found = reachable([output_tensors(graph)[loss]], follow)
    return [name for name, tensor in graph._parameters.items() if tensor in found]


def contracted(graph: Graph) -> list[str]:
    """The parameters that a contraction or attention reads as they are, or only rearranged, and rounds."""

    def kind(node: Tensor) -> Kind | None:
        return OPS[node._op].kind if node._op in OPS else None

    def follow(node: Tensor) -> Iterable[Tensor]:
        if node._op in ("alias", "by_mode", "stop_gradient", "read_state"):
            return operands(graph, node)
        return operands(graph, node) if kind(node) is Kind.MOVEMENT and node._op not in LOOKUPS else ()

    nodes = ordered(graph, graph._outputs)
    anchors = (x for x in nodes if kind(x) in (Kind.CONTRACTION, Kind.ATTENTION))
    found = reachable((arg for x in anchors if x not in graph._precise for arg in operands(graph, x)), follow)
    return [name for name, x in graph._parameters.items() if x in found and x.dtype == "float32"]


def initial_value(graph: Graph, name: str, seed: int) -> np.ndarray | None:
    """None if the parameter was declared without one. The caller must not write to the array."""
    init, tensor = graph._initial[name], graph._parameters[name]
    if isinstance(init, float):
        return np.full(tensor.shape, init, "float32")
    if not callable(init):
        return init
    try:
        return fit_initial(init(generator_for(name, seed), tensor.shape), tensor.shape)
    except ShapeError as error:
        problem = f"parameter {name!r}{'' if isinstance(error, Needs) else ':'} {error}"
        raise ShapeError(f"{problem}\n  {describe(tensor._origin)}") from None


def has_stock_initializer(graph: Graph, name: str) -> bool:
    """Whether it is one of `initializers`, which touch nothing but their own generator."""
    return is_stock(graph._initial[name])


def start_from(graph: Graph, name: str, values: np.ndarray) -> None:
    graph._initial[name] = fit_initial(values, graph._parameters[name].shape)


def streams(graph: Graph) -> bool:
    """Whether some initial values are read in parts, as from a file."""
    return any(isinstance(init, Streamed) for init in graph._initial.values())


def declared_initial(graph: Graph, name: str) -> Any:
    """As it was given: None, a number, an array or an initializer."""
    return graph._initial[name]


def written(graph: Graph, nodes: Iterable[Tensor] | None = None, by: str | None = None) -> list[str]:
    """The parameters that the graph itself writes: in those nodes, and by that operator, or in any."""
    writes = (x for x in (graph._nodes if nodes is None else nodes) if x._op == "write_state")
    return list(dict.fromkeys(x._attrs["name"] for x in writes if by in (None, x._operator)))
