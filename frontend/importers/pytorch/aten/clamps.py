"""PyTorch's clamps, `fmax` and `fmin`, whose gradients at a tie are those of the installed release."""

import torch

from ....tensor import Tensor
from ...torch_release import release_of
from .call import Call, Converter, each

# Earlier releases give a tie's whole gradient to the first operand.
SPLITS_TIES = release_of(torch.__version__) >= (2, 14)


def _clamp(c: Call) -> Tensor:
    g, x = c.g, c.tensor("self", c.dtype)
    low, high = c.optional("min", c.dtype), c.optional("max", c.dtype)
    if c.dtype != "float32":
        return g.clip(x, low, high)
    if not SPLITS_TIES:
        if isinstance(c["min"], Tensor) and low is not None and high is not None:
            # PyTorch gives the lower bound a gradient only where it is below the upper.
            low = g.where(low < high, low, g.stop_gradient(low))
        return g.clip(x, low, high)
    if c.target is torch.ops.aten.clamp.default:
        # Bounds that are numbers keep the whole of a tie.
        inside = x if low is None else g.where(x <= low, low, x)
        return inside if high is None else g.where(inside >= high, high, inside)
    raised = x if low is None else g.maximum(x, low)
    held = raised if high is None else g.minimum(raised, high)
    return held if low is None or high is None else g.where(g.equal(low, high), g.clip(x, low, high), held)


def _hardtanh(c: Call) -> Tensor:
    """It has no gradient at its bounds."""
    g, x, low, high = c.g, c.x, c.tensor("min_val", c.dtype), c.tensor("max_val", c.dtype)
    return g.where(x <= low, low, g.where(x >= high, high, x))


def _extreme_number(c: Call) -> Tensor:
    g, a, b = c.g, *(c.g._countable(c.tensor(name, c.dtype)) for name in ("self", "other"))
    first = a >= b if c.target.__name__.startswith("fmax") else a <= b
    chosen = g.where(first | ~g.equal(b, b), a, b)
    if SPLITS_TIES and c.dtype == "float32":
        chosen = g.where(g.equal(a, b), g.maximum(a, b), chosen)
    return g.cast(chosen, c.dtype)


CLAMPS: dict[str, Converter] = {
    **each("clamp", _clamp, "default", "Tensor"),
    "hardtanh.default": _hardtanh,
    **each("fmax fmin", _extreme_number),
}
