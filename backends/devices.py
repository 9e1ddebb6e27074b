"""Finding and opening devices by name."""

import functools
import logging
import os
import re
import threading
from collections.abc import Iterator

from ..ir.support.errors import DeviceError
from ..ir.support.imports import uninterrupted
from .runtime import Device, DeviceInfo
from .table import BACK_ENDS

log = logging.getLogger("gradkiln")

_opened: dict[tuple[str, int], Device] = {}
_lock = threading.Lock()


def survey(backend: str) -> list[DeviceInfo]:
    """The back end's devices, or one entry that says why there is none."""
    with uninterrupted():
        return BACK_ENDS[backend].runtime().survey(backend)


def best_present() -> str:
    name, passed_over = "cpu", []
    for info in _in_order():
        if info.spec and not info.software:
            name = info.name
            break
        if info.problem and not info.absent:
            passed_over.append(f"{info.name}: {info.problem}")
    if passed_over:
        _warn_once(
            f"device auto chose {name}, passing over a GPU that it cannot use ({'. '.join(passed_over)}). "
            f"To do without it and this warning, ask for the device {name!r}"
        )
    return name


def _in_order() -> Iterator[DeviceInfo]:
    """A back end is surveyed only if those before it have nothing usable."""
    yield from survey("cuda")
    vulkan = BACK_ENDS["vulkan"].runtime()
    for backend in ("vulkan", "metal") if vulkan.may_have_hardware() else ():
        yield from (found := survey(backend))
        if found and all(info.software for info in found) and vulkan.shows_gpu(backend):
            yield DeviceInfo(backend, problem=f"only a software adapter was found: {vulkan.DRIVER_ADVICE}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def open_device(name: str | None = None) -> Device:
    """One Device per process for each piece of hardware. A device asked for by name is never swapped."""
    asked = name if name is not None else os.environ.get("GRADKILN_DEVICE") or "auto"
    wanted = str(asked).strip().lower()
    if wanted == "auto":
        wanted = best_present()
        log.info("device auto: chose %s", wanted)
    parsed = re.fullmatch(r"(cuda|vulkan|metal)(?::([0-9]{1,4}))?|cpu", wanted)
    if not parsed:
        raise DeviceError(
            f"unknown device {asked!r}: use auto, cpu, cuda, vulkan or metal, with :N to pick one"
        )
    key = parsed[1] or "cpu", int(parsed[2] or 0)
    with uninterrupted(), _lock:
        if key not in _opened:
            _opened[key] = BACK_ENDS[key[0]].runtime().open_device(*key)
        return _opened[key]


def name_of(device: Device) -> str:
    """The name that opens this device again."""
    backend, index = next(key for key, opened in _opened.items() if opened is device)
    return backend if backend == "cpu" else f"{backend}:{index}"
