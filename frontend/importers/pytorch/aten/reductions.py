"""PyTorch's sums, extremes, moments and norms over axes."""

import math
from collections.abc import Callable

import numpy as np

from .....ir.ops.base import with_size
from ....arguments import as_axis
from ....tensor import Tensor
from ...common import arithmetic, indexing
from ...common.arithmetic import root
from ...common.refusals import refuse_unless
from .call import Call, Converter, each


def _reduction(reduce: Callable[..., Tensor]) -> Converter:
    """No axes means all of them."""

    def convert(c: Call) -> Tensor:
        x, axes = c.tensor("self", c.dtype), c.args.get("dim")
        axes = range(len(x.shape)) if axes in (None, []) or not x.shape else np.ravel(axes)
        return reduce(c.g, x, [as_axis(axis, x) for axis in axes], bool(c.args.get("keepdim")))

    return convert


def _extreme_with_position(c: Call) -> tuple[Tensor, Tensor]:
    g, x, axis = c.g, c.x, as_axis(c["dim"], c.x)
    position = g.argmax(x if c.target.__name__ == "max.dim" else arithmetic.reversed_order(x), axis, True)
    value = indexing.gathered(g, x, indexing.element_coordinates(g, position, axis))
    shape = position.shape if c["keepdim"] else with_size(x.shape, axis)
    return g.reshape(value, shape), g.reshape(position, shape)


def _vector_norm(c: Call) -> Tensor:
    g, order, over = c.g, c["ord"], (c["dim"] or None, c["keepdim"])
    sizes = g.abs(c.x)
    if math.isinf(order):
        return (g.max if order > 0 else g.min)(sizes, *over)
    refuse_unless(order >= 1, f"the order {order} is not supported")
    return root(g, g.sum(sizes**order, *over), order)


def _variance(c: Call) -> Tensor:
    correction = 1 if c["correction"] is None else c["correction"]
    refuse_unless(correction == int(correction), "a fractional correction is not supported")
    return c.g.var(c.x, c["dim"] or None, c["keepdim"], int(correction))


REDUCTIONS: dict[str, Converter] = {
    **each("_log_softmax _softmax argmax argmin mean", Call.by_tvm),
    "sum.dim_IntList": _reduction(lambda g, *over: g.sum(*over)),
    "mean.dim": _reduction(lambda g, *over: g.mean(*over)),
    **each("amax max", _reduction(lambda g, *over: g.max(*over))),
    **each("amin min", _reduction(lambda g, *over: g.min(*over))),
    **each("any", _reduction(lambda g, *over: g.max(*over)), "default", "dim", "dims"),
    **each("prod", _reduction(arithmetic.product), "default", "dim_int"),
    **each("max min", _extreme_with_position, "dim"),
    "var.correction": _variance,
    "std.correction": lambda c: root(c.g, _variance(c)),
    "std_mean.correction": lambda c: (
        root(c.g, _variance(c)),
        c.g.mean(c.x, c["dim"] or None, c["keepdim"]),
    ),
    "linalg_vector_norm.default": _vector_norm,
}
