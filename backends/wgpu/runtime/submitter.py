"""Handing encoded commands to the queue, and bringing snapshots back.

wgpu checks and translates commands when their encoder is finished, which takes longer than encoding them.
That needs no interpreter, so the guard's thread does it while the caller encodes the next submission.
"""

import itertools
from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np
from wgpu import MapMode

from ....ir.support.errors import DeviceError
from .abort_guard import Job
from .commands import Snapshot, Work, encode
from .connection import Connection
from .native import ffi, lib, owned

# Submissions the host may be ahead by. It then waits for the older half, while the rest keep the device busy.
IN_FLIGHT = 32

# Encoded submissions that may wait for the guard's thread.
_WAITING = 3

# The caller waits for a shorter submission, and so hears at once if it is refused.
_LONG_COMMANDS = 64

# wgpu holds a copy of written data until its submission ends. Past this much, the host waits for it.
STAGED_BYTES = 256 * 2**20


class Submitter:
    """For one caller at a time. Only the guard's thread touches the submissions and maps under way."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._jobs: deque[Future[None]] = deque()
        self._in_flight: deque[tuple[int, int]] = deque()
        self._tickets = itertools.count(1)
        self._mapping: dict[int, Snapshot] = {}
        self._mapped: list[tuple[int, int]] = []
        self._on_mapped = ffi.callback(
            "WGPUBufferMapCallback",
            lambda status, _message, ticket, _: self._mapped.append(
                (int(ffi.cast("size_t", ticket)), status)
            ),
        )

    @property
    def busy(self) -> bool:
        """Whether work that was handed over may not have reached the queue."""
        return bool(self._jobs) and not self._jobs[-1].done()

    def encode(self, commands: list[Work]) -> Any:
        self._connection.check("run its work")
        made = lib.wgpuDeviceCreateCommandEncoder(self._connection.device, ffi.NULL)
        encoder = owned(made, lib.wgpuCommandEncoderRelease)
        encode(encoder, commands)
        return encoder

    def submit(self, encoder: Any, commands: list[Work], wrote: int) -> None:
        """`wrote` is the bytes written since the last submission."""
        snapshots = [each for each in commands if type(each) is Snapshot]
        for snapshot in snapshots:
            snapshot.sent = True
        self._connection.check("run its work")
        self._start(lambda: self._submit(encoder, snapshots, wrote))
        self.catch_up(_WAITING if len(commands) >= _LONG_COMMANDS else 0)

    def catch_up(self, leaving: int = 0) -> None:
        """Waits until all but the last few jobs have run, and raises what any of them did."""
        while self._jobs and (len(self._jobs) > leaving or self._jobs[0].done()):
            error = self._jobs[0].exception()
            self._jobs.popleft()
            if error:
                raise error
        self._connection.check("run its work")

    def finish(self) -> None:
        self.catch_up()
        if self._in_flight:
            self._start(lambda: self._wait_for(self._in_flight[-1][0]))
            self.catch_up()

    def read(self, snapshot: Snapshot) -> np.ndarray:
        self.catch_up(0 if snapshot.data is None else _WAITING)
        if snapshot.data is None and snapshot.submission:
            self._start(lambda: self._wait_for(snapshot.submission))
            self.catch_up()
        if snapshot.data is None:
            raise DeviceError(f"{self._connection.name} could not map {snapshot.nbytes:,} bytes for reading")
        return snapshot.data

    def _start(self, job: Job) -> None:
        def checked() -> None:
            self._connection.check("run its work")
            job()
            self._connection.check("run its work")

        self._jobs.append(self._connection.guard.start(checked))

    def _submit(self, encoder: Any, snapshots: list[Snapshot], wrote: int) -> None:
        finished = owned(lib.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)
        self._connection.check("run its work")
        submission = lib.wgpuQueueSubmitForIndex(self._connection.queue, 1, [finished])
        self._in_flight.append((submission, wrote))
        for snapshot in snapshots:
            snapshot.submission = submission
            self._map(snapshot)
        if len(self._in_flight) >= IN_FLIGHT or (wrote and sum(n for _, n in self._in_flight) > STAGED_BYTES):
            self._wait_for(self._in_flight[(len(self._in_flight) - 1) // 2][0])
        self._collect()

    def _map(self, snapshot: Snapshot) -> None:
        """wgpu answers during the first submission or wait that finds the copy finished."""
        ticket = next(self._tickets)
        self._mapping[ticket] = snapshot
        callback = {
            "mode": lib.WGPUCallbackMode_AllowSpontaneous,
            "callback": self._on_mapped,
            "userdata1": ffi.cast("void *", ticket),
        }
        request = ffi.new("WGPUBufferMapCallbackInfo *", callback)
        lib.wgpuBufferMapAsync(
            snapshot.target, MapMode.READ, 0, lib.wgpuBufferGetSize(snapshot.target), request[0]
        )

    def _wait_for(self, submission: int) -> None:
        lib.wgpuDevicePoll(self._connection.device, True, [submission])
        while self._in_flight and self._in_flight[0][0] <= submission:
            self._in_flight.popleft()
        self._collect()

    def _collect(self) -> None:
        self._connection.check("read memory")
        while self._mapped:
            ticket, status = self._mapped.pop()
            snapshot = self._mapping.pop(ticket)
            if status == lib.WGPUMapAsyncStatus_Success:
                buffer = snapshot.target
                mapped = lib.wgpuBufferGetConstMappedRange(buffer, 0, lib.wgpuBufferGetSize(buffer))
                snapshot.data = np.frombuffer(ffi.buffer(mapped, snapshot.nbytes), "uint8").copy()
                lib.wgpuBufferUnmap(buffer)
                snapshot.source = snapshot.target = None
