"""Finding and opening devices through wgpu, which is imported only when one is looked for."""

from ....ir.support.errors import DeviceError
from ...runtime import Device, DeviceInfo
from ...shaders.discovery import spec_at, survey_with


def survey(backend: str) -> list[DeviceInfo]:
    return survey_with(backend, _adapters)


def _adapters(backend: str) -> list[DeviceInfo]:
    from ...shaders.forks import require_owner

    try:
        from . import adapters
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"wgpu did not load ({error}): pip install 'wgpu==0.33.*'") from None
    require_owner()
    found = []
    for index, adapter in enumerate(adapters.find(backend)):
        problem = adapters.problem(adapter)
        spec = None if problem else adapters.describe(backend, adapter)
        found.append(DeviceInfo(f"{backend}:{index}", spec, problem, adapter.kind == "software"))
    return found


def open_device(backend: str, index: int) -> Device:
    spec = spec_at(backend, index, survey(backend))
    from .adapters import find
    from .device import WgpuDevice

    return WgpuDevice(find(backend)[index], spec)
