"""PyTorch's operators that work element by element."""

import numpy as np

from ....sizes import Size
from ....tensor import Tensor
from ...common import arithmetic, integers
from ...common.values import dtype_of
from .bits import BITS
from .call import Call, Converter, each

_UNARY = """
    abs ceil cos cosh erf exp floor log log2 log10 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt
    tan tanh trunc
"""
_BINARY = "add sub mul div fmod remainder eq ne ge gt le lt"
_WIDTHS = ("bool", "int32", "float32")


def _unary(c: Call) -> Tensor:
    c.args["self"] = c.tensor("self", c.dtype)
    return c.by_tvm()


def _promoted(c: Call) -> None:
    dtypes = [c.dtype, *("int32" if isinstance(x, Size) else dtype_of(x) for x in (c["self"], c["other"]))]
    dtype = max(dtypes, key=_WIDTHS.index)
    if dtype == "bool":
        dtype = "int32"
    c.args["self"], c.args["other"] = c.tensor("self", dtype), c.tensor("other", dtype)


def _binary(c: Call) -> Tensor:
    _promoted(c)
    if c.args.get("alpha", 1) != 1:
        c.args["other"] = c["other"] * c["alpha"]
    if "alpha" in c.args:
        combine = c.g.add if c.target.__name__.startswith("add") else c.g.sub
        return c.g.cast(combine(c["self"], c["other"]), c.dtype)
    return c.g.cast(c.by_tvm(), c.dtype)


def _rounded_division(c: Call) -> Tensor:
    _promoted(c)
    if c["rounding_mode"] is None:
        return c["self"] / c["other"]
    return integers.quotient(c.g, c["self"], c["other"], floor=c["rounding_mode"] == "floor")


def _clamp(c: Call) -> Tensor:
    g, low, high = c.g, c.optional("min", c.dtype), c.optional("max", c.dtype)
    if isinstance(c["min"], Tensor) and low is not None and high is not None and c.dtype == "float32":
        # PyTorch gives the lower bound a gradient only where it is below the upper.
        low = g.where(low < high, low, g.stop_gradient(low))
    return g.clip(c.tensor("self", c.dtype), low, high)


def _hardtanh(c: Call) -> Tensor:
    """Unlike a clamp, it has no gradient at its bounds."""
    g, x, low, high = c.g, c.x, c.tensor("min_val", c.dtype), c.tensor("max_val", c.dtype)
    return g.where(x <= low, low, g.where(x >= high, high, x))


def _softplus(c: Call) -> Tensor:
    g, x, beta = c.g, c.x, float(c["beta"])
    return g.where(x * beta > float(c["threshold"]), x, g.softplus(x * beta) / beta)


POINTWISE: dict[str, Converter] = {
    **BITS,
    **each("gelu isinf isnan leaky_relu logical_and logical_not logical_or", Call.by_tvm),
    **each("logical_xor prelu silu", Call.by_tvm),
    **each(_UNARY, _unary),
    **each(_BINARY, _binary, "Tensor", "Scalar"),
    **each("maximum minimum", _binary),
    **each("div", _rounded_division, "Tensor_mode", "Scalar_mode"),
    **each("clamp", _clamp, "default", "Tensor"),
    **each(
        "pow",
        lambda c: arithmetic.power(c.g, c.tensor("self", c.dtype), c.tensor("exponent", c.dtype)),
        *("Scalar", "Tensor_Scalar", "Tensor_Tensor"),
    ),
    "hardtanh.default": _hardtanh,
    "log1p.default": lambda c: c.g._emit("log1p", c.tensor("self", c.dtype)),
    "expm1.default": lambda c: arithmetic.expm1(c.g, c.tensor("self", c.dtype)),
    "where.self": lambda c: c.g.where(c.x, c.tensor("self", c.dtype), c.tensor("other", c.dtype)),
    "stop_gradient.default": lambda c: c["x"] if isinstance(c["x"], np.ndarray) else c.g.stop_gradient(c.x),
    "softplus.default": _softplus,
    "elu.default": lambda c: arithmetic.elu(c.g, c.x, c["alpha"], c["scale"], c["input_scale"]),
}
