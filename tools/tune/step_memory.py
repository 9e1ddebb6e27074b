"""The memory on which the measurer runs whole steps, and the checks that two steps compute the same."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...backends.runtime import Device, Memory
from ...frontend.analysis import size_info
from ...ir.dtypes import DTYPES, from_memory, is_float, to_memory
from ...ir.plan import ExecutionPlan, written_slots
from ...ir.state import slots, update_rule
from ...ir.state.precision import SCALE, SCALE_RANGE, SKIPPED, half_copy
from ...ir.types import TensorType
from ...train.engine.true_sizes import size_slots
from ...train.optim.optimizer import parts_of
from ...train.optim.traced import numbers_of, settings_from
from .bench import Wrong, mismatches

if TYPE_CHECKING:
    from ...train.build.compiler import Entry
    from ...train.engine.engine import Engine

# The results of whole steps differ by the rounding of every kernel in turn.
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 5e-2
# Deep networks magnify rounding, so a change may also differ this many times as much as with nudged weights.
_NUDGES = 3
# A change that is zero but for rounding counts as this share of the median one of its kind.
_LEAST_SHARE = 0.01
_SAMPLED = 2**16
_NUDGE_PERIOD = 1009
# With these a step updates at once, and every optimizer moves a weight smoothly with its gradient, and so far
# that the change keeps the gradient's digits. The decay takes only a sixteenth, so as not to hide it.
_REVEALING_RATE = 1024
_REVEALING_NUMBERS = {"momentum": 0.5, "weight_decay": 2**-14, "epsilon": 1, "beta1": 0.5, "beta2": 0.5}

Arrays = dict[str, np.ndarray]
Types = Mapping[str, TensorType]
Run = Callable[[], None]


def describe_memory(engine: "Engine", entry: "Entry", inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """slots    the first contents of each slot that does not start as zeros
    revealing  contents with which a step shows all that it computes
    settled  those that a step writes but, at a rate of zero, does not change
    watched  all that training changes, by kind; the trained weights are the first
    outputs  how many true elements each has
    nudged   the parameters and their half copies, with the type of each
    """
    state, schema, random = engine.state, engine.state.schema, np.random.default_rng(0)
    values = size_slots(entry)
    for name, array in inputs.items():
        declared = engine.graph.inputs[name]
        spare = size_info.tensor_type(declared, entry.built).size - array.size
        values[slots.input(name)] = to_memory(np.pad(array.reshape(-1), (0, spare)), declared.dtype)
    for slot in state.memory.keys() - state.moment_types().keys():
        values[slot] = engine.device.read(state.memory[slot])[: schema.types[slot].nbytes]
    settled = [list(map(f, schema.trained)) for f in (slots.parameter, update_rule.average, half_copy)]
    for slot in settled[0]:
        # A layer of zeros would hide the gradients of all before it.
        if not values[slot].any():
            values[slot] = 0.02 * random.standard_normal(schema.types[slot].size, "float32")
    for name in schema.precision.copied:
        values[half_copy(name)] = to_memory(values[slots.parameter(name)].view("<f4"), schema.precision.dtype)
    parameters = [
        slot for slot in map(slots.parameter, schema.parameters) if is_float(schema.types[slot].dtype)
    ]
    by_role = defaultdict(list)
    for name in schema.trained:
        for role in schema.update.roles(name) if schema.update else ():
            by_role[role].append(update_rule.state(role, name))
    return {
        "slots": {slot: np.frombuffer(array.tobytes(), "uint8") for slot, array in values.items()},
        "revealing": _revealing(engine),
        "settled": [slot for kind in settled for slot in kind],
        "watched": [
            *settled,
            *by_role.values(),
            sorted({*parameters} - {*settled[0]}),
        ],
        "nudged": [
            (s, schema.types[s].dtype) for s in (*parameters, *map(half_copy, schema.precision.copied))
        ],
        "outputs": {
            slots.output(n): size_info.tensor_type(x, dict(entry.sizes)).size
            for n, x in enumerate(engine.output_tensors)
        },
        "tolerance": _TOLERANCE if schema.precision.name == "fp32" else _NARROW_TOLERANCE,
    }


def _revealing(engine: "Engine") -> Arrays:
    """What the numbers of a user's rule mean is unknown, so they stay."""
    optimizer, rule = engine.state.optimizer, engine.state.schema.update
    if optimizer is None or rule is None:
        return {}
    numbers = [
        numbers_of(part, _REVEALING_RATE) | ({} if part.rule else _REVEALING_NUMBERS | {"lr_decay": 0})
        for part in parts_of(optimizer)
    ]
    return {
        update_rule.SETTINGS: settings_from(numbers, rule, 0.5),
        update_rule.GROUP: np.array([1, -1], "<i4"),
    }


