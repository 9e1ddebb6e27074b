"""Reading `torch.optim`'s optimizers as an Optimizer with groups, and keeping their state theirs."""

import dataclasses
import enum
import glob
import importlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ...ir.state import update_rule
from ...ir.support.checks import listed
from ...ir.support.errors import InputError
from ..optim.optimizer import Group, Optimizer, at_rate, unchecked_copy
from ..optim.rules import VELOCITY
from ..optim.traced import terms_of
from .optimizer_options import MEANINGS, Meaning, read_group, values_of
from .versioned_tensor import Versioned

TorchOptimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]

# The package hides this file of its own.
_BASE: Any = importlib.import_module("torch.optim.optimizer")


class Change(enum.IntEnum):
    """New RATES or other NUMBERS need only `set_optimizer`. A new STRUCTURE needs a new OptimizerReading."""

    NONE, RATES, NUMBERS, STRUCTURE = range(4)


def _each(optimizers: TorchOptimizers) -> list[torch.optim.Optimizer]:
    return list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]


def _has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own, everyones = vars(optimizer), vars(_BASE)
    return bool(
        own["_optimizer_step_pre_hooks"]
        or own["_optimizer_step_post_hooks"]
        or everyones["_global_optimizer_pre_hooks"]
        or everyones["_global_optimizer_post_hooks"]
    )


def why_unreadable(optimizers: TorchOptimizers) -> str | None:
    """What keeps them from being compiled into a step, if anything does."""
    for optimizer in _each(optimizers):
        if reason := _why_not(optimizer):
            return f"{type(optimizer).__name__} {reason}"
    held = [id(p) for each in _each(optimizers) for group in each.param_groups for p in group["params"]]
    return (
        "a parameter is listed twice, so each step updates it twice" if len(set(held)) < len(held) else None
    )


def _why_not(optimizer: torch.optim.Optimizer) -> str | None:
    meaning = MEANINGS.get(type(optimizer))
    if meaning is None:
        return f"is none of torch.optim's {', '.join(each.__name__ for each in MEANINGS)}"
    if _has_hooks(optimizer):
        return "has step hooks"
    if step := vars(optimizer).get("step"):
        # A scheduler wraps it only to learn that it was called.
        wrapped = getattr(step, "__wrapped__", None)
        if not hasattr(step, "_wrapped_by_lr_sched") or wrapped is not type(optimizer).step:
            return "has had its step replaced"
    if unknown := [option for option in optimizer.defaults if not meaning.knows(option)]:
        return f"has the unknown option {listed(unknown)}"
    for number, group in enumerate(optimizer.param_groups):
        try:
            read_group(values_of(group, meaning), meaning)
        except InputError as error:
            return f"cannot be read in group {number}: {error}"
    return None


@dataclasses.dataclass
class _Group:
    """One of PyTorch's, and what its options were last seen to be.

    `cohorts` has the patterns of its trained parameters by their head start, or None if the rule reads none.
    """

    options: dict[str, Any]
    meaning: Meaning
    values: list[Any]
    cohorts: dict[int | None, tuple[str, ...]]
    parts: list[Optimizer] = dataclasses.field(default_factory=list)

    def read(self) -> None:
        read = read_group(self.values, self.meaning)
        self.parts = [unchecked_copy(read, head_start=start) for start in self.cohorts]


class _Entry(NamedTuple):
    """What belongs in an optimizer's state for one parameter. `steps` is None where it counts none."""

    state: dict[torch.Tensor, Any]
    parameter: torch.Tensor
    tensors: dict[str, torch.Tensor]
    steps: int | None
    steps_device: torch.device


