"""The slots from which a plan that was built for bounds reads the sizes of its batch."""

import numpy as np

from ...backends.runtime import Device
from ...ir.state import slots
from ..build.compiler import Entry


def size_slots(entry: Entry) -> dict[str, np.ndarray]:
    """Their contents for this entry."""
    if not entry.bounds:
        return {}
    sizes = dict(entry.sizes)
    found = {slots.SIZES: np.array([sizes[name] for name, _ in entry.bounds], "<i4")}
    return found | ({slots.SAMPLES: np.array([entry.samples], "<f4")} if entry.samples_vary else {})


class TrueSizes:
    def __init__(self, device: Device, entry: Entry) -> None:
        self.memory = {slot: device.allocate(words.nbytes) for slot, words in size_slots(entry).items()}
        self._device = device
        self._held: Entry | None = None
        self.set(entry)

    def set(self, entry: Entry) -> None:
        """For the launches that follow."""
        if entry is not self._held:
            self._held = None
            for slot, words in size_slots(entry).items():
                self._device.write(self.memory[slot], words)
            self._held = entry
