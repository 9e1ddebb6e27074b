"""The part of Vulkan's C interface that gradkiln uses. Fields keep the specification's names."""

import ctypes
import functools
from collections.abc import Iterable
from ctypes import POINTER, c_char, c_char_p, c_float, c_size_t, c_uint8, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from typing import Any

from ....ir.support.errors import DeviceError
from ...shaders.discovery import loader_name

VERSION_1_3 = 1 << 22 | 3 << 12

SUCCESS, TIMEOUT = 0, 2
OUT_OF_MEMORY = -1, -2
DEVICE_LOST, INCOMPATIBLE_DRIVER = -4, -9

GRAPHICS_QUEUE, COMPUTE_QUEUE = 1, 2
COMPUTE_SHADER, COMPUTE_BIND_POINT, STORAGE_BUFFER = 0x20, 1, 7
DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
COMPUTE_STAGE, TRANSFER_STAGE, LAST_STAGE, HOST_STAGE = 0x800, 0x1000, 0x2000, 0x4000
SHADER_ACCESS, TRANSFER_ACCESS, HOST_READ = 0x60, 0x1800, 0x2000


def _structure(tag: int | None, /, **fields: Any) -> Any:
    """One with a `tag` starts with sType, which is filled in, and pNext."""
    header = {} if tag is None else {"sType": u32, "pNext": c_void_p}

    def initialize(self: Any, **values: Any) -> None:
        ctypes.Structure.__init__(self, **({"sType": tag} if header else {}), **values)

    members = {"_fields_": list((header | fields).items()), "__init__": initialize}
    return type("Structure", (ctypes.Structure,), members)


def _excerpt(tag: int, nbytes: int, /, **fields: tuple[int, Any]) -> Any:
    """A long structure, by its size and the offsets of the few fields that matter."""
    laid, end = dict[str, Any](), 16
    for name, (offset, kind) in fields.items():
        laid |= {f"before_{name}": c_uint8 * (offset - end), name: kind}
        end = offset + ctypes.sizeof(kind)
    return _structure(tag, **laid, rest=c_uint8 * (nbytes - end))


Properties = _excerpt(
    1000059001,
    840,
    apiVersion=(16, u32),
    driverVersion=(20, u32),
    deviceType=(32, u32),
    deviceName=(36, c_char * 256),
    pipelineCacheUUID=(292, c_uint8 * 16),
    maxStorageBufferRange=(340, u32),
    maxPerStageDescriptorStorageBuffers=(388, u32),
    maxComputeSharedMemorySize=(528, u32),
    maxComputeWorkGroupCount=(532, u32 * 3),
    maxComputeWorkGroupInvocations=(544, u32),
    maxComputeWorkGroupSize=(548, u32 * 3),
    minStorageBufferOffsetAlignment=(640, u64),
    timestampPeriod=(736, c_float),
)
Properties11 = _excerpt(
    50, 112, subgroupSize=(64, u32), subgroupSupportedOperations=(72, u32), maxMemoryAllocationSize=(104, u64)
)
Properties12 = _excerpt(52, 736, driverInfo=(276, c_char * 256))
Properties13 = _excerpt(
    54,
    216,
    minSubgroupSize=(16, u32),
    maxSubgroupSize=(20, u32),
    maxComputeWorkgroupSubgroups=(24, u32),
    requiredSubgroupSizeStages=(28, u32),
)
NvidiaCores = _structure(1000154001, shaderSMCount=u32, shaderWarpsPerSM=u32)
AmdCores = _excerpt(
    1000185000,
    72,
    shaderEngineCount=(16, u32),
    shaderArraysPerEngineCount=(20, u32),
    computeUnitsPerShaderArray=(24, u32),
)
Features = _excerpt(1000059000, 240, robustBufferAccess=(16, u32))
Features11 = _excerpt(49, 64, storageBuffer16BitAccess=(16, u32))
Features12 = _excerpt(
    51, 208, shaderFloat16=(44, u32), timelineSemaphore=(164, u32), vulkanMemoryModel=(180, u32)
)
Features13 = _excerpt(53, 80, subgroupSizeControl=(44, u32), computeFullSubgroups=(48, u32))
MatrixFeatures = _excerpt(1000506000, 24, cooperativeMatrix=(16, u32))
Bfloat16Features = _excerpt(
    1000141000, 32, shaderBFloat16Type=(16, u32), shaderBFloat16CooperativeMatrix=(24, u32)
)
MatrixProperties = _structure(
    1000506001,
    MSize=u32,
    NSize=u32,
    KSize=u32,
    AType=u32,
    BType=u32,
    CType=u32,
    ResultType=u32,
    saturatingAccumulation=u32,
    scope=u32,
)
Extension = _structure(None, extensionName=c_char * 256, specVersion=u32)
QueueFamily = _structure(None, queueFlags=u32, queueCount=u32, timestampValidBits=u32, granularity=u32 * 3)
MemoryProperties = _structure(
    1000059006,
    memoryTypeCount=u32,
    memoryTypes=_structure(None, propertyFlags=u32, heapIndex=u32) * 32,
    memoryHeapCount=u32,
    memoryHeaps=_structure(None, size=u64, flags=u32) * 16,
)
MemoryBudget = _structure(1000237000, heapBudget=u64 * 16, heapUsage=u64 * 16)
MemoryRequirements = _structure(None, size=u64, alignment=u64, memoryTypeBits=u32)

