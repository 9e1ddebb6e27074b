"""Arithmetic on the counts that lowering marks in a loss."""

import functools
import operator
from collections.abc import Sequence

from .program import Builder, Value


def as_number(b: Builder, x: Value) -> Value:
    return b.reshape(b.cast(x, "float32"), ())


def labelled(b: Builder, marked: Sequence[Value]) -> Value:
    """Zero if the batch has no labels, given the terms of kind LABELS."""
    return functools.reduce(operator.add, (b.emit("abs", as_number(b, x)) for x in marked))
