"""The StateSchema: the memory that outlives a step, as plain data."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..types import TensorType
from . import slots
from .precision import Precision
from .ranks import SLOTS as RANK_SLOTS
from .storage import stored_type
from .update_rule import StateSlot, UpdateRule

_COUNTER = TensorType((), "int32")


@dataclass(frozen=True)
class StateSchema:
    """Each persistent slot is one allocation that holds one row-major tensor. Plans own only scratch.

    parameters  every parameter's type, by name, as the graph has it
    trained     the parameters that `update` changes
    update      the optimizer's rule, or None where there is no optimizer state
    precision   says which parameters have half copies or a storage, and whether there is a loss scale
    ranks       that train together
    sharded     whether each of them keeps only its shard of the optimizer's moments
    """

    parameters: Mapping[str, TensorType]
    trained: tuple[str, ...] = ()
    update: UpdateRule | None = None
    precision: Precision = field(default_factory=Precision)
    ranks: int = 1
    sharded: bool = False

    @functools.cached_property
    def update_slots(self) -> dict[str, StateSlot]:
        return self.update.slots(self.ranks if self.sharded else 1) if self.update else {}

    def is_sharded(self, slot: str) -> bool:
        return self.sharded and self.update is not None and slot in self.update.shardable

    @functools.cached_property
    def types(self) -> dict[str, TensorType]:
        """Of every persistent slot."""
        return {
            **dict.fromkeys((slots.SEED, slots.DRAWS, slots.FAULT), _COUNTER),
            **{slots.parameter(name): type for name, type in self.parameters.items()},
            **{
                slots.parameter(name): stored_type(self.parameters[name].shape, storage)
                for name, storage in self.precision.stored
            },
            **{slot: state.type for slot, state in self.update_slots.items()},
            **self.precision.slots(self.parameters),
            **(RANK_SLOTS if self.ranks > 1 else {}),
        }

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.types.items())).encode()).hexdigest()
