"""What a PyTorch optimizer becomes in a step: rules in the plan, or itself, run on the step's gradients."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from ...ir.state import update_rule
from ..optim.optimizer import Optimizer
from .optimizers import Change, OptimizerReading, why_unreadable
from .settings import Settings

_GRADIENT = "gradient"
_grad_of = operator.attrgetter("grad")


def _keep_gradient(g: Any, weight: Any, gradient: Any, state: Any, numbers: Any) -> tuple[Any, Any]:
    return weight, {_GRADIENT: gradient}


class OwnUpdate:
    """As an OptimizerReading. The plan still accumulates, clips, unscales and sums over ranks."""

    def __init__(self, settings: Settings, trained: Mapping[str, torch.Tensor], made: int) -> None:
        self._optimizers, self._trained, self._made = settings.optimizers, list(trained.values()), made
        rule = Optimizer.from_rule(_keep_gradient, 0.0, (_GRADIENT,))
        self.optimizer = rule.with_grad_clip(settings.clip).with_accumulation(settings.accumulate)
        self.tensors = {
            update_rule.state(_GRADIENT, name): torch.zeros(x.shape, dtype=torch.float32, device=x.device)
            for name, x in trained.items()
        }

    def poll(self) -> Change:
        return Change.NONE

    def publish(self, made: int) -> None:
        is_due, self._made = made > self._made, made
        if is_due:
            # An optimizer may keep a gradient, so each update has its own.
            for x, gradient in zip(self._trained, self.tensors.values(), strict=True):
                x.grad = torch.empty_like(x, requires_grad=False).copy_(gradient)
            for optimizer in self._optimizers:
                optimizer.step()


Update = OptimizerReading | OwnUpdate


def update_for(settings: Settings, trained: Mapping[str, torch.Tensor], made: int) -> Update:
    """`made` counts the Session's updates so far."""
    if reason := why_unreadable(settings.optimizers):
        settings.warn_once(f"the optimizer runs as itself, on the gradients left in .grad, since {reason}")
        return OwnUpdate(settings, trained, made)
    return OptimizerReading(settings.optimizers, trained, made, settings.clip, settings.accumulate)


def drop_gradients(parameters: list[torch.Tensor]) -> None:
    """A step starts as after `zero_grad`."""
    for x, gradient in zip(parameters, map(_grad_of, parameters), strict=True):
        if gradient is not None:
            x.grad = None
