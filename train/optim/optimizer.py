"""Optimizers, as descriptions: the update itself is compiled into the step."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ...ir.state import update_rule
from ...ir.state.ranks import REDUCTIONS
from ...ir.state.update_rule import UpdateRule
from ...ir.support.errors import InputError
from ..engine.arrays import real_number, whole_number


@dataclass(frozen=True, repr=False)
class Optimizer:
    """Make one with `sgd`, `adam`, `adamw`, `rmsprop` or `adagrad`. Each means what PyTorch's does."""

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

    def __post_init__(self) -> None:
        for name in ("learning_rate", "momentum", "weight_decay", "epsilon", "lr_decay"):
            object.__setattr__(self, name, real_number(getattr(self, name), name))
        for name, shown in (("beta1", "beta1"), ("beta2", "alpha" if self.kind == "rmsprop" else "beta2")):
            object.__setattr__(self, name, real_number(getattr(self, name), shown, below=1))
        for name in ("nesterov", "centered"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        patterns = tuple(self.no_decay) if isinstance(self.no_decay, tuple | list) else (self.no_decay,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise InputError(f"without_decay takes patterns of names, such as '*.bias', but got {patterns!r}")
        object.__setattr__(self, "no_decay", patterns)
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
        rule_of(self, ema=False)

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
        given = ((field, getattr(self, field.name)) for field in fields(self)[2:])
        rest = "".join(f", {field.name}={value!r}" for field, value in given if value != field.default)
        return f"Optimizer({self.kind!r}, {self.learning_rate!r}{rest})"


def check_reduction(reduction: Any) -> str | None:
    if reduction is not None and not (isinstance(reduction, str) and reduction in REDUCTIONS):
        raise InputError(f'reduction must be "mean", "sum" or None, but got {reduction!r}')
    return reduction


def check_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"an optimizer is made as in Optimizer.adam(1e-3), but got {optimizer!r}")
    return optimizer


def rule_of(optimizer: Optimizer, ema: bool) -> UpdateRule:
    return UpdateRule(
        optimizer.kind,
        optimizer.momentum > 0,
        optimizer.nesterov,
        optimizer.weight_decay > 0,
        optimizer.centered,
        ema,
        undecayed=optimizer.no_decay if optimizer.weight_decay else (),
        clip=optimizer.grad_clip is not None,
        accumulate=optimizer.accumulation > 1,
        reduction=optimizer.reduction,
    )


def settings_of(optimizer: Optimizer, ema_decay: float | None) -> np.ndarray:
    return update_rule.settings(
        optimizer.learning_rate,
        momentum=optimizer.momentum,
        weight_decay=optimizer.weight_decay,
        epsilon=optimizer.epsilon,
        lr_decay=optimizer.lr_decay,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        ema_decay=ema_decay or 0.0,
    )
