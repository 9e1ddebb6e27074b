"""What a case is, and the inputs and wrappers that several libraries' cases share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

ROWS, CLASSES = 3, 5

Inputs = dict[str, Any]


class Case(NamedTuple):
    """`make` gives a module and its keyword arguments. The module returns a mapping with a "loss"."""

    field: str
    library: str
    make: Callable[[], tuple[Any, Inputs]]


class WithLoss(torch.nn.Module):
    def __init__(self, model: Any, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, **inputs: Any) -> dict[str, Any]:
        return {"loss": self.loss(self.model, **inputs)}


def padding_mask(length: int) -> Any:
    """The first row is full, and each later one is shorter."""
    lengths = length - torch.arange(ROWS) * (length // 4)
    return (torch.arange(length) < lengths[:, None]).long()


def classes(*shape: int) -> Any:
    return torch.randint(CLASSES, (ROWS, *shape))


def images(size: int, channels: int = 3) -> Any:
    return torch.randn(ROWS, channels, size, size)
