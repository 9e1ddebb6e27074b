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
from .shaders import discovery
from .table import SPIRV, back_end_named

log = logging.getLogger("gradkiln")

# By back end and index, and for Vulkan without wgpu also by its language.
_opened: dict[tuple[str, int] | tuple[str, int, str], Device] = {}
_lock = threading.Lock()


def survey(backend: str) -> list[DeviceInfo]:
    """The back end's devices, or one entry that says why there is none."""
    with uninterrupted():
        return back_end_named(backend).runtime().survey(backend)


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
    for backend in ("vulkan", "metal") if discovery.may_have_hardware() else ():
        yield from (found := survey(backend))
        if found and all(info.software for info in found) and discovery.shows_gpu(backend):
            yield DeviceInfo(backend, problem=f"only a software adapter was found: {discovery.DRIVER_ADVICE}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def open_device(name: str | None = None, spirv: bool | None = None) -> Device:
    """One Device per process for each piece of hardware. A device asked for by name is never swapped.

    Vulkan has one for each route, and `spirv` picks the route for code that is already compiled.
    """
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
    place = parsed[1] or "cpu", int(parsed[2] or 0)
    back_end = back_end_named(place[0], spirv)
    key = (*place, back_end.language) if back_end is SPIRV else place
    with uninterrupted(), _lock:
        if key not in _opened:
            _opened[key] = back_end.runtime().open_device(*place)
        return _opened[key]


def name_of(device: Device) -> str:
    """The name that opens this device again."""
    backend, index = next(key[:2] for key, opened in _opened.items() if opened is device)
    return backend if backend == "cpu" else f"{backend}:{index}"
