"""Finding and opening Vulkan and Metal devices. wgpu is imported only when one is looked for."""

import ctypes
import glob
import sys

from ....ir.support.errors import DeviceError
from ...runtime import Device, DeviceInfo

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


def _platform_problem(backend: str) -> str:
    if backend == "metal":
        return "" if sys.platform == "darwin" else "Metal exists only on macOS"
    loader = LOADERS.get(sys.platform, "libvulkan.so.1")
    try:
        ctypes.CDLL(loader)
    except OSError:
        return f"the Vulkan loader ({loader}) is missing: install it (libvulkan1 on Debian and Ubuntu)"
    return ""


def survey(backend: str) -> list[DeviceInfo]:
    found = _survey(backend)
    return [found[0]._replace(absent=not shows_gpu(backend))] if found[0].name == backend else found


def _survey(backend: str) -> list[DeviceInfo]:
    if problem := _platform_problem(backend):
        return [DeviceInfo(backend, problem=problem)]
    try:
        from . import adapters, native
    except (ImportError, OSError, RuntimeError) as error:
        return [DeviceInfo(backend, problem=f"wgpu did not load ({error}): pip install 'wgpu==0.33.*'")]
    try:
        native.require_owner()
    except DeviceError as error:
        return [DeviceInfo(backend, problem=str(error))]
    found = []
    for index, adapter in enumerate(adapters.find(backend)):
        problem = adapters.problem(adapter)
        spec = None if problem else adapters.describe(backend, adapter)
        found.append(DeviceInfo(f"{backend}:{index}", spec, problem, adapter.kind == "software"))
    advice = f": {DRIVER_ADVICE}, or mesa-vulkan-drivers for a software one"
    problem = f"no {backend.title()} adapter was found" + (advice if backend == "vulkan" else "")
    return found or [DeviceInfo(backend, problem=problem)]


def open_device(backend: str, index: int) -> Device:
    found = survey(backend)
    if index >= len(found) and found[0].name != backend:
        present = ", ".join(f"{info.name} ({info.spec.name})" for info in found if info.spec)
        raise DeviceError(f"there is no {backend}:{index}; present: {present or 'none that is usable'}")
    info = found[min(index, len(found) - 1)]
    if info.spec is None:
        raise DeviceError(f"{backend}:{index} cannot be used: {info.problem}")
    from .adapters import find
    from .device import WgpuDevice

    return WgpuDevice(find(backend)[index], info.spec)
