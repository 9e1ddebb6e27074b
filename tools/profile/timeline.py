"""Arithmetic on intervals of time. An array of stamps has a row of start and end for each."""

import heapq

import numpy as np


def covered(stamps: np.ndarray) -> int:
    """The time during which at least one interval is open."""
    starts, ends = stamps[np.argsort(stamps[:, 0], kind="stable")].T
    reached = np.maximum.accumulate(ends)
    starts = np.maximum(starts, np.concatenate([starts[:1], reached[:-1]]))
    return int((reached - starts).sum())


def lanes(stamps: np.ndarray) -> list[int]:
    """For each interval the lowest lane that is free at its start, so that none overlap in a lane."""
    found, rows = [0] * len(stamps), stamps.tolist()
    taken: list[tuple[int, int]] = []
    free: list[int] = []
    for n in sorted(range(len(rows)), key=rows.__getitem__):
        while taken and taken[0][0] <= rows[n][0]:
            heapq.heappush(free, heapq.heappop(taken)[1])
        found[n] = heapq.heappop(free) if free else len(taken)
        heapq.heappush(taken, (rows[n][1], found[n]))
    return found
