"""Arithmetic on the counts that lowering marks in a loss."""

import functools
import operator
from collections.abc import Sequence

from .program import Builder, Value
from .state import slots
from .types import TensorType


def as_number(b: Builder, x: Value) -> Value:
    return b.reshape(b.cast(x, "float32"), ())


def samples_in_batch(b: Builder, known: int | None) -> Value:
    return b.slot(slots.SAMPLES, TensorType(())) if known is None else b.full(known)


def labelled(b: Builder, marked: Sequence[Value]) -> Value:
    """Zero if the batch has no labels, given the terms of kind LABELS."""
    return functools.reduce(operator.add, (b.emit("abs", as_number(b, x)) for x in marked))
