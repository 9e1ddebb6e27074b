"""Calls as command buffers that are written once and submitted again and again."""

import functools
from collections.abc import Sequence
from ctypes import byref, c_uint64, pointer

import numpy as np

from ....ir.device import DeviceSpec
from ....ir.plan import dependencies
from ....ir.support.errors import DeviceError
from ...runtime import Call, Region
from ...shaders.grid import fold
from ...shaders.submissions import cut, work_us
from . import api
from .commands import CommandPool, Commands
from .connection import Connection
from .heaps import Buffer

_TIMESTAMPS, _AWAITED_64_BITS = 2, 3
_MATRIX_SPEEDUP = 8


def waves_of(calls: Sequence[Call]) -> list[int]:
    """For each call, the first wave after all that it depends on. Barriers lie only between waves."""
    waves: list[int] = []
    for earlier in dependencies([call.accesses for call in calls]):
        waves.append(max((waves[n] + 1 for n in earlier), default=0))
    return waves


def _call_us(call: Call, spec: DeviceSpec) -> int:
    """From the work that its plan states. A module's plan states none, and its code has an estimate."""
    speedup = _MATRIX_SPEEDUP if call.function.has_matrices else 1
    if call.dispatch and call.dispatch.nbytes:
        return work_us(call.dispatch.flops // speedup, call.dispatch.nbytes, spec)
    return work_us(call.function.flops // speedup, sum(region.nbytes for region in call.regions), spec)


def _check(call: Call, spec: DeviceSpec) -> None:
    """The driver checks nothing, and keeps a kernel only within the ranges that it is given."""
    name = call.code.name
    if len(call.regions) != call.function.layout.bindings:
        raise DeviceError(f"{name} takes {call.function.layout.bindings} buffers, not {len(call.regions)}")
    if call.code.blocks > spec.max_grid**2:
        raise DeviceError(f"{name} has more blocks than {spec.name} allows")
    for memory, offset, nbytes, _ in call.regions:
        if offset % spec.alignment or not 0 <= offset < offset + nbytes <= memory.handle.nbytes:
            raise DeviceError(
                f"{name} cannot be given {nbytes:,} bytes at {offset:,} in a buffer of {memory.nbytes:,}, "
                f"where tensors start at multiples of {spec.alignment}"
            )


class Recording:
    """`pieces` are short enough for a driver's watchdog. It holds all that they use."""

    def __init__(self, connection: Connection, spec: DeviceSpec, calls: Sequence[Call]) -> None:
        self._connection, self._spec = connection, spec
        for call in calls:
            _check(call, spec)
        self._steps = sorted(zip(self._waves(calls), calls, strict=True), key=lambda step: step[0])
        self._pool = CommandPool(connection)
        self._sets = self._bound(calls)
        runs = cut([_call_us(call, spec) for _, call in self._steps])
        self.pieces = [self._pool.written(functools.partial(self._encode, run), once=False) for run in runs]

    def _waves(self, calls: Sequence[Call]) -> Sequence[int]:
        return waves_of(calls)

    def _bound(self, calls: Sequence[Call]) -> dict[tuple[Region, ...], c_uint64]:
        connection, vk = self._connection, self._connection.vk
        layouts = {call.regions: call.function.layout.of_set for call in calls}
        size = api.PoolSize(type=api.STORAGE_BUFFER, descriptorCount=sum(map(len, layouts)))
        info = api.DescriptorPoolInfo(maxSets=len(layouts), poolSizeCount=1, pPoolSizes=pointer(size))
        wanted = api.SetAllocateInfo(
            descriptorPool=connection.create("DescriptorPool", info, self),
            descriptorSetCount=len(layouts),
            pSetLayouts=api.array(c_uint64, layouts.values()),
        )
        sets = (c_uint64 * len(layouts))()
        connection.check(vk.AllocateDescriptorSets(connection.device, byref(wanted), sets), "bind buffers")
        for regions, made in zip(layouts, sets, strict=True):
            places = api.array(
                c_uint64, (n for r in regions for n in (r.memory.handle.handle, r.offset, r.nbytes))
            )
            write = api.SetWrite(
                dstSet=made,
                descriptorCount=len(regions),
                descriptorType=api.STORAGE_BUFFER,
                pBufferInfo=places,
            )
            vk.UpdateDescriptorSets(connection.device, 1, byref(write), 0, None)
        return dict(zip(layouts, map(c_uint64, sets), strict=True))

    def _encode(self, run: slice, commands: Commands) -> None:
        for n in range(run.start, run.stop):
            if n > run.start and self._steps[n][0] != self._steps[n - 1][0]:
                commands.await_kernels()
            self._dispatch(n, commands)

    def _dispatch(self, number: int, commands: Commands) -> None:
        vk, (_, call) = commands.vk, self._steps[number]
        width, depth = fold(call.code.blocks, self._spec.max_grid)
        layout, bound = call.function.layout.of_pipeline, byref(self._sets[call.regions])
        vk.CmdBindPipeline(commands.handle, api.COMPUTE_BIND_POINT, call.function.handle)
        vk.CmdBindDescriptorSets(commands.handle, api.COMPUTE_BIND_POINT, layout, 0, 1, bound, 0, None)
        vk.CmdDispatch(commands.handle, width, 1, depth)


class TimedRecording(Recording):
    """A run leaves two stamps a call in `stamps`. A stamp waits for all before it, so calls run in turn."""

    def __init__(
        self, connection: Connection, spec: DeviceSpec, calls: Sequence[Call], stamps: Buffer
    ) -> None:
        if not connection.adapter.timestamp_bits:
            raise DeviceError(f"{spec.name} has no timestamp queries, so its kernels cannot be timed")
        info = api.QueryPoolInfo(queryType=_TIMESTAMPS, queryCount=2 * len(calls))
        self._queries, self.stamps = connection.create("QueryPool", info, self), stamps
        super().__init__(connection, spec, calls)

    def _waves(self, calls: Sequence[Call]) -> Sequence[int]:
        return range(len(calls))

    def _encode(self, run: slice, commands: Commands) -> None:
        queries = self._queries, 2 * run.start, 2 * (run.stop - run.start)
        commands.vk.CmdResetQueryPool(commands.handle, *queries)
        super()._encode(run, commands)
        target = self.stamps.handle, 16 * run.start, 8
        commands.vk.CmdCopyQueryPoolResults(commands.handle, *queries, *target, _AWAITED_64_BITS)

    def _dispatch(self, number: int, commands: Commands) -> None:
        commands.vk.CmdWriteTimestamp(commands.handle, api.LAST_STAGE, self._queries, 2 * number)
        super()._dispatch(number, commands)
        commands.vk.CmdWriteTimestamp(commands.handle, api.LAST_STAGE, self._queries, 2 * number + 1)

    def nanoseconds(self, stamps: np.ndarray) -> np.ndarray:
        adapter, ticks = self._connection.adapter, stamps.view("<u8").reshape(-1, 2)
        # A float cannot hold a whole timestamp to the nanosecond, and a short counter may wrap during a run.
        since = (ticks - ticks[0, 0]) & np.uint64(2**adapter.timestamp_bits - 1)
        period = adapter.properties.timestampPeriod
        numerator, denominator = period.as_integer_ratio()
        return np.rint(since * period).astype("int64") + int(ticks[0, 0]) * numerator // denominator
