"""An optimizer as the compiler sees it: each parameter's traced rule, and the slots of numbers and state.

Every number is a run-time value, so an UpdateRule is all that a plan's key needs to know of an optimizer.
"""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..dtypes import is_half
from ..types import TensorType
from .ranks import shard_type
from .rule_body import RATE, SHARE, VALUE, Operand, RuleBody

SETTINGS = "update:settings"  # a float32 vector laid out as UpdateRule.settings; the host writes it
STEP = "update:step"  # int32 scalar: updates so far; zero it along with the moments

# The loss of the n-th step, counted from zero, goes to LOSSES[n % RING]. Every entry of LOSS_CURSOR holds
# n % RING: with one copy per thread, the kernel that stores a loss can also advance the cursor.
RING = 1024
LOSSES = "update:losses"
LOSS_CURSOR = "update:loss_cursor"
# Stands in the ring for the loss of a batch with no labels. A NaN would not do: it must stop a fit.
NO_LABELS = -(2.0**127)

# The schedule's factor for the step that STEP counts as n is FACTORS[n % FACTOR_RING]. The host writes ahead.
FACTOR_RING = 8192
FACTORS = "update:factors"

MAX_NORM = "update:max_norm"  # the host writes it
NORM = "update:norm"  # of the latest gradients, before they were clipped

# Where gradients are accumulated, STEP counts batches. An update is due when PENDING reaches GROUP[0],
# or at the step that STEP counts as GROUP[1].
GROUP = "update:group"
PENDING = "update:pending"
PENDING_WEIGHT = "update:pending_weight"
UPDATES = "update:updates"
ACCUMULATED = "accumulated"  # the role of the state that holds the gradients' total


def state(role: str, name: str) -> str:
    """A tensor that the parameter's rule keeps, or a shard of that. It starts as zeros."""
    return f"state:{role}:{name}"


def average(name: str) -> str:
    """The moving average of a parameter. It starts as a copy of the parameter."""
    return f"average:{name}"


def multiplier(name: str) -> str:
    """A float32 scalar that scales the parameter's learning rate. It starts as one."""
    return f"multiplier:{name}"


def once(name: str, group: int) -> str:
    """A float32 scalar that each step writes anew, so that it is worked out once and not for each element."""
    return f"update:{name}:{group}" if group else f"update:{name}"


class Setting(NamedTuple):
    """An entry of the SETTINGS vector: a number of one group of parameters, in one form."""

    group: int
    operand: Operand


LEARNING_RATE = Operand(VALUE, "learning_rate")
# No rule's number has this name, since it is no identifier.
AVERAGE_SHARE = Setting(0, Operand(SHARE, "moving average"))


class StateSlot(NamedTuple):
    """`initial` is the number that fills it, or None where the host supplies its contents."""

    type: TensorType
    initial: float | None


class ParameterRule(NamedTuple):
    group: int
    body: RuleBody


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """parameters  the group and the traced rule of each trained parameter, by name
    settings    the layout of the SETTINGS vector
    ema         a moving average of each trained parameter is kept
    clip        the gradients are scaled together, so that their norm is at most MAX_NORM
    accumulate  the gradients of several steps make one update
    scheduled   the rates are multiplied by the step's entry of FACTORS
    reduction   what the user says that the loss is, "mean" or "sum"
    terms       what a person would call it. With the flags, they name a step in logs and tuning records
    """

    parameters: Mapping[str, ParameterRule]
    settings: tuple[Setting, ...]
    ema: bool = False
    clip: bool = False
    accumulate: bool = False
    scheduled: bool = False
    reduction: str | None = None
    terms: Mapping[str, object] = field(default_factory=dict)

    @property
    def flags(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in ("ema", "clip", "accumulate", "scheduled")}

    @functools.cached_property
    def digest(self) -> str:
        """Of all that the update computes."""
        traced = [(name, group, body.digest) for name, (group, body) in self.parameters.items()]
        return hashlib.sha256(repr((traced, self.settings, self.flags)).encode()).hexdigest()

    @functools.cached_property
    def rate_settings(self) -> list[tuple[int, Setting]]:
        """With their places in the vector."""
        return [(n, x) for n, x in enumerate(self.settings) if x.operand.name == LEARNING_RATE.name]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UpdateRule) and (self.digest, self.reduction) == (
            other.digest,
            other.reduction,
        )

    @property
    def has_halves(self) -> bool:
        bodies = {body for _, body in self.parameters.values()}
        return any(is_half(node.type.dtype) for body in bodies for node in body.nodes)

    def roles(self, name: str) -> dict[str, TensorType]:
        """The state that a parameter has, as whole tensors."""
        body = self.parameters[name].body
        return body.state_types | ({ACCUMULATED: body.nodes[body.weight].type} if self.accumulate else {})

    @functools.cached_property
    def moments(self) -> dict[str, TensorType]:
        """The state of all the parameters, as whole tensors, by slot."""
        return {
            state(role, name): type for name in self.parameters for role, type in self.roles(name).items()
        }

    @functools.cached_property
    def shardable(self) -> frozenset[str]:
        """The moments of which a rank needs only its shard. A rule that mixes elements needs its whole."""
        return frozenset(
            state(role, name)
            for name, (_, body) in self.parameters.items()
            for role in self.roles(name)
            if body.is_elementwise or role == ACCUMULATED
        )

    @functools.cached_property
    def passing(self) -> tuple[str, ...]:
        """The slots that each step writes anew before it reads them."""
        rules = dict.fromkeys(self.parameters.values())
        names = ((name, group) for group, body in rules for name in [*body.once, *[RATE] * self.scheduled])
        return tuple(dict.fromkeys(once(*each) for each in names))

    def slots(self, shards: int = 1) -> dict[str, StateSlot]:
        """Every slot that the update adds to a program."""
        number, counter = StateSlot(TensorType(()), 0), StateSlot(TensorType((), "int32"), 0)
        found = {
            SETTINGS: StateSlot(TensorType((len(self.settings),)), None),
            STEP: counter,
            LOSSES: StateSlot(TensorType((RING,)), 0),
            LOSS_CURSOR: StateSlot(TensorType((RING,), "int32"), 0),
            **dict.fromkeys(self.passing, number),
        }
        if self.scheduled:
            found[FACTORS] = StateSlot(TensorType((FACTOR_RING,)), None)
        if self.clip:
            found |= {MAX_NORM: StateSlot(TensorType(()), None), NORM: number}
        if self.accumulate:
            found[GROUP] = StateSlot(TensorType((2,), "int32"), None)
            found |= {PENDING: counter, PENDING_WEIGHT: number, UPDATES: counter}
        for slot, type in self.moments.items():
            found[slot] = StateSlot(
                shard_type(type, shards) if shards > 1 and slot in self.shardable else type, 0
            )
        for name, (_, body) in self.parameters.items():
            found[multiplier(name)] = StateSlot(TensorType(()), 1)
            if self.ema:
                found[average(name)] = StateSlot(body.nodes[body.weight].type, None)
        return found
