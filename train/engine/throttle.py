"""Keeping the work that waits on a device short in time, so that a signal is answered soon."""

from collections import deque
from time import perf_counter

_SECONDS = 0.5
# One step runs while the next waits, so the device is never idle.
_FEWEST = 2
_RUNS = 4


class Throttle:
    """It learns from finished steps how many take half a second. That only decides where runs are cut.

    For each run, call `begin` and then `queued`, and later `done`, in the same order.
    """

    def __init__(self) -> None:
        self._allowed, self._waiting, self._began = _FEWEST, 0, 0.0
        # A run's steps and beginning, and the same of all that was unfinished once it had been queued.
        self._runs: deque[tuple[int, float, int, float]] = deque()
        self.run = 1

    @property
    def is_full(self) -> bool:
        return self._waiting > self._allowed

    def begin(self) -> None:
        self._began = perf_counter()

    def queued(self, steps: int) -> None:
        self._waiting += steps
        self._runs.append(
            (steps, self._began, self._waiting, self._runs[0][1] if self._runs else self._began)
        )

    def done(self) -> None:
        steps, _, together, since = self._runs.popleft()
        self._waiting -= steps
        # All of these steps began and ended in this time, so their speed is never overrated.
        seconds = max(perf_counter() - since, 1e-9)
        self._allowed = max(_FEWEST, int(together * _SECONDS / seconds))
        # A power of two, as recordings are.
        self.run = 1 << max(1, self._allowed // _RUNS).bit_length() - 1
