"""The one worker that uses the device."""

import dataclasses
import functools
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...backends.devices import open_device
from ...backends.runtime import Call, Region, place
from ...ir.device import DeviceSpec
from ...ir.plan import KernelCode
from ...ir.support.errors import DeviceError
from ...train.build.tuning_records import device_key
from ...train.engine.replay import Replay
from .bench import Bench, by_wall_clock
from .step_memory import StepMemory

# Larger outputs take longer to check than to time, so there only a candidate that is fast is checked.
_ALWAYS_CHECKED_BYTES = 2**20
_HOPELESS = 1.5
_STEP_SAMPLE_US = 4000
_KEPT_STEPS = 4
_MOST_BENCH_BYTES = 8 * 2**30


class Code(NamedTuple):
    """One launch, compiled alone."""

    binary: bytes
    kernel: KernelCode

    def placed(self, binary: int) -> KernelCode:
        return dataclasses.replace(self.kernel, binary=binary)


class Measurer:
    """Arguments that are names stand for values in `kept`."""

    def __init__(self, spec: DeviceSpec, device: str | None, kept: dict[str, Any]) -> None:
        self._device, self._kept = open_device(device), kept
        if device_key(self._device.spec) != device_key(spec):
            raise DeviceError(f"the worker opened {self._device.spec.name}, not {spec.name}")
        self._loaded: dict[bytes, Any] = {}
        self._ahead: dict[bytes, Any] = {}
        self._benches: OrderedDict[str, Bench] = OrderedDict()
        self._steps: OrderedDict[tuple[str, ...], tuple[Replay, int]] = OrderedDict()
        self._regions: dict[str, list[tuple[Region, ...]]] = {}

    def _load(self, codes: Sequence[Code], into: dict[bytes, Any]) -> list[Any]:
        known = self._loaded | self._ahead | into
        new = list({code.binary: code for code in codes if code.binary not in known}.values())
        if new:
            binaries = [code.binary for code in new]
            functions = self._device.load(binaries, [code.placed(n) for n, code in enumerate(new)])
            known.update(zip(binaries, functions, strict=True))
        into.update({code.binary: known[code.binary] for code in codes})
        return [known[code.binary] for code in codes]

    def preload(self, codes: list[Code]) -> None:
        """A driver that compiles as it loads works on several at once."""
        self._ahead = {}
        self._load(codes, self._ahead)

    def _bench(self, name: str) -> Bench:
        if name not in self._benches:
            launch, code, wanted = self._kept[name]
            needed = sum(type.nbytes for kernel in launch for type in kernel.operands)
            held = sum(bench.nbytes for bench in self._benches.values())
            room = min((held + self._device.free_bytes()) // 4, _MOST_BENCH_BYTES)
            while self._benches and held + needed > room:
                held -= self._benches.popitem(last=False)[1].nbytes
            (function,) = self._load([code], self._loaded)
            self._benches[name] = Bench(self._device, launch, function, code.placed(0), wanted)
        self._benches.move_to_end(name)
        return self._benches[name]

    def baseline(self, name: str) -> float:
        """Microseconds, with the default settings."""
        bench = self._bench(name)
        return min(bench.default() for _ in range(3))

    def trial(self, name: str, code: Code, rounds: int, checked: float) -> tuple[float, float]:
        """A candidate's time and the default's, in turns. Up to a ratio of `checked`, it is checked."""
        bench = self._bench(name)
        call = bench.call(self._load([code], {})[0], code.placed(0))
        timer, own, default = bench.timer(call), list[float](), list[float]()
        while len(own) < rounds and (len(own) < 2 or min(own) < _HOPELESS * min(default)):
            own.append(timer())
            default.append(bench.default())
        written = sum(region.nbytes for region in call.regions if region.written)
        if written <= _ALWAYS_CHECKED_BYTES or min(own) <= checked * min(default):
            bench.verify(call)
        return min(own), min(default)

    def verify(self, name: str, code: Code) -> None:
        bench = self._bench(name)
        bench.verify(bench.call(self._load([code], self._loaded)[0], code.placed(0)))

    @functools.cached_property
    def _memory(self) -> StepMemory:
        return StepMemory(self._device, self._kept["state"])

    def _operands(self, name: str) -> list[tuple[Region, ...]]:
        """Of each dispatch. Steps of one plan share their memory, so that they differ in code alone."""
        if name not in self._regions:
            if len(self._regions) > 2:
                self._regions.clear()
                self._steps.clear()
            plan = self._kept[name]
            self._regions[name] = place(self._device, plan, self._memory.slots_for(plan))
        return self._regions[name]

    def _step(self, names: tuple[str, ...]) -> tuple[Replay, int]:
        """`names` is a plan's and then those of its launches' code. The number is the steps in one sample."""
        if names not in self._steps:
            codes, calls = [self._kept[name] for name in names[1:]], []
            functions = self._load(codes, self._loaded)
            plan, operands = self._kept[names[0]], self._operands(names[0])
            for dispatch, regions in zip(plan.dispatches, operands, strict=True):
                code = codes[dispatch.kernel].placed(0)
                arguments = tuple(regions[n] for n in code.arguments)
                calls.append(Call(functions[dispatch.kernel], code, arguments, dispatch))
            replay = Replay(self._device, calls)
            self._memory.check_outputs(plan, replay.run)
            once = by_wall_clock(self._device, replay.run, 1, 1)
            steps = math.ceil(_STEP_SAMPLE_US / once)
            if steps > 1:
                steps = math.ceil(steps / replay.most) * replay.most
                by_wall_clock(self._device, functools.partial(replay.run, steps), 1, steps)
            self._steps[names] = replay, steps
            if len(self._steps) > _KEPT_STEPS:
                self._steps.popitem(last=False)
        self._steps.move_to_end(names)
        return self._steps[names]

    def check_variant(self, steps: list[list[str]]) -> None:
        """The second step must find the gradients of the first."""
        trusted, other = (self._step(tuple(names))[0] for names in steps)
        self._memory.check_changes(self._kept[steps[0][0]], trusted.run, other.run)

    def compare(self, steps: list[list[str]], rounds: int, seconds: float) -> list[list[float]]:
        """Samples of each step in microseconds, taken in turns. After `seconds`, five rounds are enough."""
        until = time.monotonic() + seconds
        replays = [self._step(tuple(names)) for names in steps]
        # A wait has a cost of its own, which must weigh the same on each.
        count, samples = max(count for _, count in replays), [list[float]() for _ in steps]
        for number in range(rounds):
            if number >= 5 and time.monotonic() > until:
                break
            turns = list(zip(replays, samples, strict=True))
            for (replay, _), taken in turns[:: -1 if number % 2 else 1]:
                taken.append(by_wall_clock(self._device, functools.partial(replay.run, count), 1, count))
        return samples
