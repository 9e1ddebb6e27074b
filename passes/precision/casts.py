"""Casts to and from a half type, which skip a round trip."""

from ...ir.dtypes import is_half
from ...ir.program import Builder, Value


def narrowed(b: Builder, x: Value, dtype: str) -> Value:
    """`x` as an operand of that type."""
    was_widened = x.op == "cast" and x.args[0].dtype == dtype != x.dtype
    return x.args[0] if was_widened else b.cast(x, dtype)


def rounded_to(b: Builder, x: Value, dtype: str) -> Value:
    """The float32 that equals `x` in that type. What is stored of it can then be the half."""
    return b.emit("cast", narrowed(b, x, dtype), dtype="float32") if is_half(dtype) else x
