"""Cutting a graph into segments of layers, whose inner values are computed again for the gradients."""

import hashlib
from collections.abc import Sequence

from ...ir.support.errors import GraphError
from ..graph import Graph
from ..tensor import Tensor
from .traversal import ordered

OUTSIDE = -1

# These may be declared long before their layer is called.
_DECLARED = ("input", "parameter", "constant")


def segments(nodes: Sequence[Tensor], layers: int) -> dict[Tensor, int]:
    """Each node's segment, or OUTSIDE. A segment runs from its first layer's start to its last one's end.

    The layers are the outermost scopes. Where one scope holds all the others, they are those inside it.
    """
    scopes = {node._scope for node in nodes if node._scope and node._op not in _DECLARED}
    depth = 1
    while len({scope[:depth] for scope in scopes}) == 1 and any(len(scope) > depth for scope in scopes):
        scopes = {scope for scope in scopes if len(scope) > depth}
        depth += 1
    names = {scope[:depth] for scope in scopes}
    spans: list[list[int]] = []
    current = None
    for position, node in enumerate(nodes):
        name = node._scope[:depth]
        if name in names and node._op not in _DECLARED:
            if name != current:
                current = name
                spans.append([position, position])
            spans[-1][1] = position
    found = dict.fromkeys(nodes, OUTSIDE)
    for number, first in enumerate(range(0, len(spans), layers)):
        run = spans[first : first + layers]
        found.update(dict.fromkeys(nodes[run[0][0] : run[-1][1] + 1], number))
    return found


def digest(graph: Graph, layers: int) -> str:
    """For a plan's key. A graph with no layers is refused."""
    numbers = list(segments(ordered(graph, graph._outputs, True), layers).values())
    if max(numbers) == OUTSIDE:
        raise GraphError(
            "recomputation works by layers, but the graph has none: "
            "put each in `with g.scope(name):`, as the gk.nn blocks do"
        )
    return hashlib.sha256(repr(numbers).encode()).hexdigest()
