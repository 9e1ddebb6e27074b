"""Moving to dtypes.py."""

from .dtypes import from_memory, rounded, to_memory

DROPPED_BITS = {"bfloat16": 16, "tf32": 13}
__all__ = ["from_memory", "rounded", "to_memory"]
