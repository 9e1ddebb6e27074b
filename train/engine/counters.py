"""The counts of steps and updates that the host and the device both keep, and keeping the two alike."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...ir.state import update_rule
from ...ir.state.precision import SKIPPED
from ...ir.support.checks import whole_number
from .arrays import word
from .update_count import UpdateCount

if TYPE_CHECKING:
    from .state import State


class Counters(UpdateCount):
    """`steps` and `losses_stored` mirror the device's step counter and loss cursor."""

    def __init__(self, state: "State") -> None:
        super().__init__()
        # Weak, so that the memory is freed as soon as its Session lets go.
        self._state: State = weakref.proxy(state)
        self.steps = self.losses_stored = 0
        self.count_lost = self.position_loaded = False
        self._latest: tuple[float, int] | None = None

    def set_group(self, group: int, restart: bool) -> None:
        self.group = group
        if restart:
            self.set_steps(self.updates * group, self.updates)
        # The device ends a group that is already too long with its next step.
        self.pending = min(self.pending, group - 1)
        self._write_group()

    def set_position(self, position: int) -> None:
        """Moves the schedule."""
        self.recount()
        self.position, self.position_loaded = whole_number(position, "the schedule's step"), False
        self.forget()

    def updates_made(self) -> int:
        """Those that the optimizer has counted. It waits where a loss scale may have skipped some."""
        self.recount()
        return self.updates - (int(self._state.read(SKIPPED)) if self._state.schema.precision.adapts else 0)

    def rate(self) -> float:
        """Of the next update."""
        assert self._state.optimizer
        return self._state.optimizer.learning_rate * self.factor(self.position)

    def latest_rate(self) -> float:
        """Of the last step that was queued."""
        if self._latest is None:
            return self.rate() if self._state.optimizer else float("nan")
        rate, position = self._latest
        return rate * self.factor(position)

    def end_group_after(self, steps: int) -> None:
        """Makes the last of the next `steps` steps update, however few batches it has: for an epoch's end."""
        if self.group > 1:
            self.closing = self.steps + steps - 1
            self._write_group()

    def _write_group(self) -> None:
        self.forget()
        if self._state.schema.update and self._state.schema.update.accumulate:
            self._state.write(update_rule.GROUP, np.concatenate([word(self.group), word(self.closing)]))

    def supply_factors(self, steps: int, ahead: bool) -> None:
        for start, factors in self.refill(self.steps, steps, ahead):
            self._state.device.write(self._state.memory[update_rule.FACTORS], factors, 4 * start)

    def progress(self) -> dict[str, Any]:
        """What a checkpoint needs beside `steps` and the moment slots, as plain data. It waits."""
        weight = float(self._state.read(update_rule.PENDING_WEIGHT)) if self.group > 1 else 0.0
        return {"position": self.position, "updates": self.updates, "pending": self.pending, "weight": weight}

    def restore_progress(self, progress: Mapping[str, Any]) -> None:
        """After `set_optimizer` and `set_steps`."""
        self.set_position(progress["position"])
        self._set_pending(progress["updates"], progress["pending"], progress["weight"])

    def _set_pending(self, updates: int, pending: int, weight: float) -> None:
        self.updates, self.pending, self.closing = updates, pending, -1
        self._write_group()
        if self._state.schema.update and self._state.schema.update.accumulate:
            self._state.write(update_rule.UPDATES, word(updates))
            self._state.write(update_rule.PENDING, word(pending))
            self._state.fill(update_rule.PENDING_WEIGHT, weight)

    def set_steps(self, steps: int, updates: int | None = None) -> None:
        self.recount()
        self.steps = steps
        self._state.write(update_rule.STEP, word(steps))
        self._set_pending(steps // self.group if updates is None else updates, 0, 0.0)

    def count_steps(self, steps: int, fused: bool = True) -> None:
        """Only a fused step stores a loss and moves the schedule."""
        self.count(self.steps, steps, fused)
        if self._state.optimizer:
            self._latest = self._state.optimizer.learning_rate, self.position - (fused and not self.pending)
        self.steps += steps
        self.losses_stored += steps * fused
        self.position_loaded = self._state.averages_loaded = False

    def recount(self) -> None:
        """After a fault, or a launch cut short as by Ctrl-C, only the device knows how many steps it made."""
        if self._state.schema.update and (self.count_lost or self._state.faults.is_set()):
            cursor = int(self._state.read(update_rule.LOSS_CURSOR)[0])
            made = int(word(int(self._state.read(update_rule.STEP)) - self.steps)[0])
            if made > 0:
                self.count_steps(made, (cursor - self.losses_stored) % update_rule.RING > 0)
            elif made < 0:
                self._take_back(-made)
            self.losses_stored, self.count_lost = cursor, False

    def _take_back(self, steps: int) -> None:
        """The last fused steps that were counted, which a fault kept from changing anything."""
        updates = steps
        if self.group > 1:
            updates = (self.updates - int(self._state.read(update_rule.UPDATES))) % 2**32
            self.pending = min(int(self._state.read(update_rule.PENDING)), self.group - 1)
        self.steps, self._latest = self.steps - steps, None
        self.updates, self.position, self.closing = self.updates - updates, self.position - updates, -1
        self._write_group()
