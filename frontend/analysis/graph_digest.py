"""What tells one Graph from another in plan caches and tuning records."""

import hashlib
from typing import Any

from ...ir.ops.widths import WIDTH_MARKERS
from ..graph import Graph
from ..sizes import names_in
from ..tensor import Tensor
from .traversal import operands, ordered_with_rules


def fingerprint(graph: Graph, marks: bool = True) -> dict[str, str]:
    """Digests of all that shapes the compiled code. Parameter values and source lines are left out.

    Without `marks`, so is which nodes stay in float32, are checked or have another width. Stored records
    name a graph that way.
    """
    nodes: list[Tensor] = []
    number: dict[Tensor, int] = {}
    for node in ordered_with_rules(graph, graph._outputs):
        # The steps of a division already tell that it is one.
        if node._op in (("divided",) if marks else WIDTH_MARKERS):
            number[node] = number[operands(graph, node)[0]]
        else:
            number[node] = len(nodes)
            nodes.append(node)
    constants = [node for node in nodes if node._op in ("constant", "full")]
    parts: dict[str, Any] = {
        "operators": [(node._op, [number[arg] for arg in operands(graph, node)]) for node in nodes],
        "attributes": [node._attrs for node in nodes if node._op not in ("constant", "full")],
        "constants": [node._attrs for node in constants],
        "shapes": [(node.shape, sorted(names_in(node.shape))) for node in nodes],
        "dtypes": [node.dtype for node in nodes],
        "parameters": [(name, x.shape, name in graph._frozen) for name, x in graph._parameters.items()],
        "outputs": ([number[output] for output in graph._outputs], graph._output_names),
    }
    if marks and (precise := [number[node] for node in nodes if node in graph._precise]):
        parts["attributes"] = parts["attributes"], precise
    if marks and graph._must_fit:
        order = {source: n for n, source in enumerate(graph._overflow_sources())}
        parts["dtypes"] = (
            parts["dtypes"],
            [(number.get(x), order[each]) for x, each in graph._must_fit.items()],
            *(number.get(x) for x, each in graph._must_fit.items() if x._op == "cast" and each.bits == 32),
        )
    return {name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()}
