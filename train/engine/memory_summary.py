"""Counting the device memory that an Engine holds."""

from dataclasses import dataclass, fields

from ...ir.state import slots
from ...ir.state.precision import half_copy
from .engine import Engine


@dataclass(frozen=True)
class MemorySummary:
    """Bytes on the device. `parameters` includes any that are shared with another Session."""

    parameters: int
    optimizer: int
    gradients: int
    inputs: int
    outputs: int
    scratch: int

    @property
    def total(self) -> int:
        return sum(getattr(self, each.name) for each in fields(self))

    def __str__(self) -> str:
        names = [*(each.name for each in fields(self)), "total"]
        return "\n".join(f"{name:<10} {getattr(self, name) / 2**20:10.2f} MiB" for name in names)


def memory_of(engine: Engine) -> MemorySummary:
    engine.bind_main()
    state = engine.state
    sized = [item for each in (engine.training, engine.evaluation) for item in each.memories.items()]
    inputs = sum(memory.nbytes for (slot, _), memory in sized if slot.startswith("input:"))
    copies = sum(state.memory[half_copy(name)].nbytes for name in state.schema.precision.copied)
    return MemorySummary(
        parameters=sum(state.schema.types[slots.parameter(name)].nbytes for name in state.parameters)
        + copies,
        optimizer=sum(slot.type.nbytes for slot in state.schema.update_slots.values()),
        gradients=sum(memory.nbytes for memory in engine.gradients.values()),
        inputs=inputs,
        outputs=sum(memory.nbytes for _, memory in sized) - inputs,
        scratch=sum(arena.nbytes for arena in {x for bound in engine.bound.values() for x in bound.arenas}),
    )
