"""Page-locked host buffers, which let copies to and from the device be queued without a wait."""

import ctypes
import threading
from collections import defaultdict, deque

import numpy as np
from cuda.bindings import driver as cu

from .driver import Context, checked

CHUNK_BYTES = 4 << 20

# Past this much in flight in buffers of one size, the host waits for the oldest.
_POOL_BYTES = 32 << 20
_POOL_BUFFERS = 64


class Pinned:
    """`done` is recorded after each copy that uses the buffer."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.address = checked(cu.cuMemAllocHost(nbytes))
        context.release_with(self, cu.cuMemFreeHost, self.address)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.address))
        self.done = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        context.release_with(self, cu.cuEventDestroy, self.done)


class StagingPool:
    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._returned: defaultdict[int, deque[Pinned]] = defaultdict(deque)

    def take(self, nbytes: int) -> Pinned:
        size = 1 << max(nbytes - 1, 4095).bit_length() if nbytes <= CHUNK_BYTES else nbytes
        with self._lock:
            queue = self._returned[size] if size <= CHUNK_BYTES else deque()
            full = len(queue) >= min(_POOL_BYTES // size, _POOL_BUFFERS)
            idle = queue and (full or cu.cuEventQuery(queue[0].done)[0] == cu.CUresult.CUDA_SUCCESS)
            buffer = queue.popleft() if idle else None
        if buffer is None:
            return Pinned(self._context, size)
        checked(cu.cuEventSynchronize(buffer.done))
        return buffer

    def give_back(self, buffer: Pinned) -> None:
        """Its last copy may still be under way."""
        if buffer.bytes.size <= CHUNK_BYTES:
            with self._lock:
                self._returned[buffer.bytes.size].append(buffer)
