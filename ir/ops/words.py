"""Pointwise operators on the 32 bits of an integer, from which wider and narrower integers are made.

They compute on unsigned words, because compilers take a signed result never to wrap.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..types import TensorType
from .base import Kind, Op, broadcast, require

_BITS = 32


def _as(m: Any, x: Any, dtype: str) -> Any:
    """TVM takes a cast to keep the sign, and cannot reinterpret a literal zero."""
    x = m.let(x)
    if type(getattr(x, "value", None)) is int and x.value == 0:
        return m.literal(0, dtype)
    return m.let(m.to_bits(x, dtype))


def _op(name: str, reference: Callable[..., Any], code: Callable[..., Any], flops: int = 1) -> Op:
    """Both functions take and give unsigned words."""

    def infer(a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == b.dtype == "int32", name, "only int32", a, b)
        return TensorType(broadcast(name, a.shape, b.shape), "int32")

    def signed_reference(*operands: np.ndarray) -> np.ndarray:
        words = (np.asarray(x).astype("uint32").astype("uint64") for x in operands)
        with np.errstate(over="ignore"):
            return np.asarray(reference(*words)).astype("uint32").view("int32")

    def signed_code(m: Any, *operands: Any) -> Any:
        return _as(m, code(m, *(_as(m, x, "uint32") for x in operands)), "int32")

    return Op(name, Kind.POINTWISE, infer, signed_reference, None, signed_code, None, flops)


def _sub(m: Any, a: Any, b: Any) -> Any:
    return a + m.let(~b) + m.unsigned(1)


def _mul_high(m: Any, a: Any, b: Any) -> Any:
    """By halves, none of whose sums can carry."""
    half, mask = m.unsigned(16), m.unsigned(0xFFFF)
    a0, a1, b0, b1 = (m.let(x) for x in (a & mask, a >> half, b & mask, b >> half))
    first = m.let(m.mul(a1, b0) + (m.mul(a0, b0) >> half))
    second = m.let(m.mul(a0, b1) + (first & mask))
    return m.mul(a1, b1) + (first >> half) + (second >> half)


def _shifted(shift: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def code(m: Any, x: Any, count: Any) -> Any:
        moved = shift(x, count & m.unsigned(_BITS - 1))
        return m.select(m.less(count, m.unsigned(_BITS)), moved, m.unsigned(0))

    return code


_shift_down = _shifted(lambda x, count: x >> count)


def _shift_right(m: Any, x: Any, count: Any) -> Any:
    sign = m.let(m.select(m.less(x, m.unsigned(2**31)), m.unsigned(0), m.unsigned(2**_BITS - 1)))
    return _shift_down(m, m.let(x ^ sign), count) ^ sign


def _shift_right_reference(x: np.ndarray, count: np.ndarray) -> np.ndarray:
    return x.astype("uint32").view("int32") >> np.minimum(count, _BITS - 1).astype("int32")


def _infer_float_word(x: TensorType) -> TensorType:
    require(x.dtype == "float32", "float_word", "only float32", x)
    return TensorType(x.shape, "int32")


FLOAT_WORD = Op(
    "float_word",
    Kind.POINTWISE,
    _infer_float_word,
    lambda x: np.asarray(x, "float32").view("int32"),
    None,
    lambda m, x: _as(m, x, "int32"),
)

OPS = [
    FLOAT_WORD,
    _op("bit_and", np.bitwise_and, lambda m, a, b: a & b),
    _op("bit_or", np.bitwise_or, lambda m, a, b: a | b),
    _op("bit_xor", np.bitwise_xor, lambda m, a, b: a ^ b),
    # A count that is negative, or 32 or more, shifts every bit out.
    _op("shift_left", lambda x, n: x << np.minimum(n, _BITS), _shifted(lambda x, count: x << count), 3),
    _op("shift_right", _shift_right_reference, _shift_right, 6),
    _op("shift_right_unsigned", lambda x, n: x >> np.minimum(n, _BITS), _shift_down, 3),
    _op("wrapping_add", np.add, lambda m, a, b: a + b),
    _op("wrapping_sub", np.subtract, _sub),
    _op("wrapping_mul", np.multiply, lambda m, a, b: m.mul(a, b)),
    # The upper word of the product of two unsigned words.
    _op("mul_high", lambda a, b: a * b >> np.uint64(_BITS), _mul_high, 12),
]
