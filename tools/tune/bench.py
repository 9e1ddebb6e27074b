"""One launch on its own: seeded inputs, what its outputs should be, and how long it takes."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends.runtime import Call, Device, Region
from ...ir.dtypes import DTYPES, from_memory, is_float, is_half, rounded, to_memory
from ...ir.kernel import Kernel, Launch, Node
from ...ir.ops import ANCHORS, OPS, Kind
from ...ir.ops.grouped import GROUPED
from ...ir.plan import KernelCode
from ...ir.state.storage import INT8_ZERO, NF4_LEVELS, Blocks
from ...ir.support.errors import DeviceError
from ...ir.types import MAX_INDEX, TensorType

# Of an element's own size plus its tensor's typical size.
TOLERANCE = 1e-4

# A prime, so that large tensors, which repeat this many numbers, have no two rows alike.
_DRAWN = 1_000_003
_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "log1p", "pow", "bce")
_KEEP_SIGNS = ("sum", "add", "div", "reshape")
_JUMPS = ("greater", "less", "equal", "sign", "floor", "round", "fmod", "atan2")
# A NaN in every float type, and no likely integer.
_UNWRITTEN = 0x7FD57FD5
_CHUNK = 2**16

_MOST_REPEATS = 32
_SAMPLE_SECONDS = 300e-6


class Wrong(Exception):
    pass


def products_per_element(kernel: Kernel) -> int:
    """The length of a contraction's sums; 1 for any other kernel."""
    if kernel.kind is not Kind.CONTRACTION:
        return 1
    node = kernel.nodes[kernel.anchors[0]]
    cost = OPS[node.op].cost(node.type, [kernel.nodes[arg].type for arg in node.args])
    return max(cost.flops // (2 * node.type.size), 1)


def reference_seconds(kernel: Kernel) -> float:
    """Roughly what NumPy takes, on one core."""
    products = kernel.domain.size * products_per_element(kernel)
    if kernel.kind is Kind.ATTENTION:
        q, k = (kernel.nodes[arg].type for arg in kernel.nodes[kernel.anchors[0]].args[:2])
        products = 2 * len(kernel.anchors) * q.size * k.shape[2]
    slow = sum(node.type.size for node in kernel.nodes if node.op in ("erf", "scatter_add", "random_bits"))
    elements = sum(node.type.size for node in kernel.nodes) + 30 * slow
    return elements * 5e-9 + products * (1e-10 if kernel.name in ("matmul", *GROUPED) else 1.5e-9)


def inputs(kernel: Kernel) -> list[np.ndarray]:
    """Values for which every operator is defined, and sums stay near one so that nothing saturates."""
    # For each node, the inputs that reach it without passing an anchor, and those that it adds up.
    feeds = [{n} for n in range(kernel.inputs)]
    terms = feeds.copy()
    positive, multiplied, limits = set[int](), set[int](), dict[int, int]()
    ends, codes = dict[int, int](), dict[int, Node]()
    # For an input whose exponentials may be multiplied together, how many of them are.
    compounded, exponents = dict[int, int](), set[int]()
    for node in kernel.nodes[kernel.inputs :]:
        reaching = set[int]().union(*(feeds[arg] for arg in node.args))
        feeds.append(set() if node.kind in ANCHORS else reaching)
        terms.append(set[int]().union(*(terms[arg] for arg in node.args if node.op in _KEEP_SIGNS)))
        if node.op in _NEED_POSITIVE or node.op == "div":
            for arg in node.args[1:] if node.op == "div" else node.args:
                positive |= feeds[arg] | terms[arg]
        if node.kind in (Kind.CONTRACTION, Kind.ATTENTION):
            multiplied |= reaching
        if node.op == "exp":
            exponents |= reaching
        if node.op == "recurrence" or (node.op == "running" and node.attr["reduction"] == "prod"):
            compounded |= dict.fromkeys(feeds[node.args[0]] & exponents, node.type.shape[node.attr["axis"]])
        if node.op == "sweep":
            compounded |= dict.fromkeys(reaching, node.attr["chunk"])
        if node.op == "unpack":
            codes[node.args[0]] = node
        if node.op in GROUPED:
            ends = dict.fromkeys(feeds[node.args[2]], kernel.nodes[node.args[0]].type.shape[0])
        if node.op in ("take", "gather", "scatter_add"):
            rows = kernel.nodes[node.args[0]].type.shape[node.attr["axis"]]
            limits |= {n: min(rows, limits.get(n, rows)) for n in feeds[node.args[1]]}
    scale = 0.5 if kernel.kind is Kind.ATTENTION else products_per_element(kernel) ** -0.25
    random, arrays = np.random.default_rng(int(kernel.key, 16)), []
    for n, type in enumerate(kernel.operands[: kernel.inputs]):
        count = min(type.size, _DRAWN)
        drawn: np.ndarray
        if n == 0 and any(kernel.skips):
            # Other inputs could not be what skipping takes them for, so nothing lies beyond these sizes.
            drawn = np.full(count, MAX_INDEX)
        elif n in codes:
            drawn = _random_codes(codes[n], random, scale if n in multiplied else 1)
        elif n in ends:
            drawn = random.multinomial(ends[n], np.full(count, 1 / count)).cumsum()
        elif not is_float(type.dtype):
            drawn = random.integers(limits.get(n, 4) if type.dtype == "int32" else 2, size=count)
        elif n in positive or type.size == 1:
            drawn = random.uniform(0.25, 0.75, count)
        else:
            spread = scale if n in multiplied else compounded.get(n, 1) ** -0.5
            drawn = random.standard_normal(count, "float32") * spread
        drawn = rounded(drawn, type.dtype) if is_half(type.dtype) else to_memory(drawn, type.dtype)
        arrays.append(np.resize(drawn, type.shape))
    return arrays


def _random_codes(unpack: Node, random: np.random.Generator, scale: float) -> np.ndarray:
    """Any other words would have scales and levels next to zero, under which every candidate looks right."""
    blocks = Blocks.of(unpack.type.shape, unpack.attr["storage"])
    words = np.resize(random.integers(2**32, size=min(blocks.words, _DRAWN), dtype="uint32"), blocks.words)
    scales = words[blocks.first_scale : blocks.first_level].view("<f4")
    scales[:] = (
        np.resize(random.uniform(1, 2, 1009), scales.size) * scale / (INT8_ZERO if blocks.bits == 8 else 1)
    )
    words[blocks.first_level :] = NF4_LEVELS.view("<u4")[: blocks.words - blocks.first_level]
    return words.view("int32")


def reference(kernel: Kernel) -> list[bytes]:
    """The outputs, worked out in float64."""
    from ...ir.reference import run_kernel

    results = zip(run_kernel(kernel, inputs(kernel)), kernel.operands[kernel.inputs :], strict=True)
    with np.errstate(over="ignore"):
        return [to_memory(array, type.dtype).tobytes() for array, type in results]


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
