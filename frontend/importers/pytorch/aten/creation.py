"""PyTorch's operators that fill a new tensor."""

import numpy as np

from ...common import indexing
from .call import Converter, each


def _filled(name: str | None) -> Converter:
    return lambda c: indexing.filled(c.g, c.shape, c.tensor(name, c.dtype) if name else np.zeros((), c.dtype))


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
}
