"""Counting the device memory that an Engine holds."""

from ...ir.state.precision import half_copy
from ..build.report import MemorySummary
from .engine import Engine


def memory_of(engine: Engine) -> MemorySummary:
    engine.bind_main()
    state = engine.state
    sized = [item for each in (engine.training, engine.evaluation) for item in each.memories.items()]
    inputs = sum(memory.nbytes for (slot, _), memory in sized if slot.startswith("input:"))
    copies = sum(state.memory[half_copy(name)].nbytes for name in state.schema.precision.copied)
    return MemorySummary(
        parameters=sum(parameter.type.nbytes for parameter in state.parameters.values()) + copies,
        optimizer=sum(slot.type.nbytes for slot in state.schema.update_slots.values()),
        gradients=sum(memory.nbytes for memory in engine.gradients.values()),
        inputs=inputs,
        outputs=sum(memory.nbytes for _, memory in sized) - inputs,
        scratch=sum(sum(bound.plan.arenas) for bound in engine.bound.values()),
    )
