"""What `weights=` does to the graph of a language model."""

from typing import Any

from ...ir.support.errors import InputError
from ..analysis.traversal import operands, stored_matrix
from ..graph import Graph

_WEIGHTS = ("bf16", "int8", "nf4")


def check_weights(weights: Any) -> None:
    if weights is not None and not (isinstance(weights, str) and weights in _WEIGHTS):
        raise InputError(
            f"weights must be None or one of {', '.join(map(repr, _WEIGHTS))}, but got {weights!r}"
        )


def store_weights(g: Graph, weights: str | None) -> None:
    """Freezes every parameter, and stores the matrices so.

    Four bits cost a model the most in its tables and its output layer, so under "nf4" those are int8.
    """
    check_weights(weights)
    if weights is None:
        return
    g.freeze("*", weights)
    if weights == "nf4":
        lookups = (node for node in g._nodes if node._op == "take")
        tables = (stored_matrix(g, operands(g, node)[0]) for node in lookups)
        sizes = {tuple(sorted(table[0].shape)) for table in tables if table}
        g._storage |= {name: "int8" for name, x in g._parameters.items() if tuple(sorted(x.shape)) in sizes}
