"""Whether a graph treats the rows of a batch independently, so that it may be padded and cut into chunks.

The batch axis is followed through every operator. Whatever is not known to keep rows apart mixes them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...frontend.analysis.traversal import operands, ordered
from ...frontend.graph import Graph
from ...frontend.sizes import Dim, Dims, names_in
from ...frontend.tensor import Tensor
from ...ir.ops import OPS, Kind
from ...ir.support.origins import place

_ELEMENTWISE = ("alias", "by_mode", "checked", "required", "stop_gradient", "surrogate", "broadcast_to")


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
    attrs, rank = node._attrs, len(node.shape)
    rows = next(each for each in given if each)
    kind = OPS[node._op].kind if node._op in OPS else None
    if kind is Kind.POINTWISE or node._op in _ELEMENTWISE:
        return _aligned(args, given, rank)
    match node._op:
        case "reshape":
            stride = rows.run * math.prod(args[0].shape[rows.axis + 1 :])
            places = (Rows(n, _divided(stride, math.prod(node.shape[n + 1 :]))) for n in range(rank))
            return next((each for each in places if _holds_rows(node.shape, each, batch)), None)
        case "transpose":
            return rows._replace(axis=attrs["axes"].index(rows.axis))
        case "take" if given[0] is None:
            return rows._replace(axis=attrs["axis"] + rows.axis)
        case "take":
            return None if given[1] else _beside_ids(rows, attrs["axis"], args[1])
        case "scatter_add":
            taken = _beside_ids(rows, attrs["axis"], args[1])
            apart = taken is not None and list(given) == [rows, None, taken]
        case "slice" | "place":
            span = attrs["starts"][rows.axis], attrs["steps"][rows.axis], node.shape[rows.axis]
            apart = span == (0, 1, args[0].shape[rows.axis])
        case "concat":
            apart = attrs["axis"] != rows.axis and all(each == rows for each in given)
        case "windows":
            apart = rows.axis < 2
        case "matmul":
            sides = [rows if rows.axis != rank - 1 else None, rows if rows.axis != rank - 2 else None]
            apart = list(given) == sides
        case "conv2d" | "conv2d_input_grad":
            apart = rows.axis == 0 and given[1] is None
        case "attention":
            apart = rows.axis == 0 and _aligned(args, given, rank) == rows
        case _:
            apart = kind is Kind.REDUCE and rows.axis not in attrs["axes"]
    return rows if apart else None


def _aligned(args: Sequence[Tensor], given: Sequence[Rows | None], rank: int) -> Rows | None:
    """Where operands are broadcast against each other. One without rows must be the same for all of them."""
    pairs = list(zip(args, given, strict=True))
    found = {rows._replace(axis=rows.axis + rank - len(arg.shape)) for arg, rows in pairs if rows}
    if len(found) > 1:
        return None
    (result,) = found
    padded = ((1,) * (rank - len(arg.shape)) + arg.shape for arg, rows in pairs if not rows)
    return result if all(shape[result.axis] == 1 for shape in padded) else None


def _beside_ids(rows: Rows, axis: int, ids: Tensor) -> Rows | None:
    """Where the axes of `ids` take the place of `axis`."""
    if rows.axis == axis:
        return None
    return rows._replace(axis=rows.axis + (len(ids.shape) - 1) * (rows.axis > axis))
