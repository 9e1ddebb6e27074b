"""Replacing each call that the table lacks by PyTorch's decomposition of it.

Calls that are alike, as in the layers of one model, share one trace of their decomposition.
"""

import functools
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from .nodes import tensors_of, writes
from .table import converter_of, decompositions

# What a node's notes say of its value. The others say where it was called.
_OF_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "original_aten")


class HiddenWriteError(Exception):
    """A call writes to an operand though its schema does not say so, as an instance norm may."""


@functools.cache
def _table() -> dict[Any, Any]:
    return decompositions().materialize()


def _kind(x: Any) -> str:
    if isinstance(x, torch.Tensor):
        return f"{x.dtype} {x.device} {x.shape} {x.stride()} {x.storage_offset()}"
    return f"{type(x).__name__} {x}"


def in_core_operators(function: Any, *examples: Any) -> Any:
    """An fx module that writes to nothing but its operands. Decompositions may write, so they come first."""
    module = make_fx(function, _table())(*examples)
    if any(map(writes, module.graph.nodes)):
        module = make_fx(torch.func.functionalize(module), _table())(*examples)
    return module


def _traced(node: Any) -> Any:
    """A module of the call's distinct operands. A call in place works on a copy of its first."""
    sources = node.all_input_nodes

    def call(*operands: Any) -> Any:
        given = dict(zip(sources, operands, strict=True))
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        if node.target._schema.is_mutable:
            args = (args[0].clone(), *args[1:])
        return node.target(*args, **kwargs)

    # Left to itself, PyTorch would choose calls that serve only one of its libraries, and only some sizes.
    with tensors_of(node)[0].fake_mode, enable_python_dispatcher(), _ignore_backend_decomps():
        examples = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, [x.meta["val"] for x in sources])
        module = in_core_operators(call, *examples)
    if any(map(writes, module.graph.nodes)):
        raise HiddenWriteError
    return module


def _replace(module: Any, node: Any, inner: Any) -> None:
    graph = module.graph
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    place = {key: note for key, note in node.meta.items() if key not in _OF_THE_VALUE}
    with graph.inserting_before(node):
        result = graph.graph_copy(inner.graph, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta = place | {"val": original.meta.get("val")}
        if original.op == "get_attr":
            copy.target = f"{copy.name}_of_{node.name}"
            setattr(module, copy.target, getattr(inner, original.target))
    _rewire(node, result)


def _rewire(node: Any, result: Any) -> None:
    if isinstance(result, list | tuple):
        for user in list(node.users):
            _rewire(user, result[user.args[1]])
    else:
        node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _signature(node: Any) -> tuple[Any, ...]:
    sources = node.all_input_nodes
    layout = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: {sources.index(x)})
    return node.target, repr(layout), *(_kind(x.meta["val"]) for x in sources)


def decompose(module: Any) -> None:
    """A write in place must be seen only through its result. A failure leaves the module as it was."""
    signatures = {
        node: _signature(node)
        for node in module.graph.nodes
        if hasattr(node.target, "_schema") and not converter_of(node.target) and tensors_of(node)
    }
    samples = {signature: node for node, signature in signatures.items()}
    traces = {signature: _traced(node) for signature, node in samples.items()}
    # From the end, since replacing a call may make two operands of a later one the same.
    for node in reversed(signatures):
        _replace(module, node, traces[signatures[node]])
