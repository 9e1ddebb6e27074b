"""PyTorch's matrix products."""

from ....graph import Graph
from ....tensor import Tensor
from ...common.values import tensor
from .call import Call, Converter, each


def _product(g: Graph, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == "float32":
        return a @ b
    if len(b.shape) == 1:
        return g.sum(a * b, -1)
    return g.sum(a[..., None] * (b if len(a.shape) == 1 else b[..., None, :, :]), -2)


def _matmul(c: Call) -> Tensor:
    first, second = list(c.args)[:2]
    return _product(c.g, c.tensor(first), c.tensor(second))


def _linear(c: Call) -> Tensor:
    result = _product(c.g, c.x, c.g.transpose(c.tensor("weight")))
    return result if c["bias"] is None else result + c.tensor("bias")


def _addmm(c: Call) -> Tensor:
    """A `beta` of zero drops the first operand, even its NaNs."""
    result = _product(c.g, c.tensor("mat1"), c.tensor("mat2"))
    result = result if c["alpha"] == 1 else result * c.tensor("alpha", c.dtype)
    if c["beta"] == 0:
        return result
    return (c.x if c["beta"] == 1 else c.x * c.tensor("beta", c.dtype)) + result


PRODUCTS: dict[str, Converter] = {
    **each("bmm matmul mm", _matmul),
    "linear.default": _linear,
    "addmm.default": _addmm,
    "einsum.default": lambda c: c.g.einsum(c["equation"], *(tensor(c.g, x) for x in c["tensors"])),
}
