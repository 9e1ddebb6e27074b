"""A CUDA device as a queue."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from ....ir.device import DeviceSpec
from ....ir.plan import KernelCode
from ....ir.support.errors import OutOfMemory
from ...runtime import Call, Ceilings, Device, Memory, MovingRun, Stamps
from ..versions import overlaps_launches
from .driver import Context, attribute, checked
from .graph import STAMP_BYTES, Replay
from .moving import MovingReplay
from .staging import CHUNK_BYTES, StagingPool

# The driver rounds an allocation above 1 MiB up to a multiple of 2 MiB, which a pool does not.
_POOLED_BYTES = range(2**20 + 1, 2**26)

# The driver puts so few bytes into the queue itself, and waits for nothing.
_INLINE_BYTES = 1024

# A multiprocessor's flops on halves in one cycle, where that is more than other cards' 1024.
_TENSOR_FLOPS = {"sm_80": 2048, "sm_87": 2048, "sm_90": 4096, "sm_100": 8192, "sm_103": 8192, "sm_110": 8192}


class _Module:
    def __init__(self, context: Context, cubin: bytes) -> None:
        self.handle = checked(cu.cuModuleLoadData(cubin))
        context.release_with(self, cu.cuModuleUnload, self.handle)

    def function(self, code: KernelCode) -> "_Function":
        handle = checked(cu.cuModuleGetFunction(self.handle, code.name.encode()))
        if code.dynamic_shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(handle, limit, code.dynamic_shared_bytes))
        return _Function(handle, self)


class _Function(NamedTuple):
    handle: Any
    module: _Module


class Rows(NamedTuple):
    """Runs of bytes, each `pitch` after the one before."""

    address: int
    pitch: int


class CudaDevice(Device):
    burst = 256
    # Kernels move at most so many bytes at once.
    borrowed_alignment = 16

    def __init__(self, index: int, spec: DeviceSpec) -> None:
        self.spec, self.index, self._context = spec, index, Context(index)
        self._stream, self._staging = self._context.stream, StagingPool(self._context)
        self._overlap = overlaps_launches(spec.arch)
        self._has_pool = attribute(self._context.device, "MEMORY_POOLS_SUPPORTED")
        self._joining = threading.Lock()
        with self._context:
            self._joint = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))

    @property
    def stream(self) -> int:
        return int(self._stream)

    def allocate(self, nbytes: int) -> Memory:
        pooled = self._has_pool and nbytes in _POOLED_BYTES
        with self._context:
            result = cu.cuMemAllocAsync(nbytes, self._stream) if pooled else cu.cuMemAlloc(max(nbytes, 1))
            if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                free = self.free_bytes()
                raise OutOfMemory(
                    f"{self.spec.name} is out of memory: {nbytes:,} bytes needed, {free:,} free"
                )
            memory = Memory(int(checked(result)), nbytes)
            self._context.release_with(memory, self._free_pooled if pooled else cu.cuMemFree, memory.handle)
            checked(cu.cuMemsetD8Async(memory.handle, 0, nbytes, self._stream))
        return memory

    def allocate_to_lend(self, nbytes: int) -> Memory:
        """It is freed only once the other libraries' streams have finished with it too."""
        memory = self.allocate(nbytes)
        # Of an object's finalizers, the last that was added runs first.
        self._context.release_with(memory, lambda _: cu.cuCtxSynchronize(), None)
        return memory

    def borrow(self, address: int, nbytes: int, owner: object) -> Memory:
        return Memory(address, nbytes, owner)

    def follow(self, stream: int) -> None:
        """What is queued here from now on waits for what another library's stream holds now."""
        self._join(stream or cu.CU_STREAM_LEGACY, self._stream)

    def lead(self, stream: int) -> None:
        """What is queued on that stream from now on waits for what this queue holds now."""
        self._join(self._stream, stream or cu.CU_STREAM_LEGACY)

    def _join(self, first: Any, second: Any) -> None:
        # A wait takes the event as it stands, so one event serves for all.
        with self._joining, self._context:
            checked(cu.cuEventRecord(self._joint, first))
            checked(cu.cuStreamWaitEvent(second, self._joint, 0))

    def _free_pooled(self, address: int) -> None:
        """A pool gives its unused memory back to the system when its stream is waited for."""
        cu.cuMemFreeAsync(address, self._stream)
        cu.cuStreamSynchronize(self._stream)

    def free_bytes(self) -> int:
        with self._context:
            return checked(cu.cuMemGetInfo())[0]

    def write(self, memory: Memory, data: np.ndarray, offset: int = 0) -> None:
        source = data.reshape(-1).view("uint8")
        with self._context:
            if 0 < source.size <= _INLINE_BYTES:
                # The caller's memory may be page-locked, and would then be read only later.
                target = memory.handle + offset
                checked(cu.cuMemcpyHtoDAsync(target, source.copy(), source.size, self._stream))
                return
            for start in range(0, source.size, CHUNK_BYTES):
                chunk = source[start : start + CHUNK_BYTES]
                pinned = self._staging.take(chunk.size)
                pinned.bytes[: chunk.size] = chunk
                target = memory.handle + offset + start
                checked(cu.cuMemcpyHtoDAsync(target, pinned.address, chunk.size, self._stream))
                checked(cu.cuEventRecord(pinned.done, self._stream))
                self._staging.give_back(pinned)

    def copy(self, target: Memory, source: Memory) -> None:
        with self._context:
            checked(cu.cuMemcpyDtoDAsync(target.handle, source.handle, source.nbytes, self._stream))

    def copy_rows(self, target: Rows, source: Rows, nbytes: int, count: int) -> None:
        """`count` runs of `nbytes` each."""
        with self._context:
            if count == 1:
                checked(cu.cuMemcpyDtoDAsync(target.address, source.address, nbytes, self._stream))
                return
            copy = cu.CUDA_MEMCPY2D()
            copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
            (copy.dstDevice, copy.dstPitch), (copy.srcDevice, copy.srcPitch) = target, source
            copy.WidthInBytes, copy.Height = nbytes, count
            checked(cu.cuMemcpy2DAsync(copy, self._stream))

    def read_later(self, memory: Memory) -> Callable[[], np.ndarray]:
        nbytes = memory.nbytes
        with self._context:
            pinned = self._staging.take(nbytes)
            checked(cu.cuMemcpyDtoHAsync(pinned.address, memory.handle, nbytes, self._stream))
            checked(cu.cuEventRecord(pinned.done, self._stream))

        def collect() -> np.ndarray:
            with self._context:
                checked(cu.cuEventSynchronize(pinned.done))
            data = pinned.bytes[:nbytes].copy()
            self._staging.give_back(pinned)
            return data

        return collect

    def read(self, memory: Memory) -> np.ndarray:
        data = np.empty(memory.nbytes, "uint8")
        with self._context:
            checked(cu.cuMemcpyDtoHAsync(data, memory.handle, memory.nbytes, self._stream))
        self.wait()
        return data

    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Any]:
        with self._context:
            modules = [_Module(self._context, cubin) for cubin in binaries]
            return [modules[kernel.binary].function(kernel) for kernel in kernels]

    def record(self, calls: Sequence[Call]) -> Replay:
        return Replay(self._context, calls, self._overlap)

    def record_moving(self, calls: Sequence[Call], ports: Sequence[Memory]) -> MovingRun:
        return MovingReplay(self.record, calls, ports)

    def record_timed(self, calls: Sequence[Call]) -> Callable[[], Stamps]:
        """The kernels stamp themselves, since event nodes between them would change how they overlap."""
        memory = self.allocate(len(calls) * STAMP_BYTES)
        replay = Replay(self._context, calls, self._overlap, memory.handle)

        def run() -> Stamps:
            with self._context:
                checked(cu.cuMemsetD8Async(memory.handle, 0, memory.nbytes, self._stream))
            replay()
            read = self.read_later(memory)
            return lambda: read().view("<i8").reshape(-1, 2) ^ np.array([-1, 0], "int64")

        return run

    def peaks(self) -> Ceilings | None:
        names = "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH", "CLOCK_RATE"
        memory_khz, bus_bits, core_khz = (attribute(self._context.device, name) for name in names)
        lanes = 64 if self.spec.arch in ("sm_75", "sm_80") else 128
        tensor_flops = _TENSOR_FLOPS.get(self.spec.arch, 1024) if self.spec.tensor_cores else 0
        if not (memory_khz and bus_bits and core_khz):
            return None
        return Ceilings(
            memory_khz / 1e3 * 2 * bus_bits / 8,
            core_khz / 1e3 * 2 * lanes * self.spec.cores,
            f"the driver's peaks, from a {bus_bits}-bit bus at {memory_khz // 1000} MHz "
            f"and {self.spec.cores} x {lanes} fp32 lanes at {core_khz // 1000} MHz",
            core_khz / 1e3 * tensor_flops * self.spec.cores,
        )

    def wait(self) -> None:
        with self._context:
            checked(cu.cuStreamSynchronize(self._stream))

    def wait_for_all(self) -> None:
        """Also for the streams of the other libraries that share the card's context."""
        with self._context:
            checked(cu.cuCtxSynchronize())
