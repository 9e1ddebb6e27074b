"""An optimizer as the compiler sees it: which terms exist, and the slots that hold its numbers and state.

Every number is a run-time value, so a rule is all that a plan's key needs to know of an optimizer.
"""

import fnmatch
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..support.errors import InputError
from ..types import TensorType
from .ranks import shard_type

KINDS = ("sgd", "adam", "adamw", "rmsprop", "adagrad")

SETTINGS = "update:settings"  # a float32 vector laid out as Settings; the host writes it
STEP = "update:step"  # int32 scalar: updates so far; zero it along with the moments

# Written anew by each step of Adam, so that they are worked out once and not for each element.
STEP_SIZE = "update:step_size"
CORRECTION = "update:correction"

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
RATE = "update:rate"  # the learning rate times that factor, written anew by each step

MAX_NORM = "update:max_norm"  # the host writes it
NORM = "update:norm"  # of the latest gradients, before they were clipped

# Where gradients are accumulated, STEP counts batches. An update is due when PENDING reaches GROUP[0],
# or at the step that STEP counts as GROUP[1].
GROUP = "update:group"
PENDING = "update:pending"
PENDING_WEIGHT = "update:pending_weight"
UPDATES = "update:updates"


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def state(role: str, name: str) -> str:
    """A tensor of the parameter's shape, or its shard, for one of a rule's `roles`. It starts as zeros."""
    return f"state:{role}:{name}"


def average(name: str) -> str:
    """The moving average of a parameter. It starts as a copy of the parameter."""
    return f"average:{name}"


def multiplier(name: str) -> str:
    """A float32 scalar that scales the parameter's learning rate. It starts as one."""
    return f"multiplier:{name}"


class Settings(NamedTuple):
    """The layout of the SETTINGS vector.

    A decay arrives as its `share` (1 - decay) and its `horizon` (-log decay), worked out in float64,
    because either would lose most of its digits if the device derived it from a float32 near one.
    """

    learning_rate: float
    momentum: float
    weight_decay: float
    epsilon: float
    lr_decay: float
    first_share: float
    second_share: float
    first_horizon: float
    second_horizon: float
    average_share: float


def settings(
    learning_rate: float,
    *,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    epsilon: float = 0.0,
    lr_decay: float = 0.0,
    beta1: float = 0.0,
    beta2: float = 0.0,
    ema_decay: float = 0.0,
) -> np.ndarray:
    """The contents of SETTINGS. RMSProp's alpha is `beta2`."""
    horizons = (-math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
    numbers = learning_rate, momentum, weight_decay, epsilon, lr_decay, 1 - beta1, 1 - beta2
    return np.array([*numbers, *horizons, 1 - ema_decay], "float32")


class StateSlot(NamedTuple):
    """`initial` is the number that fills it, or None where the host supplies its contents."""

    type: TensorType
    initial: float | None


@dataclass(frozen=True)
class UpdateRule:
    """The terms mean what PyTorch's do.

    momentum      SGD and RMSProp keep a velocity
    nesterov      SGD looks ahead along it
    weight_decay  added to the gradient, except that AdamW shrinks the weights directly
    centered      RMSProp divides by the deviation rather than the root mean square
    ema           a moving average of each trained parameter is kept
    undecayed     patterns of the parameters that weight decay leaves alone
    clip          the gradients are scaled together, so that their norm is at most MAX_NORM
    accumulate    the gradients of a group of steps make one update
    reduction     what the user says that the loss is, "mean" or "sum"
    scheduled     the rate is multiplied by the step's entry of FACTORS
    """

    kind: str = "sgd"
    momentum: bool = False
    nesterov: bool = False
    weight_decay: bool = False
    centered: bool = False
    ema: bool = False
    undecayed: tuple[str, ...] = ()
    clip: bool = False
    accumulate: bool = False
    scheduled: bool = False
    reduction: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"unknown optimizer {self.kind!r}: use one of {', '.join(KINDS)}")
        if self.momentum and self.kind not in ("sgd", "rmsprop"):
            raise InputError(f"{self.kind} takes no momentum")
        if self.nesterov and not (self.kind == "sgd" and self.momentum):
            raise InputError("nesterov needs SGD with a momentum above zero")
        if self.centered and self.kind != "rmsprop":
            raise InputError("only RMSProp can be centered")

    def decays(self, name: str) -> bool:
        return self.weight_decay and not any(matches(name, pattern) for pattern in self.undecayed)

    @property
    def roles(self) -> tuple[str, ...]:
        """The state that each parameter has."""
        present = {
            "first_moment": self.kind in ("adam", "adamw") or self.centered,
            "second_moment": self.kind != "sgd",
            "velocity": self.momentum,
            "accumulated": self.accumulate,
        }
        return tuple(role for role in present if present[role])

    def slots(self, parameters: Mapping[str, TensorType], shards: int = 1) -> dict[str, StateSlot]:
        """Every slot that the update of these parameters, by name, adds to a program."""
        found = {
            SETTINGS: StateSlot(TensorType((len(Settings._fields),)), None),
            STEP: StateSlot(TensorType((), "int32"), 0),
            LOSSES: StateSlot(TensorType((RING,)), 0),
            LOSS_CURSOR: StateSlot(TensorType((RING,), "int32"), 0),
        }
        if self.kind in ("adam", "adamw", "adagrad"):
            found[STEP_SIZE] = StateSlot(TensorType(()), 0)
        if self.kind in ("adam", "adamw"):
            found[CORRECTION] = StateSlot(TensorType(()), 0)
        number, counter = StateSlot(TensorType(()), 0), StateSlot(TensorType((), "int32"), 0)
        if self.scheduled:
            found |= {FACTORS: StateSlot(TensorType((FACTOR_RING,)), None), RATE: number}
        if self.clip:
            found |= {MAX_NORM: StateSlot(TensorType(()), None), NORM: number}
        if self.accumulate:
            found[GROUP] = StateSlot(TensorType((2,), "int32"), None)
            found |= {PENDING: counter, PENDING_WEIGHT: number, UPDATES: counter}
        for name, type in parameters.items():
            found[multiplier(name)] = StateSlot(TensorType(()), 1)
            held = type if shards == 1 else shard_type(type, shards)
            found.update({state(role, name): StateSlot(held, 0) for role in self.roles})
            if self.ema:
                found[average(name)] = StateSlot(type, None)
        return found