class OptimizerReading:
    """`optimizer` updates the `trained` parameters as PyTorch's would, if its state starts as `tensors`.

    `tensors` has PyTorch's own by slot, or new ones where it has none yet. `made` is the number of updates
    that the Session has made so far. Nothing of PyTorch's changes before `publish`.
    """

    def __init__(
        self,
        optimizers: TorchOptimizers,
        trained: Mapping[str, torch.Tensor],
        made: int = 0,
        clip: float | None = None,
        accumulate: int = 1,
        reduction: str | None = None,
    ) -> None:
        if reason := why_unreadable(optimizers):
            raise InputError(reason)
        self._optimizers, self._made = _each(optimizers), made
        whole = Optimizer.sgd(0).with_grad_clip(clip).with_accumulation(accumulate, reduction)
        self._whole = {name: getattr(whole, name) for name in ("grad_clip", "accumulation", "reduction")}
        self.tensors: dict[str, torch.Tensor] = {}
        self._groups: list[_Group] = []
        self._entries: list[_Entry] = []
        self._is_installed = False
        # One tensor on each device, of which the `step` entries are views, so that one call advances them.
        self._steps: list[torch.Tensor] = []
        names = {id(parameter): name for name, parameter in trained.items()}
        for each in self._optimizers:
            for options in each.param_groups:
                members = {names.pop(id(p)): p for p in options["params"] if id(p) in names}
                self._add_group(each, options, members)
        if names or not trained:
            raise InputError(f"the optimizer does not have {listed(names.values()) or 'a trained parameter'}")
        self.optimizer = self._joined()
        self._note_structure()

    def _add_group(self, source: Any, options: dict[str, Any], members: dict[str, torch.Tensor]) -> None:
        if not members:
            return
        meaning = MEANINGS[type(source)]
        group = _Group(options, meaning, values_of(options, meaning), {})
        read, cohorts = read_group(group.values, meaning), dict[int | None, list[str]]()
        roles, first = terms_of(read).roles, source.defaults.get("initial_accumulator_value", 0)
        for name, parameter in members.items():
            state, tensors = source.state.get(parameter, {}), {}
            for role in roles:
                key = meaning.state[role]
                tensors[key] = _state_tensor(state.get(key), parameter, first, f"{key} of {name!r}")
                self.tensors[update_rule.state(role, name)] = tensors[key]
            steps = _steps_of(state, name) if meaning.counts else None
            start = None
            if steps is not None and read.kind != "rmsprop":
                start = steps - self._made
            elif read.dampening:
                # Only the first update, which makes the buffer, is not damped.
                start = (state.get(meaning.state[VELOCITY]) is not None) - self._made
            cohorts.setdefault(start, []).append(glob.escape(name))
            if tensors:
                on_device = options.get("fused") or options.get("capturable")
                device = parameter.device if on_device else torch.device("cpu")
                self._entries.append(_Entry(source.state, parameter, tensors, steps, device))
        group.cohorts = {start: tuple(patterns) for start, patterns in cohorts.items()}
        group.read()
        self._groups.append(group)

    def _joined(self) -> Optimizer:
        """The first cohort is the optimizer's own, so it needs no patterns."""
        cohorts = [each for g in self._groups for each in zip(g.cohorts.values(), g.parts, strict=True)]
        first = cohorts[0][1]
        groups = tuple(Group(patterns, part, first.learning_rate) for patterns, part in cohorts[1:])
        return unchecked_copy(first, groups=groups, **self._whole)

    def _structure(self) -> list[Any]:
        """The objects that must stay the same ones."""
        found: list[Any] = []
        for each in self._optimizers:
            found += each.state, vars(each).get("step"), _has_hooks(each)
            for group in each.param_groups:
                found += group, *group["params"]
            found += each.state.values()
            entries = filter(dict.__instancecheck__, each.state.values())
            found += itertools.chain.from_iterable(map(dict.values, entries))
        return found

    def _note_structure(self) -> None:
        self._objects = self._structure()
        theirs = (entry.state.get(entry.parameter, {}).get("step") for entry in self._entries)
        self._counters = [x for x in theirs if isinstance(x, torch.Tensor)]
        self._marks = self._counter_marks()

    def _counter_marks(self) -> list[Any]:
        """Values on a card cannot be had without waiting."""
        values = [x.tolist() if x.is_cpu else x._version for x in self._steps or self._counters]
        return values + list(map(torch.Tensor.data_ptr, self._counters))

    def poll(self) -> Change:
        """What has changed since the last call. `optimizer` has any new numbers."""
        now = self._structure()
        same = len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))
        if not same or self._counter_marks() != self._marks:
            return Change.STRUCTURE
        change = Change.NONE
        for group in self._groups:
            values = values_of(group.options, group.meaning)
            if values != group.values:
                change = max(change, _renumber(group, values))
        if change is Change.STRUCTURE:
            self._objects = []
        elif change:
            self.optimizer = self._joined()
        return change

    def publish(self, made: int) -> None:
        """Brings PyTorch's state to what it is once the Session has made so many updates."""
        if made == self._made:
            return
        if not self._is_installed:
            self._install()
        # First, since Ctrl-C takes effect as a call returns, and the counts must not be added twice.
        self._made, more = made, made - self._made
        for steps in self._steps:
            steps.add_(more)
        self._marks = self._counter_marks()

    @torch.inference_mode(False)
    def _install(self) -> None:
        entries, self._is_installed = self._entries, True
        counting = [entry for entry in entries if entry.steps is not None]
        for device in dict.fromkeys(entry.steps_device for entry in counting):
            here = [entry for entry in counting if entry.steps_device == device]
            self._steps.append(torch.tensor([e.steps for e in here], dtype=torch.float32, device=device))
            for number, entry in enumerate(here):
                count = self._steps[-1][number]
                entry.state[entry.parameter]["step"] = count if count.is_cpu else count.as_subclass(Versioned)
        for entry in entries:
            entry.state[entry.parameter].update(entry.tensors)
        self._note_structure()


def _renumber(group: _Group, values: list[Any]) -> Change:
    before, only_rate = group.parts[0], values[1:] == group.values[1:]
    group.values = values
    try:
        if only_rate:
            group.parts = [at_rate(part, values[0]) for part in group.parts]
            return Change.RATES
        group.read()
    except InputError:
        return Change.STRUCTURE
    return Change.NUMBERS if terms_of(group.parts[0]) == terms_of(before) else Change.STRUCTURE


def _state_tensor(held: Any, parameter: torch.Tensor, first: float, what: str) -> torch.Tensor:
    if held is None:
        with torch.inference_mode(False):
            return torch.full(parameter.shape, first, dtype=parameter.dtype, device=parameter.device)
    if not isinstance(held, torch.Tensor) or (held.shape, held.device) != (parameter.shape, parameter.device):
        got = f"{list(held.shape)} on {held.device}" if isinstance(held, torch.Tensor) else repr(held)
        raise InputError(
            f"the optimizer's {what} is {got}, but that is {list(parameter.shape)} on {parameter.device}"
        )
    return held


def _steps_of(state: Mapping[str, Any], name: str) -> int:
    steps = float(state.get("step", 0))
    if not (steps >= 0 and steps.is_integer()):
        raise InputError(f"the optimizer's step for {name!r} must be a whole number, but is {steps}")
    return int(steps)
