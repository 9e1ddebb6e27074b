"""Masks, rotary angles and the like as tables by position, and the length up to which those hold."""

import bisect
import contextlib
import functools
from typing import NamedTuple

import numpy as np

from ...ir.support.errors import GraphError, ShapeError
from ..sizes import names_in, resolve
from ..tensor import Tensor
from .causality import Causality, Span, Use
from .known import Known
from .model import refusal

# In elements: what is worked out at once, and the largest table that has one for each pair of positions.
_BAND, _MOST_PAIRS = 2**22, 2**26


class Pairs(NamedTuple):
    """A table for a query and a key. Its other axes come first, and have one element if they do not vary.

    ahead        what it holds for every key after the query, if that is one number
    by_distance  what it holds for a key so far behind, if nothing else matters
    """

    ahead: float | None
    by_distance: np.ndarray | None


class Tables:
    """For texts of up to `length` tokens."""

    def __init__(self, causality: Causality, batch: int, length: int) -> None:
        self._model, self.length = causality.model, length
        self._known = Known(causality.model, batch, length)
        self.pairs = functools.cache(self._pairs)

    def whole(self, node: Tensor) -> np.ndarray:
        """With one element along each axis on which it does not vary."""
        if len(self._model.axes_of_seq(node)) == 2 and np.prod(self._known.shape(node)) > _MOST_PAIRS:
            why = f"depends on more than the distance of two positions, which is too much at {self.length}"
            raise refusal(node, f"{why} tokens")
        values = self._known.whole(node)
        return _narrowed(node, _compact(values, values.ndim))

    def _pairs(self, use: Use) -> Pairs:
        node, length = use.node, self.length
        axes = queries, _ = query_and_key(self._model.axes_of_seq(node), use)
        count = max(_BAND * length // int(np.prod(self._known.shape(node))), 1)

        def band(rows: np.ndarray) -> np.ndarray:
            return np.moveaxis(self._known.band(node, queries, rows), axes, (-2, -1))

        last, ahead = band(np.array([length - 1]))[..., 0, :], band(np.array([0]))[..., 0, -1].flat[0]
        # Row i of this is the last row, moved so that it ends at i.
        padded = np.concatenate([last, np.full_like(last, ahead)], -1)
        expected = np.lib.stride_tricks.sliding_window_view(padded, length, -1)[..., length - 1 :: -1, :]
        is_hidden = by_distance = True
        for start in range(0, length, count):
            rows = np.arange(start, min(start + count, length))
            differs = band(rows) != expected[..., start : start + count, :]
            if differs.any():
                is_hidden &= not np.triu(differs, start + 1).any()
                by_distance &= not np.tril(differs, start).any()
        table = _narrowed(node, _compact(last[..., ::-1], last.ndim - 1)) if by_distance else None
        return Pairs(float(ahead) if is_hidden else None, table)


def query_and_key(axes: list[int], use: Use) -> tuple[int, int]:
    first, second = axes
    return (first, second) if use.spans[0] is Span.NEW else (second, first)


def _compact(array: np.ndarray, axes: int) -> np.ndarray:
    for axis in range(axes):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _narrowed(node: Tensor, values: np.ndarray) -> np.ndarray:
    narrow = values.astype(node.dtype)
    if values.dtype != narrow.dtype and (narrow != values).any():
        raise refusal(node, "makes integers of more than 32 bits from positions")
    return narrow


def longest_text(causality: Causality, batch: int, wanted: int) -> tuple[int, str]:
    """The most tokens, up to `wanted`, that the model has positions for, and what stops it there."""
    problem = functools.cache(functools.partial(_problem, causality, batch))
    if problem(wanted) is None:
        return wanted, ""
    most = 1 + bisect.bisect(range(2, wanted), False, key=lambda length: problem(length) is not None)
    error = problem(most + 1)
    assert error
    if most < 2:
        raise error
    return most, str(error)


def _problem(causality: Causality, batch: int, length: int) -> GraphError | None:
    model, sizes = causality.model, causality.model.sizes(batch, length)
    known = Known(model, batch, length)
    shorter = [Known(model, batch, n) for n in sorted({1, 2, 3, length // 2, length - 1}) if 0 < n < length]
    for node in model.nodes:
        margin = node._attrs["positive"] if node._op == "required" else 1
        if names_in(margin) <= sizes.keys() and resolve(margin, sizes) < 1:
            return refusal(node, node._attrs["problem"])
    for use in causality.uses:
        node, axes = use.node, model.axes_of_seq(use.node)
        try:
            if model.is_table(node) and not _starts_alike(use, axes, known, shorter):
                return refusal(node, "may mix positions: what it gives for one changes as the text grows")
        except ShapeError as error:
            return refusal(node, f"has no value for {length} tokens: {error}")
        if not model.is_table(node) and model.is_table_slice(node):
            room = model.operands(node)[0].shape[axes[0]] - node._attrs["starts"][axes[0]]
            if isinstance(room, int) and room < length:
                return refusal(node, f"reads a table of {room} positions")
    return None


def _starts_alike(use: Use, axes: list[int], known: Known, shorter: list[Known]) -> bool:
    """Whether shorter texts have the start of the same table. Of pairs, two rows are compared."""

    def sample(of: Known, length: int) -> np.ndarray:
        if len(axes) < 2:
            values = of.whole(use.node)
            return values.take(np.arange(length), axes[0]) if axes else values
        queries, keys = query_and_key(axes, use)
        return of.band(use.node, queries, np.array([0, length - 1])).take(np.arange(length), keys)

    sample(known, known.length)
    for each in shorter:
        # A model may well need more than a token or two, as a difference of neighbours does.
        with contextlib.suppress(ShapeError):
            ours, theirs = sample(known, each.length), sample(each, each.length)
            slack = 1e-6 * (ours.dtype.kind == "f")
            if not np.allclose(ours, theirs, slack, slack, equal_nan=True):
                return False
    return True
