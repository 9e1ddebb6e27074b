"""Why a call that the table lacks is refused, and what to write instead."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .nodes import tensors_of

_COMPLEX = "complex tensors are not supported: keep the real and imaginary parts as two real tensors"
SPARSE = "sparse tensors are not supported: use a dense one, or index_add on its indices and values"
_VARYING = (
    "the shape of its result depends on values: keep every element, and mask with torch.where, "
    "or find the positions beforehand and pass them in"
)
_NUMBER = "it makes a Python number of a tensor's value: keep it a tensor"


def depends_on_values(node: Any) -> bool:
    """Of a number, or of a tensor's shape."""
    example = node.meta.get("val")
    numbers = [example] if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool) else []
    return bool(free_unbacked_symbols([*numbers, *(n for x in tensors_of(node) for n in x.shape)]))


def never_expressible(node: Any) -> str | None:
    """The reason, if the call is where a value arises that no Graph can hold."""
    for has, reason in ((torch.is_complex, _COMPLEX), (lambda x: x.layout is not torch.strided, SPARSE)):
        if any(map(has, tensors_of(node))):
            return reason
    if depends_on_values(node):
        return _VARYING if tensors_of(node) else _NUMBER
    return None


def reads_sparse_weight(node: Any) -> bool:
    weights = (x for each in node.all_input_nodes if each.op != "call_function" for x in tensors_of(each))
    return any(x.layout is not torch.strided for x in weights)
