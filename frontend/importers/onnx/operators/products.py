"""Matrix products."""

import numpy as np

from .....ir.ops.base import broadcast
from ....tensor import Tensor
from ...common.indexing import filled
from ...common.refusals import refuse_unless
from ...common.values import Value, is_empty
from ..node import Converter, Node


def _product(n: Node, a: Value, b: Value) -> Tensor:
    if not (is_empty(a) and is_empty(b)):
        return n.g.matmul(a, b)
    shape = np.matmul(a, b).shape
    return filled(n.g, shape, np.zeros((), a.dtype))


def _gemm(n: Node) -> Tensor | None:
    if not len(n.inputs[0].shape) == len(n.inputs[1].shape) == 2:
        return None
    alpha, beta, bias = n.attrs.get("alpha", 1.0), n.attrs.get("beta", 1.0), n.optional(2)
    a, b = (x if is_empty(x) else n.tensor(position) for position, x in enumerate(n.inputs[:2]))
    a = a if alpha == 1 else a * alpha
    a, b = (
        x if not n.attrs.get(flag) else x.T if isinstance(x, np.ndarray) else n.g.transpose(x)
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    result = _product(n, a, b)
    if bias is None:
        return result
    fits = broadcast("Gemm", result.shape, bias.shape) == result.shape
    refuse_unless(fits, f"needs a bias that broadcasts to {result._type}, but got {bias._type}")
    return result + (bias if beta == 1 else bias * beta)


CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda n: _product(n, *n.inputs),
    "Gemm": _gemm,
    "Einsum": lambda n: n.g.einsum(n.attrs.text("equation", ""), *n.tensors()),
}
