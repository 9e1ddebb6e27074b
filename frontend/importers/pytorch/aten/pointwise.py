"""PyTorch's operators that work element by element."""

import math
from collections.abc import Callable

import numpy as np

from ....graph import Graph
from ....sizes import Size
from ....tensor import Tensor
from ...common import arithmetic, integers
from ...common.values import Value, dtype_of
from .bits import BITS
from .call import Call, Converter, each
from .clamps import CLAMPS

Function = Callable[..., Tensor]

_WIDTHS = ("bool", "int32", "float32")
_SAME_NAME = """
    abs acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p neg rsqrt sigmoid silu sin sinh sqrt
    tan tanh
"""


def _rounding(function: Function) -> Function:
    return lambda g, x: function(g, x) if x.dtype == "float32" else x


def _sign(g: Graph, x: Tensor) -> Tensor:
    """PyTorch gives 0 for a NaN."""
    if x.dtype == "float32":
        return g.where(g.equal(x, x), g.sign(x), 0.0)
    return x if x.dtype == "bool" else g.clip(x, -1, 1)


def _remainder(floor: bool) -> Function:
    of_floats = Graph.remainder if floor else Graph.fmod
    return lambda g, a, b: of_floats(g, a, b) if a.dtype == "float32" else integers.remainder(g, a, b, floor)


# Of an operand in the result's dtype.
_UNARY: dict[str, Function] = {
    **{name: getattr(Graph, name) for name in _SAME_NAME.split()},
    **{name: _rounding(getattr(Graph, name)) for name in ("ceil", "floor", "round", "trunc")},
    "log2": lambda g, x: g.log(x) / math.log(2),
    "log10": lambda g, x: g.log(x) / math.log(10),
    "reciprocal": Graph.recip,
    "relu": lambda g, x: g.relu(x) if x.dtype == "float32" else g.maximum(x, 0),
    "sign": _sign,
    "logical_not": Graph._not,
}
# Of operands in the widest dtype among them and the result.
_BINARY: dict[str, Function] = {
    **{name: getattr(Graph, name) for name in ("add", "sub", "mul", "div")},
    "fmod": _remainder(floor=False),
    "remainder": _remainder(floor=True),
    "eq": Graph.equal,
    "ne": arithmetic.differ,
    "gt": Graph.greater,
    "lt": Graph.less,
    "ge": Graph._greater_equal,
    "le": Graph._less_equal,
}
_LOGICAL: dict[str, Function] = {"and": Graph._and, "or": Graph._or, "xor": arithmetic.differ}


def _unary(function: Function) -> Converter:
    return lambda c: function(c.g, c.tensor("self", c.dtype))


def _logical(function: Function) -> Converter:
    return lambda c: function(c.g, c.tensor("self", "bool"), c.tensor("other", "bool"))


def _promoted(c: Call) -> None:
    dtypes = [c.dtype, *("int32" if isinstance(x, Size) else dtype_of(x) for x in (c["self"], c["other"]))]
    dtype = max(dtypes, key=_WIDTHS.index)
    if dtype == "bool":
        dtype = "int32"
    c.args["self"], c.args["other"] = c.tensor("self", dtype), c.tensor("other", dtype)


def _binary(function: Function) -> Converter:
    def convert(c: Call) -> Tensor:
        _promoted(c)
        other, alpha = c["other"], c.args.get("alpha", 1)
        if isinstance(alpha, Tensor) or alpha != 1:
            other = other * c.tensor("alpha", other.dtype)
        return c.g.cast(function(c.g, c["self"], other), c.dtype)

    return convert


def _rounded_division(c: Call) -> Tensor:
    _promoted(c)
    g, a, b, mode = c.g, c["self"], c["other"], c.args.get("rounding_mode", "floor")
    if mode is None:
        return a / b
    if a.dtype == "float32":
        return g.floor_divide(a, b) if mode == "floor" else g.trunc(a / b)
    return integers.quotient(g, a, b, floor=mode == "floor")


def _detached(c: Call) -> Value:
    (x,) = c.args.values()
    return x if isinstance(x, np.ndarray) else c.g.stop_gradient(x)


def _prelu(c: Call) -> Tensor:
    g, x = c.g, c.x
    slopes = g.reshape(c.tensor("weight"), (-1, *(1 for _ in x.shape[2:])) if x.shape else ())
    return g.where(x > 0.0, x, x * slopes)


def _softplus(c: Call) -> Tensor:
    g, x, beta = c.g, c.x, float(c["beta"])
    return g.where(x * beta > float(c["threshold"]), x, g.softplus(x * beta) / beta)


POINTWISE: dict[str, Converter] = {
    **BITS,
    **CLAMPS,
    **{f"{name}.default": _unary(function) for name, function in _UNARY.items()},
    **{
        f"{name}.{overload}": _binary(function)
        for name, function in _BINARY.items()
        for overload in ("Tensor", "Scalar")
    },
    **{f"logical_{name}.default": _logical(function) for name, function in _LOGICAL.items()},
    **{f"{name}.default": _binary(getattr(Graph, name)) for name in ("maximum", "minimum", "atan2")},
    "remainder.Scalar_Tensor": _binary(_BINARY["remainder"]),
    **each("floor_divide", _rounded_division, "default", "Scalar"),
    "isnan.default": lambda c: arithmetic.differ(c.g, c.x, c.x),
    "isinf.default": lambda c: c.g.equal(c.g.abs(c.tensor("self", "float32")), math.inf),
    "gelu.default": lambda c: c.g.gelu(c.x, c["approximate"]),
    "leaky_relu.default": lambda c: c.g.leaky_relu(c.x, c["negative_slope"]),
    "prelu.default": _prelu,
    **each("div", _rounded_division, "Tensor_mode", "Scalar_mode"),
    **each(
        "pow",
        lambda c: arithmetic.power(c.g, c.tensor("self", c.dtype), c.tensor("exponent", c.dtype)),
        *("Scalar", "Tensor_Scalar", "Tensor_Tensor"),
    ),
    "where.self": lambda c: c.g.where(
        c.tensor("condition", "bool"), c.tensor("self", c.dtype), c.tensor("other", c.dtype)
    ),
    **each("stop_gradient detach", _detached),
    "softplus.default": _softplus,
    "elu.default": lambda c: arithmetic.elu(c.g, c.x, c["alpha"], c["scale"], c["input_scale"]),
}
