"""Pointwise operators. Operands broadcast as in NumPy and share one dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..dtypes import is_float, rounded
from ..types import TensorType
from .base import Kind, Op, broadcast, require

FLOAT, INT, BOOL = ("float32",), ("int32",), ("bool",)
NUMBER = FLOAT + INT
MIX_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # Chris Wellons's low-bias 32-bit hash


def _op(
    name: str,
    relax: str | None,
    reference: Callable[..., Any],
    code: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    *,
    takes: tuple[str, ...] = FLOAT,
    gives: str | None = None,
    flops: int = 1,
) -> Op:
    @functools.lru_cache(maxsize=256)
    def infer(*operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        fits = dtype in takes and all(operand.dtype == dtype for operand in operands)
        require(fits, name, " or ".join(f"only {each}" for each in takes), *operands)
        return TensorType(broadcast(name, *(operand.shape for operand in operands)), gives or dtype)

    return Op(name, Kind.POINTWISE, infer, reference, gradient, code, relax, flops)


def _infer_where(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    fits = condition.dtype == "bool" and a.dtype == b.dtype
    require(fits, "where", "a bool condition and two values of one dtype", condition, a, b)
    return TensorType(broadcast("where", condition.shape, a.shape, b.shape), a.dtype)


def _random_bits(mix: Callable[[Any], Any], seed: Any, step: Any, stream: Any, position: Any) -> Any:
    key = mix(mix(mix(seed) + step) + stream)
    return mix(mix(position ^ key) + mix(~key))


def _random_bits_reference(*operands: np.ndarray) -> np.ndarray:
    def mix(x: np.ndarray) -> np.ndarray:
        x = (x ^ (x >> 16)) * np.uint32(MIX_MULTIPLIERS[0])
        x = (x ^ (x >> 15)) * np.uint32(MIX_MULTIPLIERS[1])
        return x ^ (x >> 16)

    return (_random_bits(mix, *(x.astype("uint32") for x in operands)) >> 1).astype("int32")


def _random_bits_code(m: Any, *operands: Any) -> Any:
    def mix(x: Any) -> Any:
        x = m.let(x)
        x = m.let((x ^ (x >> m.unsigned(16))) * m.unsigned(MIX_MULTIPLIERS[0]))
        x = m.let((x ^ (x >> m.unsigned(15))) * m.unsigned(MIX_MULTIPLIERS[1]))
        return m.let(x ^ (x >> m.unsigned(16)))

    return m.cast(_random_bits(mix, *(m.cast(x, "uint32") for x in operands)) >> m.unsigned(1), "int32")


def _pow_gradient(b: Any, g: Any, y: Any, x: Any, power: Any) -> tuple[Any, Any]:
    """Where the base is zero, a factor of zero wins over the infinite one beside it."""
    zero = b.emit("equal", x, 0.0)
    constant = b.emit("and", zero, b.emit("equal", power, 0.0))
    slope = power * b.emit("pow", b.emit("where", constant, 1.0, x), power - 1)
    if power.op == "full":
        value = power.attrs["value"]
        slope = value * b.emit("pow", x, value - 1) if value else b.full(0.0)
    flat = b.emit("and", zero, b.emit("not", b.emit("less", power, 0.0)))
    return g * slope, g * (y * b.emit("log", b.emit("where", flat, 1.0, x)))


def _to_larger(b: Any, g: Any, u: Any, v: Any) -> tuple[Any, Any]:
    share = b.emit("where", b.emit("equal", u, v), g * 0.5, g)
    return b.emit("where", b.emit("less", u, v), 0.0, share), b.emit(
        "where", b.emit("less", v, u), 0.0, share
    )


def _bce_reference(p: np.ndarray, target: np.ndarray) -> np.ndarray:
    return (target - 1) * np.maximum(np.log1p(-p), -100) - target * np.maximum(np.log(p), -100)


def _bce_code(m: Any, p: Any, target: Any) -> Any:
    hit, miss = m.maximum(m.log(p), m.real(-100)), m.maximum(m.log1p(-p), m.real(-100))
    return m.mul(target - m.real(1), miss) - m.mul(target, hit)


def _bce_gradient(b: Any, g: Any, y: Any, p: Any, target: Any) -> tuple[Any, Any]:
    spread = b.emit("maximum", p * (1 - p), 1e-12)
    return g * (p - target) / spread, g * (b.emit("bce", p, 1.0) - b.emit("bce", p, 0.0))


def _function(name: str, reference: Callable[..., Any], slope: Callable[..., Any], flops: int = 40) -> Op:
    """One that the C library has under this name. `slope(b, y, x)` is its derivative."""
    return _op(
        name,
        None,
        reference,
        lambda m, x: m.function(name, x),
        lambda b, g, y, x: (g * slope(b, y, x),),
        flops=flops,
    )


def _atan2_gradient(b: Any, g: Any, y: Any, u: Any, v: Any) -> tuple[Any, Any]:
    """Zero at the origin."""
    squares = u * u + v * v
    origin = b.emit("equal", squares, 0.0)
    share = b.emit("where", origin, 0.0, g) / b.emit("where", origin, 1.0, squares)
    return share * v, -(share * u)


OPS = [
    _op("add", "add", np.add, lambda m, a, b: a + b, lambda b, g, *_: (g, g), takes=NUMBER),
    _op("sub", "subtract", np.subtract, lambda m, a, b: a - b, lambda b, g, *_: (g, -g), takes=NUMBER),
    _op(
        "mul",
        "multiply",
        np.multiply,
        lambda m, a, b: m.mul(a, b),
        lambda b, g, y, u, v: (g * v, g * u),
        takes=NUMBER,
    ),
    _op(
        "div",
        "divide",
        np.divide,
        lambda m, a, b: m.true_divide(a, b),
        lambda b, g, y, u, v: (g / v, -(g / v * y)),
        flops=8,
    ),
    _op("neg", "negative", np.negative, lambda m, x: -x, lambda b, g, y, x: (-g,), takes=NUMBER),
    _op(
        "abs", "abs", np.abs, lambda m, x: m.abs(x), lambda b, g, y, x: (g * b.emit("sign", x),), takes=NUMBER
    ),
    _op("sign", "sign", np.sign, lambda m, x: m.sign(x), lambda *_: (None,)),
    _op("exp", "exp", np.exp, lambda m, x: m.exp(x), lambda b, g, y, x: (g * y,), flops=12),
    _op("log", "log", np.log, lambda m, x: m.log(x), lambda b, g, y, x: (g / x,), flops=20),
    _op("log1p", None, np.log1p, lambda m, x: m.log1p(x), lambda b, g, y, x: (g / (x + 1),), flops=24),
    _op("sqrt", "sqrt", np.sqrt, lambda m, x: m.sqrt(x), lambda b, g, y, x: (g * 0.5 / y,), flops=8),
    _op(
        "rsqrt",
        "rsqrt",
        lambda x: 1 / np.sqrt(x),
        lambda m, x: m.div(m.real(1), m.sqrt(x)),
        lambda b, g, y, x: (g * y * y * y * -0.5,),
        flops=16,
    ),
    _op("pow", "power", np.power, lambda m, a, b: m.pow(a, b), _pow_gradient, flops=60),
    _op("sin", "sin", np.sin, lambda m, x: m.sin(x), lambda b, g, y, x: (g * b.emit("cos", x),), flops=24),
    _op("cos", "cos", np.cos, lambda m, x: m.cos(x), lambda b, g, y, x: (-g * b.emit("sin", x),), flops=24),
    _op(
        "erf",
        "erf",
        np.vectorize(math.erf, otypes=[float]),
        lambda m, x: m.erf(x),
        lambda b, g, y, x: (g * (b.emit("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
        flops=24,
    ),
    _op("tanh", "tanh", np.tanh, lambda m, x: m.tanh(x), lambda b, g, y, x: (g * (1 - y * y),), flops=20),
    _function("expm1", np.expm1, lambda b, y, x: b.emit("exp", x), 24),
    _function("sinh", np.sinh, lambda b, y, x: b.emit("cosh", x)),
    _function("cosh", np.cosh, lambda b, y, x: b.emit("sinh", x)),
    _function("asin", np.arcsin, lambda b, y, x: b.emit("rsqrt", (1 - x) * (x + 1))),
    _function("acos", np.arccos, lambda b, y, x: -b.emit("rsqrt", (1 - x) * (x + 1))),
    _function("asinh", np.arcsinh, lambda b, y, x: b.emit("rsqrt", x * x + 1)),
    _function("acosh", np.arccosh, lambda b, y, x: b.emit("rsqrt", (x - 1) * (x + 1))),
    _function("atanh", np.arctanh, lambda b, y, x: b.full(1.0) / ((1 - x) * (x + 1))),
    _op("atan2", None, np.arctan2, lambda m, a, b: m.function("atan2", a, b), _atan2_gradient, flops=40),
    _op("floor", None, np.floor, lambda m, x: m.call("floor", x), lambda *_: (None,)),
    # Ties go to the even neighbour.
    _op("round", None, np.rint, lambda m, x: m.call("rint", x), lambda *_: (None,)),
    # Exact, with the dividend's sign.
    _op(
        "fmod",
        None,
        np.fmod,
        lambda m, a, b: m.function("fmod", a, b),
        lambda b, g, y, u, v: (g, -(g * b.emit("round", (u - y) / v))),
        flops=120,
    ),
    _op(
        "sigmoid",
        "sigmoid",
        lambda x: np.exp(-np.logaddexp(0, -x)),
        lambda m, x: m.sigmoid(x),
        lambda b, g, y, x: (g * (y * (1 - y)),),
        flops=20,
    ),
    _op(
        "softplus",
        None,
        lambda x: np.logaddexp(0, x),
        lambda m, x: m.maximum(x, m.real(0)) + m.log1p(m.exp(-m.abs(x))),
        lambda b, g, y, x: (g * b.emit("sigmoid", x),),
        flops=40,
    ),
    # Binary cross-entropy of (probability, target), with PyTorch's floors in the value and the gradient.
    _op("bce", None, _bce_reference, _bce_code, _bce_gradient, flops=50),
    # These three give NaN for a NaN operand.
    _op(
        "relu",
        "nn.relu",
        lambda x: np.maximum(x, 0),
        lambda m, x: m.maximum(x, m.real(0)),
        lambda b, g, y, x: (b.emit("where", b.emit("greater", y, 0.0), g, 0.0),),
    ),
    _op(
        "maximum",
        "maximum",
        np.maximum,
        lambda m, a, b: m.maximum(a, b),
        lambda b, g, y, u, v: _to_larger(b, g, u, v),
        takes=NUMBER,
    ),
    _op(
        "minimum",
        "minimum",
        np.minimum,
        lambda m, a, b: m.minimum(a, b),
        lambda b, g, y, u, v: _to_larger(b, g, v, u),
        takes=NUMBER,
    ),
    _op("greater", "greater", np.greater, lambda m, a, b: m.less(b, a), takes=NUMBER, gives="bool"),
    _op("less", "less", np.less, lambda m, a, b: m.less(a, b), takes=NUMBER, gives="bool"),
    _op("equal", "equal", np.equal, lambda m, a, b: m.equal(a, b), takes=NUMBER, gives="bool"),
    _op("and", "logical_and", np.logical_and, lambda m, a, b: m.both(a, b), takes=BOOL),
    _op("or", "logical_or", np.logical_or, lambda m, a, b: m.either(a, b), takes=BOOL),
    _op("not", "logical_not", np.logical_not, lambda m, x: m.negate(x), takes=BOOL),
    # Only for a dividend that is not negative and a positive divisor.
    _op("quotient", "floor_divide", np.floor_divide, lambda m, a, b: m.div(a, b), takes=INT, flops=8),
    _op("remainder", "floor_mod", np.mod, lambda m, a, b: m.remainder(a, b), takes=INT, flops=8),
    # 31 random bits from (seed, step, stream, position): the same on every device.
    _op("random_bits", None, _random_bits_reference, _random_bits_code, takes=INT, flops=20),
    Op(
        "where",
        Kind.POINTWISE,
        _infer_where,
        np.where,
        lambda b, g, y, c, *_: (None, b.emit("where", c, g, 0.0), b.emit("where", c, 0.0, g)),
        lambda m, c, a, b: m.select(c, a, b),
        "where",
    ),
    # To nearest, ties to even, in the ten bits of fraction that tensor cores keep.
    _op(
        "round_tf32",
        None,
        lambda x: rounded(x, "tf32"),
        lambda m, x: m.round_tf32(x),
        lambda b, g, y, x: (g,),
        flops=4,
    ),
    # To a half type it rounds to nearest, ties to even.
    Op(
        "cast",
        Kind.POINTWISE,
        lambda x, dtype: TensorType(x.shape, dtype),
        lambda x, dtype: x.astype("float64" if is_float(dtype) else dtype),
        lambda b, g, y, x, dtype: (g,),
        lambda m, x, dtype: m.convert(x, dtype),
        "astype",
    ),
]
