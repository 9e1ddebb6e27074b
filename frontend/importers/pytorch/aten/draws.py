"""PyTorch's random operators. No draw has a gradient."""

import math
from collections.abc import Callable

from ....tensor import Tensor
from ...common.refusals import refuse_unless
from .call import Call, Converter, each


def _uniform(c: Call) -> Tensor:
    return c.g.random_uniform(c.shape)


def _open_uniform(c: Call) -> Tensor:
    """Never 0 or 1, so that a logarithm of it is finite and not zero."""
    return c.g.maximum(_uniform(c), 2.0**-25)


def _normal(c: Call) -> Tensor:
    return c.g.random_normal(c.shape) * c.tensor("std", "float32") + c.tensor("mean", "float32")


def _cauchy(c: Call) -> Tensor:
    angle = (_open_uniform(c) - 0.5) * math.pi
    return c.g.sin(angle) / c.g.cos(angle) * c["sigma"] + c["median"]


def _geometric(c: Call) -> Tensor:
    return c.g.cast(c.g.log(_open_uniform(c)) / math.log1p(-c["p"]), "int32") + 1


def _multinomial(c: Call) -> Tensor:
    """Each draw is the class with the highest weight over an exponential draw of its own."""
    g, weights, count = c.g, c.x, c["num_samples"]
    refuse_unless(c["replacement"] or count == 1, "several draws without replacement are not supported")
    draws = g.maximum(g.random_uniform((*weights.shape[:-1], count, weights.shape[-1])), 2.0**-25)
    return g.argmax(weights[..., None, :] / -g.log(draws), -1)


def _drawn(draw: Callable[[Call], Tensor]) -> Converter:
    return lambda c: c.g.stop_gradient(c.g.cast(draw(c), c.dtype))


DRAWS: dict[str, Converter] = {
    **each("rand rand_like", _uniform),
    **each("randn randn_like", lambda c: c.g.random_normal(c.shape)),
    **each(
        "bernoulli",
        lambda c: c.g.cast(_uniform(c) < c.args.get("p", c["self"]), c.dtype),
        *("default", "p", "Tensor"),
    ),
    **each("normal", _drawn(_normal), "Tensor_Tensor", "Tensor_float", "float_Tensor", "float_float"),
    "normal_functional.default": _drawn(_normal),
    "log_normal.default": _drawn(lambda c: c.g.exp(_normal(c))),
    "uniform.default": _drawn(lambda c: _uniform(c) * (c["to"] - c["from"]) + c["from"]),
    "exponential.default": _drawn(lambda c: c.g.log(_open_uniform(c)) / -c["lambd"]),
    "cauchy.default": _drawn(_cauchy),
    "geometric.default": _drawn(_geometric),
    "multinomial.default": _drawn(_multinomial),
    "randperm.default": _drawn(lambda c: c.g.argsort(c.g.random_int(0, 2**30, c.shape))),
    **each(
        "randint randint_like",
        _drawn(lambda c: c.g.random_int(c.args.get("low", 0), c["high"], c.shape)),
        *("default", "low", "low_dtype"),
    ),
}
