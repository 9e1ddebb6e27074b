"""One launch on its own: whether its outputs are right, and how long it takes."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends.runtime import Call, Device, Region
from ...ir.dtypes import DTYPES, from_memory, is_float, to_memory
from ...ir.kernel import Kernel, Launch
from ...ir.plan import KernelCode
from ...ir.support.errors import DeviceError
from ...ir.types import TensorType
from .samples import inputs

# Of an element's own size plus its tensor's typical size.
TOLERANCE = 1e-4

_JUMPS = ("greater", "less", "equal", "sign", "floor", "round", "fmod", "atan2")
# A NaN in every float type, and no likely integer.
_UNWRITTEN = 0x7FD57FD5
_CHUNK = 2**16

_MOST_REPEATS = 32
_SAMPLE_SECONDS = 300e-6


class Wrong(Exception):
    pass


def tolerance_of(kernel: Kernel) -> float:
    """Where a kernel rounds to a narrow format, it is two of that format's steps."""
    formats = (format for node in kernel.nodes for format in (node.type.dtype, node.op.rpartition("_")[2]))
    return max([TOLERANCE, *(2 * DTYPES[format].epsilon for format in formats if is_float(format))])


def _may_jump(kernel: Kernel) -> bool:
    """Whether rounding can tip a comparison, which changes a rare element by any amount."""
    after_anchor = (node for node, sources in zip(kernel.nodes, kernel.sources, strict=True) if sources)
    return any(n.op in _JUMPS or (n.op == "cast" and not is_float(n.type.dtype)) for n in after_anchor)


class _Output(NamedTuple):
    region: Region
    type: TensorType
    tolerance: float
    excused: int

    def elements(self, raw: np.ndarray) -> np.ndarray:
        return from_memory(raw, self.type.size, self.type.dtype)


def mismatches(got: np.ndarray, wanted: np.ndarray, tolerance: float = TOLERANCE) -> int:
    if np.array_equal(got, wanted):
        return 0
    if got.dtype != "float32":
        return int(np.count_nonzero(got != wanted))
    sample = wanted[:: max(wanted.size // _CHUNK, 1) | 1].astype("float64")
    sample = sample[np.isfinite(sample)]
    slack = tolerance * (math.sqrt(np.mean(sample**2)) if sample.size else 0) + 1e-30
    count = 0
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _CHUNK):
            a, b = got[start : start + _CHUNK], wanted[start : start + _CHUNK]
            far = ~(np.abs(a - b) < slack + tolerance * np.abs(b))
            if far.any():
                a, b = a[far], b[far]
                count += int(np.count_nonzero((a != b) & ~(np.isnan(a) & np.isnan(b))))
    return count


class Bench:
    """Every output has memory of its own, so repeats all do the same work and each waits for the last.

    `wanted` holds the float64 reference's outputs. Without it, those of the default settings stand in.
    """

    def __init__(
        self, device: Device, launch: Launch, function: Any, code: KernelCode, wanted: Sequence[bytes] | None
    ) -> None:
        self._device, self._regions = device, list[Region]()
        self._outputs: list[_Output] = []
        for kernel in launch:
            arrays, tolerance = inputs(kernel), tolerance_of(kernel)
            for n, type in enumerate(kernel.operands):
                region = Region(device.allocate(type.nbytes), 0, type.nbytes, n >= kernel.inputs)
                self._regions.append(region)
                if region.written:
                    excused = math.ceil(type.size * tolerance / 5 - 0.1) * _may_jump(kernel)
                    self._outputs.append(_Output(region, type, tolerance, excused))
                else:
                    device.write(region.memory, to_memory(arrays[n], type.dtype))
        self.nbytes = sum(region.nbytes for region in self._regions)
        default = self.call(function, code)
        if wanted is None:
            self._wanted = self._run(default)
        else:
            raws = (np.frombuffer(raw, "uint8") for raw in wanted)
            self._wanted = list(map(_Output.elements, self._outputs, raws))
            self.verify(default)
        self._stamped = device.spec.runs_shaders
        self._repeats = 1
        try:
            once = self.timer(default)()
        except DeviceError:
            self._stamped = False
            once = self.timer(default)()
        self._repeats = min(math.ceil(2 * _SAMPLE_SECONDS * 1e6 / once), _MOST_REPEATS)
        self.default = self.timer(default)

    def call(self, function: Any, code: KernelCode) -> Call:
        return Call(function, code, tuple(self._regions[n] for n in code.arguments))

    def _run(self, call: Call) -> list[np.ndarray]:
        for region, *_ in self._outputs:
            self._device.write(region.memory, np.full(region.nbytes // 4, _UNWRITTEN, "int32"))
        once = self._device.record([call])
        once()
        return [output.elements(self._device.read(output.region.memory)) for output in self._outputs]

    def verify(self, call: Call) -> None:
        for n, (got, wanted) in enumerate(zip(self._run(call), self._wanted, strict=True)):
            count = mismatches(got, wanted, self._outputs[n].tolerance)
            if count > self._outputs[n].excused:
                raise Wrong(f"wrong in {count} of the {got.size} elements of output {n}")

    def timer(self, call: Call) -> Callable[[], float]:
        """A function that takes one sample, in microseconds per launch."""
        calls = [call] * self._repeats
        if self._stamped:
            # There a dispatch costs the host more than a small kernel costs the device.
            return functools.partial(_by_stamps, self._device.record_timed(calls[:8]))
        replay = self._device.record(calls)
        replay()
        self._device.wait()
        replays = 4 if self._repeats == _MOST_REPEATS else 1
        return functools.partial(by_wall_clock, self._device, replay, replays, replays * len(calls))


def by_wall_clock(device: Device, replay: Callable[[], None], replays: int, count: int) -> float:
    started = time.perf_counter()
    for _ in range(replays):
        replay()
    device.wait()
    return (time.perf_counter() - started) * 1e6 / count


def _by_stamps(run: Callable[[], Callable[[], np.ndarray]]) -> float:
    stamps = run()()
    lengths = np.sort(stamps[:, 1] - stamps[:, 0])
    # The mean sees finer than the clock ticks. The longest are those that something interrupted.
    mean = float(lengths[: math.ceil(0.75 * len(lengths))].mean()) / 1e3
    if mean <= 0:
        raise DeviceError("the device's clock did not advance")
    return mean
