"""A Vulkan device that runs SPIR-V."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir.plan import KernelCode
from ....ir.support.errors import DeviceError, OutOfMemory
from ....ir.types import round_up
from ...runtime import Call, Device, Memory, Stamps
from ...shaders.adapters import check_allocation, host_bytes
from ...shaders.forks import require_owner
from . import api
from .adapters import Adapter
from .commands import Commands
from .connection import Connection
from .heaps import BLOCK_BYTES, Buffer, Heap
from .pipelines import Pipelines
from .queue import Queue, Transfer
from .recordings import Recording, TimedRecording

# A write of up to this size travels inside its command.
INLINE_BYTES = 16 * 2**10
# Larger ones are staged in pieces, so that the device copies one while the host fills the next.
PIECE_BYTES = BLOCK_BYTES // 4
MOST_PIECES = 12


class VulkanDevice(Device):
    burst = 512

    def __init__(self, adapter: Adapter) -> None:
        self.spec = adapter.spec
        self._connection = connection = Connection(adapter)
        self._own, self._inbound, self._outbound = (
            Heap(connection, mappable) for mappable in (False, True, True)
        )
        self._pipelines, self._queue = Pipelines(connection), Queue(connection)
        self._mutex = threading.RLock()
        atexit.register(self._drain)

    @property
    def _lock(self) -> contextlib.AbstractContextManager[Any]:
        require_owner()
        return self._mutex

    def allocate(self, nbytes: int) -> Memory:
        with self._lock:
            self._connection.collect()
            try:
                buffer = self._own_buffer(nbytes)
            except DeviceError:
                # Queued work may be all that holds some memory.
                self.wait()
                buffer = self._own_buffer(nbytes)
            self._queue.transfer(Transfer(functools.partial(_zero, buffer), buffer))
        return Memory(buffer, nbytes)

    def _own_buffer(self, nbytes: int) -> Buffer:
        check_allocation(self.spec, nbytes, self._own.in_use)
        try:
            return self._own.buffer(nbytes)
        except OutOfMemory:
            raise OutOfMemory(
                f"{self.spec.name} is out of memory: {nbytes:,} bytes needed, "
                f"{self._own.free_bytes():,} free, with {self._own.in_use:,} in use"
            ) from None

    def free_bytes(self) -> int:
        with self._lock:
            self._connection.collect()
            if self.spec.arch == "software":
                return max(0, host_bytes() // 4 - self._own.in_use)
            return self._own.free_bytes()

    def write(self, memory: Memory, data: np.ndarray, offset: int = 0) -> None:
        target, flat = memory.handle, np.ascontiguousarray(data).reshape(-1).view("uint8")
        if offset < 0 or offset + flat.size > target.nbytes:
            raise DeviceError(
                f"cannot write {flat.size:,} bytes at {offset:,} in a buffer of {memory.nbytes:,}"
            )
        with self._lock:
            if 0 < flat.size <= INLINE_BYTES and flat.size % 4 == offset % 4 == 0:
                self._queue.transfer(
                    Transfer(functools.partial(_update, target, offset, flat.tobytes()), target)
                )
                return
            for start in range(0, flat.size, PIECE_BYTES):
                self._stage(target, offset + start, flat[start : start + PIECE_BYTES])

    def _stage(self, target: Buffer, offset: int, piece: np.ndarray) -> None:
        while self._inbound.in_use > MOST_PIECES * PIECE_BYTES and self._queue.wait_for_oldest():
            pass
        staged = self._inbound.buffer(piece.size)
        staged.mapped[:] = piece
        self._copy(target, staged, piece.size, offset)
        if piece.size == PIECE_BYTES:
            self._queue.submit()

    def _copy(self, target: Buffer, source: Buffer, nbytes: int, offset: int = 0) -> None:
        def encode(commands: Commands) -> None:
            commands.copy(source.handle, target.handle, offset, nbytes)

        if nbytes:
            self._queue.transfer(Transfer(encode, target, source))

    def copy(self, target: Memory, source: Memory) -> None:
        if source.nbytes > target.nbytes:
            raise DeviceError(f"cannot copy {source.nbytes:,} bytes to a buffer of {target.nbytes:,}")
        if target is not source:
            with self._lock:
                self._copy(target.handle, source.handle, source.nbytes)

    def read_later(self, memory: Memory) -> Callable[[], np.ndarray]:
        """A wait on a lost device may succeed, so a snapshot ends in a word that shows that it was taken."""
        with self._lock:
            snapshot = self._outbound.buffer(round_up(memory.nbytes, 4) + 4)
            snapshot.mapped[-1] = 0
            self._queue.transfer(
                Transfer(functools.partial(_take, snapshot, memory), snapshot, memory.handle)
            )
            return functools.partial(self._fetch, snapshot, memory.nbytes, self._queue.submit())

    def _fetch(self, snapshot: Buffer, nbytes: int, submission: int) -> np.ndarray:
        with self._lock:
            self._queue.wait_for(submission)
            if not snapshot.mapped[-1]:
                self._connection.check(api.DEVICE_LOST, "copy")
            return np.array(snapshot.mapped[:nbytes])

    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Any]:
        with self._lock:
            return self._pipelines.load(binaries, kernels)

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        if not calls:
            return lambda: None
        with self._lock:
            return functools.partial(self._replay, Recording(self._connection, self.spec, calls))

    def _replay(self, recording: Recording) -> None:
        with self._lock:
            self._queue.submit(recording.pieces, keep=recording)

    def record_timed(self, calls: Sequence[Call]) -> Callable[[], Stamps]:
        with self._lock:
            stamps = self.allocate(16 * len(calls))
            recording = TimedRecording(self._connection, self.spec, calls, stamps.handle)

        def run() -> Stamps:
            with self._lock:
                self._replay(recording)
                fetch = self.read_later(stamps)
            return lambda: recording.nanoseconds(fetch())

        return run

    def wait(self) -> None:
        with self._lock:
            self._queue.wait_for(self._queue.submit())

    def _drain(self) -> None:
        """A driver that is unloaded in the middle of a kernel can crash the exit."""
        with contextlib.suppress(DeviceError):
            self.wait()


def _zero(buffer: Buffer, commands: Commands) -> None:
    commands.vk.CmdFillBuffer(commands.handle, buffer.handle, 0, buffer.nbytes, 0)


def _take(snapshot: Buffer, memory: Memory, commands: Commands) -> None:
    if memory.nbytes:
        commands.copy(memory.handle.handle, snapshot.handle, 0, memory.nbytes)
    commands.vk.CmdFillBuffer(commands.handle, snapshot.handle, snapshot.nbytes - 4, 4, 0xFFFFFFFF)


def _update(target: Buffer, offset: int, data: bytes, commands: Commands) -> None:
    commands.vk.CmdUpdateBuffer(commands.handle, target.handle, offset, len(data), data)
