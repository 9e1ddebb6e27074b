"""Optimizers, as descriptions: the update itself is compiled into the step."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from ...frontend.rule_tracing import Rule
from ...ir.state.ranks import REDUCTIONS
from ...ir.support.checks import real_number, whole_number
from ...ir.support.errors import InputError
from .own_rules import OwnRule, StateShapes, checked_numbers, own_rule, signed_number
from .rules import RATE_ADJUSTMENTS

OWN = "rule"
KINDS = ("sgd", "adam", "adamw", "rmsprop", "adagrad", "lion", "muon", OWN)
_MOST_NS_STEPS = 99


class Group(NamedTuple):
    """`beside` is the rate that the whole optimizer had when the group joined it. The two move together."""

    patterns: tuple[str, ...]
    optimizer: "Optimizer"
    beside: float


@dataclass(frozen=True, repr=False)
class Optimizer:
    """Make one with `sgd`, `adam`, `adamw`, `rmsprop`, `adagrad`, `lion`, `muon` or `from_rule`.

    Each means what PyTorch's does.
    """

    kind: str
    learning_rate: float
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    centered: bool = False
    lr_decay: float = 0.0
    no_decay: tuple[str, ...] = ()
    grad_clip: float | None = None
    accumulation: int = 1
    reduction: str | None = None
    ns_steps: int = 0
    ns_coefficients: tuple[float, ...] = ()
    adjust_lr: str | None = None
    rule: OwnRule | None = None
    numbers: tuple[tuple[str, float], ...] = ()
    groups: tuple[Group, ...] = ()
    # Those below are set only where a PyTorch optimizer is read.
    dampening: float = 0.0
    amsgrad: bool = False
    maximize: bool = False
    decoupled: bool = False
    # How many more updates its parameters have had than the Session has made.
    head_start: int | None = None

    def __post_init__(self) -> None:
        for name in ("learning_rate", "momentum", "weight_decay", "epsilon", "lr_decay", "dampening"):
            object.__setattr__(self, name, real_number(getattr(self, name), name))
        for name, shown in (("beta1", "beta1"), ("beta2", "alpha" if self.kind == "rmsprop" else "beta2")):
            object.__setattr__(self, name, real_number(getattr(self, name), shown, below=1))
        for name in ("nesterov", "centered", "amsgrad", "maximize", "decoupled"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        object.__setattr__(self, "no_decay", _patterns(self.no_decay, "without_decay"))
        if self.grad_clip is not None:
            object.__setattr__(self, "grad_clip", real_number(self.grad_clip, "the largest gradient norm"))
            if not self.grad_clip:
                raise InputError(
                    "a largest gradient norm of 0 would stop all learning: None turns clipping off"
                )
        object.__setattr__(
            self, "accumulation", whole_number(self.accumulation, "the batches of an update", 1)
        )
        if self.accumulation >= 2**31:
            raise InputError(f"cannot accumulate {self.accumulation} batches: the count must fit in int32")
        check_reduction(self.reduction)
        self._check_terms()

    def _check_terms(self) -> None:
        if self.kind not in KINDS or (self.kind == OWN) != (self.rule is not None):
            raise InputError(f"unknown optimizer {self.kind!r}: use one of {', '.join(KINDS[:-1])}")
        if self.momentum and self.kind not in ("sgd", "rmsprop", "muon"):
            raise InputError(f"{self.kind} takes no momentum")
        if self.nesterov and not (self.kind == "muon" or (self.kind == "sgd" and self.momentum)):
            raise InputError("nesterov needs SGD with a momentum above zero")
        if self.centered and self.kind != "rmsprop":
            raise InputError("only RMSProp can be centered")
        if self.kind == "muon":
            self._check_muon()
        if self.head_start is not None:
            whole_number(self.head_start, "the head start", -(2**31))

    def _check_muon(self) -> None:
        object.__setattr__(self, "ns_steps", whole_number(self.ns_steps, "ns_steps"))
        if self.ns_steps > _MOST_NS_STEPS:
            raise InputError(f"ns_steps must be at most {_MOST_NS_STEPS}, but got {self.ns_steps}")
        if not isinstance(self.ns_coefficients, tuple | list) or len(self.ns_coefficients) != 3:
            raise InputError(f"ns_coefficients must be three numbers, but got {self.ns_coefficients!r}")
        coefficients = tuple(signed_number(each, "ns_coefficients") for each in self.ns_coefficients)
        object.__setattr__(self, "ns_coefficients", coefficients)
        if not (isinstance(self.adjust_lr, str) and self.adjust_lr in RATE_ADJUSTMENTS):
            raise InputError(f"adjust_lr must be one of {list(RATE_ADJUSTMENTS)}, but got {self.adjust_lr!r}")

    @staticmethod
    def sgd(lr: float, momentum: float = 0, nesterov: bool = False, weight_decay: float = 0) -> "Optimizer":
        return Optimizer("sgd", lr, momentum, nesterov, weight_decay)

    @staticmethod
    def adam(
        lr: float, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, weight_decay: float = 0
    ) -> "Optimizer":
        return Optimizer("adam", lr, weight_decay=weight_decay, beta1=beta1, beta2=beta2, epsilon=epsilon)

    @staticmethod
    def adamw(
        lr: float, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, weight_decay: float = 0.01
    ) -> "Optimizer":
        return Optimizer("adamw", lr, weight_decay=weight_decay, beta1=beta1, beta2=beta2, epsilon=epsilon)

    @staticmethod
    def rmsprop(
        lr: float,
        alpha: float = 0.99,
        epsilon: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> "Optimizer":
        return Optimizer(
            "rmsprop",
            lr,
            momentum,
            weight_decay=weight_decay,
            beta2=alpha,
            epsilon=epsilon,
            centered=centered,
        )

    @staticmethod
    def adagrad(
        lr: float, lr_decay: float = 0, weight_decay: float = 0, epsilon: float = 1e-10
    ) -> "Optimizer":
        return Optimizer("adagrad", lr, weight_decay=weight_decay, epsilon=epsilon, lr_decay=lr_decay)

    @staticmethod
    def lion(lr: float, beta1: float = 0.9, beta2: float = 0.99, weight_decay: float = 0) -> "Optimizer":
        """Moves each weight by the rate, against the sign of a mean of its gradients. Decay is AdamW's."""
        return Optimizer("lion", lr, weight_decay=weight_decay, beta1=beta1, beta2=beta2)

    @staticmethod
    def muon(
        lr: float,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float = 0.1,
        ns_steps: int = 5,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        epsilon: float = 1e-7,
        adjust_lr: str = "original",
    ) -> "Optimizer":
        """For matrices alone, so it is usually a group's: see `with_group`."""
        return Optimizer(
            "muon",
            lr,
            momentum,
            nesterov,
            weight_decay,
            epsilon=epsilon,
            ns_steps=ns_steps,
            ns_coefficients=ns_coefficients,
            adjust_lr=adjust_lr,
        )

    @staticmethod
    def from_rule(rule: Rule, lr: float, state: StateShapes = (), **numbers: float) -> "Optimizer":
        """[Your own](../guide/optimizers.md#rules-of-your-own), in Graph operators.

        `rule(g, weight, gradient, state, numbers)` returns the new weight and a dict of the new state.
        `state` names tensors of the weight's shape, or is a function from that shape to a dict of shapes.
        """
        return Optimizer(OWN, lr, rule=own_rule(rule, state), numbers=checked_numbers(numbers))

    def with_group(self, optimizer: "Optimizer", *patterns: str) -> "Optimizer":
        """A copy that leaves the parameters that match these shell patterns to another rule and numbers.

        The latest group that matches a parameter has it.
        """
        check_optimizer(optimizer)
        if not patterns:
            raise InputError("with_group needs the patterns of the group's parameters, such as '*.weight'")
        if optimizer.groups or optimizer.grad_clip or optimizer.accumulation > 1 or optimizer.reduction:
            raise InputError(
                "groups, clipping and accumulation belong to the whole optimizer, not to a group"
            )
        group = Group(_patterns(patterns, "with_group"), optimizer, self.learning_rate)
        return replace(self, groups=(*self.groups, group))

    def without_decay(self, *patterns: str) -> "Optimizer":
        """A copy whose weight decay leaves alone the parameters that match these shell patterns too."""
        return replace(self, no_decay=(*self.no_decay, *patterns))

    def with_grad_clip(self, max_norm: float | None) -> "Optimizer":
        """A copy that first clips the gradients by their global norm, as `clip_grad_norm_` does."""
        return replace(self, grad_clip=max_norm)

    def with_accumulation(self, batches: int, reduction: str | None = None) -> "Optimizer":
        """A copy that makes one update from so many steps, as if their batches were one.

        `reduction` says whether the loss is a "mean" or a "sum" over the batch, where the graph does not.
        """
        return replace(self, accumulation=batches, reduction=check_reduction(reduction) or self.reduction)

    def __repr__(self) -> str:
        given = ((field, getattr(self, field.name)) for field in fields(self)[2:] if field.name != "groups")
        rest = "".join(f", {field.name}={value!r}" for field, value in given if value != field.default)
        text = f"Optimizer({self.kind!r}, {self.learning_rate!r}{rest})"
        for (patterns, own, _), rate in zip(self.groups, rates_of(self)[1:], strict=True):
            text += f".with_group({replace(own, learning_rate=rate)!r}, {', '.join(map(repr, patterns))})"
        return text


