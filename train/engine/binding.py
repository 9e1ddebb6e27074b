"""Giving each slot of a plan its memory in a Session."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...backends.runtime import Memory, bind
from ...frontend.analysis import size_info
from ...frontend.sizes import resolve
from ...ir.plan import ExecutionPlan
from ...ir.state import slots
from ...ir.types import TensorType
from ..build.compiler import APPLY, BACKWARD, RUN, Entry
from ..metrics.meter import Accumulators
from .named_memory import DeviceArray, SizedMemory
from .parameters import Parameter
from .replay import Replay, replay_of
from .state import allocate
from .true_sizes import TrueSizes

if TYPE_CHECKING:
    from .engine import Engine


@dataclass(eq=False)
class BoundPlan:
    """An entry point on its memory. `parameters` are those that it reads or writes.

    Those that differ only in sizes within the same bounds share the plan, its replay and all memory.
    """

    entry: Entry
    plan: ExecutionPlan
    replay: Replay
    outputs: dict[int, DeviceArray]
    parameters: list[str]
    may_fault: bool
    inputs: dict[str, DeviceArray]
    accumulators: Accumulators
    written: list[tuple[Parameter, str | None]]
    true_sizes: TrueSizes | None
    arenas: list[Memory]
    checked: bool = False


def bound_plan(
    engine: "Engine", entry: Entry, plan: ExecutionPlan, sized: SizedMemory, unbind: Callable[[Memory], None]
) -> BoundPlan:
    """`unbind` lets go of the plans on an arena that has to grow."""
    sizes, used = dict(entry.sizes), {buffer.slot for buffer in plan.buffers}
    true_sizes = TrueSizes(engine.device, entry) if entry.bounds else None
    memory = engine.state.memory | (true_sizes.memory if true_sizes else {})
    if entry.kind == RUN:
        memory[slots.DRAWS] = engine.state.evaluation_draws
    inputs = {}
    for name in engine.needed(entry.kind, entry.outputs, entry.meter):
        type = size_info.tensor_type(engine.graph.inputs[name], sizes)
        inputs[name] = DeviceArray(type, sized.for_input(name, type))
        memory[slots.input(name)] = inputs[name].memory
    statistics = {
        buffer.slot: DeviceArray(buffer.type, allocate(engine.device, buffer.type, "a metric's statistics"))
        for buffer in plan.buffers
        if buffer.slot and buffer.slot.startswith(slots.STATISTICS)
    }
    memory |= {slot: held.memory for slot, held in statistics.items()}
    if entry.kind == APPLY:
        memory |= {slots.gradient(name): each for name, each in engine.applied.items()}
    outputs = {}
    for index in entry.outputs:
        room = size_info.tensor_type(engine.output_tensors[index], entry.built)
        outputs[index] = _output(engine, index, sizes, sized.memory(slots.output(index), room))
        memory[slots.output(index)] = outputs[index].memory
    if entry.kind == BACKWARD:
        engine.gradients = engine.gradients or engine.state.allocate_gradients()
        memory |= {slots.gradient(name): each for name, each in engine.gradients.items()}
    parameters = [name for name in engine.state.parameters if slots.parameter(name) in used]
    arenas = engine.scratch.arenas(plan, unbind)
    replay = replay_of(engine.device, bind(engine.device, plan, memory, engine.exchanger, arenas))
    written = engine.half_copies.written_by(plan)
    return BoundPlan(
        entry,
        plan,
        replay,
        outputs,
        parameters,
        slots.FAULT in used,
        inputs,
        Accumulators(statistics, entry.samples_vary),
        written,
        true_sizes,
        arenas,
    )


def resized(engine: "Engine", other: BoundPlan, entry: Entry) -> BoundPlan:
    """On the same memory, for an entry within the same bounds."""
    sizes = dict(entry.sizes)
    inputs = {
        name: DeviceArray(size_info.tensor_type(engine.graph.inputs[name], sizes), held.memory)
        for name, held in other.inputs.items()
    }
    outputs = {n: _output(engine, n, sizes, held.memory) for n, held in other.outputs.items()}
    return replace(other, entry=entry, inputs=inputs, outputs=outputs)


def _output(engine: "Engine", index: int, sizes: Mapping[str, int], memory: Memory) -> DeviceArray:
    output = engine.output_tensors[index]
    return DeviceArray(TensorType(resolve(output.shape, sizes), output.dtype), memory)
