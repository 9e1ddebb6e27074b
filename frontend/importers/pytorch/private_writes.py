"""Whether a trace's writes are seen only through their results, so that each can make a new tensor.

Any other must be traced again as a whole, for PyTorch to follow each write through its target's views.
"""

from typing import Any

import torch

from ....ir.support.reachable import reachable
from ..torch_names import COUNT_OF_BATCHES
from .aten.call import arguments
from .aten.nodes import tensors_of

aten = torch.ops.aten


def _memory(node: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in tensors_of(node) if x.layout is torch.strided}


def written_by(node: Any) -> list[int]:
    """Positions among its arguments."""
    listed = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    return [n for n, each in enumerate(listed) if each.alias_info and each.alias_info.is_write]


def _unread_counts(graph: Any) -> set[Any]:
    """The additions to batch norms' counts of batches, where nothing else reads them."""
    found: set[Any] = set()
    for node in graph.find_nodes(op="placeholder"):
        if node.name.endswith(COUNT_OF_BATCHES):
            later = set(reachable(list(node.users), lambda x: x.users))
            if all(x.target is aten.add_.Tensor and _memory(x) == _memory(node) for x in later):
                found |= later
    return found


def _trains_norm(node: Any) -> bool:
    return node.target is aten.batch_norm.default and arguments(node)["training"]


def _keeps_statistics_to_itself(node: Any) -> bool:
    """Of a batch norm in training, whose running statistics Graph's own operator updates."""
    statistics = filter(None, map(arguments(node).get, ("running_mean", "running_var")))
    return all(
        x.op == "placeholder" and all(_trains_norm(user) and user.users for user in x.users)
        for x in statistics
    )


def keep_idle_dropouts_as_views(module: Any) -> None:
    """A dropout that drops nothing returns its operand itself, but is traced as a copy."""
    for node in module.graph.nodes:
        if node.target is aten.dropout.default and not (arguments(node)["train"] and arguments(node)["p"]):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    module.recompile()


def writes_are_private(module: Any) -> bool:
    """Not if it has a block, whose writes are not looked into."""
    if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in module.graph.nodes):
        return False
    order = {node: n for n, node in enumerate(module.graph.nodes)}
    # `as_strided` can reach any of its operand's memory.
    strided = {x for node in order if node.target is aten.as_strided.default for x in _memory(node)}
    counts = _unread_counts(module.graph)
    # For each piece of memory, the last call that reads a tensor that lies in it so far.
    last_reads: dict[int, int] = {}
    originals: dict[int, int] = {}

    def memory_of(node: Any) -> set[int]:
        return {originals.get(x, x) for x in _memory(node)}

    for node, now in order.items():
        if node.target is aten.alias.default:
            originals |= zip(_memory(node), memory_of(node.args[0]), strict=False)
        if written := [] if node in counts else written_by(node):
            target = node.args[0] if written == [0] else None
            if not isinstance(target, torch.fx.Node) or any(
                x in strided or last_reads[x] > now for x in memory_of(target)
            ):
                return False
        elif _trains_norm(node) and not _keeps_statistics_to_itself(node):
            return False
        last = len(order) if node.op == "placeholder" else max(map(order.__getitem__, node.users), default=0)
        for memory in memory_of(node):
            last_reads[memory] = max(last_reads.get(memory, 0), last)
    return True