class StepMemory:
    """`described` comes from `describe_memory`. Each check raises Wrong."""

    def __init__(self, device: Device, described: Mapping[str, Any]) -> None:
        self._device, self._described = device, described
        self._first: Arrays = described["slots"]
        self._slots = {slot: device.allocate(data.size) for slot, data in self._first.items()}
        self._revealing = {
            slot: words for slot, words in described["revealing"].items() if slot in self._first
        }
        self._outputs: Arrays = {}
        self._changes: Arrays = {}
        self._allowed: dict[str, float] | None = None
        self._write(self._first)

    def slots_for(self, plan: ExecutionPlan) -> Mapping[str, Memory]:
        for buffer in plan.buffers:
            if buffer.slot is not None and buffer.slot not in self._slots:
                self._slots[buffer.slot] = self._device.allocate(buffer.type.nbytes)
        return self._slots

    def _write(self, contents: Arrays) -> None:
        for slot, data in contents.items():
            self._device.write(self._slots[slot], data)

    def _read(self, slot: str) -> np.ndarray:
        return self._device.read(self._slots[slot])

    def check_outputs(self, plan: ExecutionPlan, run: Run) -> None:
        """From the same state, against the first step that was seen. The weights never move."""
        written, tolerance = written_slots(plan), self._described["tolerance"]
        moving = written.keys() - set(self._described["settled"])
        self._write({slot: data for slot, data in self._first.items() if slot in moving})
        run()
        for slot, type in written.items():
            if slot in self._described["outputs"] and is_float(type.dtype):
                got = from_memory(self._read(slot), self._described["outputs"][slot], type.dtype)
                if mismatches(got, self._outputs.setdefault(slot, got), tolerance) > got.size // 1000:
                    raise Wrong(f"wrong in the step's {slot}")
        self._device.wait()

    def check_changes(self, plan: ExecutionPlan, trusted: Run, run: Run) -> None:
        """`run` must change each watched slot as `trusted` does, which runs `plan`."""
        written = written_slots(plan)
        if self._allowed is None:
            self._allowed = self._calibrate(trusted, written)
        changes = self._change(run, written, {})
        self._write(self._start(written))
        weights = self._described["watched"][0]
        if weights and not any(slot in self._allowed and self._changes[slot].any() for slot in weights):
            raise Wrong("it cannot be checked, since on random data no gradient is finite and above zero")
        for slot, allowed in self._allowed.items():
            if not _distance(changes[slot], self._changes[slot]) <= allowed:
                raise Wrong(f"wrong in the step's change to {slot}")

    def _calibrate(self, trusted: Run, written: Types) -> dict[str, float]:
        """How far another step's change may lie, for each slot whose own is finite."""
        self._changes, scale = self._change(trusted, written, {}), self._first.get(SCALE)
        while scale is not None and SKIPPED in written and self._read(SKIPPED)[:4].any():
            scale = self._revealing[SCALE] = scale.view("<f4") / 16
            if scale[0] < SCALE_RANGE[0]:
                break
            self._changes = self._change(trusted, written, {})
        nudged = {slot: _nudged(self._first[slot], dtype) for slot, dtype in self._described["nudged"]}
        moved = {s: _distance(x, self._changes[s]) for s, x in self._change(trusted, written, nudged).items()}
        allowed = {}
        for kind in self._described["watched"]:
            sizes = {s: _distance(self._changes[s]) for s in kind if np.isfinite(moved.get(s, np.nan))}
            least = _LEAST_SHARE * float(np.median([*sizes.values()] or [0]))
            for slot, size in sizes.items():
                allowed[slot] = self._described["tolerance"] * max(size, least) + _NUDGES * moved[slot]
        return allowed

    def _start(self, written: Types) -> Arrays:
        return {slot: np.zeros(type.nbytes, "uint8") for slot, type in written.items()} | self._first

    def _change(self, run: Run, written: Types, replaced: Arrays) -> Arrays:
        """A sample of what one step adds to each watched slot."""
        start = self._start(written) | self._revealing | replaced
        self._write(start)
        run()
        watched = (slot for kind in self._described["watched"] for slot in kind if slot in written)
        with np.errstate(invalid="ignore"):
            return {s: _sample(self._read(s), written[s]) - _sample(start[s], written[s]) for s in watched}


def _sample(raw: np.ndarray, type: TensorType) -> np.ndarray:
    elements = raw.view(DTYPES[type.dtype].storage)[: type.size]
    if type.size > _SAMPLED:
        elements = elements[np.random.default_rng(0).integers(type.size, size=_SAMPLED)]
    return from_memory(elements, elements.size, type.dtype).astype("float64")


def _nudged(raw: np.ndarray, dtype: str) -> np.ndarray:
    """A float32 changes in its last nine bits or so, and one half in sixteen in its last bit."""
    drawn = np.random.default_rng(0).integers(512, size=_NUDGE_PERIOD)
    if dtype != "float32":
        return raw.view("<u2") ^ np.resize((drawn < 32).astype("<u2"), raw.size // 2)
    # As a product, so that the zeros and infinities of a mask stay as they are.
    return raw.view("<f4") * np.resize((1 + (drawn - 256) * 2.0**-23).astype("<f4"), raw.size // 4)


def _distance(a: np.ndarray, b: np.ndarray | float = 0.0) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.sqrt(np.mean((a - b) ** 2)))
