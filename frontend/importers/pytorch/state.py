"""The state that a module keeps between calls, which a trace would silently hold still."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..common.refusals import refuse_unless

CHANGES_STATE = "a forward pass may change only batch norm's statistics"


def tensors_held(module: Any) -> dict[str, Any]:
    """Its buffers, and the tensors that are plain attributes."""
    return {
        f"{path}.{name}".removeprefix("."): x
        for path, each in module.named_modules()
        for name, x in (*vars(each).items(), *each._buffers.items())
        if isinstance(x, torch.Tensor)
    }


def refuse_if_read(program: Any, replaced: Collection[str]) -> None:
    """The forward pass assigned to `replaced`, which is harmless if it never reads their old values."""
    given = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, given, strict=True):
        name = str(spec.target).removeprefix("module.")
        refuse_unless(not (name in replaced and node.users), f"it assigns to {name!r}, but {CHANGES_STATE}")


def held_in_eval(module: Any) -> list[Any]:
    """The parts that stay in `eval()` in training: none if all are in it, as in a model just loaded."""
    frozen = [each for each in module.modules() if not each.training]
    return frozen if any(each.training for each in module.modules()) else []


def refuse_if_modes_change_weights(module: Any) -> None:
    """As when `eval()` merges an adapter into its layer. Both modes of a Graph read the same weights."""
    for path, each in module.named_modules():
        if type(each).train is not torch.nn.Module.train:
            sums, mode = [], each.training
            for training in (False, True):
                each.train(training)
                sums.append([repr(x.detach().sum().item()) for x in each.parameters()])
            each.train(mode)
            refuse_unless(sums[0] == sums[1], f"train() of {path or 'the module'} changes its weights")


def cumulative_norms(module: Any) -> list[str]:
    """The batch norms whose momentum depends on their count of batches."""
    return [
        path
        for path, each in module.named_modules()
        if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)
        and each.track_running_stats
        and each.momentum is None
    ]


@contextlib.contextmanager
def tracing(module: Any) -> Iterator[None]:
    """Leaves the module and PyTorch as they were. A trace really writes to tensors that are not buffers."""
    modes = {each: each.training for each in module.modules()}
    buffers = set(module.buffers())
    plain = {
        x: (x._version, x.detach().clone())
        for x in set(tensors_held(module).values()) - buffers
        if not x.is_inference()
    }
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for each, mode in modes.items():
            each.training = mode
        for x, (version, values) in plain.items():
            if x._version != version:
                x.detach().copy_(values)
