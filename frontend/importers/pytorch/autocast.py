"""Finding the calls that a module makes with autocast switched off."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch

from .aten.nodes import FULL_PRECISION, in_full_precision
from .private_writes import written_by

_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
# Where each has its body among its arguments. The body's operands follow.
_BODY = {_AUTOCAST: 4, _GRAD_MODE: 1}
_DEVICES = ("cpu", "cuda", "mps", "xpu")


class _NoCasts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableAutocast():
            return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def autocast_kept() -> Iterator[None]:
    """Leaves autocast as it finds it, also after an error."""
    before = {name: (torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in _DEVICES}
    try:
        yield
    finally:
        _set_autocast(before)


@contextlib.contextmanager
def seeming_autocast() -> Iterator[None]:
    """Many modules switch autocast off only if it is on. Here it is on, to float32, and casts nothing."""
    with autocast_kept():
        _set_autocast(dict.fromkeys(_DEVICES, (True, torch.float32)))
        with _NoCasts():
            yield


def _set_autocast(states: dict[str, tuple[bool, Any]]) -> None:
    for device, (enabled, dtype) in states.items():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _nodes(module: Any) -> list[Any]:
    """Those of its blocks too."""
    return [node for each in module.modules() if hasattr(each, "graph") for node in each.graph.nodes]


def has_halves(program: Any) -> bool:
    values = (node.meta.get("val") for node in _nodes(program.graph_module))
    return any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in values)


def mark_full_precision(program: Any) -> None:
    """Decomposition keeps the marks of a graph's own calls but not of a block's, so blocks are opened.

    So is a `no_grad` that writes nothing. Its results must have been marked by now.
    """
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        _open_blocks(program.graph_module)


def _open_blocks(module: Any) -> None:
    for node in [node for node in module.graph.nodes if node.target in _BODY]:
        body = getattr(module, node.args[_BODY[node.target]].target)
        _open_blocks(body)
        matters = node.target is _AUTOCAST or any(map(written_by, body.graph.nodes))
        if node.target is _AUTOCAST and not node.args[2]:
            for inner in body.graph.nodes:
                inner.meta["custom"] = {**inner.meta.get("custom", {}), FULL_PRECISION: True}
        elif matters and not any(map(in_full_precision, body.graph.nodes)):
            continue
        _inline(module, node, body)
    module.recompile()


def _inline(module: Any, call: Any, body: Any) -> None:
    graph, (getter, *operands) = module.graph, call.args[_BODY[call.target] :]
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(call):
        results = graph.graph_copy(body.graph, copies)
    for inner in body.graph.find_nodes(op="get_attr"):
        copies[inner].target = f"{getter.target}_{inner.target}"
        setattr(module, copies[inner].target, getattr(body, inner.target))
    for user in list(call.users):
        user.replace_all_uses_with(results[user.args[1]] if user.target is operator.getitem else results)
        graph.erase_node(user)
    graph.erase_node(call)
    graph.erase_node(getter)
    delattr(module, getter.target)
