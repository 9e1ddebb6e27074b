"""A logical wgpu device, with its failures turned into DeviceErrors."""

import threading
from typing import Any

from ....ir.support.errors import DeviceError, OutOfMemory
from ...shaders.forks import require_owner
from .abort_guard import AbortGuard
from .adapters import Adapter
from .native import ffi, lib, text


class Connection:
    """wgpu reports a failure through a callback and hands back an invalid object.

    Submitting work that holds such an object is fatal, so `check` follows whatever makes one, on the same
    thread.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.name = adapter.name
        self.lost = ""
        self._failures: dict[int, list[tuple[int, str]]] = {}
        answers: list[tuple[Any, str]] = []

        def on_error(_device: Any, kind: int, message: Any, *_: Any) -> None:
            self._failures.setdefault(threading.get_ident(), []).append((kind, text(message)))

        def on_loss(_device: Any, _reason: int, message: Any, *_: Any) -> None:
            self.lost = self.lost or text(message) or "no reason given"

        def on_device(_status: int, device: Any, message: Any, *_: Any) -> None:
            answers.append((device, text(message)))

        self._on_error = ffi.callback("WGPUUncapturedErrorCallback", on_error)
        self._on_loss = ffi.callback("WGPUDeviceLostCallback", on_loss)
        answer = ffi.callback("WGPURequestDeviceCallback", on_device)
        mode = lib.WGPUCallbackMode_AllowSpontaneous
        timing = lib.WGPUFeatureName_TimestampQuery, lib.WGPUNativeFeature_TimestampQueryInsidePasses
        self.features = [each for each in timing if lib.wgpuAdapterHasFeature(adapter.handle, each)]
        descriptor = {
            "requiredFeatureCount": len(self.features),
            "requiredFeatures": ffi.new("WGPUFeatureName[]", self.features),
            "requiredLimits": adapter.limits,
            "deviceLostCallbackInfo": {"mode": mode, "callback": self._on_loss},
            "uncapturedErrorCallbackInfo": {"callback": self._on_error},
        }
        request = ffi.new("WGPURequestDeviceCallbackInfo *", {"mode": mode, "callback": answer})
        lib.wgpuAdapterRequestDevice(
            adapter.handle, ffi.new("WGPUDeviceDescriptor *", descriptor), request[0]
        )
        self.device, message = answers[0]
        if not self.device:
            raise DeviceError(f"{self.name} could not be opened: {_one_line(message)}")
        self.queue = lib.wgpuDeviceGetQueue(self.device)
        self.guard = AbortGuard()

    def check(self, doing: str) -> None:
        require_owner()
        if self.guard.aborted:
            self.lost = self.lost or "wgpu gave up on it, and wrote why to standard error"
        failures = self._failures.pop(threading.get_ident(), ())
        for _, message in failures:
            if "device is lost" in message.lower():
                self.lost = self.lost or message
        if self.lost:
            raise DeviceError(
                f"{self.name} was lost ({_one_line(self.lost)}): its memory is gone, so start a new process"
            )
        if failures:
            kind, message = failures[0]
            if kind == lib.WGPUErrorType_OutOfMemory or "not enough memory" in message.lower():
                raise OutOfMemory(f"{self.name} is out of memory: it failed to {doing}")
            raise DeviceError(f"{self.name} refused to {doing}: {_one_line(message)}")


def _one_line(message: str) -> str:
    return " ".join(message.split())
