"""PyTorch's sums, extremes, moments and norms over axes."""

import math
from collections.abc import Callable

import numpy as np

from .....ir.ops.base import with_size
from ....arguments import as_axes, as_axis
from ....operators.reduce import count_along
from ....sizes import Size
from ....tensor import Tensor
from ...common import arithmetic, indexing
from ...common.arithmetic import root
from .call import Call, Converter, each


def _reduction(reduce: Callable[..., Tensor]) -> Converter:
    """No axes means all of them."""

    def convert(c: Call) -> Tensor:
        x, axes = c.tensor("self", c.dtype), c.args.get("dim")
        if axes == [] and c.target.__name__ == "any.dims":
            return x
        axes = range(len(x.shape)) if axes in (None, []) or not x.shape else np.ravel(axes)
        return reduce(c.g, x, [as_axis(axis, x) for axis in axes], bool(c.args.get("keepdim")))

    return convert


def _extreme_with_position(c: Call) -> tuple[Tensor, Tensor]:
    g, x, axis = c.g, c.x, as_axis(c["dim"], c.x)
    order = g._countable(x)
    position = g.argmax(
        order if c.target.__name__ == "max.dim" else arithmetic.reversed_order(order), axis, True
    )
    value = indexing.gathered(g, x, indexing.element_coordinates(g, position, axis))
    shape = position.shape if c["keepdim"] else with_size(x.shape, axis)
    return g.reshape(value, shape), g.reshape(position, shape)


def _vector_norm(c: Call) -> Tensor:
    g, order, over = c.g, c["ord"], (c["dim"] or None, c["keepdim"])
    sizes = g.abs(c.x)
    if math.isinf(order):
        return (g.max if order > 0 else g.min)(sizes, *over)
    if order == 0:
        return g.sum(g.cast(~g.equal(sizes, 0.0), "float32"), *over)
    if order >= 1:
        return root(g, g.sum(sizes**order, *over), order)
    # The slope at zero is infinite, but PyTorch gives such an element no gradient.
    zero = g.equal(sizes, 0.0)
    powers = g.where(zero, 0.0 if order > 0 else math.inf, g.where(zero, 1.0, sizes) ** order)
    return root(g, g.sum(powers, *over), order)


def _variance(c: Call) -> Tensor:
    correction = 1 if c["correction"] is None else c["correction"]
    g, x, over = c.g, c.x, (c["dim"] or None, c["keepdim"])
    count = count_along(x, as_axes(over[0], x))
    if correction == int(correction) >= 0 and (isinstance(count, Size) or count > correction):
        return g.var(x, *over, int(correction))
    return g.var(x, *over) * count / g.relu(g.scalar(count) - float(correction))


def _mean_beside(c: Call) -> Tensor:
    return c.g.mean(c.x, c["dim"] or None, c["keepdim"])


def _position(c: Call) -> Tensor:
    x = c.g._countable(c.x)
    x = x if c.target.__name__.startswith("argmax") else arithmetic.reversed_order(x)
    return c.g.argmax(x, c["dim"], c["keepdim"])


REDUCTIONS: dict[str, Converter] = {
    "_softmax.default": lambda c: c.g.softmax(c.x, c["dim"]),
    "_log_softmax.default": lambda c: c.g.log_softmax(c.x, c["dim"]),
    **each("argmax argmin", _position),
    "sum.dim_IntList": _reduction(lambda g, *over: g.sum(*over)),
    **each("mean", _reduction(lambda g, *over: g.mean(*over)), "default", "dim"),
    **each("amax max", _reduction(lambda g, *over: g.max(*over))),
    **each("amin min", _reduction(lambda g, *over: g.min(*over))),
    **each("any", _reduction(lambda g, *over: g.max(*over)), "default", "dim", "dims"),
    **each("prod", _reduction(lambda g, *over: g.prod(*over)), "default", "dim_int"),
    **each("max min", _extreme_with_position, "dim"),
    "var.correction": _variance,
    "std.correction": lambda c: root(c.g, _variance(c)),
    "std_mean.correction": lambda c: (root(c.g, _variance(c)), _mean_beside(c)),
    "var_mean.correction": lambda c: (_variance(c), _mean_beside(c)),
    "linalg_vector_norm.default": _vector_norm,
}
