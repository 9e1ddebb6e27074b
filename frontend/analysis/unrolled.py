"""Noticing a long Python loop that `g.scan` could run."""

from collections import defaultdict

from ...ir.ops import OPS, Kind
from ...ir.support.origins import describe
from ..graph import Graph
from ..tensor import Tensor
from .traversal import operands, ordered, source_of

LONG_LOOP = 64


def hint_about_scan(graph: Graph) -> str | None:
    """Layers have weights of their own, so one weight in many products of one line means trips."""
    products: defaultdict[tuple[Tensor, object], int] = defaultdict(int)
    for node in ordered(graph, graph._outputs, True):
        if node._op in OPS and OPS[node._op].kind is Kind.CONTRACTION:
            for x in {source_of(graph, arg) for arg in operands(graph, node)}:
                products[x, node._origin] += x._op == "parameter"
                if products[x, node._origin] == LONG_LOOP:
                    return (
                        f"{x._attrs['name']!r} is multiplied {LONG_LOOP} times or more by one line, as in "
                        "a Python loop, and each trip is compiled anew. g.scan compiles a loop's body once"
                        f"\n  {describe(node._origin)}"
                    )
    return None
