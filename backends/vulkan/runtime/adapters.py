"""The adapters that the loader finds, best first, and what the compiler is told about each."""

import functools
from ctypes import byref, c_uint64, pointer
from typing import Any

from ....ir.device import BLOCK_THREADS, DeviceSpec, MatrixShape
from ....ir.support.errors import DeviceError
from ...shaders.adapters import KINDS, MOST_OPERANDS, iteration_limit, threads_problem
from ..glslang import VARIABLE
from . import api

MATRICES, BFLOAT16, BUDGET = "VK_KHR_cooperative_matrix", "VK_KHR_shader_bfloat16", "VK_EXT_memory_budget"

_KIND_NAMES = {1: "integrated", 2: "discrete", 4: "software"}
_HALF_TYPES, _FLOAT32 = {0: "float16", 1000141000: "bfloat16"}, 1
_SUBGROUP_SCOPE, _BASIC_AND_SHUFFLE = 3, 0x11

# A dependent dispatch takes about half of what it does through wgpu.
_LAUNCH_SHARE = 0.5


class Adapter:
    """`features` and `extensions` are those to switch on. One with a `problem` has little else."""

    def __init__(self, vk: api.Functions, handle: int) -> None:
        self.vk, self.handle = vk, handle
        self.properties = api.Properties()
        vk.GetPhysicalDeviceProperties(handle, byref(self.properties, api.Properties.apiVersion.offset))
        self.name = self.properties.deviceName.decode(errors="replace")
        self.kind = _KIND_NAMES.get(self.properties.deviceType, "virtual")
        self.is_software = self.kind == "software"
        self.problem = self._inspect()

    def _inspect(self) -> str:
        vk, limits = self.vk, self.properties
        if limits.apiVersion < api.VERSION_1_3:
            return self._lacking("Vulkan 1.3")
        found = api.listed(vk.EnumerateDeviceExtensionProperties, api.Extension, self.handle, None)
        self._offered = {each.extensionName.decode(errors="replace") for each in found}
        families = api.listed(vk.GetPhysicalDeviceQueueFamilyProperties, api.QueueFamily, self.handle)
        computing = [n for n, family in enumerate(families) if family.queueFlags & api.COMPUTE_QUEUE]
        if not computing:
            return f"{self.name} has no queue for compute shaders"
        self.family = best_family(families, computing)
        self.timestamp_bits = families[self.family].timestampValidBits
        if not self._query_features(api.Features11()).storageBuffer16BitAccess:
            return self._lacking("16-bit storage")
        self.spec = self._describe()
        self.extensions, self.features = self._wanted()
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        return threads_problem(self.name, threads)

    def _lacking(self, what: str) -> str:
        return f"{self.name} lacks {what}: try a newer driver, or set {VARIABLE}=wgpu"

    def _query_features(self, features: Any) -> Any:
        self.vk.GetPhysicalDeviceFeatures2(self.handle, byref(api.chained(api.Features(), features)))
        return features

    def _query(self, properties: Any) -> Any:
        self.vk.GetPhysicalDeviceProperties2(self.handle, byref(api.chained(api.Properties(), properties)))
        return properties

    def _describe(self) -> DeviceSpec:
        limits, rates = self.properties, KINDS[self.kind]
        alignment = max(256, limits.minStorageBufferOffsetAlignment)
        allocation = self._query(api.Properties11()).maxMemoryAllocationSize
        # Drivers compute byte offsets in 32 bits, some with a sign.
        largest = min(limits.maxStorageBufferRange, allocation, 2**31 - 1)
        matrices = self._matrices()
        driver = self._query(api.Properties12()).driverInfo.decode(errors="replace")
        return DeviceSpec(
            "vulkan",
            self.name,
            self.kind,
            *rates._replace(cores=self._cores() or rates.cores, launch_us=rates.launch_us * _LAUNCH_SHARE),
            alignment=alignment,
            max_operands=min(limits.maxPerStageDescriptorStorageBuffers, MOST_OPERANDS),
            max_buffer_bytes=largest // alignment * alignment,
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_grid=min(limits.maxComputeWorkGroupCount[::2]),
            max_iterations=iteration_limit(self.name, driver),
            tensor_cores="coopmat" if matrices else "",
            spirv=True,
            matrices=matrices,
            subgroup_size=self._subgroup_size(),
        )

    def _cores(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._offered:
            return int(self._query(api.NvidiaCores()).shaderSMCount)
        if "VK_AMD_shader_core_properties" in self._offered:
            amd = self._query(api.AmdCores())
            return int(
                amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
            )
        return 0

    def _subgroup_size(self) -> int:
        """As near to 32 as it can be held, or 0 where kernels cannot count on full subgroups that shuffle."""
        sizes, control = self._query(api.Properties13()), self._query_features(api.Features13())
        self.pins_subgroups = sizes.minSubgroupSize < sizes.maxSubgroupSize
        operations = self._query(api.Properties11()).subgroupSupportedOperations
        size = int(min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize))
        needed = (
            control.subgroupSizeControl and control.computeFullSubgroups,
            operations & _BASIC_AND_SHUFFLE == _BASIC_AND_SHUFFLE,
            not self.pins_subgroups or sizes.requiredSubgroupSizeStages & api.COMPUTE_SHADER,
            not self.pins_subgroups or size * sizes.maxComputeWorkgroupSubgroups >= BLOCK_THREADS,
        )
        return size if all(needed) else 0

    def _matrices(self) -> tuple[MatrixShape, ...]:
        if MATRICES not in self._offered or not self._subgroup_size():
            return ()
        core, own = self._query_features(api.Features12()), self._query_features(api.MatrixFeatures())
        if not (own.cooperativeMatrix and core.shaderFloat16 and core.vulkanMemoryModel):
            return ()
        has_bfloat16 = (
            BFLOAT16 in self._offered
            and self._query_features(api.Bfloat16Features()).shaderBFloat16CooperativeMatrix
        )
        function = self.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        shapes = [
            MatrixShape(_HALF_TYPES[each.AType], each.MSize, each.NSize, each.KSize)
            for each in api.listed(function, api.MatrixProperties, self.handle)
            if each.AType == each.BType in _HALF_TYPES
            and (each.CType, each.ResultType, each.scope) == (_FLOAT32, _FLOAT32, _SUBGROUP_SCOPE)
        ]
        return best_shapes([shape for shape in shapes if has_bfloat16 or shape.dtype != "bfloat16"])

    def _wanted(self) -> tuple[list[str], Any]:
        has_matrices, has_subgroups = bool(self.spec.matrices), bool(self.spec.subgroup_size)
        extensions = [BUDGET] if BUDGET in self._offered else []
        features = [
            api.Features(robustBufferAccess=True),
            api.Features11(storageBuffer16BitAccess=True),
            api.Features12(
                timelineSemaphore=True, shaderFloat16=has_matrices, vulkanMemoryModel=has_matrices
            ),
            api.Features13(subgroupSizeControl=has_subgroups, computeFullSubgroups=has_subgroups),
        ]
        if has_matrices:
            extensions.append(MATRICES)
            features.append(api.MatrixFeatures(cooperativeMatrix=True))
        if self.spec.matrix_for("bfloat16"):
            extensions.append(BFLOAT16)
            features.append(
                api.Bfloat16Features(shaderBFloat16Type=True, shaderBFloat16CooperativeMatrix=True)
            )
        return extensions, api.chained(*features)


