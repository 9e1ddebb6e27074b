"""PyTorch's operators that fill a new tensor."""

import numpy as np

from ....tensor import Tensor
from ...common import indexing
from .call import Call, Converter, each


def _filled(name: str | None) -> Converter:
    return lambda c: indexing.filled(c.g, c.shape, c.tensor(name, c.dtype) if name else np.zeros((), c.dtype))


def _bernoulli(c: Call) -> Tensor:
    return c.g.cast(c.g.random_uniform(c.shape) < c.args.get("p", c["self"]), c.dtype)


CREATION: dict[str, Converter] = {
    "expand.default": _filled("self"),
    "copy.default": _filled("src"),
    **each("full full_like", _filled("fill_value")),
    **each(
        "eye",
        lambda c: c.g.cast(c.g.equal(c.g._iota(c.shape[0], 1), c.g._iota(c.shape[1])), c.dtype),
        "default",
        "m",
    ),
    "fill.Scalar": _filled("value"),
    "scalar_tensor.default": _filled("s"),
    **each("empty_strided empty_permuted", _filled(None)),
    "empty.memory_format": _filled(None),
    "arange.start_step": lambda c: indexing.counted(c.g, c["start"], c["end"], c["step"], c.dtype),
    **each("rand rand_like", lambda c: c.g.random_uniform(c.shape)),
    **each("randn randn_like", lambda c: c.g.random_normal(c.shape)),
    **each("bernoulli", _bernoulli, "default", "p"),
}