ApplicationInfo = _excerpt(0, 48, apiVersion=(44, u32))
InstanceInfo = _excerpt(1, 64, pApplicationInfo=(24, POINTER(ApplicationInfo)))
QueueInfo = _structure(2, flags=u32, queueFamilyIndex=u32, queueCount=u32, pQueuePriorities=POINTER(c_float))
DeviceInfo = _excerpt(
    3,
    72,
    queueCreateInfoCount=(20, u32),
    pQueueCreateInfos=(24, POINTER(QueueInfo)),
    enabledExtensionCount=(48, u32),
    ppEnabledExtensionNames=(56, POINTER(c_char_p)),
)
SubmitInfo = _excerpt(
    4,
    72,
    commandBufferCount=(40, u32),
    pCommandBuffers=(48, POINTER(u64)),
    signalSemaphoreCount=(56, u32),
    pSignalSemaphores=(64, POINTER(u64)),
)
TimelineSubmitInfo = _excerpt(
    1000207003, 48, signalSemaphoreValueCount=(32, u32), pSignalSemaphoreValues=(40, POINTER(u64))
)
AllocateInfo = _structure(5, allocationSize=u64, memoryTypeIndex=u32)
SemaphoreInfo = _structure(9, flags=u32)
SemaphoreTypeInfo = _structure(1000207002, semaphoreType=u32, initialValue=u64)
SemaphoreWaitInfo = _structure(
    1000207004, flags=u32, semaphoreCount=u32, pSemaphores=POINTER(u64), pValues=POINTER(u64)
)
QueryPoolInfo = _structure(11, flags=u32, queryType=u32, queryCount=u32, pipelineStatistics=u32)
BufferInfo = _excerpt(12, 56, size=(24, u64), usage=(32, u32))
ShaderModuleInfo = _structure(16, flags=u32, codeSize=c_size_t, pCode=c_char_p)
PipelineCacheInfo = _structure(17, flags=u32, initialDataSize=c_size_t, pInitialData=c_char_p)
StageInfo = _structure(18, flags=u32, stage=u32, module=u64, pName=c_char_p, pSpecializationInfo=c_void_p)
SubgroupSizeInfo = _structure(1000225001, requiredSubgroupSize=u32)
PipelineInfo = _structure(
    29, flags=u32, stage=StageInfo, layout=u64, basePipelineHandle=u64, basePipelineIndex=u32
)
PipelineLayoutInfo = _excerpt(30, 48, setLayoutCount=(20, u32), pSetLayouts=(24, POINTER(u64)))
Binding = _structure(
    None, binding=u32, descriptorType=u32, descriptorCount=u32, stageFlags=u32, pImmutableSamplers=c_void_p
)
SetLayoutInfo = _structure(32, flags=u32, bindingCount=u32, pBindings=POINTER(Binding))
PoolSize = _structure(None, type=u32, descriptorCount=u32)
DescriptorPoolInfo = _structure(33, flags=u32, maxSets=u32, poolSizeCount=u32, pPoolSizes=POINTER(PoolSize))
SetAllocateInfo = _structure(34, descriptorPool=u64, descriptorSetCount=u32, pSetLayouts=POINTER(u64))
# Each of pBufferInfo is three numbers: a buffer, an offset and a length.
SetWrite = _excerpt(
    35,
    64,
    dstSet=(16, u64),
    descriptorCount=(32, u32),
    descriptorType=(36, u32),
    pBufferInfo=(48, POINTER(u64)),
)
CommandPoolInfo = _structure(39, flags=u32, queueFamilyIndex=u32)
CommandsAllocateInfo = _structure(40, commandPool=u64, level=u32, commandBufferCount=u32)
CommandsBeginInfo = _structure(42, flags=u32, pInheritanceInfo=c_void_p)
MemoryBarrier = _structure(46, srcAccessMask=u32, dstAccessMask=u32)

