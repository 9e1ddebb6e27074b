"""Walks over a Graph's nodes. None recurses, since a graph may be any depth."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar

from ...ir.ops import OPS
from ...ir.ops.axes import Fates, elementwise, mixed
from ...ir.support.reachable import reachable
from ..recorder import Recorder
from ..tensor import Tensor

_Result = TypeVar("_Result")


# The Graph's own nodes that have the value of their first operand, or in that mode of the only one.
_PASSING = ("alias", "by_mode", "checked", "required", "read_state", "write_state", "asserted")


def operands(graph: Recorder, node: Tensor, training: bool | None = None) -> tuple[Tensor, ...]:
    """What the node's value reads in that mode. With no mode, all of its operands."""
    args = graph._rewired.get(node, node._args)
    if node._op == "by_mode" and training is not None:
        return args[:1] if training else args[1:]
    return args[:1] if node._op == "custom" and training is not None else args


def operands_with_joint(graph: Recorder, node: Tensor, training: bool | None = None) -> tuple[Tensor, ...]:
    """Also the way that a custom gradient takes."""
    return operands(graph, node, None if node._op == "custom" else training)


def live_operands(
    graph: Recorder, node: Tensor, training: bool, live: Container[Tensor]
) -> tuple[Tensor, ...]:
    """Those that lowering gives it, when `live` is all that is lowered."""
    given = operands_with_joint(graph, node, training)
    return given[:1] if node._op == "custom" and given[1] not in live else given


def needed_with_rules(graph: Recorder, roots: Iterable[Tensor], training: bool | None = None) -> set[Tensor]:
    """All that it takes to compute the roots and to differentiate them."""

    def follow(node: Tensor) -> tuple[Tensor, ...]:
        args = operands_with_joint(graph, node, training)
        return (*args, graph._rules[node]) if node in graph._rules else args

    return reachable(roots, follow)


def fates(node: Tensor, args: Sequence[Tensor]) -> Fates:
    """What the node does with the axes of `args`, its operands."""
    types = [x._type for x in args]
    if node._op in OPS:
        return OPS[node._op].fates(node._type, types, node._attrs)
    return (elementwise if node._op in _PASSING else mixed)(node._type, *types)


def ordered(graph: Recorder, roots: Iterable[Tensor], training: bool | None = None) -> list[Tensor]:
    """The roots and all that they need: operands first, and otherwise in the order they were written."""
    follow = functools.partial(operands, graph, training=training)
    return _in_order(reachable(roots, follow), follow)


def ordered_with_rules(
    graph: Recorder, roots: Iterable[Tensor], training: bool | None = None
) -> list[Tensor]:
    follow = functools.partial(operands_with_joint, graph, training=training)
    return _in_order(needed_with_rules(graph, roots, training), follow)


def lowered(graph: Recorder, roots: Sequence[Tensor], training: bool) -> list[Tensor]:
    """With the custom gradients, unless nothing can apply them."""
    nodes = ordered(graph, roots, training)
    applies = graph._rules and (training or any(node._op == "grad" for node in nodes))
    return ordered_with_rules(graph, roots, training) if applies else nodes


def _in_order(live: Iterable[Tensor], follow: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    pending = sorted(live, key=lambda node: -node._number)
    done: dict[Tensor, None] = {}
    while pending:
        missing = [arg for arg in follow(pending[-1]) if arg not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def source_of(graph: Recorder, node: Tensor) -> Tensor:
    """The earliest node that holds the same set of values."""
    same = ("alias", "reshape", "transpose", "broadcast_to", "stop_gradient", "custom")
    while node._op in same or (node._op == "as_integer" and node._args[0].dtype != "int64"):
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
