"""Buffers, cut from a few large allocations, since drivers make those slowly and limit their number."""

import bisect
import ctypes
from ctypes import byref, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir.types import round_up
from . import api
from .adapters import BUDGET
from .connection import Connection

BLOCK_BYTES = 32 * 2**20

# As the source and the target of transfers, and as storage.
_USAGE = 0x23
_MAPPABLE = api.HOST_VISIBLE | api.HOST_COHERENT
# Any other property, such as AMD's uncached coherence, needs a feature that is not switched on.
_ORDINARY = api.DEVICE_LOCAL | _MAPPABLE | api.HOST_CACHED


@dataclass(eq=False)
class Buffer:
    """`mapped` is its bytes, in a heap that the host can reach. Whatever queues work on it holds it."""

    handle: int
    nbytes: int
    mapped: Any = None


@dataclass(eq=False)
class _Block:
    """`gaps` are the starts and ends of what is free, in order."""

    handle: int
    nbytes: int
    gaps: list[tuple[int, int]]
    address: int

    @property
    def is_empty(self) -> bool:
        return self.gaps == [(0, self.nbytes)]

    def take(self, nbytes: int) -> int | None:
        for n, (start, end) in enumerate(self.gaps):
            if end - start >= nbytes:
                self.gaps[n : n + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]


def _memory_type(memory: Any, allowed: int, mappable: bool, integrated: bool) -> int:
    """Drivers list the better types first, and must offer one of either sort.

    All of an integrated GPU's heaps are the host's memory, and the one that it calls its own may be tiny.
    """
    types = {
        n: each
        for n, each in enumerate(memory.memoryTypes[: memory.memoryTypeCount])
        if allowed >> n & 1 and not each.propertyFlags & ~_ORDINARY
    }

    def merit(n: int) -> tuple[int, int]:
        flags = types[n].propertyFlags
        if mappable:
            return flags & _MAPPABLE == _MAPPABLE, flags & api.HOST_CACHED
        return memory.memoryHeaps[types[n].heapIndex].size if integrated else 0, flags & api.DEVICE_LOCAL

    return max(types, key=merit)


class Heap:
    """The device's own memory or, if `mappable`, the host's that the device can copy to and from."""

    def __init__(self, connection: Connection, mappable: bool) -> None:
        self._connection, self._mappable = connection, mappable
        self._blocks: list[_Block] = []
        self.in_use = 0
        # All buffers of one usage have the same alignment and can lie in the same types of memory.
        sample = connection.create("Buffer", api.BufferInfo(size=4, usage=_USAGE))
        needs = self._needs(sample)
        connection.destroy("Buffer", sample)
        self._unit = max(256, needs.alignment)
        memory = self._properties()
        self._type = _memory_type(
            memory, needs.memoryTypeBits, mappable, connection.adapter.kind == "integrated"
        )
        self._heap = memory.memoryTypes[self._type].heapIndex
        self._size = int(memory.memoryHeaps[self._heap].size)

    def _properties(self, *more: Any) -> Any:
        memory = api.chained(api.MemoryProperties(), *more)
        self._connection.vk.GetPhysicalDeviceMemoryProperties2(self._connection.adapter.handle, byref(memory))
        return memory

    def _needs(self, buffer: int) -> Any:
        needs = api.MemoryRequirements()
        self._connection.vk.GetBufferMemoryRequirements(self._connection.device, buffer, byref(needs))
        return needs

    def free_bytes(self) -> int:
        """A driver that keeps budgets takes other processes into account."""
        if BUDGET not in self._connection.adapter.extensions:
            return max(0, self._size - self.in_use)
        self._properties(budget := api.MemoryBudget())
        spare = sum(block.nbytes for block in self._blocks) - self.in_use
        return max(0, int(budget.heapBudget[self._heap] - budget.heapUsage[self._heap])) + spare

    def buffer(self, nbytes: int) -> Buffer:
        """Of whole words, with any contents."""
        connection, made = self._connection, Buffer(0, max(4, round_up(nbytes, 4)))
        made.handle = connection.create("Buffer", api.BufferInfo(size=made.nbytes, usage=_USAGE), made)
        size = round_up(self._needs(made.handle).size, self._unit)
        block, start = self._place(size)
        self.in_use += size
        connection.after(made, self._release, block, start, size)
        result = connection.vk.BindBufferMemory(connection.device, made.handle, block.handle, start)
        connection.check(result, "bind a buffer")
        if self._mappable:
            made.mapped = np.asarray((ctypes.c_uint8 * nbytes).from_address(block.address + start))
        return made

    def _place(self, size: int) -> tuple[_Block, int]:
        shares = 2 * size <= BLOCK_BYTES
        for block in reversed(self._blocks) if shares else ():
            if (start := block.take(size)) is not None:
                return block, start
        block = self._allocate(BLOCK_BYTES if shares else size)
        block.take(size)
        self._blocks.append(block)
        return block, 0

    def _allocate(self, nbytes: int) -> _Block:
        connection, memory, address = self._connection, c_uint64(), c_void_p()
        vk, info = connection.vk, api.AllocateInfo(allocationSize=nbytes, memoryTypeIndex=self._type)
        doing = f"allocate {nbytes:,} bytes" + " of the host's memory" * self._mappable
        # Some drivers grant more than a heap has. They then page it, or fail as work is submitted.
        if self.in_use + nbytes > self._size and not connection.adapter.is_software:
            connection.check(api.OUT_OF_MEMORY[1], doing)
        connection.check(vk.AllocateMemory(connection.device, byref(info), None, byref(memory)), doing)
        if self._mappable and (
            result := vk.MapMemory(connection.device, memory, 0, nbytes, 0, byref(address))
        ):
            vk.FreeMemory(connection.device, memory, None)
            connection.check(result, doing)
        return _Block(memory.value, nbytes, [(0, nbytes)], address.value or 0)

    def _release(self, block: _Block, start: int, size: int) -> None:
        """A few blocks are kept for the next buffers, which on the host come with every step."""
        block.give_back(start, start + size)
        self.in_use -= size
        if block.is_empty:
            kept = 4 if self._mappable else 1
            if block.nbytes != BLOCK_BYTES or sum(each.is_empty for each in self._blocks) > kept:
                self._blocks.remove(block)
                self._connection.vk.FreeMemory(self._connection.device, block.handle, None)
