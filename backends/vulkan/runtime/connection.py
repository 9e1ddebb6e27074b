"""A logical device: making and destroying its objects, and turning its failures into errors."""

import weakref
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_uint64, pointer
from typing import Any

from ....ir.support.errors import DeviceError, OutOfMemory
from . import api
from .adapters import Adapter


class Connection:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.vk, self.name = adapter, adapter.vk, adapter.name
        # Why it can no longer be used, or nothing.
        self.end = ""
        self._garbage: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        queue = api.QueueInfo(
            queueFamilyIndex=adapter.family, queueCount=1, pQueuePriorities=pointer(c_float(1))
        )
        info = api.DeviceInfo(
            queueCreateInfoCount=1,
            pQueueCreateInfos=pointer(queue),
            enabledExtensionCount=len(adapter.extensions),
            ppEnabledExtensionNames=api.array(c_char_p, map(str.encode, adapter.extensions)),
        )
        device = c_uint64()
        info = api.chained(info, adapter.features)
        self.check(self.vk.CreateDevice(adapter.handle, byref(info), None, byref(device)), "start")
        self.device = device.value

    def check(self, result: int, doing: str) -> None:
        if result == api.DEVICE_LOST:
            self.end = self.end or "was lost, as when the system resets a GPU that stays busy for too long"
        if self.end:
            raise DeviceError(f"{self.name} {self.end}: start a new process and load a checkpoint")
        if result in api.OUT_OF_MEMORY:
            raise OutOfMemory(f"{self.name} is out of memory and could not {doing}")
        if result < 0:
            raise DeviceError(f"{self.name} refused to {doing} (Vulkan error {result})")

    def give_up(self, result: int) -> None:
        """After a submission that failed. Work is missing from the queue, so nothing later could be right."""
        if result in api.OUT_OF_MEMORY:
            self.end = "ran out of memory as it was given work, which is now missing"
        elif result != api.DEVICE_LOST:
            self.end = f"refused work (Vulkan error {result}), which is now missing"
        self.check(result, "run its work")

    def create(self, kind: str, info: Any, owner: object = None) -> int:
        """An object that is destroyed some time after its `owner` has gone, if it has one."""
        made = c_uint64()
        result = getattr(self.vk, f"Create{kind}")(self.device, byref(info), None, byref(made))
        self.check(result, f"make a {kind}")
        if owner is not None:
            self.after(owner, self.destroy, kind, made.value)
        return made.value

    def destroy(self, kind: str, handle: int) -> None:
        getattr(self.vk, f"Destroy{kind}")(self.device, handle, None)

    def after(self, owner: object, release: Callable[..., object], *arguments: Any) -> None:
        """An owner may go on any thread and in the middle of any call, so `collect` does the releasing."""
        weakref.finalize(owner, self._garbage.append, (release, arguments)).atexit = False

    def collect(self) -> None:
        while self._garbage:
            release, arguments = self._garbage.popleft()
            release(*arguments)
