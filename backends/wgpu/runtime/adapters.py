"""The adapters that wgpu finds, best first, and what the compiler is told about each."""

import functools
from typing import Any, NamedTuple

from ....ir.device import DeviceSpec
from ...shaders.adapters import KINDS, MOST_OPERANDS, iteration_limit, threads_problem
from .native import ffi, lib, text

# cffi cannot read the flags of wgpu.h from the library.
BACKEND_BITS = {"vulkan": 1, "metal": 4}
DISCARD_LABELS = 4


class Adapter(NamedTuple):
    handle: Any
    name: str
    driver: str
    kind: str
    limits: Any


def _adapter(handle: Any) -> Adapter:
    info, limits = ffi.new("WGPUAdapterInfo *"), ffi.new("WGPULimits *")
    lib.wgpuAdapterGetInfo(handle, info)
    lib.wgpuAdapterGetLimits(handle, limits)
    kind = {
        lib.WGPUAdapterType_DiscreteGPU: "discrete",
        lib.WGPUAdapterType_IntegratedGPU: "integrated",
        lib.WGPUAdapterType_CPU: "software",
    }.get(info.adapterType, "virtual")
    return Adapter(handle, text(info.device), text(info.description), kind, limits)


@functools.cache
def find(backend: str) -> list[Adapter]:
    """The instance is our own, so the program's other uses of wgpu neither change it nor are changed."""
    extras = ffi.new("WGPUInstanceExtras *")
    extras.chain.sType = lib.WGPUSType_InstanceExtras
    extras.backends = BACKEND_BITS[backend]
    extras.flags = DISCARD_LABELS
    instance = lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)]))
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL))
    if len(handles):
        lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    return sorted(map(_adapter, handles), key=lambda adapter: list(KINDS).index(adapter.kind))


def problem(adapter: Adapter) -> str:
    threads = min(adapter.limits.maxComputeInvocationsPerWorkgroup, adapter.limits.maxComputeWorkgroupSizeX)
    return threads_problem(adapter.name, threads)


def describe(backend: str, adapter: Adapter) -> DeviceSpec:
    limits = adapter.limits
    alignment = max(256, limits.minStorageBufferOffsetAlignment)
    # Drivers compute byte offsets in 32 bits, some with a sign.
    largest = min(limits.maxStorageBufferBindingSize, limits.maxBufferSize, 2**31 - 1)
    return DeviceSpec(
        backend,
        adapter.name,
        adapter.kind,
        *KINDS[adapter.kind],
        alignment=alignment,
        max_operands=min(limits.maxStorageBuffersPerShaderStage, MOST_OPERANDS),
        max_buffer_bytes=largest // alignment * alignment,
        shared_bytes=limits.maxComputeWorkgroupStorageSize,
        max_grid=limits.maxComputeWorkgroupsPerDimension,
        max_iterations=iteration_limit(adapter.name, adapter.driver),
    )
