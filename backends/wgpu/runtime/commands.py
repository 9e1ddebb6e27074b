"""What a submission holds, and writing that into a command encoder."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .native import ffi, lib

# A pipeline, a bind group, and the grid's x and z.
Command = tuple[Any, Any, int, int]


@dataclass(eq=False)
class Copy:
    """From the start of `source`."""

    source: Any
    target: Any
    nbytes: int
    offset: int = 0


@dataclass(eq=False)
class Snapshot(Copy):
    """A copy for the host. Once `sent` it learns the number of its submission, and later its `data`."""

    sent: bool = False
    submission: int = 0
    data: np.ndarray | None = None


@dataclass(eq=False)
class Timed:
    """Dispatches with time stamps, which write themselves into an encoder."""

    encode: Callable[[Any], None]


Work = Command | Copy | Timed


def encode(encoder: Any, commands: list[Work]) -> None:
    for kind, run in itertools.groupby(commands, type):
        _ENCODERS.get(kind, _encode_copies)(encoder, run)


def _encode_timed(encoder: Any, runs: Iterable[Any]) -> None:
    for run in runs:
        run.encode(encoder)


def _encode_copies(encoder: Any, copies: Iterable[Any]) -> None:
    for copy in copies:
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            encoder, copy.source, 0, copy.target, copy.offset, copy.nbytes
        )


def _encode_dispatches(encoder: Any, commands: Iterable[Any]) -> None:
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch, null, current = lib.wgpuComputePassEncoderDispatchWorkgroups, ffi.NULL, None
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
    try:
        for pipeline, group, width, depth in commands:
            if pipeline is not current:
                set_pipeline(compute, current := pipeline)
            set_group(compute, 0, group, 0, null)
            dispatch(compute, width, 1, depth)
        lib.wgpuComputePassEncoderEnd(compute)
    finally:
        lib.wgpuComputePassEncoderRelease(compute)


_ENCODERS: dict[type, Callable[[Any, Iterable[Any]], None]] = {
    tuple: _encode_dispatches,
    Timed: _encode_timed,
}
