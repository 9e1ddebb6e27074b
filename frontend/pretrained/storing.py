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
        g._storage |= dict.fromkeys((*_matrices(g, "take", 0), *_matrices(g, "matmul", 1)[-1:]), "int8")


def _matrices(g: Graph, op: str, place: int) -> list[str]:
    """The parameters that are that operand of such an operator, in the order of their uses."""
    found = (stored_matrix(g, operands(g, node)[place]) for node in g._nodes if node._op == op)
    return [each[0]._attrs["name"] for each in found if each]
