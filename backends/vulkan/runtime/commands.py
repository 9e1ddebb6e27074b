"""Command buffers, and the barriers that keep what they hold in order."""

import functools
from collections.abc import Callable
from ctypes import byref, c_uint64
from typing import Any

from . import api
from .connection import Connection

_RESETTABLE, _ONCE, _AGAIN_WHILE_RUNNING = 2, 1, 4
_STAGES, _ACCESSES = api.COMPUTE_STAGE | api.TRANSFER_STAGE, api.SHADER_ACCESS | api.TRANSFER_ACCESS


@functools.cache
def _barrier(before: int, after: int) -> Any:
    return byref(api.MemoryBarrier(srcAccessMask=before, dstAccessMask=after))


class Commands:
    """One command buffer, as it is written."""

    def __init__(self, vk: api.Functions, handle: int) -> None:
        self.vk, self.handle = vk, handle

    def _wait(self, stages: tuple[int, int], accesses: tuple[int, int]) -> None:
        self.vk.CmdPipelineBarrier(self.handle, *stages, 0, 1, _barrier(*accesses), 0, None, 0, None)

    def await_all(self) -> None:
        self._wait((_STAGES, _STAGES), (_ACCESSES, _ACCESSES))

    def await_kernels(self) -> None:
        self._wait((api.COMPUTE_STAGE,) * 2, (api.SHADER_ACCESS,) * 2)

    def show_to_host(self) -> None:
        self._wait((api.TRANSFER_STAGE, api.HOST_STAGE), (api.TRANSFER_ACCESS, api.HOST_READ))

    def copy(self, source: int, target: int, offset: int, nbytes: int) -> None:
        self.vk.CmdCopyBuffer(self.handle, source, target, 1, (c_uint64 * 3)(0, offset, nbytes))


class CommandPool:
    """Every buffer starts by waiting for all that was submitted before it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        info = api.CommandPoolInfo(flags=_RESETTABLE, queueFamilyIndex=connection.adapter.family)
        self._handle = connection.create("CommandPool", info, self)
        self._idle: list[int] = []

    def written(self, write: Callable[[Commands], None], once: bool) -> Commands:
        """One that is for `once` is used again when the last reference to it has gone."""
        connection, vk = self._connection, self._connection.vk
        commands = Commands(vk, self._idle.pop() if self._idle else self._allocate())
        begin = api.CommandsBeginInfo(flags=_ONCE if once else _AGAIN_WHILE_RUNNING)
        connection.check(vk.BeginCommandBuffer(commands.handle, byref(begin)), "record commands")
        commands.await_all()
        write(commands)
        connection.check(vk.EndCommandBuffer(commands.handle), "record commands")
        if once:
            connection.after(commands, self._idle.append, commands.handle)
        return commands

    def _allocate(self) -> int:
        connection, made = self._connection, c_uint64()
        info = api.CommandsAllocateInfo(commandPool=self._handle, commandBufferCount=1)
        result = connection.vk.AllocateCommandBuffers(connection.device, byref(info), byref(made))
        connection.check(result, "record commands")
        return made.value
