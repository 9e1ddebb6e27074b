"""PyTorch's operators that sort or accumulate along an axis."""

from .call import Converter

ORDERING: dict[str, Converter] = {
    "cumsum.default": lambda c: c.g.cumsum(c.tensor("self", c.dtype), c["dim"]),
}
