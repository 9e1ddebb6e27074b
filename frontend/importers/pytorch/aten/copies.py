"""The forms of PyTorch's views that make a copy, and which it does not decompose."""

import math

from ....arguments import as_axis
from ....sizes import is_negative, least
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter


def _narrowed(c: Call) -> Tensor:
    axis = as_axis(c["dim"], c.x)
    start = c["start"] + c.x.shape[axis] if is_negative(c["start"]) else c["start"]
    return c.g.slice(c.x, axis, start, start + c["length"])


def _unbound(c: Call) -> tuple[Tensor, ...]:
    axis = as_axis(c["dim"], c.x)
    refuse_unless(isinstance(c.x.shape[axis], int), "the number of results must be fixed")
    return tuple(c.x[(slice(None),) * axis + (n,)] for n in range(int(c.x.shape[axis])))


def _resized(c: Call) -> Tensor:
    count = math.prod(c.shape)
    refuse_unless(
        least(math.prod(c.x.shape) - count) >= 0, "the new elements would have no value: pad instead"
    )
    plain = c.node.args[0].meta["val"].is_contiguous() and c.node.meta["val"].is_contiguous()
    refuse_unless(plain, "only a contiguous tensor can be resized")
    return c.g.reshape(c.g.reshape(c.x, [-1])[:count], c.shape)


COPIES: dict[str, Converter] = {
    "narrow_copy.default": _narrowed,
    "permute_copy.default": lambda c: c.g.transpose(c.x, c["dims"]),
    "view_copy.default": lambda c: c.g.reshape(c.x, c.shape),
    "unbind_copy.int": _unbound,
    "resize.default": _resized,
}
