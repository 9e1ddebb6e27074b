"""Weights that a forward pass freezes for a while. A trace notes `requires_grad` only as it was before."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..common.refusals import refuse_unless
from .hooks import backward_steps

_SETTERS = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)


class Freezing:
    def __init__(self) -> None:
        # By the id of each weight that is frozen now.
        self._detached: dict[int, Any] = {}

    @staticmethod
    def is_switch(func: Any, args: Any) -> bool:
        return func in _SETTERS and isinstance(args[0], torch.nn.Parameter)

    def switch(self, x: Any, requires_grad: bool = True) -> Any:
        if requires_grad:
            refuse_unless(x.requires_grad, "it switches on requires_grad of a frozen weight: do that outside")
            self._detached.pop(id(x), None)
        elif x.requires_grad:
            self._detached[id(x)] = x.detach()
        return x

    def applied_to(self, given: Any) -> Any:
        if not self._detached:
            return given
        return pytree.tree_map(lambda x: self._detached.get(id(x), x), given)

    def check_end(self, outputs: list[Any]) -> None:
        """PyTorch drops the gradient of a weight that is frozen when the backward pass runs."""
        steps = backward_steps(outputs) if self._detached else ()
        refuse_unless(
            not any(id(getattr(each, "variable", None)) in self._detached for each in steps),
            "it uses a weight and then leaves it frozen: freeze it first",
        )
