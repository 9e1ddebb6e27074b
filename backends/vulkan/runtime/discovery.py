"""Finding and opening devices through the Vulkan loader."""

from ...runtime import Device, DeviceInfo
from ...shaders.discovery import spec_at, survey_with


def survey(backend: str) -> list[DeviceInfo]:
    return survey_with(backend, _adapters)


def _adapters(backend: str) -> list[DeviceInfo]:
    from ...shaders.forks import require_owner
    from .adapters import find

    require_owner()
    return [
        DeviceInfo(f"{backend}:{index}", None if each.problem else each.spec, each.problem, each.is_software)
        for index, each in enumerate(find())
    ]


def open_device(backend: str, index: int) -> Device:
    spec_at(backend, index, survey(backend))
    from .adapters import find
    from .device import VulkanDevice

    return VulkanDevice(find()[index])
