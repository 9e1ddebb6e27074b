"""Memory whose shape follows the named sizes: a graph's inputs and outputs."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...backends.runtime import Device, Memory
from ...frontend.analysis import fault_info, size_info
from ...frontend.graph import Graph
from ...frontend.sizes import names_in
from ...ir.dtypes import is_integer
from ...ir.state import slots
from ...ir.support.checks import check_name, listed
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from .arrays import as_array, stored
from .state import allocate

# From an input's name and type to the type of its memory. It refuses sizes that are past their bounds.
Room = Callable[[str, TensorType], TensorType]


class CheckedInput(NamedTuple):
    """An array that fits its input. `recheck` is set for ids whose range may hang on other inputs' sizes."""

    type: TensorType
    words: np.ndarray
    recheck: bool


class DeviceArray(NamedTuple):
    type: TensorType
    memory: Memory


class InputChecker:
    def __init__(self, graph: Graph, room: Room) -> None:
        self._graph, self._inputs, self._room = graph, dict(graph.inputs), room
        self.size_names = sorted(set().union(*(names_in(tensor.shape) for tensor in self._inputs.values())))
        self.fixed = {
            name: size_info.tensor_type(tensor, {})
            for name, tensor in self._inputs.items()
            if all(isinstance(size, int) for size in tensor.shape)
        }

    def sizes(self, types: dict[str, TensorType]) -> dict[str, int]:
        return size_info.match_sizes(self._graph, {name: type.shape for name, type in types.items()})

    def check(self, arrays: Any) -> dict[str, CheckedInput]:
        """All the arrays are checked before any is used."""
        if not hasattr(arrays, "items"):
            raise InputError(f"inputs are given as {{name: array}}, but got {arrays.__class__.__name__}")
        given = {}
        for name, value in arrays.items():
            check_name(name, self._inputs, "input")
            given[name] = as_array(value, f"input {name!r}")
        varying = {name: array.shape for name, array in given.items() if name not in self.fixed}
        sizes = size_info.match_sizes(self._graph, varying) if varying else {}
        checked = {}
        for name, array in given.items():
            type = self.fixed.get(name) or size_info.tensor_type(self._inputs[name], sizes)
            self._room(name, type)
            words = stored(array, type, f"input {name!r}").reshape(type.shape)
            may_be_ids = is_integer(type.dtype)
            if may_be_ids:
                fault_info.check_ids(self._graph, name, words, sizes)
            checked[name] = CheckedInput(type, words, may_be_ids and not self._sizes_own(name))
        return checked

    def _sizes_own(self, name: str) -> bool:
        """Whether the input's own shape gives every named size."""
        return not self.size_names or len(names_in(self._inputs[name].shape)) == len(self.size_names)

    def recheck(
        self,
        sizes: Iterable[tuple[str, int]],
        held: Mapping[str, np.ndarray],
        given: Mapping[str, CheckedInput],
    ) -> None:
        """Checks ids again, now that all the named sizes are known. `given` replaces `held`."""
        ids = {name: words for name, words in held.items() if name not in given}
        ids |= {name: each.words for name, each in given.items() if each.recheck}
        for name, words in ids.items():
            fault_info.check_ids(self._graph, name, words, dict(sizes))


class SizedMemory:
    """One allocation for each slot and type, for as long as a plan is bound to it or it holds an input."""

    def __init__(self, device: Device, room: Room) -> None:
        self._device, self._room = device, room
        self.memories: weakref.WeakValueDictionary[tuple[str, TensorType], Memory] = (
            weakref.WeakValueDictionary()
        )
        self.inputs: dict[str, DeviceArray] = {}
        # Host copies of the inputs that must be checked again whenever the named sizes change.
        self.ids: dict[str, np.ndarray] = {}

    def memory(self, slot: str, type: TensorType) -> Memory:
        memory = self.memories.get((slot, type))
        if memory is None:
            memory = self.memories[slot, type] = allocate(self._device, type, slot)
        return memory

    def for_input(self, name: str, type: TensorType) -> Memory:
        return self.memory(slots.input(name), self._room(name, type))

    def hold(self, name: str, type: TensorType) -> Memory:
        """Makes the memory of this type the input's current one."""
        self.ids.pop(name, None)
        held = self.inputs.get(name)
        if held is None or held.type != type:
            held = self.inputs[name] = DeviceArray(type, self.for_input(name, type))
        return held.memory

    def write(self, checked: Mapping[str, CheckedInput]) -> None:
        for name, (type, words, recheck) in checked.items():
            self._device.write(self.hold(name, type), words.reshape(-1))
            if recheck:
                self.ids[name] = words.copy()


def check_present(needed: list[str], present: Any, remedy: str) -> None:
    missing = [name for name in needed if name not in present]
    if missing:
        raise InputError(f"no value for the input {listed(missing)}: {remedy}")
