"""What the specification lets other drivers do, played by the one that is here."""

import ctypes
import ctypes.util

import numpy as np
import pytest

from gradkiln.backends.vulkan import glslang
from gradkiln.backends.vulkan.runtime import adapters, api, heaps
from gradkiln.backends.vulkan.runtime.device import VulkanDevice
from gradkiln.ir.support.errors import DeviceError, OutOfMemory

MIB = 2**20
LOCAL, CACHED, UNCACHED_AMD = api.DEVICE_LOCAL, api.HOST_CACHED, 0xC0
VISIBLE, COHERENT = api.HOST_VISIBLE, api.HOST_VISIBLE | api.HOST_COHERENT


@pytest.fixture
def spare(spirv):
    """A device that a test may ruin."""
    return VulkanDevice(spirv._connection.adapter)


def test_a_wait_that_succeeds_on_a_lost_device_gives_no_stale_numbers(spare, monkeypatch):
    memory = spare.allocate(8)
    spare.write(memory, np.int32([1, 2]))
    assert spare.read(memory).view("int32").tolist() == [1, 2]
    spare.write(memory, np.int32([3, 4]))
    for name in "QueueSubmit", "WaitSemaphores":
        monkeypatch.setattr(spare._connection.vk, name, lambda *_: api.SUCCESS)
    with pytest.raises(DeviceError, match="was lost"):
        spare.read(memory)


@pytest.mark.parametrize(
    ("result", "words"), [(-1, "out of memory"), (-2, "out of memory"), (-13, "error -13")]
)
def test_a_failed_submission_names_its_cause_from_then_on(spare, monkeypatch, result, words):
    memory = spare.allocate(8)
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=words):
        patch.setattr(spare._connection.vk, "QueueSubmit", lambda *_: result)
        spare.wait()
    with pytest.raises(DeviceError, match=words):
        spare.read(memory)


def test_no_more_is_allocated_than_the_heap_has(spare, monkeypatch):
    monkeypatch.setattr(spare._connection.adapter, "is_software", False)
    monkeypatch.setattr(heaps, "BLOCK_BYTES", MIB)
    spare._own._size = 5 * MIB
    held = spare.allocate(3 * MIB)
    with pytest.raises(OutOfMemory, match="3,145,728 bytes needed"):
        spare.allocate(3 * MIB)
    del held
    assert not spare.read(spare.allocate(3 * MIB)).any()


@pytest.mark.parametrize(
    ("integrated", "sizes", "types", "own", "mappable"),
    [
        (False, [8, 32], [(1, 0), (0, LOCAL), (1, COHERENT), (1, COHERENT | CACHED)], 1, 3),
        (True, [1, 32], [(0, LOCAL), (1, COHERENT), (1, COHERENT | CACHED)], 1, 2),
        (True, [8, 16], [(0, COHERENT), (1, LOCAL), (0, COHERENT | CACHED | UNCACHED_AMD)], 1, 0),
        (True, [16], [(0, LOCAL), (0, LOCAL | VISIBLE | CACHED), (0, LOCAL | COHERENT)], 0, 2),
    ],
    ids=["discrete", "a small heap of its own", "a type that needs a feature", "cached but not coherent"],
)
def test_types_of_memory(integrated, sizes, types, own, mappable):
    memory = api.MemoryProperties(memoryTypeCount=len(types))
    for heap, size in zip(memory.memoryHeaps, sizes, strict=False):
        heap.size = size * 512 * MIB
    for each, (heap, flags) in zip(memory.memoryTypes, types, strict=False):
        each.heapIndex, each.propertyFlags = heap, flags
    assert [heaps._memory_type(memory, 0xFF, host, integrated) for host in (False, True)] == [own, mappable]


@pytest.mark.parametrize(
    ("least", "most", "in_block", "size"),
    [(32, 64, 32, 32), (8, 32, 64, 32), (64, 128, 16, 64), (4, 16, 8, 0)],
)
def test_the_subgroups_of_a_block_are_within_the_limit(spirv, monkeypatch, least, most, in_block, size):
    if not spirv.spec.subgroup_size:
        pytest.skip(f"{spirv.spec.name} has no subgroups to count on")
    real, query = spirv._connection.adapter, adapters.Adapter._query

    def altered(adapter, properties):
        if isinstance(query(adapter, properties), api.Properties13):
            properties.minSubgroupSize, properties.maxSubgroupSize = least, most
            properties.maxComputeWorkgroupSubgroups = in_block
            properties.requiredSubgroupSizeStages = api.COMPUTE_SHADER
        return properties

    monkeypatch.setattr(adapters.Adapter, "_query", altered)
    assert adapters.Adapter(real.vk, real.handle).spec.subgroup_size == size


def test_a_driver_that_counts_adapters_and_then_fails_has_none(spirv, monkeypatch):
    def counting(instance, count, handles):
        count._obj.value = 1
        return -3 if handles else api.SUCCESS

    monkeypatch.setattr(api.Functions, "EnumeratePhysicalDevices", staticmethod(counting), raising=False)
    assert adapters.find.__wrapped__() == []


def test_a_loader_that_lacks_a_function_says_which(monkeypatch):
    monkeypatch.setattr(api, "_address_finder", lambda: lambda *_: None)
    with pytest.raises(DeviceError, match="loader has no vkWaitSemaphores"):
        api.Functions().WaitSemaphores()


def test_a_slangpy_without_the_function_is_an_error_with_a_remedy(monkeypatch):
    monkeypatch.setattr(glslang, "library_path", lambda: ctypes.util.find_library("m") or "kernel32")
    with pytest.raises(DeviceError, match=r"glslang did not load.*=wgpu"):
        glslang._compiler.__wrapped__()


@pytest.mark.parametrize(("stamps", "best"), [((64, 64, 64), 2), ((64, 64, 0), 0), ((0, 0, 0), 2)])
def test_a_queue_that_does_not_draw_is_preferred_if_it_can_time_kernels(stamps, best):
    families = [
        api.QueueFamily(queueFlags=flags, timestampValidBits=bits)
        for flags, bits in zip((15, 12, 14), stamps, strict=True)
    ]
    assert adapters.best_family(families, [0, 2]) == best
