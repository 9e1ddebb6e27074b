"""The attribute that keeps a product in float32, in any precision."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .base import Op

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
