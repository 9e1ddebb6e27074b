"""The memory on which the measurer runs whole steps, and the checks that two steps compute the same."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...backends.runtime import Device, Memory
from ...ir import slots, update_rule
from ...ir.plan import ExecutionPlan
from ...ir.precision import half_copy
from ...ir.rounding import from_memory, to_memory
from ...ir.types import FLOATS, TensorType
from .bench import Wrong, mismatches

if TYPE_CHECKING:
    from ..engine import Engine

# The results of whole steps differ by the rounding of every kernel in turn.
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 5e-2
# Deep networks magnify rounding, so a gradient may also move this many times as far as under nudged weights.
_NUDGES = 3
# A gradient that is zero but for rounding counts as this share of the median one.
_LEAST_SHARE = 0.01
# A rate at which plain SGD's change to a weight shows all the digits of its gradient.
_SHOWING_GRADIENTS = update_rule.settings(1024, epsilon=1)
_SAMPLED = 2**16
_NUDGE_PERIOD = 1009

Arrays = dict[str, np.ndarray]
Run = Callable[[], None]


def describe_memory(engine: "Engine", inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """slots    the first contents of each slot that does not start as zeros
    settled  those that a step writes but, at a rate of zero, does not change
    weights  the trained parameters, and copies their halves
    watched  those whose change shows a gradient, and the state that the graph itself writes
    """
    state, layout = engine.state, engine.state.layout
    values = {slots.input(name): to_memory(a, engine.graph.inputs[name].dtype) for name, a in inputs.items()}
    for slot in state.memory.keys() - set(state.moment_slots()):
        values[slot] = engine.device.read(state.memory[slot])[: layout.types[slot].nbytes]
    for name in layout.precision.copied:
        values[half_copy(name)] = to_memory(state.read(slots.parameter(name)), layout.precision.dtype)
    roles = layout.update.roles if layout.update else ()
    role = "accumulated" if "accumulated" in roles else next(iter(roles), None)
    showing = functools.partial(update_rule.state, role) if role else slots.parameter
    return {
        "slots": [(slot, array.tobytes()) for slot, array in values.items()],
        "settled": [
            f(name) for name in layout.trained for f in (slots.parameter, update_rule.average, half_copy)
        ],
        "weights": list(map(slots.parameter, layout.trained)),
        "copies": [half_copy(name) for name in layout.precision.copied if name in layout.trained],
        "watched": [showing(n) if n in layout.trained else slots.parameter(n) for n in layout.parameters],
        "outputs": list(map(slots.output, engine.all_outputs)),
        "tolerance": _TOLERANCE if layout.precision.name == "fp32" else _NARROW_TOLERANCE,
    }


class StepMemory:
    """`described` comes from `describe_memory`. Each check raises Wrong."""

    def __init__(self, device: Device, described: Mapping[str, Any]) -> None:
        self._device, self._described = device, described
        self._first = {slot: np.frombuffer(data, "uint8") for slot, data in described["slots"]}
        self._slots = {slot: device.allocate(data.size) for slot, data in self._first.items()}
        self._outputs: Arrays = {}
        self._changes: Arrays = {}
        self._allowed: dict[str, float] = {}
        self._write(self._first)

    def slot(self, name: str, type: TensorType) -> Memory:
        if name not in self._slots:
            self._slots[name] = self._device.allocate(type.nbytes)
        return self._slots[name]

    def _write(self, contents: Arrays) -> None:
        for slot, data in contents.items():
            self._device.write(self._slots[slot], data)

    def _read(self, slot: str, type: TensorType) -> np.ndarray:
        return from_memory(self._device.read(self._slots[slot]), type.size, type.dtype)

    def check_outputs(self, plan: ExecutionPlan, run: Run) -> None:
        """From the same state, against the first step that was seen. The weights never move."""
        written, tolerance = _written(plan), self._described["tolerance"]
        moving = written.keys() - set(self._described["settled"])
        self._write({slot: data for slot, data in self._first.items() if slot in moving})
        run()
        for slot, type in written.items():
            if slot in self._described["outputs"] and type.dtype in FLOATS:
                got = self._read(slot, type)
                if mismatches(got, self._outputs.setdefault(slot, got), tolerance) > got.size // 1000:
                    raise Wrong(f"wrong in the step's {slot}")
        self._device.wait()

    def check_changes(self, plan: ExecutionPlan, trusted: Run, run: Run) -> None:
        """`run` must change each watched slot as `trusted` does, which runs `plan`."""
        written = _written(plan)
        watched = [s for s in self._described["watched"] if s in written and written[s].dtype in FLOATS]
        if not watched:
            return
        if not self._changes:
            self._changes = self._change(trusted, written, watched, {})
            nudged = self._change(trusted, written, watched, self._nudged())
            self._allowed = _allowed(self._changes, nudged, self._described["tolerance"])
        changes = self._change(run, written, watched, {})
        self._write(self._start(written))
        for slot, allowed in self._allowed.items():
            if not _distance(changes[slot], self._changes[slot]) <= allowed:
                raise Wrong(f"wrong in the step's change to {slot}")

    def _start(self, written: Mapping[str, TensorType]) -> Arrays:
        return {slot: np.zeros(type.nbytes, "uint8") for slot, type in written.items()} | self._first

    def _change(
        self, run: Run, written: Mapping[str, TensorType], watched: Iterable[str], replaced: Arrays
    ) -> Arrays:
        """A sample of what one step adds to each watched slot."""
        start = self._start(written) | replaced
        if update_rule.SETTINGS in start:
            start[update_rule.SETTINGS] = _SHOWING_GRADIENTS
        self._write(start)
        run()
        changes = {}
        for slot in watched:
            type = written[slot]
            before, stride = from_memory(start[slot], type.size, type.dtype), type.size // _SAMPLED | 1
            with np.errstate(invalid="ignore"):
                changes[slot] = self._read(slot, type)[::stride].astype("float64") - before[::stride]
        return changes

    def _nudged(self) -> Arrays:
        """The weights with their nine last bits changed, and one in sixteen of their halves with the last."""
        drawn = np.random.default_rng(0).integers(512, size=_NUDGE_PERIOD)
        nudged = {}
        for kind, bits in (("weights", drawn.astype("<u4")), ("copies", (drawn < 32).astype("<u2"))):
            for slot in self._described[kind]:
                words = self._first[slot].view(bits.dtype)
                nudged[slot] = (words ^ np.resize(bits, words.size)).view("uint8")
        return nudged


def _written(plan: ExecutionPlan) -> dict[str, TensorType]:
    buffers = (plan.buffers[n] for dispatch in plan.dispatches for n in dispatch.writes)
    return {buffer.slot: buffer.type for buffer in buffers if buffer.slot is not None}


def _distance(a: np.ndarray, b: np.ndarray | float = 0.0) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.sqrt(np.mean((a - b) ** 2)))


def _allowed(changes: Arrays, nudged: Arrays, tolerance: float) -> dict[str, float]:
    """How far another step's change may lie, for each slot whose own is finite."""
    moved = {slot: _distance(nudged[slot], change) for slot, change in changes.items()}
    sizes = {slot: _distance(change) for slot, change in changes.items() if np.isfinite(moved[slot])}
    least = _LEAST_SHARE * float(np.median([*sizes.values()] or [0]))
    return {slot: tolerance * max(size, least) + _NUDGES * moved[slot] for slot, size in sizes.items()}
