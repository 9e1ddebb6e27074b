"""PyTorch's products of groups, each of which ends at an offset."""

from ....graph import Graph
from ....sizes import Dim
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from ...common.values import tensor
from .call import Call, Converter, each

# What `transformers` calls in place of `torch._grouped_mm`, since PyTorch traces that only in bfloat16.
FALLBACK = "transformers.grouped_mm_fallback"


def _checked_ends(g: Graph, offsets: Tensor, length: Dim) -> Tensor:
    before = g._emit("take", offsets, g._iota(*offsets.shape) - 1, axis=0)
    holds = g.min((before <= offsets) & (offsets <= g._full(length, "int32")))
    problem = "the offsets of a grouped product fall, are negative or pass the end"
    return g._asserted(g.where(holds, offsets, 0), holds, problem)


def _grouped_mm(c: Call) -> Tensor:
    """What lies after the last offset gives zeros, where PyTorch may leave it unset."""
    g, (first, second, offsets, *_) = c.g, c.args.values()
    refuse_unless(c.args.get("bias") is None, "a bias is not supported: add it afterwards")
    a, b = tensor(g, first), tensor(g, second)
    ranks = len(a.shape), len(b.shape)
    refuse_unless((offsets is None) == (ranks == (3, 3)), "it needs offsets just if an operand is a matrix")
    if offsets is None:
        return a @ b
    ends = _checked_ends(g, tensor(g, offsets), a.shape[0] if ranks == (2, 3) else b.shape[ranks == (3, 2)])
    if ranks == (2, 3):
        return g._emit("grouped_matmul", a, b, ends)
    if ranks == (2, 2):
        return g._emit("grouped_weight_grad", g.transpose(a), b, ends)
    return g.transpose(g._emit("grouped_matmul", g.transpose(b), g.transpose(a, (0, 2, 1)), ends))


GROUPED: dict[str, Converter] = each("_grouped_mm grouped_mm", _grouped_mm)
