"""The device memory that a Session keeps from step to step: parameters, counters and optimizer state."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...backends.runtime import Device, Memory
from ...ir.dtypes import DTYPES
from ...ir.state import slots, update_rule
from ...ir.state.packed import words_of
from ...ir.state.precision import SCALE, SKIPPED, STREAK, half_copy
from ...ir.state.ranks import RANK, SLOTS
from ...ir.state.schema import StateSchema
from ...ir.support.checks import listed
from ...ir.support.errors import DeviceError, InputError
from ...ir.types import TensorType
from ..distributed.ranks import ALONE, Ranks
from ..optim.optimizer import Optimizer
from ..optim.schedules import Schedule, check_schedule
from ..optim.traced import check_patterns, kinds_of, own_states, put_rates, rule_of, settings_of, structure_of
from .arrays import as_held, from_bytes, word
from .counters import Counters
from .faults import Faults
from .parameters import Parameter

# Evaluation counts its random draws from here, so that it neither shifts nor repeats those of training.
_FIRST_EVALUATION_DRAW = 2**30
# Each rank adds this to the seed of the one before it. It is large, so that nearby seeds share no stream.
_SEED_STRIDE = 0x9E3779B9


def allocate(device: Device, type: TensorType, what: str) -> Memory:
    if type.nbytes > device.spec.max_buffer_bytes:
        raise DeviceError(
            f"{what} is {type}, {type.nbytes} bytes, but {device.spec.name} "
            f"takes at most {device.spec.max_buffer_bytes} bytes in one buffer"
        )
    return device.allocate(type.nbytes)


class State:
    """`averages_loaded` and `counters.position_loaded` hold from when the user loads those until the next
    update, so that the calls which set up a resumed run may come in any order.

    `lent` has the slots whose memory, with its contents, is somebody else's.
    """

    def __init__(
        self,
        device: Device,
        schema: StateSchema,
        seed: int,
        shared: "State | None",
        ranks: Ranks = ALONE,
        lent: Mapping[str, Memory] | None = None,
    ) -> None:
        self.ranks, self.lent = ranks, dict(lent or {})
        self.device, self.schema, self.is_shared = device, schema, shared is not None
        if shared:
            shared.is_shared = True
        self.parameters: dict[str, Parameter] = {}
        storages = dict(schema.precision.stored)
        for name, type in schema.parameters.items():
            found = shared.parameters.get(name) if shared else None
            if found and found.type != type:
                raise InputError(
                    f"cannot share {name!r}: it is {type} here, but {found.type} in that Session"
                )
            slot, storage = slots.parameter(name), storages.get(name)
            if memory := self.lent.get(slot):
                found = Parameter(memory, type, storage, is_set=True, edited=True)
            self.parameters[name] = found or Parameter(
                allocate(device, schema.types[slot], f"parameter {name!r}"), type, storage
            )
        self.memory = {slots.parameter(name): each.memory for name, each in self.parameters.items()}
        self.memory |= {slot: device.allocate(4) for slot in (slots.SEED, slots.DRAWS, slots.FAULT)}
        self.faults = Faults(device, self.memory[slots.FAULT])
        self._add_precision_slots()
        self.copies_stale = bool(schema.precision.copied)
        if schema.ranks > 1:
            self.memory |= {slot: device.allocate(4) for slot in SLOTS}
            self.write(RANK, word(ranks.rank))
        self.set_seed(seed)
        self.evaluation_draws = self.memory[slots.DRAWS]
        if schema.trained:
            self.evaluation_draws = device.allocate(4)
            device.write(self.evaluation_draws, word(_FIRST_EVALUATION_DRAW))
        self.optimizer: Optimizer | None = None
        self._structure: object = None
        self.ema_decay: float | None = None
        self.averages_started = self.averages_loaded = False
        self.multipliers: dict[str, float] = {}
        self.counters = Counters(self)

    def _add_precision_slots(self) -> None:
        precision, types = self.schema.precision, self.schema.types
        for name in precision.copied:
            parameter, slot = self.parameters[name], half_copy(name)
            if precision.dtype not in parameter.copies:
                memory = self.lent.get(slot) or self.device.allocate(types[slot].nbytes)
                parameter.copies[precision.dtype] = memory
            parameter.copiers.add(self)
            self.memory[slot] = parameter.copies[precision.dtype]
        self.memory |= {slot: self.device.allocate(4) for slot in (SCALE, STREAK, SKIPPED) if slot in types}

    def lend(self, lent: Mapping[str, Memory]) -> None:
        """Also for slots that only the next optimizer has. Plans must be bound again afterwards."""
        self.lent = dict(lent)
        self.memory |= {slot: memory for slot, memory in lent.items() if slot in self.memory}
        for name, parameter in self.parameters.items():
            parameter.memory = self.memory[slots.parameter(name)]

    def set_seed(self, seed: int) -> None:
        """It is the leader's. Every other rank draws random numbers of its own."""
        self.write(slots.SEED, word(seed + self.ranks.rank * _SEED_STRIDE))

    def seed(self) -> int:
        return int(word(int(self.read(slots.SEED)) - self.ranks.rank * _SEED_STRIDE)[0])

    def set_loss_scale(self, scale: float, streak: int = 0) -> None:
        if self.schema.precision.scaled:
            self.fill(SCALE, scale)
        if self.schema.precision.adapts:
            self.write(STREAK, word(streak))

    def set_skipped(self, updates: int) -> None:
        """Of the updates that were due, those that overflowed. The optimizer does not count them."""
        if self.schema.precision.adapts:
            self.write(SKIPPED, word(updates))

    def write(self, slot: str, words: np.ndarray) -> None:
        self.device.write(self.memory[slot], words)

    def read(self, slot: str) -> np.ndarray:
        return from_bytes(self.device.read(self.memory[slot]), self.schema.types[slot])

    def set_parameter(self, name: str, words: np.ndarray, keep_average: bool = False) -> None:
        """Its moving average starts again from the new value, unless it is kept."""
        self.check_not_averaged([name], "set")
        self.write(slots.parameter(name), words)
        self.parameters[name].is_set = self.parameters[name].edited = True
        self.parameters[name].changed()
        if self.averages_started and name in self.schema.trained and not keep_average:
            self.write(update_rule.average(name), words)

    def assign(self, name: str, value: Any, keep_average: bool = False) -> None:
        """`set_parameter`, from an array that is yet to be checked and put in the parameter's storage."""
        parameter = self.parameters[name]
        held = as_held(value, parameter.type, parameter.storage, f"parameter {name!r}")
        self.set_parameter(name, words_of(held), keep_average)

    def check_set(self, names: Iterable[str]) -> None:
        unset = [name for name in names if not self.parameters[name].is_set]
        if unset:
            raise InputError(f"no value for the parameter {listed(unset)}: call set_parameter, or give init=")

    def check_not_averaged(self, names: Iterable[str], verb: str) -> None:
        averaged = [name for name in names if self.parameters[name].holds_average]
        if averaged:
            raise InputError(f"cannot {verb} {listed(averaged[:3])} inside `with session.use_ema()`")

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """State carries over if each parameter keeps its kind of rule, and starts from zero otherwise."""
        counters, rule, before = self.counters, self.schema.update, self.optimizer
        flags = self.ema_decay is not None, counters.schedule is not None
        structure = structure_of(optimizer), flags
        if rule is None or structure != self._structure:
            check_patterns(optimizer, self.parameters)
            trained = {name: self.schema.parameters[name] for name in self.schema.trained}
            rule = rule_of(optimizer, trained, *flags)
        settings = settings_of(optimizer, rule, self.ema_decay)
        # A new rate, which may come before every step, must not wait for the device.
        if counters.count_lost or rule != self.schema.update or optimizer.accumulation != counters.group:
            counters.recount()
        regrouped = rule.accumulate != (counters.group > 1)
        if structure != self._structure:
            other_kind = self._is_other_kind(optimizer, rule)
            reshaped = self._set_rule(rule)
            if before and (reshaped or other_kind):
                self.restart_optimizer()
        self.optimizer, self._structure, self._settings = optimizer, structure, settings
        self.write(update_rule.SETTINGS, settings)
        if optimizer.grad_clip is not None and not (before and before.grad_clip == optimizer.grad_clip):
            self.write(update_rule.MAX_NORM, np.array([min(optimizer.grad_clip, 3e38)], "<f4"))
        if optimizer.accumulation != counters.group:
            counters.set_group(optimizer.accumulation, regrouped)

    def set_rates(self, optimizer: Optimizer) -> None:
        """For one that differs from the present one in nothing else."""
        assert self.schema.update
        put_rates(self._settings, optimizer, self.schema.update)
        self.write(update_rule.SETTINGS, self._settings)
        self.optimizer = optimizer

    def _is_other_kind(self, optimizer: Optimizer, rule: update_rule.UpdateRule) -> bool:
        if not (self.optimizer and self.schema.update):
            return False
        old, new = (
            (kinds_of(each, self.schema.trained), own_states(each, traced))
            for each, traced in ((self.optimizer, self.schema.update), (optimizer, rule))
        )
        return old != new

    def _set_rule(self, rule: update_rule.UpdateRule) -> bool:
        """Keeps the memory of each slot that keeps its type. Says whether a moment did not."""
        schema, old = dataclasses.replace(self.schema, update=rule), self.schema.types
        added = {
            slot: allocate(self.device, state.type, "optimizer state")
            for slot, state in schema.update_slots.items()
            if old.get(slot) != state.type and slot not in self.lent
        }
        memory = self.memory | self.lent | added
        self.memory = {slot: memory[slot] for slot in schema.types}
        self.schema = schema
        for slot in added:
            if initial := schema.update_slots[slot].initial:
                self.fill(slot, initial)
        return any(slot in old and slot in rule.moments for slot in added)

    def set_schedule(self, schedule: Schedule | None, position: int | None = None) -> None:
        """Each update of a fused step moves it on, from `position` or from where the last one stood.

        Having one or not is compiled in, so call Engine.unbind_stale_steps afterwards. Which one is not.
        """
        assert self.optimizer
        self.counters.recount()
        self.counters.schedule = None if schedule is None else check_schedule(schedule)
        self.counters.set_position(self.counters.position if position is None else position)
        self.set_optimizer(self.optimizer)

    def moment_types(self) -> dict[str, TensorType]:
        """Of the whole tensors, by slot, even where the ranks hold them in shards."""
        return self.schema.update.moments if self.schema.update else {}

    def allocate_gradients(self) -> dict[str, Memory]:
        return {
            name: allocate(self.device, self.parameters[name].type, "a gradient")
            for name in self.schema.trained
        }

    def restart_optimizer(self) -> None:
        for slot in self.moment_types():
            self.fill(slot, 0)
        self.counters.set_steps(0)
        self.set_skipped(0)

    def dismiss_fault(self) -> None:
        """Lets steps take effect again."""
        self.counters.recount()
        self.faults.clear()

    def set_multiplier(self, name: str, factor: float) -> None:
        if self.multipliers.get(name, 1.0) != factor:
            self.multipliers[name] = factor
            self.fill(update_rule.multiplier(name), factor)

    def start_averages(self) -> None:
        if self.ema_decay is not None and not self.averages_started:
            self.check_set(self.schema.trained)
            for name in self.schema.trained:
                self.device.copy(self.memory[update_rule.average(name)], self.parameters[name].memory)
            self.averages_started = True

    def swap_averages(self, spares: dict[int, Memory]) -> None:
        """Exchanges the contents, so that every plan and every sharing Session sees the averages.

        `spares` has scratch memory of each parameter's size.
        """
        for name in self.schema.trained:
            parameter, average = self.parameters[name], self.memory[update_rule.average(name)]
            spare = spares[parameter.type.nbytes]
            self.device.copy(spare, average)
            self.device.copy(average, parameter.memory)
            self.device.copy(parameter.memory, spare)
            parameter.holds_average = not parameter.holds_average
            parameter.changed()

    def fill(self, slot: str, value: float) -> None:
        type = self.schema.types[slot]
        self.write(slot, np.full(type.size, value, DTYPES[type.dtype].storage))
