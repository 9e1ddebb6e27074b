"""Finding Vulkan and Metal devices, by either route."""

import ctypes
import glob
import sys
from collections.abc import Callable

from ...ir.device import DeviceSpec
from ...ir.support.errors import DeviceError
from ..runtime import DeviceInfo

LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.dylib"}

# Linux drivers reach a GPU through one of these: DRM, NVIDIA's own, WSL's, Adreno's, Mali's and PowerVR's.
DEVICE_FILES = ("/dev/dri/*", "/dev/nvidia*", "/dev/dxg", "/dev/kgsl*", "/dev/mali*", "/dev/pvr*")
# Those that only a GPU has. A server's display chip has a DRM file too, but none to render with.
GPU_FILES = ("/dev/dri/renderD*", "/dev/nvidia[0-9]*", *DEVICE_FILES[2:])

DRIVER_ADVICE = "install your GPU's Vulkan driver"


def may_have_hardware() -> bool:
    """False only where a survey, which takes most of a second, could find software adapters alone."""
    return sys.platform != "linux" or any(map(glob.glob, DEVICE_FILES))


def shows_gpu(backend: str) -> bool:
    """Whether the machine has a GPU that this back end is there to reach."""
    if sys.platform == "linux":
        return backend == "vulkan" and any(map(glob.glob, GPU_FILES))
    return (backend == "metal") == (sys.platform == "darwin")


def loader_name() -> str:
    return LOADERS.get(sys.platform, "libvulkan.so.1")


def _platform_problem(backend: str) -> str:
    if backend == "metal":
        return "" if sys.platform == "darwin" else "Metal exists only on macOS"
    loader = loader_name()
    try:
        ctypes.CDLL(loader)
    except OSError:
        return f"the Vulkan loader ({loader}) is missing: install it (libvulkan1 on Debian and Ubuntu)"
    return ""


def survey_with(backend: str, adapters: Callable[[str], list[DeviceInfo]]) -> list[DeviceInfo]:
    """`adapters` may raise a DeviceError that says why it cannot look."""
    if not (problem := _platform_problem(backend)):
        try:
            if found := adapters(backend):
                return found
            advice = f": {DRIVER_ADVICE}, or mesa-vulkan-drivers for a software one"
            problem = f"no {backend.title()} adapter was found" + (advice if backend == "vulkan" else "")
        except DeviceError as error:
            problem = str(error)
    return [DeviceInfo(backend, problem=problem, absent=not shows_gpu(backend))]


def spec_at(backend: str, index: int, found: list[DeviceInfo]) -> DeviceSpec:
    """That of one device of a survey, which must be there and be usable."""
    if index >= len(found) and found[0].name != backend:
        present = ", ".join(f"{info.name} ({info.spec.name})" for info in found if info.spec)
        raise DeviceError(f"there is no {backend}:{index}; present: {present or 'none that is usable'}")
    info = found[min(index, len(found) - 1)]
    if info.spec is None:
        raise DeviceError(f"{backend}:{index} cannot be used: {info.problem}")
    return info.spec
