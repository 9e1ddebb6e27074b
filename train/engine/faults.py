"""The host's side of the fault slot. While it is set, the guard pass keeps plans from changing any state."""

from collections.abc import Callable

import numpy as np

from ...backends.runtime import Device, Memory


class Faults:
    """`last` is the latest that was raised. `reported` holds from then until the other ranks know of it."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self._device, self._memory = device, memory
        # Launches that could set it, and how many of the first of those are known not to have.
        self.launched = self._clean = 0
        self.reported = False
        self.last: Exception | None = None

    @property
    def possible(self) -> bool:
        return self.launched > self._clean

    def code_later(self) -> Callable[[], int]:
        """A function that gives the code left by the work queued so far, or 0."""
        read, launched = self._device.read_later(self._memory), self.launched

        def code() -> int:
            found = int(read()[:4].view("<i4")[0])
            if not found:
                self._clean = max(self._clean, launched)
            return found

        return code

    def is_set(self) -> bool:
        """It waits, unless nothing can have set it."""
        return self.possible and self.code_later()() != 0

    def clear(self) -> None:
        self._device.write(self._memory, np.zeros(1, "<i4"))
        self._clean = self.launched
