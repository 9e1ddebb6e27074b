"""Compute pipelines from WGSL, and the bind groups that attach them to memory."""

import os
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wgpu import ShaderStage

from ....ir.plan import KernelCode
from ....ir.support.threads import Workers, core_count
from ...runtime import Call, Memory
from .aliases import bindings_of, merge_aliases
from .connection import Connection
from .native import ffi, lib, owned, string

# WGPUShaderRuntimeChecks
BOUNDS_CHECKS, LOOP_BOUNDING = 1, 2

# The latest pipelines outlive their Session. Compiling them again takes most of the time to open the next
# one, and makes NVIDIA's driver take more host memory.
_KEPT = 64


class _Key(NamedTuple):
    source: bytes
    name: str
    checks: int
    bindings: tuple[int, ...]


@dataclass(eq=False)
class Pipeline:
    """`rebound` keeps the handles of the same kernel, compiled for calls that alias other parameters."""

    handle: Any
    key: _Key
    rebound: dict[tuple[int, ...], Any] = field(default_factory=dict)

    @property
    def source(self) -> bytes:
        return self.key.source


def _runtime_checks() -> int:
    """The templates guard their own indices and their loops are counted, so wgpu's guards only cost time."""
    if os.environ.get("GRADKILN_VULKAN_CHECKS", "0") in ("", "0"):
        return 0
    return BOUNDS_CHECKS | LOOP_BOUNDING


class Pipelines:
    """Every buffer is bound read_write, because wgpu refuses to read and write one allocation otherwise.

    It also makes wgpu put a barrier between any two dispatches that share an allocation.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._layouts: dict[int, tuple[Any, Any]] = {}
        self._loaded: weakref.WeakValueDictionary[_Key, Pipeline] = weakref.WeakValueDictionary()
        self._kept: deque[Pipeline] = deque(maxlen=_KEPT)

    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Pipeline]:
        checks = _runtime_checks()
        return self._load(
            [_Key(binaries[code.binary], code.name, checks, bindings_of(code.arguments)) for code in kernels]
        )

    def attach(self, calls: Sequence[Call]) -> list[tuple[Any, Any]]:
        """Each call's pipeline and bind group, in which no memory is bound twice."""
        distinct = dict.fromkeys((call.function, call.regions) for call in calls)
        places = {regions: [region[:3] for region in regions] for _, regions in distinct}
        bindings = {regions: bindings_of(each) for regions, each in places.items()}
        missing = dict.fromkeys(
            (pipeline, bindings[regions])
            for pipeline, regions in distinct
            if bindings[regions] != pipeline.key.bindings and bindings[regions] not in pipeline.rebound
        )
        made = self._load([pipeline.key._replace(bindings=wanted) for pipeline, wanted in missing])
        for (pipeline, wanted), other in zip(missing, made, strict=True):
            pipeline.rebound[wanted] = other.handle
        groups = {regions: self._bind(list(dict.fromkeys(each))) for regions, each in places.items()}
        return [
            (call.function.rebound.get(bindings[call.regions], call.function.handle), groups[call.regions])
            for call in calls
        ]

    def _load(self, keys: Sequence[_Key]) -> list[Pipeline]:
        ready = {key: pipeline for key in keys if (pipeline := self._loaded.get(key))}
        missing = {key: self._layout(len(set(key.bindings)))[1] for key in keys if key not in ready}
        with Workers(min(8, core_count())) as pool:
            jobs = {key: pool.submit(self._compile, key, layout) for key, layout in missing.items()}
        ready.update({key: job.result() for key, job in jobs.items()})
        self._loaded.update(ready)
        self._kept.extend(ready[key] for key in missing)
        return [ready[key] for key in keys]

    def _bind(self, places: Sequence[tuple[Memory, int, int]]) -> Any:
        entries = ffi.new(
            "WGPUBindGroupEntry[]",
            [
                {"binding": n, "buffer": memory.handle, "offset": offset, "size": nbytes}
                for n, (memory, offset, nbytes) in enumerate(places)
            ],
        )
        descriptor = {"layout": self._layout(len(places))[0], "entryCount": len(entries), "entries": entries}
        group = lib.wgpuDeviceCreateBindGroup(
            self._connection.device, ffi.new("WGPUBindGroupDescriptor *", descriptor)
        )
        group = owned(group, lib.wgpuBindGroupRelease)
        self._connection.check("bind a kernel's buffers")
        return group

    def _layout(self, buffers: int) -> tuple[Any, Any]:
        if buffers not in self._layouts:
            device = self._connection.device
            entry = {
                "visibility": ShaderStage.COMPUTE,
                "buffer": {"type": lib.WGPUBufferBindingType_Storage},
            }
            entries = ffi.new("WGPUBindGroupLayoutEntry[]", [{"binding": n, **entry} for n in range(buffers)])
            group = lib.wgpuDeviceCreateBindGroupLayout(
                device,
                ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": buffers, "entries": entries}),
            )
            groups = ffi.new("WGPUBindGroupLayout[]", [group])
            descriptor = {"bindGroupLayoutCount": 1, "bindGroupLayouts": groups}
            layout = lib.wgpuDeviceCreatePipelineLayout(
                device, ffi.new("WGPUPipelineLayoutDescriptor *", descriptor)
            )
            self._connection.check(f"give one kernel {buffers} buffers")
            self._layouts[buffers] = group, layout
        return self._layouts[buffers]

    def _compile(self, key: _Key, layout: Any) -> Pipeline:
        source, name, checks, bindings = key
        if len(set(bindings)) < len(bindings):
            source = merge_aliases(source.decode(errors="replace"), bindings).encode()
        device, code, entry = self._connection.device, string(source), string(name.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", [{"sType": lib.WGPUSType_ShaderSourceWGSL}, code])
        module = lib.wgpuDeviceCreateShaderModuleTrusted(
            device, ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)]), checks
        )
        descriptor = {"layout": layout, "compute": {"module": module, "entryPoint": entry}}
        pipeline = lib.wgpuDeviceCreateComputePipeline(
            device, ffi.new("WGPUComputePipelineDescriptor *", descriptor)
        )
        lib.wgpuShaderModuleRelease(module)
        pipeline = owned(pipeline, lib.wgpuComputePipelineRelease)
        self._connection.check("compile a kernel")
        return Pipeline(pipeline, key)
