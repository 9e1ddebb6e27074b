"""A Vulkan or Metal device: its memory, and the work gathered for its next submission."""

import atexit
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from wgpu import BufferUsage

from ....ir.device import DeviceSpec
from ....ir.plan import KernelCode
from ....ir.support.errors import DeviceError
from ....ir.support.threads import Workers, core_count
from ...runtime import Call, Device, Memory, Stamps
from ...shaders.adapters import check_allocation, host_bytes
from ...shaders.forks import require_owner
from ...shaders.grid import fold
from ...shaders.submissions import SUBMISSION_US, cut
from .adapters import Adapter
from .commands import Command, Copy, Snapshot, Timed, Work
from .connection import Connection
from .durations import call_us, copy_us
from .native import ffi, lib, owned
from .pipelines import Pipelines
from .submitter import STAGED_BYTES, Submitter
from .timestamps import Timestamps

# A submission costs the host as much as dozens of dispatches. So work that is asked for soon after one is
# gathered into the next, and so are the small reads and writes between.
GATHER_SECONDS = 1e-3
GATHER_COMMANDS = 512
GATHER_WRITE_BYTES = 2**20

# Among the gathered commands, where one submission must end and the next begin.
_CUT: Any = object()

# One thread copies more slowly than the bus does, so several share a large write.
PIECE_BYTES = 4 * 2**20

# Neither API tells wgpu how much memory a card has.
ASSUMED_CARD_BYTES = 4 * 2**30


