"""The host's count of batches, updates and schedule steps. It runs ahead of the device, and never asks it."""

from dataclasses import dataclass

import numpy as np

from ...ir.state.update_rule import FACTOR_RING
from ..optim import schedules
from ..optim.schedules import Schedule

# How many factors of a built-in schedule are sent at a time.
_AHEAD = FACTOR_RING // 2


@dataclass
class UpdateCount:
    """group     the batches that make one update
    pending   those that have been accumulated since the last update
    closing   the step that ends its group however short that is, or -1
    updates   updates so far
    position  the schedule's step, which gives the next update its factor
    """

    schedule: Schedule | None = None
    group: int = 1
    pending: int = 0
    closing: int = -1
    updates: int = 0
    position: int = 0
    # The steps whose factors the device holds. Whoever changes a field above calls `forget`.
    held: range = range(0)

    def forget(self) -> None:
        self.held = range(0)

    def factor(self, position: int) -> float:
        if self.schedule is None:
            return 1.0
        return float(schedules.factors(self.schedule, np.array([position]))[0])

    def count(self, first: int, steps: int, advance: bool) -> None:
        """Notes `steps` steps from number `first` on. With `advance`, each update moves the schedule."""
        updates = steps
        if self.group > 1:
            updates, self.pending = map(int, self._after(first, np.array(steps)))
        self.updates += updates
        if advance:
            self.position += updates
        else:
            self.forget()

    def _after(self, first: int, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The updates made by so many steps from number `first` on, and the batches then pending."""
        updates, pending = (self.pending + steps) // self.group, (self.pending + steps) % self.group
        until = self.closing + 1 - first
        if until <= 0:
            return updates, pending
        later, left = (steps - until) // self.group, (steps - until) % self.group
        closed = -(-(self.pending + until) // self.group)
        return np.where(steps < until, updates, closed + later), np.where(steps < until, pending, left)

    def refill(self, first: int, steps: int, ahead: bool) -> list[tuple[int, np.ndarray]]:
        """What to write into the ring, and at which entries, before these steps. At most a ring of them."""
        if self.schedule is None or (first in self.held and first + steps <= self.held.stop):
            return []
        count = max(steps, _AHEAD) if ahead and schedules.is_pure(self.schedule) else steps
        positions = self.position + self._after(first, np.arange(count))[0]
        values = schedules.factors(self.schedule, positions)
        # A factor that float32 cannot hold is an error only once a step needs it.
        count = max(steps, int(np.argmax(np.append(values, np.inf) > np.finfo("float32").max)))
        values = schedules.fit_device(values[:count], positions)
        self.held, start = range(first, first + count), first % FACTOR_RING
        pieces = (start, values[: FACTOR_RING - start]), (0, values[FACTOR_RING - start :])
        return [piece for piece in pieces if piece[1].size]
