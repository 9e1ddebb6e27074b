"""PyTorch's rarer sums of products."""

import string

from ....tensor import Tensor
from .call import Call, Converter


def _added(equation: str, *names: str) -> Converter:
    """A `beta` of zero drops the first operand, even its NaNs."""

    def convert(c: Call) -> Tensor:
        result = c.g.einsum(equation, *map(c.tensor, names)) * c.tensor("alpha", c.dtype)
        return result if c["beta"] == 0 else result + c.x * c.tensor("beta", c.dtype)

    return convert


def _trilinear(c: Call) -> Tensor:
    """Each operand lacks the axes that are listed for it."""
    rank = len(c.x.shape) + len(c["expand1"])

    def without(name: str) -> str:
        lacking = {axis % rank for axis in c[name]}
        return "".join(string.ascii_letters[axis] for axis in range(rank) if axis not in lacking)

    equation = f"{without('expand1')},{without('expand2')},{without('expand3')}->{without('sumdim')}"
    return c.g.einsum(equation, *map(c.tensor, ("i1", "i2", "i3")))


CONTRACTIONS: dict[str, Converter] = {
    "addmv.default": _added("ij,j->i", "mat", "vec"),
    "addbmm.default": _added("bij,bjk->ik", "batch1", "batch2"),
    "_trilinear.default": _trilinear,
}
