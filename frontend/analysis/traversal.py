"""Walks over a Graph's nodes. None recurses, since a graph may be any depth."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ...ir.ops import OPS
from ...ir.ops.axes import Fates, elementwise, mixed
from ...ir.support.reachable import reachable
from ..recorder import Recorder
from ..tensor import Tensor

_Result = TypeVar("_Result")


# The Graph's own nodes that have the value of their first operand, or in that mode of the only one.
_PASSING = ("alias", "by_mode", "checked", "required", "factor", "read_state", "write_state")


def operands(graph: Recorder, node: Tensor, training: bool | None = None) -> tuple[Tensor, ...]:
    """What the node reads in that mode, or in either."""
    args = graph._rewired.get(node, node._args)
    if node._op == "by_mode" and training is not None:
        return args[:1] if training else args[1:]
    return args


def fates(node: Tensor, args: Sequence[Tensor]) -> Fates:
    """What the node does with the axes of `args`, its operands."""
    types = [x._type for x in args]
    if node._op in OPS:
        return OPS[node._op].fates(node._type, types, node._attrs)
    return (elementwise if node._op in _PASSING else mixed)(node._type, *types)


def ordered(graph: Recorder, roots: Iterable[Tensor], training: bool | None = None) -> list[Tensor]:
    """The roots and all that they need: operands first, and otherwise in the order they were written."""
    live = reachable(roots, lambda node: operands(graph, node, training))
    pending = sorted(live, key=lambda node: -node._number)
    done: dict[Tensor, None] = {}
    while pending:
        missing = [arg for arg in operands(graph, pending[-1], training) if arg not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def source_of(graph: Recorder, node: Tensor) -> Tensor:
    """The earliest node that holds the same set of values."""
    while node._op in ("alias", "reshape", "transpose", "broadcast_to", "stop_gradient"):
        node = operands(graph, node)[0]
    return node


def stored_matrix(graph: Recorder, x: Tensor) -> tuple[Tensor, bool] | None:
    """The 2-D parameter that `x` is, and whether `x` is its transpose."""
    transposed = False
    while len(x.shape) == 2 and x._op in ("alias", "transpose"):
        x, transposed = operands(graph, x)[0], transposed ^ (x._op == "transpose")
    return (x, transposed) if len(x.shape) == 2 and x._op == "parameter" else None


def is_softmax(x: Tensor) -> bool:
    return is_softmax(x._args[0]) if x._op in ("alias", "reshape") else x._operator == "softmax"


def remembered(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For what a Session asks on every step. Any edit of the graph clears it."""

    @functools.wraps(function)
    def call(graph: Recorder, *args: Any) -> _Result:
        if (function, args) not in graph._memo:
            graph._memo[function, args] = function(graph, *args)
        return graph._memo[function, args]

    return call
