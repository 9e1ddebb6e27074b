"""Whether a graph treats the rows of a batch independently, so that it may be padded and cut into chunks.

The batch axis is followed through every operator. Whatever is not known to keep rows apart mixes them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.ops.axes import APART
from ...ir.support.origins import place
from ..graph import Graph
from ..sizes import Dim, Dims, names_in
from ..tensor import Tensor
from .traversal import fates, operands, ordered


class Rows(NamedTuple):
    """Index i along `axis` belongs to row `i // run % batch`."""

    axis: int
    run: Dim = 1


class Interaction(Exception):
    """Rows depend on each other, on their number or on their place."""

    def __init__(self, node: Tensor, doing: str = "mixes its rows") -> None:
        super().__init__(f"{node._operator}{f' at {place(node._origin)}' if node._origin else ''} {doing}")


def batch_axes(
    graph: Graph, outputs: Sequence[Tensor], batch: Dim, inputs: Mapping[Tensor, int]
) -> list[int | None]:
    """Each output's batch axis, given those of the inputs. `batch` is a named size or a fixed one."""
    names = names_in(batch)
    found: dict[Tensor, Rows | None] = {}
    for node in ordered(graph, outputs, training=False):
        args = operands(graph, node, training=False)
        if node._op == "write_state":
            raise Interaction(node, "keeps state from run to run")
        if any(names & names_in(value) for key, value in node._attrs.items() if key != "shape"):
            raise Interaction(node, "depends on that size")
        varying = [axis for axis, size in enumerate(node.shape) if names & names_in(size)]
        rows = None
        if node in inputs:
            rows = Rows(inputs[node])
        elif any(found[arg] for arg in args):
            rows = _follow(node, args, [found[arg] for arg in args], batch)
            if rows is None:
                raise Interaction(node)
        elif varying and node._op in ("full", "broadcast_to", "random"):
            rows = Rows(varying[0], _divided(node.shape[varying[0]], batch))
        elif node._op == "random":
            raise Interaction(node, "draws numbers that the rows share")
        if varying and (rows is None or varying != [rows.axis] or not _holds_rows(node.shape, rows, batch)):
            raise Interaction(node, "depends on that size or on the order of its rows")
        found[node] = rows
    for output in outputs:
        rows = found[output]
        if rows and output.shape[rows.axis] != batch * rows.run:
            raise Interaction(output, "interleaves its rows")
    return [rows.axis if (rows := found[output]) else None for output in outputs]


def _divided(size: Dim, by: Dim) -> Dim | None:
    quotient = size // by
    return quotient if quotient * by == size else None


def _holds_rows(shape: Dims, rows: Rows, batch: Dim) -> bool:
    rounds = None if rows.run is None else _divided(shape[rows.axis], batch * rows.run)
    return rounds is not None and not names_in(batch) & names_in((rounds, rows.run))


def _follow(node: Tensor, args: Sequence[Tensor], given: Sequence[Rows | None], batch: Dim) -> Rows | None:
    """The rows of the result, or None if it mixes those of its operands."""
    if node._op == "reshape" and (rows := given[0]):
        stride, shape = rows.run * math.prod(args[0].shape[rows.axis + 1 :]), node.shape
        places = (Rows(n, _divided(stride, math.prod(shape[n + 1 :]))) for n in range(len(shape)))
        return next((each for each in places if _holds_rows(shape, each, batch)), None)
    table = list(zip(args, given, fates(node, args), strict=True))
    (fate, run), *others = ((each[rows.axis], rows.run) for _, rows, each in table if rows)
    if fate.role not in APART or fate.to is None or any(other != (fate, run) for other in others):
        return None
    # An operand without rows must be the same for all of them.
    shared = (pair for x, rows, each in table if not rows for pair in zip(x.shape, each, strict=True))
    is_same = all(size == 1 and other.role in APART for size, other in shared if other.to == fate.to)
    return Rows(fate.to, run) if is_same else None
