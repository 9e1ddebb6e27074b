"""Feeding steps from data that is already on the device.

A small plan, recorded along with the step, gathers each batch into the step's inputs. It finds its place in
the epoch from the device's own step counter, so the host has nothing to do between steps.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...backends.runtime import Call, Memory, Region, bind
from ...ir.state import slots, update_rule
from ...ir.types import MAX_INDEX, TensorType
from .arrays import to_storage, word
from .binding import BoundPlan
from .engine import Engine
from .replay import Replay, replay_of

ORDER = "feed:order"  # int32 [rows]: the rows in the order that they are visited
BASE = "feed:base"  # int32 scalar: the value of the step counter at the first batch

_UPLOAD_BYTES = 1 << 24
_AHEAD_BYTES = 1 << 24


def _data(name: str) -> str:
    return f"feed:data:{name}"


def rows_that_fit(engine: Engine, samples: Mapping[str, TensorType], share_of_free: float) -> int:
    """How many samples a Feed can hold in the given share of the device's free memory."""
    widest = max(type.in_words.size for type in samples.values())
    in_one_buffer = min(MAX_INDEX, engine.device.spec.max_buffer_bytes // 4) // widest
    row_bytes = 4 + sum(type.nbytes for type in samples.values())
    return min(in_one_buffer, int(engine.device.free_bytes() * share_of_free) // row_bytes)


class Feed:
    """`rows` samples for each input in `samples`, which gives the type of one, flattened."""

    def __init__(self, engine: Engine, samples: Mapping[str, TensorType], rows: int, batch: int) -> None:
        self.samples, self.rows, self.batch = dict(samples), rows, batch
        self._types = {
            _data(name): TensorType((rows, type.in_words.size), type.in_words.dtype)
            for name, type in samples.items()
        }
        self._types |= {ORDER: TensorType((rows,), "int32"), BASE: TensorType((), "int32")}
        self._device = engine.device
        self._memory = {slot: self._device.allocate(type.nbytes) for slot, type in self._types.items()}
        self._base = 0
        self._replays: weakref.WeakKeyDictionary[BoundPlan, Replay] = weakref.WeakKeyDictionary()

    def upload(self, arrays: Mapping[str, np.ndarray]) -> None:
        """In pieces, so that converting a large or memory-mapped array never needs a copy of the whole."""
        for name, type in self.samples.items():
            array, piece = arrays[name], max(1, _UPLOAD_BYTES // type.nbytes)
            for start in range(0, len(array), piece):
                words = to_storage(array[start : start + piece], type.dtype)
                self._device.write(self._memory[_data(name)], words, start * type.nbytes)

    def set_order(self, order: np.ndarray) -> None:
        self._device.write(self._memory[ORDER], to_storage(order, "int32"))

    def replay(self, engine: Engine, bound: BoundPlan, types: Mapping[str, TensorType]) -> Replay:
        """Gathering followed by the step, whose inputs have `types`."""
        if bound not in self._replays:
            fed = {name: types[name] for name in self.samples}
            self._replays[bound] = self._replay(engine, bound.replay.calls, fed)
        return self._replays[bound]

    def _replay(self, engine: Engine, step: list[Call], fed: Mapping[str, TensorType]) -> Replay:
        """Where short steps are submitted together, one dispatch gathers for all of them but the last."""
        inputs = {name: engine.training.for_input(name, type) for name, type in fed.items()}
        one = self._gather(engine, fed, 1, inputs) + step
        plain = replay_of(self._device, one)
        ahead = plain.most - 1
        if ahead < 2 or ahead * sum(type.nbytes for type in fed.values()) > _AHEAD_BYTES:
            return plain
        strides = {name: self._stride(type) for name, type in fed.items()}
        rings = {name: self._device.allocate(ahead * stride) for name, stride in strides.items()}
        gather = self._gather(engine, fed, ahead, rings)

        def several(steps: int) -> list[Call]:
            calls = list(gather) if steps > 1 else []
            for n in range(steps - 1):
                homes = {inputs[name]: (rings[name], n * strides[name]) for name in fed}
                calls += [_moved(call, homes) for call in step]
            return calls + one

        return Replay(self._device, one, several)

    def _stride(self, type: TensorType) -> int:
        return type.nbytes + -type.nbytes % self._device.spec.alignment

    def _gather(
        self, engine: Engine, fed: Mapping[str, TensorType], batches: int, targets: Mapping[str, Memory]
    ) -> list[Call]:
        parts = {"feed data": self._types, "feed inputs": fed, "feed batch": (self.batch, batches)}
        plan = engine.compiler.helper("feed", parts, functools.partial(self._module, fed, batches))
        named = {slots.input(name): memory for name, memory in targets.items()}
        return bind(self._device, plan, engine.state.memory | self._memory | named)

    def seek(self, steps_done: int, batch: int) -> None:
        """Makes the next step, after `steps_done` in all, take this batch of the order."""
        if self._base != steps_done - batch:
            self._base = steps_done - batch
            self._device.write(self._memory[BASE], word(self._base))

    def _module(self, fed: Mapping[str, TensorType], batches: int) -> Any:
        from ...ir.program import Builder

        b = Builder()
        slot = {name: b.slot(name, type) for name, type in self._types.items()}
        first = (b.slot(update_rule.STEP, TensorType((), "int32")) - slot[BASE]) * self.batch
        results = {}
        for name, given in fed.items():
            type = given.in_words
            positions = first + b.emit("iota", shape=(batches * given.size // self.samples[name].size,))
            rows = b.emit("take", slot[ORDER], positions, axis=0)
            taken = b.reshape(b.emit("take", slot[_data(name)], rows, axis=0), (batches, type.size))
            if batches > 1 and self._stride(type) > type.nbytes:
                padded = batches, self._stride(type) * type.size // type.nbytes
                taken = b.emit("place", taken, starts=(0, 0), steps=(1, 1), shape=padded, fill=0.0)
            results[slots.input(name)] = taken
        return b.finish(results)


def _moved(call: Call, homes: Mapping[Memory, tuple[Memory, int]]) -> Call:
    regions = (Region(*homes.get(r.memory, r[:2]), r.nbytes, r.written) for r in call.regions)
    return call._replace(regions=tuple(regions))
