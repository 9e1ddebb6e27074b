"""What gradient rules do about half types. A gradient is float32, whatever its value's type."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..dtypes import is_half
from .base import Kind, Op

# An attribute that a contraction or attention may have: no precision rounds its operands or its result.
FULL = "full_precision"


def precision_of(attrs: Mapping[str, Any]) -> dict[str, int]:
    """What a product that stands in for one with these attributes must inherit."""
    return {FULL: 1} if FULL in attrs else {}


def with_full_precision(op: Op) -> Op:
    """The operator, taking FULL too. That changes neither its type nor its meaning."""

    def without(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands, full_precision=0, **attrs: function(*operands, **attrs)

    return dataclasses.replace(op, infer=without(op.infer), reference=without(op.reference))


def narrowed(b: Any, x: Any, dtype: str) -> Any:
    """`x` as an operand of that type."""
    if x.dtype == dtype:
        return x
    if x.op == "cast" and x.args[0].dtype == dtype:
        return x.args[0]
    return b.emit("cast", x, dtype=dtype)


def rounded_to(b: Any, x: Any, dtype: str) -> Any:
    """The float32 that equals `x` in that type. What is stored of it can then be the half."""
    return x if not is_half(dtype) else b.emit("cast", narrowed(b, x, dtype), dtype="float32")


def cast_gradient(b: Any, g: Any, y: Any, x: Any, dtype: str) -> tuple[Any]:
    """An activation's gradient is rounded as the activation was. A weight's reaches the update whole."""
    while x.kind in (Kind.MOVEMENT, Kind.MARKER) and x.op not in ("concat", "grad"):
        x = x.args[0]
    return (g if x.op == "slot" else rounded_to(b, g, dtype),)
