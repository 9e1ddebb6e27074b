"""Timestamp queries around each dispatch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir.support.errors import DeviceError
from .commands import Command
from .connection import Connection
from .native import ffi, lib, owned

# wgpu allows 4,096 queries in a set.
_DISPATCHES_PER_SET = 2048


class Timestamps:
    """The queries for one run of `count` dispatches, which end up in a buffer of `nbytes`.

    Where the adapter can stamp inside a compute pass, the dispatches share one as they usually do.
    Elsewhere each needs a pass of its own.
    """

    def __init__(self, connection: Connection, count: int) -> None:
        if lib.WGPUFeatureName_TimestampQuery not in connection.features:
            raise DeviceError(f"{connection.name} has no timestamp queries, so its kernels cannot be timed")
        self._inside = lib.WGPUNativeFeature_TimestampQueryInsidePasses in connection.features
        self._period = lib.wgpuQueueGetTimestampPeriod(connection.queue)
        self.nbytes = 16 * count
        self._sets = []
        for first in range(0, count, _DISPATCHES_PER_SET):
            size = 2 * min(count - first, _DISPATCHES_PER_SET)
            wanted = ffi.new("WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp, "count": size})
            made = lib.wgpuDeviceCreateQuerySet(connection.device, wanted)
            self._sets.append(owned(made, lib.wgpuQuerySetRelease))
        connection.check("make timestamp queries")

    def encode(self, commands: Sequence[Command], run: slice, target: Any, encoder: Any) -> None:
        """One submission's run of the commands. The last run also brings all the stamps to `target`."""
        for number, queries in enumerate(self._sets):
            base = number * _DISPATCHES_PER_SET
            first, stop = max(run.start, base), min(run.stop, base + _DISPATCHES_PER_SET)
            if not self._inside:
                for n in range(first - base, stop - base):
                    writes = ffi.new("WGPUPassTimestampWrites *", [ffi.NULL, queries, 2 * n, 2 * n + 1])
                    _pass(encoder, [commands[base + n]], writes, None, 0)
            elif first < stop:
                _pass(encoder, commands[first:stop], ffi.NULL, queries, first - base)
            if run.stop == len(commands):
                lib.wgpuCommandEncoderResolveQuerySet(
                    encoder, queries, 0, 2 * (stop - base), target, 16 * base
                )

    def nanoseconds(self, resolved: np.ndarray) -> np.ndarray:
        ticks = resolved.view("<i8").reshape(-1, 2)
        # A float cannot hold a whole timestamp to the nanosecond.
        origin = int(ticks[0, 0])
        numerator, denominator = self._period.as_integer_ratio()
        return np.rint((ticks - origin) * self._period).astype("int64") + origin * numerator // denominator


def _pass(encoder: Any, commands: Sequence[Command], writes: Any, queries: Any, first: int) -> None:
    descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    try:
        for n, (pipeline, group, width, depth) in enumerate(commands, first):
            lib.wgpuComputePassEncoderSetPipeline(compute, pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, group, 0, ffi.NULL)
            if queries:
                lib.wgpuComputePassEncoderWriteTimestamp(compute, queries, 2 * n)
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute, width, 1, depth)
            if queries:
                lib.wgpuComputePassEncoderWriteTimestamp(compute, queries, 2 * n + 1)
        lib.wgpuComputePassEncoderEnd(compute)
    finally:
        lib.wgpuComputePassEncoderRelease(compute)
