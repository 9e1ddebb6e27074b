"""Checks and writes of state, which happen only as part of an output, and branches that may have none."""

from collections.abc import Callable, Sequence

from ....ir.support.reachable import reachable
from ....ir.types import Origin
from ...analysis.traversal import operands
from ...graph import Graph
from ...recorder import known_values
from ...tensor import Tensor
from .refusals import refuse_unless


def reading(g: Graph, roots: Sequence[Tensor], start: int = 0) -> list[Tensor]:
    """The nodes that the roots need, from number `start` on."""
    found = reachable(roots, lambda x: operands(g, x) if x._number >= start else ())
    return sorted((x for x in found if x._number >= start), key=lambda x: x._number)


def tied(
    g: Graph,
    outputs: Sequence[Tensor],
    x: Tensor,
    name: str,
    origin: Origin | None,
    effect: Callable[[Tensor, Tensor], Tensor],
) -> list[Tensor]:
    """The outputs with `effect(output, x)`. One that would need more inputs is spared, unless all would."""

    def leaves(root: Tensor) -> set[Tensor]:
        return {each for each in reading(g, [root]) if each._op in ("input", "incoming")}

    needed = leaves(x)
    refuse_unless(
        all(each._op == "input" for each in needed),
        f"a {name} that depends on the gradient in a backward function or a hook is not supported",
    )
    chosen = [len(outputs) == 1 or needed <= leaves(output) for output in outputs]
    g._operator, g._origin = name, origin
    try:
        return [
            effect(y, x) if takes or not any(chosen) else y for y, takes in zip(outputs, chosen, strict=True)
        ]
    finally:
        g._operator = ""


def only_if(g: Graph, taken: Tensor, start: int, results: Sequence[Tensor]) -> None:
    """Makes the nodes from `start` on a branch, which unless `taken` gives no gradient and meets no fault.

    Its gradient would be zero anyway, but for a NaN or an infinity on the way.
    """
    gates: dict[Tensor, Tensor] = {}

    def operand(node: Tensor, x: Tensor) -> Tensor:
        if node._op == "checked" and known_values(x) is None:
            return g.where(taken, x, node._attrs["low"])
        if node in g._must_fit:
            return g.where(taken, x, 1)
        if x._number >= start or x.dtype != "float32" or node._op in ("grad", "incoming"):
            return x
        if x not in gates:
            gates[x] = g.where(taken, x, g.stop_gradient(x))
        return gates[x]

    for node in reading(g, results, start):
        refuse_unless(node._op != "write_state", "a branch may not change state")
        g._rewired[node] = tuple(operand(node, x) for x in operands(g, node))
