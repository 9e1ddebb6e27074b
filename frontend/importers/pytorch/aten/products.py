"""PyTorch's matrix products."""

from ...common import arithmetic
from ...common.values import tensor
from .call import Call, Converter, each

PRODUCTS: dict[str, Converter] = {
    **each("addmm bmm linear matmul mm", Call.by_tvm),
    "einsum.default": lambda c: arithmetic.einsum(c.g, c["equation"], [tensor(c.g, x) for x in c["tensors"]]),
}
