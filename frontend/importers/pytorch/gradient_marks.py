"""Edits of a trace that say where gradients stop, are hooked and are taken. Decomposition would lose that."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..common.refusals import refuse_unless
from .aten.call import arguments
from .marks import ops

aten = torch.ops.aten
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
# Where each kind of block has its body among its arguments. The body's operands follow.
_BODY = {torch.ops.higher_order.wrap_with_autocast: 4, _GRAD_MODE: 1}
_DETACHES = (aten.detach.default, aten.detach_.default)
_HOISTED = (ops.hooked.default, ops.watched.default)


def shared_operand(node: Any) -> tuple[Any, bool]:
    """The operand whose memory a call's result shares, or None, and whether the call writes to it."""
    schema = getattr(node.target, "_schema", None)
    # `torch.tensor(x)` is such a call.
    if schema and schema.name == "aten::to" and arguments(node)["copy"]:
        return None, False
    for each in schema.arguments if schema else ():
        if each.alias_info and isinstance(operand := arguments(node)[each.name], torch.fx.Node):
            return operand, each.alias_info.is_write
    return None, False


def _is_written(node: Any) -> bool:
    """Itself, or through a view."""
    sharing = (user for user in node.users if shared_operand(user)[0] is node)
    return any(shared_operand(user)[1] or _is_written(user) for user in sharing)


def _is_temporary(node: Any) -> bool:
    return node.op == "call_function" and len(node.users) == 1 and not shared_operand(node)[0]


def _is_float(node: Any) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _stop_after(node: Any) -> None:
    if _is_float(node):
        with node.graph.inserting_after(node):
            marker = node.graph.call_function(ops.stop_gradient.default, (node,))
        marker.meta.update(node.meta)
        node.replace_all_uses_with(marker, lambda user: user is not marker)


def _stop_before(node: Any, operand: Any) -> None:
    with node.graph.inserting_before(node):
        marker = node.graph.call_function(ops.stop_gradient.default, (operand,))
    marker.meta.update(node.meta | {"val": operand.meta["val"].detach().clone()})
    node.replace_input_with(operand, marker)


class _Stops:
    def __init__(self, program: Any, state: Iterable[str]) -> None:
        signature = program.graph_signature
        frozen = (name for name, own in signature.inputs_to_parameters.items() if _is_frozen(program, own))
        self._state = {*signature.inputs_to_buffers, *frozen, *state}
        self._top = program.graph
        self._hoisted: set[Any] = set()
        # What each placeholder of a block stands for outside it, and what each of its results inside.
        self._same: dict[Any, Any] = {}
        for module in program.graph_module.modules():
            for call in (node for node in module.graph.nodes if node.target in _BODY):
                body, operands = self._block(call)
                self._same |= zip(body.find_nodes(op="placeholder"), operands, strict=True)
                results = body.output_node().args[0]
                self._same |= {x: results[x.args[1]] for x in call.users if x.target is operator.getitem}

    def _block(self, call: Any) -> tuple[Any, list[Any]]:
        getter, *operands = call.args[_BODY[call.target] :]
        return getattr(call.graph.owning_module, getter.target).graph, operands

    def _views(self, node: Any) -> Iterator[Any]:
        """The node, and then each that it is a view of."""
        while node is not None:
            yield node
            node = self._same.get(node) or shared_operand(node)[0]

    def _is_state(self, node: Any) -> bool:
        *_, root = self._views(node)
        return root.graph is self._top and root.op == "placeholder" and root.name in self._state

    def mark(self, node: Any) -> None:
        target, writes = shared_operand(node)
        if node.target in _DETACHES:
            if not self._is_state(node):
                # The marker makes a copy, so a write to it would not reach the original.
                alone = node.target is aten.detach_.default or _is_temporary(node.args[0])
                refuse_unless(alone or not _is_written(node), "it changes a detached tensor in place")
                _stop_after(node)
        elif writes and self._is_state(target) and any(x.target in _DETACHES for x in self._views(target)):
            self._stop_operands(node)
        elif node.target is _GRAD_MODE and not node.args[0]:
            given = self._block(node)[0].find_nodes(op="placeholder")
            written = [x for x in given if _is_float(x) and _is_written(x)]
            refuse_unless(all(map(self._is_state, written)), "it changes a tensor in place under no_grad")
            if written:
                # A marker on a result would cut later writes off from the buffer.
                self._stop_operands(node)
            else:
                for user in [user for user in node.users if user.target is operator.getitem]:
                    _stop_after(user)

    def _stop_operands(self, node: Any) -> None:
        for operand in node.all_input_nodes:
            if _is_float(operand) and not self._is_state(operand):
                _stop_before(node, operand)

    def hoist(self, marker: Any) -> None:
        """To just after its operand, for all of that tensor's uses. Earlier markers come after later ones."""
        (x,) = marker.args
        *views, root = self._views(x)
        writes = (shared_operand(each)[1] for each in views)
        only_written_so_far = all(writes) and root.graph is marker.graph
        refuse_unless(
            x.op != "placeholder" or x.graph is self._top,
            "a hook or autograd.grad under autocast or no_grad is on a tensor from outside that block",
        )
        refuse_unless(
            not views or x in self._same or only_written_so_far or not _is_written(root),
            "a hook or autograd.grad is on a view of a tensor that is changed in place",
        )
        last = x.graph.find_nodes(op="placeholder")[-1] if x.op == "placeholder" else x
        last.append(marker)
        x.replace_all_uses_with(marker, lambda user: user.target not in _HOISTED or user in self._hoisted)
        self._hoisted.add(marker)


def _is_frozen(program: Any, name: str) -> bool:
    return not program.state_dict[name].requires_grad


def mark_gradients(program: Any, state: Iterable[str] = ()) -> None:
    """`state` names inputs that never have a gradient, as buffers do not."""
    stops = _Stops(program, state)
    nodes = [node for module in program.graph_module.modules() for node in module.graph.nodes]
    for node in nodes:
        # A hook that was removed has no rule to use its incoming gradient.
        if node.target in _HOISTED and any(user.users for user in node.users):
            stops.hoist(node)
    for node in nodes:
        stops.mark(node)
