"""Texts of token ids, laid end to end in rows of one length."""

import bisect
import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...ir.support.checks import type_name, whole_number
from ...ir.support.errors import DataError, InputError
from ..engine.arrays import as_array
from .pad_values import IGNORED_LABEL

log = logging.getLogger("gradkiln")

_TOO_LONG = ("refuse", "cut", "skip")
_NAMES_SHOWN = 5


class _Text(NamedTuple):
    """Each label is the token that follows its id."""

    name: str
    ids: np.ndarray
    labels: np.ndarray


def packed_rows(texts: Iterable[Any], length: int, too_long: str) -> dict[str, np.ndarray]:
    """They depend on the texts and the length alone, so a fit that resumes finds the same."""
    length = whole_number(length, "length", 1)
    if too_long not in _TOO_LONG:
        raise InputError(f"too_long is one of {_TOO_LONG}, but got {too_long!r}")
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"packing needs a list of texts, but got {type_name(texts)}")
    kept = _fitting([_text(each, number) for number, each in enumerate(texts)], length, too_long)
    places = _best_fit([len(text.ids) for text in kept], length)
    shape = max((row + 1 for row, _ in places), default=0), length
    ids, labels = np.zeros(shape, "int32"), np.full(shape, IGNORED_LABEL, "int32")
    positions, counting = np.empty(shape, "int32"), np.arange(length)
    for text, (row, start) in sorted(zip(kept, places, strict=True), key=lambda pair: pair[1]):
        end = start + len(text.ids)
        ids[row, start:end], labels[row, start:end] = text.ids, text.labels
        positions[row, start:end] = counting[: end - start]
        # Each token of padding is a text of its own, so that attention has next to nothing to do there.
        positions[row, end:] = 0
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def _text(given: Any, number: int) -> _Text:
    fields = given if isinstance(given, Mapping) else {"input_ids": given}
    name = str(fields.get("source", f"text {number}"))
    ids = _tokens(fields.get("input_ids"), f"{name}: its ids")
    labels = _tokens(fields.get("labels", ids), f"{name}: its labels")
    if len(labels) != len(ids):
        raise DataError(f"{name} has {len(ids)} ids but {len(labels)} labels: give one for each, unshifted")
    if (labels[1:] == IGNORED_LABEL).all():
        raise DataError(f"{name} has nothing to learn: no token after its first has a label")
    return _Text(name, ids[:-1], labels[1:])


def _tokens(given: Any, what: str) -> np.ndarray:
    array = None if given is None or isinstance(given, str) else as_array(given, what)
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DataError(f"{what} must be a list of integers, but got {given!r:.80}")
    tokens = array.astype("int32")
    if (tokens != array).any():
        raise DataError(f"{what} do not fit 32 bits")
    return tokens


def _fitting(texts: list[_Text], length: int, too_long: str) -> list[_Text]:
    long = [text for text in texts if len(text.ids) > length]
    if not long:
        return texts
    shown = "; ".join(f"{text.name} needs {len(text.ids)}" for text in long[:_NAMES_SHOWN])
    problem = f"rows of {length} are too short for {len(long)} of {len(texts)} texts ({shown})"
    if too_long == "refuse":
        most = max(len(text.ids) for text in long)
        raise DataError(f'{problem}: use rows of {most}, or pass too_long="cut" or "skip"')
    if too_long == "skip":
        log.warning("%s, which are left out", problem)
        return [text for text in texts if len(text.ids) <= length]
    cut = [_Text(name, ids[:length], labels[:length]) for name, ids, labels in texts]
    kept = [text for text in cut if (text.labels != IGNORED_LABEL).any()]
    log.warning(
        "%s, which lose their ends; %d of them keep no label and are left out", problem, len(cut) - len(kept)
    )
    return kept


def _best_fit(sizes: list[int], length: int) -> list[tuple[int, int]]:
    """The row and the start of each. The longest goes first, into the fullest row that has room."""
    places, rows = [(0, 0)] * len(sizes), 0
    rows_with: dict[int, list[int]] = {}
    rooms: list[int] = []
    for n in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
        at = bisect.bisect_left(rooms, sizes[n])
        if at == len(rooms):
            row, room, rows = rows, length, rows + 1
        else:
            row, room = rows_with[rooms[at]].pop(), rooms[at]
            if not rows_with[room]:
                del rows_with[room], rooms[at]
        places[n], left = (row, length - room), room - sizes[n]
        if left not in rows_with:
            bisect.insort(rooms, left)
        rows_with.setdefault(left, []).append(row)
    return places