class WgpuDevice(Device):
    """A command buffer can be submitted only once, so a replay encodes its prepared commands anew."""

    burst = 192

    def __init__(self, adapter: Adapter, spec: DeviceSpec) -> None:
        self.spec = spec
        self._connection = Connection(adapter)
        self._pipelines = Pipelines(self._connection)
        self._submitter = Submitter(self._connection)
        self._lock = threading.RLock()
        self._gathered: list[Work] = []
        self._gathered_us = 0
        self._submitted_at = 0.0
        self._staged = 0
        self._allocated = 0
        atexit.register(self._drain)

    def allocate(self, nbytes: int) -> Memory:
        require_owner()
        with self._lock:
            check_allocation(self.spec, nbytes, self._allocated)
            usage = BufferUsage.STORAGE | BufferUsage.COPY_SRC | BufferUsage.COPY_DST
            memory = Memory(self._buffer(nbytes, usage), nbytes)
            self._allocated += nbytes
        weakref.finalize(memory, self._forget, nbytes)
        return memory

    def free_bytes(self) -> int:
        total = ASSUMED_CARD_BYTES if self.spec.arch == "discrete" else host_bytes() // 4
        return max(0, total - self._allocated)

    def write(self, memory: Memory, data: np.ndarray, offset: int = 0) -> None:
        if not data.nbytes:
            return
        require_owner()
        with self._lock:
            small = data.nbytes <= GATHER_WRITE_BYTES and len(self._gathered) < GATHER_COMMANDS
            if (self._gathered and not small) or self._staged > STAGED_BYTES // 4:
                self._submit()
            if not small:
                self._submitter.catch_up()
            # wgpu puts a write ahead of the next submission, so behind unsubmitted work it needs a stop.
            behind = self._gathered or self._submitter.busy
            stop = behind and self._buffer(data.nbytes, BufferUsage.COPY_SRC | BufferUsage.COPY_DST)
            target, start = (stop, 0) if stop else (memory.handle, offset)
            self._stage(target, start, np.ascontiguousarray(data).reshape(-1).view("uint8"))
            self._staged += data.nbytes
            if stop:
                self._gathered.append(Copy(stop, memory.handle, data.nbytes, offset))

    def _stage(self, target: Any, offset: int, data: np.ndarray) -> None:
        def piece(start: int) -> None:
            part = data[start : start + PIECE_BYTES]
            queue = self._connection.queue
            lib.wgpuQueueWriteBuffer(queue, target, offset + start, ffi.from_buffer(part), part.size)
            self._connection.check(f"write {data.size:,} bytes")

        if data.size <= PIECE_BYTES:
            return piece(0)
        with Workers(min(4, core_count())) as pool:
            list(pool.map(piece, range(0, data.size, PIECE_BYTES)))

    def copy(self, target: Memory, source: Memory) -> None:
        if target is not source:
            self._gather(
                [Copy(source.handle, target.handle, source.nbytes)], copy_us(source.nbytes, self.spec)
            )

    def read_later(self, memory: Memory) -> Callable[[], np.ndarray]:
        copy = self._snapshot(memory.handle, memory.nbytes)
        self._gather([copy], copy_us(memory.nbytes, self.spec))
        return functools.partial(self._fetch, copy)

    def _snapshot(self, source: Any, nbytes: int) -> Snapshot:
        require_owner()
        with self._lock:
            return Snapshot(source, self._buffer(nbytes, BufferUsage.MAP_READ | BufferUsage.COPY_DST), nbytes)

    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Any]:
        require_owner()
        with self._lock:
            return self._pipelines.load(binaries, kernels)

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        commands, durations = self._commands(calls)
        marked = [each for run in cut(durations) for each in (_CUT, *commands[run])][1:]
        return functools.partial(self._gather, marked, sum(durations))

    def record_timed(self, calls: Sequence[Call]) -> Callable[[], Stamps]:
        commands, durations = self._commands(calls)
        with self._lock:
            queries = Timestamps(self._connection, len(commands))
            resolved = self._buffer(queries.nbytes, BufferUsage.QUERY_RESOLVE | BufferUsage.COPY_SRC)
        timed: list[Any] = []
        for run in cut(durations):
            timed += _CUT, Timed(functools.partial(queries.encode, commands, run, resolved))
        # A measurement starts at once, with a submission of its own.
        us = sum(durations) + SUBMISSION_US

        def run_timed() -> Stamps:
            copy = self._snapshot(resolved, queries.nbytes)
            self._gather([*timed[1:], copy], us)
            return lambda: queries.nanoseconds(self._fetch(copy))

        return run_timed

    def _commands(self, calls: Sequence[Call]) -> tuple[list[Command], list[int]]:
        """And an estimate of each one's time."""
        require_owner()
        with self._lock:
            attached = self._pipelines.attach(calls)
        grids = (fold(call.code.blocks, self.spec.max_grid) for call in calls)
        commands = [(*each, *grid) for each, grid in zip(attached, grids, strict=True)]
        return commands, [call_us(call, self.spec) for call in calls]

    def wait(self) -> None:
        require_owner()
        with self._lock:
            self._connection.check("finish its work")
            if self._gathered or self._staged:
                self._submit()
            self._submitter.finish()

    def _forget(self, nbytes: int) -> None:
        self._allocated -= nbytes

    def _drain(self) -> None:
        """A driver that is unloaded in the middle of a kernel can crash the exit."""
        with contextlib.suppress(DeviceError):
            require_owner()
            with self._lock:
                self._submitter.finish()

    def _buffer(self, nbytes: int, usage: int) -> Any:
        require_owner()
        descriptor = ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": max(4, nbytes + -nbytes % 4)})
        buffer = owned(lib.wgpuDeviceCreateBuffer(self._connection.device, descriptor), lib.wgpuBufferRelease)
        self._connection.check(f"allocate {nbytes:,} bytes with {self._allocated:,} in use")
        return buffer

    def _gather(self, commands: Sequence[Work], us: int) -> None:
        """They are queued all at once, so that an interrupt never leaves a step half done."""
        require_owner()
        with self._lock:
            self._connection.check("run its work")
            if self._gathered and self._gathered_us + us > SUBMISSION_US:
                self._submit()
            self._gathered_us += us
            self._gathered += commands
            idle = time.perf_counter() - self._submitted_at > GATHER_SECONDS
            if idle or len(self._gathered) >= GATHER_COMMANDS or self._gathered_us > SUBMISSION_US:
                self._submit()

    def _submit(self) -> None:
        """Hands over the gathered commands. Only those that are too long for one submission hold cuts."""
        while self._gathered_us > SUBMISSION_US and _CUT in self._gathered:
            self._submit_first(self._gathered.index(_CUT))
        self._submit_first(len(self._gathered))
        self._gathered_us = 0

    def _submit_first(self, count: int) -> None:
        """An interrupted encoding loses nothing."""
        commands, rest = self._gathered[:count], self._gathered[count + 1 :]
        encoder = self._submitter.encode(commands)
        wrote, self._gathered, self._staged = self._staged, rest, 0
        self._submitter.submit(encoder, commands, wrote)
        self._submitted_at = time.perf_counter()

    def _fetch(self, snapshot: Snapshot) -> np.ndarray:
        require_owner()
        with self._lock:
            if not snapshot.sent:
                self._submit()
            return self._submitter.read(snapshot)
