"""The checks that a Graph makes of ids, integers and values, and the message of each fault code."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.support.errors import InputError
from ...ir.support.origins import describe
from ..graph import Graph, Source
from ..recorder import range_problem
from ..sizes import names_in, resolve
from ..tensor import Tensor
from .traversal import operands, ordered, ordered_with_rules, remembered, source_of


@remembered
def range_checks(graph: Graph) -> list[Tensor]:
    """The nodes that check ids. One's position here, plus 1, is its fault code."""
    return [node for node in ordered_with_rules(graph, graph._outputs) if node._op == "checked"]


def asserted_by(node: Tensor) -> Source:
    return Source(node._attrs["problem"], node._origin)


@remembered
def later_faults(graph: Graph) -> list[Source]:
    """Their codes follow those of the ids. The highest wins, and the first check to fail is the cause."""
    asserted = [asserted_by(node) for node in graph._nodes if node._op == "asserted"]
    return graph._overflow_sources() + list(dict.fromkeys(asserted))[::-1]


def check_ids(graph: Graph, input_name: str, array: np.ndarray, sizes: Mapping[str, int]) -> None:
    """Refuses an array that would be out of range where the graph uses that input as ids or classes."""
    for node in range_checks(graph):
        if source_of(graph, operands(graph, node)[0]) is graph._inputs[input_name]:
            attrs = node._attrs
            # A bound whose size is unknown belongs to an output that this call does not compute.
            if names_in((attrs["low"], attrs["high"])) <= sizes.keys():
                limits = {key: resolve(value, sizes) for key, value in attrs.items()}
                problem = range_problem(np.asarray(array), **limits)
                if problem:
                    where = describe(node._origin)
                    raise InputError(f"input {input_name!r}: {problem} for {node._operator}\n  {where}")


def fault_message(graph: Graph, code: int) -> str:
    checks = range_checks(graph)
    if code > len(checks):
        problem, origin, _ = later_faults(graph)[code - len(checks) - 1]
        return f"{problem}\n  {describe(origin)}"
    node = checks[code - 1]
    what, low, high = (node._attrs[key] for key in ("what", "low", "high"))
    problem = f"a computed {what} is out of range: it must be from {low} to {high - 1}"
    return f"{problem} for {node._operator}\n  {describe(node._origin)}"


def fault_messages(graph: Graph) -> list[str]:
    """Of every code, from 1."""
    count = len(range_checks(graph)) + len(later_faults(graph))
    return [fault_message(graph, code + 1) for code in range(count)]


def id_ranges(graph: Graph, outputs: Sequence[Tensor]) -> Iterable[tuple[Tensor, dict[str, Any]]]:
    """For each check that evaluation makes, where its ids come from, and the keywords of `range_problem`.

    The limits may be named sizes.
    """
    for node in ordered(graph, outputs, training=False):
        if node._op == "checked":
            yield source_of(graph, operands(graph, node)[0]), dict(node._attrs)
