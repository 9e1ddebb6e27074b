"""The CUDA driver API, with its status codes turned into errors."""

import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from ....ir.support.errors import DeviceError

_SUCCESS = cu.CUresult.CUDA_SUCCESS

# After one of these, every later call fails with it too.
_STICKY = (
    "ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS LAUNCH_FAILED LAUNCH_TIMEOUT ECC_UNCORRECTABLE"
)
_REMEDIES = {
    **dict.fromkeys(_STICKY.split(), "The card's memory is lost to this process, so start a new one"),
    "NOT_INITIALIZED": "If this process was forked after CUDA was first used, it cannot use it: "
    "start workers with multiprocessing's spawn method",
    "SYSTEM_DRIVER_MISMATCH": "If the driver has just been updated, restart the machine",
    **dict.fromkeys(
        ("INVALID_IMAGE", "NO_BINARY_FOR_GPU"),
        "Code that was compiled with CUDA 13 needs a driver of version 580 or later",
    ),
    "DEVICE_UNAVAILABLE": "Another process may hold the card in its exclusive compute mode",
}


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned besides its status."""
    status, *values = result
    if status != _SUCCESS:
        text = cu.cuGetErrorString(status)[1]
        message = f"CUDA failed with {status.name}: {text.decode() if text else 'no details'}"
        remedy = _REMEDIES.get(status.name.removeprefix("CUDA_ERROR_"))
        raise DeviceError(f"{message}. {remedy}" if remedy else message)
    return values[0] if len(values) == 1 else values


def as_in_13(name: str) -> Callable[..., Any]:
    """A function that CUDA 13 changed. The bindings for 12 have the new form as its second version."""
    return getattr(cu, name if cu.CUDA_VERSION >= 13000 else f"{name}_v2")


def attribute(device: Any, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return checked(cu.cuDeviceGetAttribute(which, device))


class Context:
    """A device's primary context and one stream on it. Driver calls go inside `with context:`."""

    def __init__(self, index: int) -> None:
        self.device = checked(cu.cuDeviceGet(index))
        self.handle = checked(cu.cuDevicePrimaryCtxRetain(self.device))
        with self:
            self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self.handle))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Releases `handle` when `owner` goes, once the stream has finished with it."""
        weakref.finalize(owner, self._release, release, handle).atexit = False

    def _release(self, release: Callable[[Any], Any], handle: Any) -> None:
        # A context that has failed has nothing left to release, and the next real call reports the failure.
        if cu.cuCtxPushCurrent(self.handle)[0] == _SUCCESS:
            cu.cuStreamSynchronize(self.stream)
            release(handle)
            cu.cuCtxPopCurrent()
