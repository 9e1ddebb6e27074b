"""One of a module's plans on its memory, and the way that NumPy arrays get in and out of it."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ...backends.cpu.runtime.device import CpuDevice, Recording
from ...backends.runtime import Device, Memory, bind
from ...ir.dtypes import DTYPES
from ...ir.support.errors import InputError
from ...ir.types import Shape, TensorType
from ...train.engine.arrays import read_word, word
from .contents import FAULT, INPUT, OUTPUT, SIZES, Arrays, Contents, slot, slots_used
from .routes import Run

# A smaller input is copied in less time than Python takes to find its address.
_LEAST_IN_PLACE_BYTES = 8192

_from_buffer: Callable[[Any], Any] = ctypes.c_char.from_buffer


class BoundPlan:
    """`inputs` and `outputs` are its own memory for them."""

    def __init__(
        self, device: Device, contents: Contents, number: int, lasting: Mapping[str, Memory]
    ) -> None:
        variant = contents.variants[number]
        memory = {**lasting, **{name: device.allocate(n) for name, n in contents.port_slots(variant).items()}}
        self.inputs = [memory[slot(INPUT, n)] for n in range(len(variant.inputs))]
        self.outputs = [memory[slot(OUTPUT, n)] for n in range(len(variant.outputs))]
        self.calls, self.may_fault = bind(device, variant.plan, memory), FAULT in slots_used(variant.plan)
        self._device, self._variant, self._contents = device, variant, contents
        self._launch = device.record(self.calls)
        self._sizes, self._held_sizes = memory.get(SIZES), tuple[int, ...]()

    def set_sizes(self, run: Run) -> None:
        """For the launches that follow."""
        if self._sizes and run.sizes != self._held_sizes:
            self._held_sizes = ()
            self._device.write(self._sizes, np.array(run.sizes, "<i4"))
            self._held_sizes = run.sizes

    def run(self, run: Run, arrays: Arrays) -> Arrays:
        """The arrays are contiguous words."""
        self.set_sizes(run)
        for memory, array in zip(self.inputs, arrays, strict=True):
            self._device.write(memory, array)
        self._launch()
        results = []
        for memory, port, shape in zip(self.outputs, self._contents.outputs, run.outputs, strict=True):
            true_part = Memory(memory.handle, TensorType(shape, port.dtype).nbytes, memory)
            words: np.ndarray = np.ndarray(shape, DTYPES[port.dtype].storage, self._device.read(true_part))
            results.append(words.astype(port.dtype, copy=False))
        return results


class HostPlan(BoundPlan):
    """On the CPU, where a run may take only microseconds, and kernels can read the caller's arrays."""

    def __init__(
        self, device: Device, contents: Contents, number: int, lasting: Mapping[str, Memory]
    ) -> None:
        super().__init__(device, contents, number, lasting)
        recording = cast(Recording, self._launch)
        self._sources = [
            (
                np.ndarray(shape, DTYPES[port.dtype].storage, memory.handle),
                recording.mover(memory) if memory.nbytes >= _LEAST_IN_PLACE_BYTES else None,
            )
            for memory, port, shape in zip(self.inputs, contents.inputs, self._variant.inputs, strict=True)
        ]
        self._results = [
            (np.ndarray(shape, DTYPES[port.dtype].storage, memory.handle), np.dtype(port.dtype))
            for memory, port, shape in zip(self.outputs, contents.outputs, self._variant.outputs, strict=True)
        ]

    def run(self, run: Run, arrays: Arrays) -> Arrays:
        if run.sizes:
            self.set_sizes(run)
            if not run.fills:
                return self._run_within_bounds(run, arrays)
        for (own, move), array in zip(self._sources, arrays, strict=False):
            flags = array.flags
            if move is None or not flags.aligned:
                own[...] = array if array.shape == own.shape else array.reshape(own.shape)
                array = own
            if move:
                # The first way is several times quicker.
                move(ctypes.addressof(_from_buffer(array)) if flags.writeable else array.ctypes.data)
        self._launch()
        return [words.astype(dtype) for words, dtype in self._results]

    def _run_within_bounds(self, run: Run, arrays: Arrays) -> Arrays:
        """Kernels read as far as the bounds, which is past the end of the caller's arrays."""
        for (own, move), array in zip(self._sources, arrays, strict=True):
            _start_of(own, array.shape)[...] = array
            if move:
                move(own.ctypes.data)
        self._launch()
        results = zip(self._results, run.outputs, strict=True)
        return [_start_of(words, shape).astype(dtype) for (words, dtype), shape in results]


def _start_of(room: np.ndarray, shape: Shape) -> np.ndarray:
    return np.ndarray(shape, room.dtype, room)


def bound_plan(device: Device, contents: Contents, number: int, lasting: Mapping[str, Memory]) -> BoundPlan:
    return (HostPlan if isinstance(device, CpuDevice) else BoundPlan)(device, contents, number, lasting)


def check_fault(device: Device, memory: Memory, messages: Sequence[str]) -> None:
    """Waits for the device. `messages` has that of each code that the fault slot may hold, from 1."""
    if code := read_word(device, memory):
        device.write(memory, word(0))
        raise InputError(dict(enumerate(messages, 1)).get(code, "an index is out of range"))