def best_family(families: list[Any], computing: list[int]) -> int:
    """One that can time kernels, and of those one that does not draw, whose barriers cost less."""
    return min(
        computing,
        key=lambda n: (not families[n].timestampValidBits, families[n].queueFlags & api.GRAPHICS_QUEUE),
    )


def best_shapes(offered: list[MatrixShape]) -> tuple[MatrixShape, ...]:
    """For each type the largest. The templates' tiles are made of sides of 8 and 16."""
    usable = (shape for shape in offered if set(shape[1:]) <= {8, 16})
    by_size = sorted(usable, key=lambda shape: (shape.m * shape.n * shape.k, shape))
    return tuple(sorted({shape.dtype: shape for shape in by_size}.values()))


@functools.cache
def find() -> list[Adapter]:
    instance = c_uint64()
    info = api.InstanceInfo(pApplicationInfo=pointer(api.ApplicationInfo(apiVersion=api.VERSION_1_3)))
    result = api.Functions().CreateInstance(byref(info), None, byref(instance))
    if result == api.INCOMPATIBLE_DRIVER:
        return []
    if result:
        raise DeviceError(f"the Vulkan loader did not start (error {result})")
    vk = api.Functions(instance.value)
    # A driver that fails after it has counted its adapters leaves null handles.
    handles = filter(None, api.listed(vk.EnumeratePhysicalDevices, c_uint64, instance))
    adapters = [Adapter(vk, each) for each in handles]
    return sorted(adapters, key=lambda adapter: list(KINDS).index(adapter.kind))
