"""Running a plan on PyTorch's tensors, which may be other ones in each run."""

import dataclasses
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ....backends.runtime import Device, MovingRun, bind
from ....ir.plan import Buffer, ExecutionPlan
from ....ir.types import round_up
from ..tensors import borrow, ordered

# One graph may serve many layers, each with weights of its own.
_MOST_RECORDINGS = 256


class Home(NamedTuple):
    """Where a slot lies: in which of a run's tensors, and at what byte."""

    tensor: int
    offset: int = 0


def packed(sizes: Iterable[int], device: Device) -> tuple[list[int], int]:
    """The offsets of so many bytes each in one block, and the block's size."""
    ends = [0]
    for nbytes in sizes:
        ends.append(ends[-1] + round_up(nbytes, device.spec.alignment))
    return ends[:-1], ends[-1]


class _Scratch:
    """A device runs one plan at a time, so all share this. It goes with the last of them."""

    def __init__(self, place: torch.device) -> None:
        self.tensor = torch.empty(0, dtype=torch.int32, device=place)

    def reserve(self, device: Device, nbytes: int) -> None:
        if nbytes > self.tensor.nbytes:
            self.tensor = self.tensor.new_empty(nbytes // 4)
            borrow(device, self.tensor, lasting=True)


_scratches: weakref.WeakValueDictionary[Device, _Scratch] = weakref.WeakValueDictionary()


def _in_tensors(plan: ExecutionPlan, homes: Mapping[str, Home], device: Device) -> tuple[ExecutionPlan, int]:
    """With a slot for each tensor, by its number, and -1 for the scratch memory, whose size it also gives."""
    own = plan.constant_arenas
    starts, scratch_bytes = packed((0 if n in own else size for n, size in enumerate(plan.arenas)), device)

    def rehoused(buffer: Buffer) -> Buffer:
        if buffer.slot is None and buffer.arena in own:
            return dataclasses.replace(buffer, arena=own.index(buffer.arena))
        home = Home(-1, starts[buffer.arena] + buffer.offset) if buffer.slot is None else homes[buffer.slot]
        return Buffer(buffer.type, str(home.tensor), 0, home.offset)

    buffers, arenas = tuple(map(rehoused, plan.buffers)), tuple(plan.arenas[n] for n in own)
    return dataclasses.replace(plan, buffers=buffers, arenas=arenas), scratch_bytes


class Launcher:
    """`weights` are the numbers of the tensors that seldom move. Each set of them has a recording."""

    def __init__(
        self,
        device: Device,
        place: torch.device,
        plan: ExecutionPlan,
        homes: Mapping[str, Home],
        weights: Collection[int],
    ) -> None:
        plan, scratch_bytes = _in_tensors(plan, homes, device)
        ends: dict[str, int] = {}
        for buffer in plan.buffers:
            if buffer.slot is not None:
                ends[buffer.slot] = max(ends.get(buffer.slot, 0), buffer.offset + buffer.type.nbytes)
        self._used = sorted(map(int, ends), key=lambda number: number not in weights)
        self._weights = sum(number in weights for number in self._used)
        # Nothing is ever at this address: each run says where.
        self._ports = [device.borrow(device.spec.alignment, ends[str(n)], None) for n in self._used]
        self._calls = bind(device, plan, dict(zip(map(str, self._used), self._ports, strict=True)))
        self._device, self._runs = device, dict[tuple[int, ...], MovingRun]()
        self._scratch = _scratches.setdefault(device, _Scratch(place))
        self._scratch.reserve(device, scratch_bytes)

    def __call__(self, tensors: Sequence[Any]) -> None:
        tensors = [*tensors, self._scratch.tensor]
        addresses = [tensors[number].data_ptr() for number in self._used]
        key = tuple(addresses[: self._weights])
        run = self._runs.get(key) or self._record(key)
        with ordered(self._device):
            run(addresses)

    def _record(self, key: tuple[int, ...]) -> MovingRun:
        if len(self._runs) >= _MOST_RECORDINGS:
            self._runs.clear()
        run = self._runs[key] = self._device.record_moving(self._calls, self._ports)
        return run
