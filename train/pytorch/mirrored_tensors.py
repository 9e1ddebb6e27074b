"""A model's and an optimizer's tensors as a Session's slots, on a device whose memory PyTorch cannot use.

Each has one mirror on a device, whichever steps use it. While the tensor sleeps, the mirror has its values.
One that is awake is sent before each step, and if it cannot sleep, is fetched after it too.
"""

import logging
import weakref
from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch

from ...backends.runtime import Device, Memory
from ...ir.dtypes import to_memory
from ...ir.types import TensorType
from ..engine.arrays import from_bytes
from ..engine.state import allocate
from .fetch_on_use import is_asleep, is_private, put_to_sleep, wake
from .foreign_memory import may_have_other_owner
from .python_changes import kind_of

log = logging.getLogger("gradkiln")

_STEPS_BEFORE_WARNING = 20


class _Mirror:
    def __init__(self, device: Device, tensor: torch.Tensor, dtype: str) -> None:
        self.device, self.tensor, self.kind = device, tensor, kind_of(tensor)
        self._type = TensorType(tuple(tensor.shape), dtype)
        self.memory = allocate(device, self._type, "a tensor of the model or optimizer")
        self.holds_values = False
        # While the device has later values than the host: a function that raises if a step met a fault.
        self.ahead: Callable[[], None] | None = None
        self._storage, self._is_foreign = 0, True

    def send(self, written: bool) -> None:
        x = wake(self.tensor)
        if x.data_ptr() != self._storage:
            self._storage, self._is_foreign = x.data_ptr(), may_have_other_owner(x)
        # Halves are rounded after each step, so that no result depends on when they were looked at.
        may_sleep = not self._is_foreign and is_private(x) and (x.dtype is torch.float32 or not written)
        values = x.detach().to(torch.float32, copy=True).contiguous().view(-1).numpy()
        self.device.write(self.memory, to_memory(values, self._type.dtype))
        self.holds_values = may_sleep and put_to_sleep(x, self._on_waking)

    def _on_waking(self, contents: torch.Tensor) -> None:
        if self.ahead:
            self.ahead()
            self.fetch(contents, self.device.read(self.memory))
        self.holds_values = False

    def fetch(self, contents: torch.Tensor, raw: np.ndarray) -> None:
        values = torch.from_numpy(np.array(from_bytes(raw, self._type))).view(contents.shape)
        contents.detach().copy_(values if contents.is_floating_point() else values.round())
        self.ahead = None


_mirrors: weakref.WeakValueDictionary[tuple[int, int, str], _Mirror] = weakref.WeakValueDictionary()


def _mirror_of(device: Device, tensor: torch.Tensor, dtype: str) -> _Mirror:
    mirror = _mirrors.get((id(device), id(tensor), dtype))
    if mirror is None or mirror.kind != kind_of(tensor):
        mirror = _mirrors[id(device), id(tensor), dtype] = _Mirror(device, tensor, dtype)
    return mirror


class Mirrored:
    """As Lent. `settle` raises if a step met a fault."""

    def __init__(
        self,
        device: Device,
        tensors: Mapping[str, torch.Tensor],
        halves: Mapping[str, str],
        settle: Callable[[], None],
    ) -> None:
        self._device, self._settle = device, settle
        self._mirrors = {
            slot: _mirror_of(device, x, halves.get(slot, "float32")) for slot, x in tensors.items()
        }
        self.memory: dict[str, Memory] = {slot: mirror.memory for slot, mirror in self._mirrors.items()}
        self._written: dict[_Mirror, None] = {}
        self._sleepless_steps = 0

    def moved(self) -> list[torch.Tensor]:
        awake = (each for each in self._mirrors.values() if not each.holds_values)
        return [each.tensor for each in awake if kind_of(each.tensor) != each.kind]

    def copies_any(self) -> bool:
        return not all(each.holds_values for each in self._mirrors.values())

    def expect_writes(self, slots: Collection[str]) -> None:
        self._written = dict.fromkeys(mirror for slot, mirror in self._mirrors.items() if slot in slots)

    def before_step(self) -> None:
        sleepless = []
        for slot, mirror in self._mirrors.items():
            if not mirror.holds_values:
                mirror.send(mirror in self._written)
                sleepless += [] if is_asleep(mirror.tensor) else [slot]
        for mirror in self._written:
            mirror.ahead = self._settle
        self._sleepless_steps = self._sleepless_steps + 1 if sleepless else 0
        if self._sleepless_steps == _STEPS_BEFORE_WARNING:
            log.warning(
                "%d tensors, such as %r, travel to %s in every step, since they are halves or something else "
                "holds their memory: a state_dict, a view, an array or an autograd graph that is kept",
                len(sleepless),
                sleepless[0],
                self._device.spec.name,
            )

    def after_step(self) -> None:
        awake = [mirror for mirror in self._written if not mirror.holds_values]
        for mirror, read in [(mirror, self._device.read_later(mirror.memory)) for mirror in awake]:
            mirror.fetch(mirror.tensor, read())