# The parameters, a letter each: a handle or a 64-bit number, a 32-bit number, or a pointer.
_KINDS = {"h": u64, "n": u32, "p": c_void_p}
_MADE = (
    *("Device", "Buffer", "Semaphore", "QueryPool", "ShaderModule", "PipelineCache", "PipelineLayout"),
    *("DescriptorSetLayout", "DescriptorPool", "CommandPool"),
)
_PARAMETERS = {
    **{f"Create{kind}": "hppp" for kind in _MADE},
    **{f"Destroy{kind}": "hhp" for kind in (*_MADE[1:], "Pipeline")},
    "CreateInstance": "ppp",
    "EnumeratePhysicalDevices": "hpp",
    "EnumerateDeviceExtensionProperties": "hppp",
    "GetPhysicalDeviceProperties": "hp",
    "GetPhysicalDeviceProperties2": "hp",
    "GetPhysicalDeviceFeatures2": "hp",
    "GetPhysicalDeviceMemoryProperties2": "hp",
    "GetPhysicalDeviceQueueFamilyProperties": "hpp",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "hpp",
    "GetDeviceQueue": "hnnp",
    "AllocateMemory": "hppp",
    "FreeMemory": "hhp",
    "MapMemory": "hhhhnp",
    "GetBufferMemoryRequirements": "hhp",
    "BindBufferMemory": "hhhh",
    "CreateComputePipelines": "hhnppp",
    "GetPipelineCacheData": "hhpp",
    "AllocateDescriptorSets": "hpp",
    "UpdateDescriptorSets": "hnpnp",
    "AllocateCommandBuffers": "hpp",
    "BeginCommandBuffer": "hp",
    "EndCommandBuffer": "h",
    "QueueSubmit": "hnph",
    "WaitSemaphores": "hph",
    "GetSemaphoreCounterValue": "hhp",
    "CmdPipelineBarrier": "hnnnnpnpnp",
    "CmdBindPipeline": "hnh",
    "CmdBindDescriptorSets": "hnhnnpnp",
    "CmdDispatch": "hnnn",
    "CmdCopyBuffer": "hhhnp",
    "CmdFillBuffer": "hhhhn",
    "CmdUpdateBuffer": "hhhhp",
    "CmdResetQueryPool": "hhnn",
    "CmdWriteTimestamp": "hnhn",
    "CmdCopyQueryPoolResults": "hhnnhhhn",
}


class Functions:
    """Vulkan's functions as attributes, without their `vk`. Each returns its result code, if it has one."""

    def __init__(self, instance: int = 0) -> None:
        self._instance = instance

    def __getattr__(self, name: str) -> Any:
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, *map(_KINDS.__getitem__, _PARAMETERS[name]))
        if not (address := _address_finder()(self._instance, f"vk{name}".encode())):
            raise DeviceError(f"the Vulkan loader has no vk{name}: install one for Vulkan 1.3 or later")
        setattr(self, name, function := signature(address))
        return function


@functools.cache
def _address_finder() -> Any:
    find = ctypes.CDLL(loader_name()).vkGetInstanceProcAddr
    find.restype, find.argtypes = c_void_p, (u64, c_char_p)
    return find


def array(kind: Any, values: Iterable[Any]) -> Any:
    items = tuple(values)
    return (kind * len(items))(*items)


def chained(first: Any, *others: Any) -> Any:
    """The first structure, which leads to the others through pNext and keeps them alive."""
    first.followers = others
    for one, following in zip((first, *others), others, strict=False):
        one.pNext = ctypes.addressof(following)
    return first


def listed(function: Any, kind: Any, *arguments: Any) -> list[Any]:
    """For a function that is called twice: for a count, and for as many items."""
    count = u32()
    function(*arguments, ctypes.byref(count), None)
    items = array(kind, (kind() for _ in range(count.value)))
    if count.value:
        function(*arguments, ctypes.byref(count), items)
    return list(items[: count.value])
