"""The function `gk.compile`, which imports PyTorch only when it is called."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from ...frontend.importers import require_torch
from ...ir.support.errors import InputError
from ..build.sessions import BuildOptions

if TYPE_CHECKING:
    from .step import CompiledStep


class StepOptions(BuildOptions, total=False):
    named_sizes: Mapping[str, Mapping[int, str]] | None
    recompute: int | None
    reduction: str | None


def compile(
    model: Any,
    optimizer: Any,
    loss: Callable[..., Any] | None = None,
    *,
    clip: float | None = None,
    accumulate: int = 1,
    **keywords: Unpack[StepOptions],
) -> "CompiledStep":
    """A function that makes one [training step](../guide/your-own-loop.md) of a PyTorch model and optimizer.

    `loss(model, *args, **kwargs)` returns the loss, or a tuple that starts with it. By default that is the
    model's result, or its `loss`. The keywords are device, precision, seed, tuning, named_sizes, bounds,
    recompute and reduction.
    """
    if "torch" not in sys.modules:
        raise InputError(f"gk.compile needs a torch.nn.Module, but got a {type(model).__name__}")
    require_torch()
    from .settings import Settings
    from .step import CompiledStep

    return CompiledStep(Settings(model, optimizer, loss, clip, accumulate, keywords))
