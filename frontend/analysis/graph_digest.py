"""What tells one Graph from another in plan caches and tuning records."""

import hashlib
from typing import Any, NamedTuple

from ...ir.ops.widths import WIDTH_MARKERS
from ...ir.types import Origin
from ..graph import Graph
from ..sizes import names_in
from ..tensor import Tensor
from .fault_info import asserted_by, later_faults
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
    return {name: _digest(part) for name, part in parts.items()}


def details(graph: Graph) -> dict[str, str]:
    """Digests of the rest that lowering reads. The fingerprint cannot grow, since stored files hold it."""
    nodes = ordered_with_rules(graph, graph._outputs)
    number = {node: n for n, node in enumerate(nodes)}
    codes = {source: n for n, source in enumerate(later_faults(graph))}
    parts = {
        # A loss is weighted by the method that made it: a mean is not a sum that is divided.
        "methods": [(node._op, node._operator) for node in nodes],
        "order": [number[node] for node in graph._nodes if node in number],
        "scopes": [node._scope for node in nodes],
        # A metric may read one that no output does.
        "inputs": [(name, x._type) for name, x in graph._inputs.items()],
        # Checks that no output needs have codes too, and those of one line share a code.
        "fault codes": (
            [codes[asserted_by(node)] for node in nodes if node._op == "asserted"],
            [(number.get(x), codes[each], each.bits) for x, each in graph._must_fit.items()],
            any(node._op in WIDTH_MARKERS for node in graph._nodes),
        ),
    }
    return {name: _digest(part) for name, part in parts.items()}


class Lines(NamedTuple):
    """The user's lines that made a graph. Where two digests are equal, their `origins` correspond."""

    origins: list[Origin]
    digest: str


def lines(graph: Graph) -> Lines:
    numbers: dict[Origin, int] = {}
    nodes = *ordered_with_rules(graph, graph._outputs), *graph._parameters.values()
    used = [node._origin and numbers.setdefault(node._origin, len(numbers)) for node in nodes]
    return Lines(list(numbers), _digest(used))


def _digest(part: Any) -> str:
    return hashlib.sha256(repr(part).encode()).hexdigest()
