"""What a device's runtime offers, and how a plan is bound to its memory. No compiler is imported here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..ir.device import DeviceSpec
from ..ir.plan import NO_KERNEL, Access, Dispatch, ExecutionPlan, KernelCode
from ..ir.support.errors import DeviceError


class DeviceInfo(NamedTuple):
    """A usable device has a `spec`. An unusable one has a `problem`: why, and how to get it.

    `absent` says that the problem comes with no sign of such hardware, so that nothing is passed over.
    """

    name: str
    spec: DeviceSpec | None = None
    problem: str = ""
    software: bool = False
    absent: bool = False


class Ceilings(NamedTuple):
    """The most that a device gets through. `source` says how that is known.

    `tensor_flops_per_us` is for dense products of halves on tensor cores, or 0 where kernels use none.
    """

    bytes_per_us: float
    flops_per_us: float
    source: str
    tensor_flops_per_us: float = 0.0

    def flops_for(self, narrow: str) -> float:
        """For a Dispatch with this `narrow`. Tensor cores take tf32 at half the rate of halves."""
        if narrow and self.tensor_flops_per_us:
            return self.tensor_flops_per_us / (2 if narrow == "tf32" else 1)
        return self.flops_per_us


@dataclass(eq=False)
class Memory:
    """One allocation. It is freed when the last reference to it goes and the device has finished with it.

    One that is borrowed from another library keeps its `owner` alive.
    """

    handle: Any
    nbytes: int
    owner: Any = None


class Region(NamedTuple):
    memory: Memory
    offset: int
    nbytes: int
    written: bool


class Call(NamedTuple):
    """A dispatch bound to memory. `regions` has one entry for each parameter of the code."""

    function: Any
    code: KernelCode
    regions: tuple[Region, ...]
    dispatch: Dispatch | None = None

    @property
    def accesses(self) -> list[Access]:
        return [Access(r.memory, r.offset, r.offset + r.nbytes, r.written) for r in self.regions]


# Given a device, a collective operator, and the tensors that it sends and receives, a function that does it.
Exchanger = Callable[["Device", str, Sequence[Region], Sequence[Region]], Callable[[], None]]

# The code of a call whose `function` the host runs, between the device's kernels.
HOST_STEP = KernelCode("host step", NO_KERNEL, 0, 0, ())


@dataclass(frozen=True)
class QueuedStep:
    """The function of a host step that only queues work for the device. A device can record no other.

    queue  takes the stream to queue it on, or None for the device's own
    turns  decides with the other ranks when it is recorded; see train/distributed/turns.py
    """

    queue: Callable[[Any], None]
    turns: Any

    def __call__(self) -> None:
        self.queue(None)


# Called once, it waits for a timed run. Row n is call n's start and end, in int64 nanoseconds.
Stamps = Callable[[], np.ndarray]

# Queues a recording. It keeps the list of addresses, which the caller must not change.
MovingRun = Callable[[list[int]], None]


class Device(ABC):
    """A queue: writes, copies, replays and reads take effect in the order they were asked for.

    Only `wait`, `read` and the function that `read_later` returns wait for the device.
    Every failure is a DeviceError.
    """

    spec: DeviceSpec

    # How many dispatches are worth handing over at once; 1 where submitting costs nothing.
    burst: int = 1

    # Whether its stamps are on the clock of `time.perf_counter_ns`.
    host_clock: bool = False

    # What an address must be a multiple of for kernels to work there, or 0 if it cannot borrow memory.
    borrowed_alignment: int = 0

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Zeroed memory."""

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more can be allocated; a cautious guess where the device does not say."""

    @abstractmethod
    def write(self, memory: Memory, data: np.ndarray, offset: int = 0) -> None:
        """Takes the bytes of a contiguous array, which the caller may change as soon as this returns."""

    @abstractmethod
    def copy(self, target: Memory, source: Memory) -> None:
        """All of `source` to the start of `target`."""

    @abstractmethod
    def read_later(self, memory: Memory) -> Callable[[], np.ndarray]:
        """Queues a snapshot. The result, called once, waits for that alone and gives its bytes as uint8."""

    @abstractmethod
    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Any]:
        """A function for each kernel, to put in a Call. Equal `arguments` foretell operands that alias."""

    @abstractmethod
    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that queues all the calls, with the effect of running them in order."""

    @abstractmethod
    def record_timed(self, calls: Sequence[Call]) -> Callable[[], Stamps]:
        """As `record`, for one call or more, but each run also stamps them on the device's own clock.

        Where the spec has branches, the calls overlap as they do untimed. Elsewhere they run one by one.
        Several runs may be queued before any is read.
        """

    @abstractmethod
    def wait(self) -> None:
        """Returns when the queue is empty."""

    def borrow(self, address: int, nbytes: int, owner: object) -> Memory:
        """Another library's memory on this device, in whole words, at a multiple of `borrowed_alignment`."""
        raise DeviceError(f"{self.spec.name} cannot work in another library's memory")

    def record_moving(self, calls: Sequence[Call], ports: Sequence[Memory]) -> MovingRun:
        """As `record`, but each run is given an address for each port, of memory that could be borrowed.

        The ports themselves are never touched. What is written must overlap no other port.
        """
        raise DeviceError(f"{self.spec.name} cannot work in another library's memory")

    def peaks(self) -> Ceilings | None:
        """Where the driver states them."""
        return None

    def read(self, memory: Memory) -> np.ndarray:
        return self.read_later(memory)()

    def in_place(self, memory: Memory) -> np.ndarray | None:
        """Its bytes themselves, where it is the host's memory. Wait before using them."""
        return memory.handle if isinstance(memory.handle, np.ndarray) else None


