"""The device's one queue. Submissions are numbered, and a timeline semaphore counts those that have ended."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_uint64, pointer
from typing import Any, NamedTuple

from . import api
from .commands import CommandPool, Commands
from .connection import Connection
from .heaps import Buffer

# How far the host may run ahead of the device.
MOST_UNDER_WAY = 32
MOST_TRANSFERS = 256

_TIMELINE = 1
# Ctrl-C is noticed between waits.
_WAIT_NS = 100_000_000


class Transfer(NamedTuple):
    """`encode` writes a command that reads `source`, if there is one, and writes `target`."""

    encode: Callable[[Commands], object]
    target: Buffer
    source: Buffer | None = None


def _encode(transfers: Sequence[Transfer], commands: Commands) -> None:
    read, written = set[Buffer | None](), set[Buffer]()
    for encode, target, source in transfers:
        if target in read or target in written or source in written:
            commands.await_all()
            read, written = set(), set()
        read.add(source)
        written.add(target)
        encode(commands)
    if any(transfer.target.mapped is not None for transfer in transfers):
        commands.show_to_host()


class _Batches:
    """The arguments for submitting so many command buffers, each as a job of its own, at once."""

    def __init__(self, count: int, semaphore: c_uint64) -> None:
        self.buffers, self.numbers = (c_uint64 * count)(), (c_uint64 * count)()
        self._signals = [
            api.TimelineSubmitInfo(
                signalSemaphoreValueCount=1,
                pSignalSemaphoreValues=pointer(c_uint64.from_buffer(self.numbers, 8 * n)),
            )
            for n in range(count)
        ]
        infos = (
            api.SubmitInfo(
                pNext=addressof(signal),
                commandBufferCount=1,
                pCommandBuffers=pointer(c_uint64.from_buffer(self.buffers, 8 * n)),
                signalSemaphoreCount=1,
                pSignalSemaphores=pointer(semaphore),
            )
            for n, signal in enumerate(self._signals)
        )
        self.infos = api.array(api.SubmitInfo, infos)


class Queue:
    """Transfers are gathered, and go ahead of the next submission. Its caller holds a lock."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._vk = connection, connection.vk
        self._handle = c_uint64()
        self._vk.GetDeviceQueue(connection.device, connection.adapter.family, 0, byref(self._handle))
        info = api.chained(api.SemaphoreInfo(), api.SemaphoreTypeInfo(semaphoreType=_TIMELINE))
        self._semaphore = c_uint64(connection.create("Semaphore", info))
        self._batches = functools.lru_cache(64)(lambda count: _Batches(count, self._semaphore))
        self._pool = CommandPool(connection)
        self._transfers: list[Transfer] = []
        # The number of a call's last submission, and all that must live until it has ended.
        self._under_way: deque[tuple[int, Any]] = deque()
        self._submitted = 0

    def transfer(self, transfer: Transfer) -> None:
        self._connection.check(api.SUCCESS, "copy")
        self._transfers.append(transfer)
        if len(self._transfers) >= MOST_TRANSFERS:
            self.submit()

    def submit(self, pieces: Sequence[Commands] = (), keep: object = None) -> int:
        """Gives the number to wait for. All pieces go at once, so no interrupt leaves a step half done."""
        self._retire()
        if len(self._under_way) >= MOST_UNDER_WAY:
            self.wait_for(self._under_way[0][0])
        if transfers := self._transfers:
            pieces = self._pool.written(functools.partial(_encode, transfers), once=True), *pieces
        if not (count := len(pieces)):
            return self._submitted
        batches, last, submit = self._batches(count), self._submitted + count, self._vk.QueueSubmit
        batches.buffers[:] = [piece.handle for piece in pieces]
        batches.numbers[:] = [*range(self._submitted + 1, last + 1)]
        # Python handles signals only at calls and loops, so none comes between the count and the submission.
        self._under_way += ((last, (pieces, transfers, keep)),)
        self._transfers, self._submitted = [], last
        if result := submit(self._handle, count, batches.infos, 0):
            self._connection.give_up(result)
        return last

    def wait_for(self, number: int) -> None:
        connection, result = self._connection, api.TIMEOUT
        info = api.SemaphoreWaitInfo(
            semaphoreCount=1, pSemaphores=pointer(self._semaphore), pValues=pointer(c_uint64(number))
        )
        while result == api.TIMEOUT and not connection.end:
            result = self._vk.WaitSemaphores(connection.device, byref(info), _WAIT_NS)
        connection.check(result, "finish its work")
        self._retire(number)

    def wait_for_oldest(self) -> bool:
        """False if nothing is gathered or under way."""
        self.submit()
        if busy := bool(self._under_way):
            self.wait_for(self._under_way[0][0])
        return busy

    def _retire(self, ended: int = 0) -> None:
        connection, result = self._connection, api.SUCCESS
        if self._under_way and not ended:
            count = c_uint64()
            result = self._vk.GetSemaphoreCounterValue(connection.device, self._semaphore, byref(count))
            ended = count.value
        connection.check(result, "run its work")
        while self._under_way and self._under_way[0][0] <= ended:
            self._under_way.popleft()
        connection.collect()
