"""The optimizer's moments, which ranks may hold in shards, as whole tensors."""

import dataclasses

import numpy as np

from ...ir.types import TensorType
from ..engine.state import State, allocate


def read_moment(state: State, slot: str, type: TensorType) -> np.ndarray:
    """`type` is that of the whole. Where it is sharded, every rank must call this."""
    if not state.schema.is_sharded(slot):
        return state.read(slot)
    whole = state.ranks.joined("gathering the optimizer's state", state.read(slot))
    return whole[: type.size].reshape(type.shape)


def write_moment(state: State, slot: str, words: np.ndarray) -> None:
    if state.schema.is_sharded(slot):
        size = state.schema.types[slot].size
        own = words.reshape(-1)[state.ranks.rank * size :][:size]
        words = np.pad(own, (0, size - own.size))
    state.write(slot, words)


def shard(state: State) -> None:
    """Keeps only this rank's shard of each moment that allows it. Plans bound before must be let go."""
    types = state.schema.types
    state.schema = dataclasses.replace(state.schema, sharded=True)
    for slot in filter(state.schema.is_sharded, state.moment_types()):
        whole = state.device.read(state.memory.pop(slot)).view(types[slot].dtype)
        state.memory[slot] = allocate(state.device, state.schema.types[slot], "optimizer state")
        write_moment(state, slot, whole)
