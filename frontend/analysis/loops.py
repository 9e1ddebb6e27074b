"""Following values into and out of a scan, and running one on arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..recorder import Recorder
from ..sizes import names_in
from ..tensor import Tensor

Operands = Callable[[Tensor], Sequence[Tensor]]


def passed_on(node: Tensor, args: Operands) -> tuple[Tensor, int]:
    """What a loop's operand or result stands for, and how many more axes it has than that."""
    place, given = node._attrs["place"], args(node._args[0])
    x = given[place + (node._op == "loop_result")]
    return x, len(node.shape) - len(x.shape)


def trip_counts(graph: Recorder) -> set[str]:
    """The names of the sizes on which some loop's length depends."""
    return {name for x in graph._nodes if x._op == "loop_start" for name in names_in(x._attrs["trips"])}


class Trips:
    """The arrays of the loops' own nodes, for whoever computes all nodes in the order of `each_turn`."""

    def __init__(self) -> None:
        self._given: dict[Tensor, list[Any]] = {}
        self._stacks: dict[Tensor, list[list[Any]]] = {}
        self._rows: dict[Tensor, list[int]] = {}

    def each_turn(self, nodes: Sequence[Tensor]) -> Iterator[Tensor]:
        """Those of a body come once for each trip."""
        position = 0
        while position < len(nodes):
            node = nodes[position]
            yield node
            repeats = node._op == "loop_end" and self._rows[node._args[0]]
            position = (nodes.index(node._args[0]) if repeats else position) + 1

    def value(self, node: Tensor, args: list[Any], attrs: dict[str, Any]) -> Any:
        start = node
        while start._op != "loop_start":
            start = start._args[0]
        carries, order = start._attrs["carries"], -1 if start._attrs["reverse"] else 1
        if node is start:
            self._given[start], self._stacks[start] = list(args), []
            self._rows[start] = list(range(attrs["trips"]))[::-order]
        elif node._op == "loop_end":
            self._given[start][:carries] = args[1 : 1 + carries]
            self._stacks[start].append(args[1:])
            self._rows[start].pop()
        elif attrs["place"] < carries:
            return self._given[start][attrs["place"]]
        elif node._op == "loop_operand":
            return self._given[start][attrs["place"]][self._rows[start][-1]]
        else:
            return np.stack([made[attrs["place"]] for made in self._stacks[start][::order]])
        return 0.0
