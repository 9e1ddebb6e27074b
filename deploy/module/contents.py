"""What a module holds, as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...frontend.importers.torch_names import TorchNames
from ...ir.plan import ExecutionPlan
from ...ir.state.storage import stored_type
from ...ir.types import Shape, TensorType
from ...train.checkpoint.tensor_file import Outline, Tensors
from .formulas import Formula
from .generation import Generation, text_slot

# A module's plans use only these slots. The names are part of the file format, unlike a Session's.
SEED, DRAWS, FAULT, SIZES = "seed", "draws", "fault", "sizes"
INPUT, OUTPUT, WEIGHT, FOLDED = "input", "output", "weight", "folded"
NO_PLAN = ExecutionPlan((), (), {}, (), (), ())


def slot(kind: str, number: int) -> str:
    return f"{kind}:{number}"


class Target(NamedTuple):
    """What the code takes for granted. `system` is the operating system, for the CPU alone."""

    backend: str
    arch: str
    system: str
    shared_bytes: int
    max_grid: int
    max_iterations: int

    def __str__(self) -> str:
        return f"{self.backend}:{self.arch}"


class Port(NamedTuple):
    """An input or output. A size that varies is text, and `batch_axis` is where its rows lie, if anywhere."""

    name: str | None
    dtype: str
    shape: tuple[int | str, ...]
    batch_axis: int | None


class IdRange(NamedTuple):
    """Input number `input` holds ids, which must lie in [low, high) or equal `ignore`."""

    input: int
    what: str
    low: int
    high: int
    ignore: int | None


class Condition(NamedTuple):
    """It holds where `margin` is not negative. `need` names the operator, and says what that needs."""

    margin: Formula
    need: str


class RunTimeSizes(NamedTuple):
    """The `names` whose true values a plan reads from the slot SIZES, and what follows from those values.

    Its inputs and outputs hold their true elements first. `id_limits` has `low` and `high` for its `ids`.
    """

    names: tuple[str, ...] = ()
    outputs: tuple[tuple[Formula, ...], ...] = ()
    id_limits: tuple[tuple[Formula, Formula], ...] = ()
    conditions: tuple[Condition, ...] = ()


class Variant(NamedTuple):
    """The model at one value of each named size. For a run-time size, that value is its bound."""

    sizes: dict[str, int]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    ids: tuple[IdRange, ...]
    plan: ExecutionPlan
    run_time: RunTimeSizes = RunTimeSizes()


class Weight(NamedTuple):
    """Float32, unless it has a `storage`. Runs write to one that is `state`, such as a key/value cache."""

    name: str
    shape: Shape
    state: bool
    storage: str | None = None

    @property
    def nbytes(self) -> int:
        return stored_type(self.shape, self.storage).nbytes


@dataclass(frozen=True)
class Contents:
    """All but the values of the weights.

    batch           the named size whose rows are independent, so that they can be padded and chunked
    interactions    for each other named size, what keeps it from that, or from having a bound
    folding         computes the folded slots from the weights; `folded` has the bytes of each
    faults          the message of each fault code, from 1
    unused_inputs   names of the graph's that the outputs do not need, and that a caller may still give
    torch_names     for files that PyTorch saved; older modules have no record of them
    generation      of a Generator, whose one variant is its encoder, or does nothing, and has no outputs
    """

    target: Target
    precision: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: tuple[Weight, ...]
    variants: tuple[Variant, ...]
    batch: str | None
    interactions: dict[str, str]
    folding: ExecutionPlan
    folded: tuple[int, ...]
    seed: int
    draws: int
    faults: tuple[str, ...]
    unused_inputs: tuple[str, ...]
    unused_weights: tuple[str, ...]
    torch_names: TorchNames | None = None
    generation: Generation | None = None

    @property
    def plans(self) -> list[ExecutionPlan]:
        stages = self.generation.plans.values() if self.generation else ()
        return [self.folding, *(each.plan for each in self.variants), *(each.plan for each in stages)]

    def slots_of_runs(self) -> set[str]:
        """All but those that only folding uses."""
        return set(self._text_slots()).union(*map(slots_used, self.plans[1:]))

    def _text_slots(self) -> dict[str, int]:
        return (
            {text_slot(name): n for name, n in self.generation.layout.state.items()}
            if self.generation
            else {}
        )

    @property
    def bounded(self) -> set[str]:
        """The names that are a run-time size of some plan."""
        return {name for variant in self.variants for name in variant.run_time.names}

    def rows_of(self, variant: Variant) -> int:
        return variant.sizes[self.batch] if self.batch else 1

    def lasting_slots(self) -> dict[str, int]:
        """The bytes of each slot that all the plans share."""
        return {
            **dict.fromkeys((SEED, DRAWS, FAULT), 4),
            **{slot(WEIGHT, n): weight.nbytes for n, weight in enumerate(self.weights)},
            **{slot(FOLDED, n): nbytes for n, nbytes in enumerate(self.folded)},
            **self._text_slots(),
        }

    def port_slots(self, variant: Variant) -> dict[str, int]:
        """The bytes of a variant's inputs and outputs, and then of its run-time sizes."""
        sides = (INPUT, self.inputs, variant.inputs), (OUTPUT, self.outputs, variant.outputs)
        return {
            slot(kind, n): TensorType(shape, port.dtype).nbytes
            for kind, ports, shapes in sides
            for n, (port, shape) in enumerate(zip(ports, shapes, strict=True))
        } | ({SIZES: 4 * len(variant.run_time.names)} if variant.run_time.names else {})


Arrays = list[np.ndarray]
# By name, in the order of the weights: arrays, or Packed. Each may be read only when it is asked for.
Values = Mapping[str, Any]


def values_of(weights: Iterable[Weight], read: Callable[[str], Any]) -> Values:
    return Tensors(
        {weight.name: Outline(weight.shape, weight.storage or "float32") for weight in weights}, read
    )


def slots_used(plan: ExecutionPlan) -> set[str]:
    return {buffer.slot for buffer in plan.buffers if buffer.slot is not None}


def with_slots(plan: ExecutionPlan, renamed: Mapping[str, str]) -> ExecutionPlan:
    buffers = (replace(b, slot=renamed.get(b.slot or "", b.slot)) for b in plan.buffers)
    return replace(plan, buffers=tuple(buffers))