def _patterns(given: Any, method: str) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"{method} takes patterns of names, such as '*.bias', but got {patterns!r}")
    return patterns


def at_rate(optimizer: Optimizer, rate: float) -> Optimizer:
    """A copy with another rate. That may be wanted before every step, so the rest is not checked again."""
    rate = real_number(rate, "learning_rate")
    if not all(group.beside for group in optimizer.groups):
        raise InputError("a group's rate keeps its ratio to the optimizer's, which was 0: make it anew")
    return unchecked_copy(optimizer, learning_rate=rate)


def unchecked_copy(optimizer: Optimizer, **changes: Any) -> Optimizer:
    copy = object.__new__(Optimizer)
    vars(copy).update(vars(optimizer), **changes)
    return copy


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """By the group's number. Group 0 is the optimizer itself, with the parameters that no other has."""
    return [optimizer, *(group.optimizer for group in optimizer.groups)]


def rates_of(optimizer: Optimizer) -> list[float]:
    rate = optimizer.learning_rate
    return [
        rate,
        *(own.learning_rate * (rate / beside if beside else 1) for _, own, beside in optimizer.groups),
    ]


def check_reduction(reduction: Any) -> str | None:
    if reduction is not None and not (isinstance(reduction, str) and reduction in REDUCTIONS):
        raise InputError(f'reduction must be "mean", "sum" or None, but got {reduction!r}')
    return reduction


def check_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"an optimizer is made as in Optimizer.adam(1e-3), but got {optimizer!r}")
    return optimizer
