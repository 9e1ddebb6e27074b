"""Compute pipelines from SPIR-V. What the driver makes of each is kept in the user's cache."""

import ctypes
import hashlib
import weakref
from collections import deque
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, pointer
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.plan import KernelCode
from ....ir.support.cache_folder import KERNEL, CacheFolder, Stored, cache_path
from ....ir.support.errors import DeviceError
from ....ir.support.threads import Workers, core_count
from ..shader import Shader, decode_shader
from . import api
from .connection import Connection

# The latest pipelines outlive their Session, since loading them takes most of the time to open the next.
_KEPT = 64

_FULL_SUBGROUPS = 2
# A driver's cache that is no longer than its header holds nothing.
_CACHE_HEADER_BYTES = 32


class Layout(NamedTuple):
    bindings: int
    of_set: int
    of_pipeline: int


@dataclass(eq=False)
class Pipeline:
    handle: int
    layout: Layout
    flops: int
    has_matrices: bool


class Pipelines:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._layouts: dict[int, Layout] = {}
        self._loaded: weakref.WeakValueDictionary[bytes, Pipeline] = weakref.WeakValueDictionary()
        self._kept: deque[Pipeline] = deque(maxlen=_KEPT)

    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Pipeline]:
        wanted = [binaries[code.binary] for code in kernels]
        ready = {binary: pipeline for binary in wanted if (pipeline := self._loaded.get(binary))}
        if missing := {binary: self._checked(binary) for binary in wanted if binary not in ready}:
            folder = self._folder()
            with Workers(min(8, core_count())) as pool:
                jobs = {
                    binary: pool.submit(self._compile, shader, self._layout(shader.bindings), folder)
                    for binary, shader in missing.items()
                }
            made = {binary: job.result() for binary, job in jobs.items()}
            ready |= {binary: pipeline for binary, (pipeline, _) in made.items()}
            self._loaded.update(ready)
            self._kept.extend(ready[binary] for binary in missing)
            if folder and any(stored for _, stored in made.values()):
                folder.trim()
        return [ready[binary] for binary in wanted]

    def _checked(self, binary: bytes) -> Shader:
        shader, spec = decode_shader(binary), self._connection.adapter.spec
        if not 0 < shader.bindings <= spec.max_operands:
            raise DeviceError(f"{spec.name} cannot give one kernel {shader.bindings} buffers")
        if lack := shader.lack(spec):
            raise DeviceError(f"a kernel cannot run here: {lack}")
        return shader

    def _folder(self) -> CacheFolder | None:
        driver, path = self._connection.adapter.properties, cache_path()
        scope = "pipeline", driver.deviceName, driver.driverVersion, bytes(driver.pipelineCacheUUID)
        return folder if path and (folder := CacheFolder(path, scope)).prepare() else None

    def _layout(self, count: int) -> Layout:
        if count not in self._layouts:
            each = {
                "descriptorType": api.STORAGE_BUFFER,
                "descriptorCount": 1,
                "stageFlags": api.COMPUTE_SHADER,
            }
            bindings = api.array(api.Binding, (api.Binding(binding=n, **each) for n in range(count)))
            create = self._connection.create
            of_set = create("DescriptorSetLayout", api.SetLayoutInfo(bindingCount=count, pBindings=bindings))
            info = api.PipelineLayoutInfo(setLayoutCount=1, pSetLayouts=pointer(c_uint64(of_set)))
            self._layouts[count] = Layout(count, of_set, create("PipelineLayout", info))
        return self._layouts[count]

    def _compile(self, shader: Shader, layout: Layout, folder: CacheFolder | None) -> tuple[Pipeline, bool]:
        """And whether it added to the folder."""
        if folder is None:
            return self._pipeline(shader, layout, 0), False
        key = hashlib.sha256(shader.spirv).hexdigest(), shader[1:]
        earlier = stored.blobs[0] if (stored := folder.read(KERNEL, key)) else None
        info = api.PipelineCacheInfo(initialDataSize=len(earlier or b""), pInitialData=earlier)
        cache = self._connection.create("PipelineCache", info)
        try:
            pipeline = self._pipeline(shader, layout, cache)
            data = b"" if earlier else self._contents(cache)
        finally:
            self._connection.destroy("PipelineCache", cache)
        if is_new := len(data) > _CACHE_HEADER_BYTES:
            folder.write(KERNEL, key, Stored(None, [data]))
        return pipeline, is_new

    def _contents(self, cache: int) -> bytes:
        connection, size = self._connection, c_size_t()
        connection.vk.GetPipelineCacheData(connection.device, cache, byref(size), None)
        data = ctypes.create_string_buffer(size.value)
        failed = connection.vk.GetPipelineCacheData(connection.device, cache, byref(size), data)
        return b"" if failed else data.raw[: size.value]

    def _pipeline(self, shader: Shader, layout: Layout, cache: int) -> Pipeline:
        connection, made = self._connection, c_uint64()
        module = connection.create(
            "ShaderModule", api.ShaderModuleInfo(codeSize=len(shader.spirv), pCode=shader.spirv)
        )
        flags = _FULL_SUBGROUPS if shader.subgroup_size else 0
        stage = api.StageInfo(flags=flags, stage=api.COMPUTE_SHADER, module=module, pName=b"main")
        if shader.subgroup_size and connection.adapter.pins_subgroups:
            api.chained(
                stage, api.SubgroupSizeInfo(requiredSubgroupSize=connection.adapter.spec.subgroup_size)
            )
        info = api.PipelineInfo(stage=stage, layout=layout.of_pipeline)
        result = connection.vk.CreateComputePipelines(
            connection.device, cache, 1, byref(info), None, byref(made)
        )
        connection.destroy("ShaderModule", module)
        connection.check(result, "compile a kernel")
        pipeline = Pipeline(made.value, layout, shader.flops, bool(shader.matrices))
        connection.after(pipeline, connection.destroy, "Pipeline", made.value)
        return pipeline
