"""The ExecutionPlan: a compiled entry point as plain data. Loading and running one needs no compiler."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .types import Origin, TensorType


@dataclass(frozen=True)
class Buffer:
    """A tensor's place: the start of a Session's `slot`, or else `offset` bytes into one of the arenas."""

    type: TensorType
    slot: str | None = None
    arena: int = 0
    offset: int = 0


class TensorMap(NamedTuple):
    """An operand as Hopper's copy engine (TMA) sees it: an array of halves, with its innermost axis first.

    The engine brings one `box` at a time to shared memory, in the 128-byte swizzle, with zeros for what lies
    outside `shape`.

    parameter  which parameter of the code is this map, in place of its operand's address
    offset     from the operand's start to the array's, in bytes
    strides    in bytes, of all axes but the first, which is contiguous
    """

    parameter: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class KernelCode:
    """One launch, compiled.

    name       its symbol in `binary`, an index into the plan's binaries
    blocks     thread blocks on a GPU, tasks on the CPU
    threads    per block
    arguments  for each parameter of the code, which operand of the launch it takes
    """

    name: str
    binary: int
    blocks: int
    threads: int
    arguments: tuple[int, ...]
    dynamic_shared_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()


NO_KERNEL = -1


@dataclass(frozen=True)
class Dispatch:
    """`operands` and `writes` index the plan's buffers. The rest is for people.

    `operators` has those fused into each of its kernels. `nbytes` and `flops` are the least that it must do.
    `narrow` is the format of its products' operands, "half" or "tf32", if tensor cores could take them.

    One that names a `collective` operator has no kernel. It is an exchange among ranks, and its operands are
    the tensors sent, which fill an arena of their own, followed by as many received.
    """

    kernel: int
    operands: tuple[int, ...]
    writes: tuple[int, ...]
    label: str = ""
    origins: tuple[Origin, ...] = ()
    operators: tuple[tuple[str, ...], ...] = ()
    nbytes: int = 0
    flops: int = 0
    collective: str = ""
    narrow: str = ""


def counted(operators: Sequence[str]) -> str:
    """`matmul, add x2`"""
    return ", ".join(op + f" x{n}" * (n > 1) for op, n in Counter(operators).items())


class Access(NamedTuple):
    memory: Hashable
    start: int
    end: int
    writes: bool


@dataclass(frozen=True)
class ExecutionPlan:
    """`dispatches` is in an order that is right to run one by one.

    arenas     the size in bytes of each block of scratch memory
    constants  the initial bytes of the buffers, by index, that hold constants
    binaries   cubins, SPIR-V, WGSL or object code
    tuning     for each kernel's key, the settings that tuning records gave it, or "" for none
    """

    buffers: tuple[Buffer, ...]
    arenas: tuple[int, ...]
    constants: dict[int, bytes]
    binaries: tuple[bytes, ...]
    kernels: tuple[KernelCode, ...]
    dispatches: tuple[Dispatch, ...]
    tuning: dict[str, str] = field(default_factory=dict)

    @property
    def constant_arenas(self) -> list[int]:
        """They hold nothing else. The contents of the others need not outlast a run."""
        return sorted({self.buffers[n].arena for n in self.constants})

    def dependencies(self) -> list[list[int]]:
        """For each dispatch, the earlier ones that it must wait for."""

        def access(index: int, dispatch: Dispatch) -> Access:
            buffer = self.buffers[index]
            memory = buffer.arena if buffer.slot is None else buffer.slot
            return Access(memory, buffer.offset, buffer.offset + buffer.type.nbytes, index in dispatch.writes)

        return dependencies([[access(index, d) for index in d.operands] for d in self.dispatches])


def written_slots(plan: ExecutionPlan) -> dict[str, TensorType]:
    buffers = (plan.buffers[n] for dispatch in plan.dispatches for n in dispatch.writes)
    return {buffer.slot: buffer.type for buffer in buffers if buffer.slot is not None}


def dependencies(steps: Sequence[Sequence[Access]]) -> list[list[int]]:
    """The fewest edges that keep every read and write of each byte in the order of `steps`."""
    edges: defaultdict[Hashable, set[int]] = defaultdict(set)
    for accesses in steps:
        for access in accesses:
            edges[access.memory].update((access.start, access.end))
    cuts = {memory: sorted(points) for memory, points in edges.items()}
    writer: dict[tuple[Hashable, int], int] = {}
    readers: defaultdict[tuple[Hashable, int], list[int]] = defaultdict(list)
    ancestors: list[int] = []
    result = []
    for step, accesses in enumerate(steps):
        after = set()
        for memory, start, end, writes in accesses:
            for piece in range(
                bisect.bisect_left(cuts[memory], start), bisect.bisect_left(cuts[memory], end)
            ):
                after.add(writer.get((memory, piece), step))
                if writes:
                    after.update(readers.pop((memory, piece), ()))
                    writer[memory, piece] = step
                else:
                    readers[memory, piece].append(step)
        direct, reached = [], 0
        for earlier in sorted(after - {step}, reverse=True):
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        result.append(direct[::-1])
    return result
