"""Packs blocks of memory whose lifetimes are all known, largest first, to close the gaps between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Span:
    """`size` bytes that are in use from launch `start` until just before launch `end`."""

    size: int
    start: int
    end: int


def most_in_use(spans: Sequence[Span]) -> int:
    """No packing can need less."""
    changes = np.zeros(max(span.end for span in spans) + 1, np.int64)
    for span in spans:
        changes[span.start] += span.size
        changes[span.end] -= span.size
    return int(changes.cumsum().max())


def packed(spans: Sequence[Span]) -> dict[Span, int]:
    """For each, the lowest offset that no larger one of its time covers."""
    order = sorted(spans, key=lambda span: (-span.size, span.start - span.end))
    sizes, starts, ends = np.array([(span.size, span.start, span.end) for span in order], np.int64).T
    offsets = np.zeros_like(sizes)
    for n, span in enumerate(order):
        (met,) = np.nonzero((starts[:n] < span.end) & (span.start < ends[:n]))
        met = met[offsets[met].argsort()]
        floors = np.maximum.accumulate(np.append(0, offsets[met] + sizes[met]))
        has_room = np.append(offsets[met] - floors[:-1] >= span.size, True)
        offsets[n] = floors[has_room.argmax()]
    return dict(zip(order, offsets.tolist(), strict=True))
