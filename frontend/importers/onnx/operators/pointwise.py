"""Arithmetic, comparisons, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ....graph import Graph
from ....tensor import Tensor
from ...common import arithmetic
from ...common.integers import bitwise, inverted, quotient, remainder
from ...common.values import Value, dtype_of
from ..file import HALVES
from ..node import Converter, Node, dtype_numbered

_MOST_FOLDED = 64
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Where": np.where,
    "Max": lambda *all: functools.reduce(np.maximum, all),
    "Min": lambda *all: functools.reduce(np.minimum, all),
}


def _plain(function: Callable[..., Tensor]) -> Converter:
    """Bounds of slices are computed from the largest int64, so a few constant integers stay arrays."""

    def convert(n: Node) -> Value:
        few = all(isinstance(x, np.ndarray) and x.size <= _MOST_FOLDED for x in n.inputs)
        if few and n.op in _OF_INTEGERS and all(x.dtype in ("int64", "bool") for x in n.inputs):
            return np.asarray(_OF_INTEGERS[n.op](*n.inputs))
        return function(n.g, *n.tensors())

    return convert


def _div(n: Node) -> Tensor:
    a, b = n.tensors()
    if a.dtype == "float32":
        return a / b
    result = quotient(n.g, a, b)
    n.contents.note_division(result, a, b, np.floor_divide, rounds_down=False)
    return result


def _mod(n: Node) -> Tensor:
    (a, b), floor = n.tensors(), not n.attrs.get("fmod")
    if a.dtype == "float32":
        return n.g.remainder(a, b) if floor else n.g.fmod(a, b)
    result = remainder(n.g, a, b, floor)
    n.contents.note_division(result, a, b, np.remainder, floor)
    return result


def _extreme(pair: Callable[..., Tensor], among: Callable[..., Tensor]) -> Converter:
    """All that tie share the gradient evenly, which a chain of pairs would not give."""

    def extreme(g: Graph, *parts: Tensor) -> Tensor:
        if len(parts) <= 2:
            return functools.reduce(functools.partial(pair, g), parts)
        shape = functools.reduce(g.add, parts).shape
        return among(g, g.concat([g.broadcast_to(x, shape)[None] for x in parts]), 0)

    return _plain(extreme)


def _cast(n: Node, dtype: str) -> Value:
    return n.inputs[0] if dtype_of(n.inputs[0]) == dtype else n.g.cast(n.tensor(0), dtype)


def _cast_to(n: Node) -> Value:
    """A cast to a half rounds to it. The result is held as float32."""
    x, target = n.inputs[0], n.attrs["to"]
    if target not in HALVES:
        return _cast(n, dtype_numbered(target))
    if isinstance(x, Tensor):
        return n.g.cast(x, HALVES[target])
    with np.errstate(over="ignore"):
        return x.astype(onnx.helper.tensor_dtype_to_np_dtype(target)).astype("float32")


def _clip(n: Node) -> Tensor:
    x, low, high = n.tensor(0), n.attrs.get("min", n.optional(1)), n.attrs.get("max", n.optional(2))
    return x if low is None and high is None else n.g.clip(x, low, high)


def _is_inf(n: Node) -> Tensor:
    g, x = n.g, n.tensor(0)
    wanted = g.where(x > 0.0, n.attrs.get("detect_positive", 1), g.scalar(n.attrs.get("detect_negative", 1)))
    return g.equal(g.abs(x), math.inf) & (wanted > 0.0)


def _prelu(n: Node) -> Tensor:
    """Before operator set 7, a list of slopes has one for each channel."""
    x, slopes = n.tensors()
    if n.opset < 7 and len(slopes.shape) == 1:
        slopes = n.g.reshape(slopes, (-1, *(1 for _ in x.shape[2:])))
    return n.g.where(x > 0, x, x * slopes)


def _shrink(n: Node) -> Tensor:
    g, x, edge, bias = (
        n.g,
        n.g.cast(n.tensor(0), "float32"),
        n.attrs.get("lambd", 0.5),
        n.attrs.get("bias", 0.0),
    )
    return g.cast(g.where(x < -edge, x + bias, g.where(x > edge, x - bias, 0.0)), n.tensor(0).dtype)


def _biased(n: Node) -> Tensor:
    return n.tensor(0) if n.input(1) is None else n.tensor(0) + n.tensor(1)


_SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater Less Log Log1p
    Mul Neg Round Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh Where
"""
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(Graph, op.lower()) for op in _SAME_NAME.split()},
    "Relu": lambda g, x: g.relu(x) if x.dtype == "float32" else g.maximum(x, 0),
    "Reciprocal": Graph.recip,
    "Sum": lambda g, *parts: functools.reduce(g.add, parts),
    "Mean": lambda g, *parts: functools.reduce(g.add, parts) / len(parts),
    "Pow": arithmetic.power,
    "Sign": arithmetic.sign,
    "LessOrEqual": Graph._less_equal,
    "GreaterOrEqual": Graph._greater_equal,
    "IsNaN": lambda g, x: arithmetic.differ(g, x, x),
    "And": Graph._and,
    "Or": Graph._or,
    "Xor": arithmetic.differ,
    "Not": Graph._not,
    "BitwiseAnd": lambda g, a, b: bitwise(g, "and", a, b),
    "BitwiseOr": lambda g, a, b: bitwise(g, "or", a, b),
    "BitwiseXor": lambda g, a, b: bitwise(g, "xor", a, b),
    "BitwiseNot": inverted,
    "Softsign": lambda g, x: x / (g.abs(x) + 1.0),
    "HardSwish": arithmetic.hard_swish,
}

CONVERTERS: dict[str, Converter] = {
    **{op: _plain(function) for op, function in _PLAIN.items()},
    "Div": _div,
    "Mod": _mod,
    "BitShift": lambda n: bitwise(n.g, n.attrs.choice("direction", "LEFT", "RIGHT").lower(), *n.tensors()),
    "Max": _extreme(Graph.maximum, Graph.max),
    "Min": _extreme(Graph.minimum, Graph.min),
    "Cast": _cast_to,
    "CastLike": lambda n: _cast(n, dtype_of(n.inputs[1])),
    "Clip": _clip,
    "IsInf": _is_inf,
    "PRelu": _prelu,
    "Shrink": _shrink,
    "LeakyRelu": lambda n: n.g.leaky_relu(n.tensor(0), n.attrs.get("alpha", 0.01)),
    "ThresholdedRelu": lambda n: n.g.where(n.tensor(0) > n.attrs.get("alpha", 1.0), n.tensor(0), 0.0),
    "Gelu": lambda n: n.g.gelu(n.tensor(0), n.attrs.choice("approximate", "none", "tanh")),
    "BiasGelu": lambda n: n.g.gelu(_biased(n)),
    "FastGelu": lambda n: n.g.gelu(_biased(n), "tanh"),
    "HardSigmoid": lambda n: arithmetic.hard_sigmoid(
        n.g, n.tensor(0), n.attrs.get("alpha", 0.2), n.attrs.get("beta", 0.5)
    ),
    "Elu": lambda n: arithmetic.elu(n.g, n.tensor(0), n.attrs.get("alpha", 1.0)),
    "Selu": lambda n: arithmetic.elu(
        n.g, n.tensor(0), n.attrs.get("alpha", 1.6732632), n.attrs.get("gamma", 1.050701)
    ),
}
