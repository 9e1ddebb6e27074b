"""A trace under autocast, or of a model in halves, as a build in one precision.

Each product is as narrow as it is in PyTorch. All else is computed in float32, and is rounded only where it
leaves the graph, or where a cast to a half is read in a wider type again.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .....ir.ops import OPS, Kind
from ....tensor import Tensor
from ...common.values import Contents, Value
from ..aten.halves import Halves
from ..aten.nodes import tensors_of
from ..gradient_marks import shared_operand

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def _precision_of(product: Tensor, example: Any) -> str:
    if example.dtype in _NAMES:
        return _NAMES[example.dtype]
    library = torch.backends.cudnn.conv if "conv" in product._op else torch.backends.cuda.matmul
    return "tf32" if example.is_cuda and library.fp32_precision == "tf32" else "fp32"


def _is_widened(node: Any, dtype: Any) -> bool:
    """Itself, or through a view."""
    return any(
        _is_widened(user, dtype)
        if shared_operand(user)[0] is node
        else any(x.dtype != dtype for x in tensors_of(user)[:1])
        for user in node.users
    )


class TracedPrecision(Halves):
    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._products: dict[Tensor, str] = {}

    def result(self, node: Any, x: Value, made: Sequence[Tensor]) -> Value:
        for each in made:
            if each._op in OPS and OPS[each._op].kind in (Kind.CONTRACTION, Kind.ATTENTION):
                self._products[each] = _precision_of(each, node.meta["val"])
        return super().result(node, x, made)

    def _rounds(self, node: Any, made: Sequence[Tensor]) -> bool:
        dtype = node.meta["val"].dtype
        converts = node.target is torch.ops.aten._to_copy.default and node.args[0].meta["val"].dtype != dtype
        return converts and _is_widened(node, dtype)

    def settle(self) -> str:
        """The build's precision. Products that have another are kept in float32."""
        used = set(self._products.values())
        chosen = next((name for name in ("bf16", "fp16", "tf32") if name in used), "fp32")
        self._contents.g._precise.update(x for x, name in self._products.items() if name != chosen)
        return chosen
