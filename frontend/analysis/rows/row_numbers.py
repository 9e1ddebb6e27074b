"""Integers that count a batch's rows, as in `mask[arange(batch)[:, None], positions]`.

Such a value depends on its row's place. What is looked up with it does not, if each row finds only its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...recorder import known_values
from ...sizes import Dim, names_in, terms_of
from ...tensor import Tensor

_MOVES = ("alias", "as_integer", "reshape", "transpose", "broadcast_to")


class Span(NamedTuple):
    """An element is `stride` times its row's number, plus an offset from `low` to `high`."""

    low: Dim
    high: Dim
    stride: Dim = 0

    def within(self, low: Dim, high: Dim, batch: Dim) -> bool:
        margins = self.stride, self.low - low, high - self.high - self.stride * (batch - 1)
        return all(map(_never_negative, margins))

    def stays_in_its_row(self) -> bool:
        return _never_negative(self.low) and _never_negative(self.stride - 1 - self.high)


def _never_negative(size: Dim) -> bool:
    """For names of 1 or more."""
    terms = terms_of(size)
    plain = all(isinstance(factor, str) for product in terms for factor in product)
    return plain and sum(terms.values()) >= 0 and all(n > 0 for product, n in terms.items() if product)


def counted_axis(node: Tensor, batch: Dim) -> int | None:
    """The axis along which the node just counts from 0 to `batch - 1`."""
    if node._op not in ("iota", "constant") or [size for size in node.shape if size != 1] != [batch]:
        return None
    known = known_values(node)
    counts = known is None or (known.dtype.kind == "i" and np.array_equal(known.flat, np.arange(batch)))
    return node.shape.index(batch) if counts else None


def unwrapped(node: Tensor, args: Sequence[Tensor]) -> Tensor | None:
    """The checked indices, if the node counts the negative ones among them from the end."""
    if node._op != "where" or [x._op for x in args] != ["less", "add", "checked"]:
        return None
    test, shifted, indices = args
    if any(x._args[0] is not indices or x._args[1]._op != "full" for x in (test, shifted)):
        return None
    size, limits = shifted._args[1]._attrs["value"], indices._attrs
    fits = (limits["low"], limits["high"], limits["ignore"]) == (-size, size, None)
    return indices if fits and test._args[1]._attrs["value"] == 0 else None


def span_of(node: Tensor, args: Sequence[Tensor], given: Sequence[Span | None], batch: Dim) -> Span | None:
    """Of an integer node, from those of its operands, of which one at most has a stride."""
    if (indices := unwrapped(node, args)) is not None:
        span, last = given[2], indices._attrs["high"] - 1
        if span and span.within(0, last, batch):
            return span
        return Span(0, last) if span and span.stride == 0 else None
    if node._op == "checked":
        (span,), low, last = given, node._attrs["low"], node._attrs["high"] - 1
        if span and span.within(low, last, batch):
            return span
        return Span(low, last) if node._attrs["ignore"] is None and not (span and span.stride != 0) else None
    if node._op == "iota":
        return Span(0, node._type.size - 1)
    if node._op == "full":
        return Span(node._attrs["value"], node._attrs["value"])
    if (known := known_values(node)) is not None and known.size:
        return Span(int(known.min()), int(known.max()))
    spans = [span for span in given if span]
    if not spans or len(spans) < len(given):
        return None
    if node._op in _MOVES or (node._attrs.get("dtype") == "int32" and _fits_any_width(spans[0])):
        return spans[0]
    if node._op == "add":
        return Span(*(a + b for a, b in zip(*spans, strict=True)))
    if node._op == "mul":
        for span, by in (spans, spans[::-1]):
            if by.stride == 0 and by.low == by.high and _never_negative(by.low):
                return Span(*(each * by.low for each in span))
    return None


def _fits_any_width(span: Span) -> bool:
    return span == Span(0, 0, 1) or (
        span.stride == 0 and not names_in(span) and 0 <= span.low <= span.high < 2**31
    )