def moved(calls: Sequence[Call], homes: Mapping[Memory, Memory]) -> list[Call]:
    """The same calls, with other memory in place of some."""
    return [
        call._replace(regions=tuple(r._replace(memory=homes.get(r.memory, r.memory)) for r in call.regions))
        for call in calls
    ]


def place(
    device: Device, plan: ExecutionPlan, slots: Mapping[str, Memory], arenas: Sequence[Memory] = ()
) -> list[tuple[Region, ...]]:
    """The operands of each dispatch, in `slots` and in `arenas`, or new ones. It writes the constants."""
    arenas = arenas or [device.allocate(nbytes) for nbytes in plan.arenas]
    homes = [arenas[b.arena] if b.slot is None else slots[b.slot] for b in plan.buffers]
    for index, data in plan.constants.items():
        device.write(homes[index], np.frombuffer(data, "uint8"), plan.buffers[index].offset)
    return [
        tuple(
            Region(homes[n], plan.buffers[n].offset, plan.buffers[n].type.nbytes, n in dispatch.writes)
            for n in dispatch.operands
        )
        for dispatch in plan.dispatches
    ]


def _as_called(plan: ExecutionPlan, operands: Sequence[Sequence[Region]]) -> list[KernelCode]:
    """Each kernel, with one argument for the operands that are the same memory in one of its dispatches."""
    used = {dispatch.kernel: regions for dispatch, regions in zip(plan.dispatches, operands, strict=True)}
    kernels = list(plan.kernels)
    for number in used.keys() - {NO_KERNEL}:
        places, code = [region[:3] for region in used[number]], kernels[number]
        kernels[number] = replace(code, arguments=tuple(places.index(places[n]) for n in code.arguments))
    return kernels


def bind(
    device: Device,
    plan: ExecutionPlan,
    slots: Mapping[str, Memory],
    exchanger: Exchanger | None = None,
    arenas: Sequence[Memory] = (),
) -> list[Call]:
    """Loads a plan's code and gives it scratch memory, which lives as long as the calls do."""
    operands = place(device, plan, slots, arenas)
    functions = device.load(plan.binaries, _as_called(plan, operands))
    calls = []
    for dispatch, regions in zip(plan.dispatches, operands, strict=True):
        if not dispatch.collective:
            code = plan.kernels[dispatch.kernel]
            calls.append(
                Call(functions[dispatch.kernel], code, tuple(regions[n] for n in code.arguments), dispatch)
            )
        elif exchanger:
            sent = len(regions) // 2
            step = exchanger(device, dispatch.collective, regions[:sent], regions[sent:])
            calls.append(Call(step, HOST_STEP, regions, dispatch))
        else:
            raise DeviceError("this plan is for several ranks, and cannot run in one process")
    return calls
