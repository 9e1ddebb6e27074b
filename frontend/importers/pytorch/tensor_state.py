"""The state that a module keeps between calls, which a trace would silently hold still."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..common.refusals import refuse_unless
from .aten.nodes import inputs_of
from .marks import ops

CHANGES_STATE = "a forward pass may change only buffers and weights that do not train, in a fixed shape"


def tensors_held(module: Any) -> dict[str, Any]:
    """Its buffers, and the tensors that are plain attributes."""
    return {
        f"{path}.{name}".removeprefix("."): x
        for path, each in module.named_modules()
        for name, x in (*vars(each).items(), *each._buffers.items())
        if isinstance(x, torch.Tensor)
    }


def versions(module: Any) -> dict[str, int]:
    """PyTorch's count of the writes to each weight and buffer."""
    held = (*module.named_parameters(), *module.named_buffers())
    return {name: x._version for name, x in held if not x.is_inference()}


@contextlib.contextmanager
def on_copies(module: Any, names: Collection[str]) -> Iterator[list[Any]]:
    """Inside, those weights and buffers are the copies that it gives."""
    held = dict(module.named_parameters()) | dict(module.named_buffers())
    copies = {id(held[name]): held[name].clone() for name in names}
    stores = (store for each in module.modules() for store in (each._parameters, each._buffers))
    swapped = [(store, name, x) for store in stores for name, x in store.items() if id(x) in copies]
    for store, name, x in swapped:
        store[name] = copies[id(x)]
    try:
        yield list(copies.values())
    finally:
        for store, name, x in swapped:
            store[name] = x


def assignments_as_writes(module: Any, before: dict[str, Any], outputs: list[Any]) -> list[Any]:
    """Puts back each buffer that `forward` assigned to, with the new values in it. Returns the outputs."""
    writes = []
    for path, each in module.named_modules():
        for name, new in each._buffers.items():
            old = before.get(f"{path}.{name}".removeprefix("."))
            if old is not None and new is not None and new is not old and _type_of(new) == _type_of(old):
                writes.append((each._buffers, name, old, ops.stop_gradient(new.detach())))
    # An output may be a view of an old buffer.
    outputs = [x.clone() for x in outputs] if writes else outputs
    for buffers, name, old, values in writes:
        buffers[name] = old.copy_(values)
    return outputs


def _type_of(x: Any) -> str:
    """As text, since comparing a size that varies would fix it."""
    return f"{x.dtype} {x.shape}"


def refuse_if_read(program: Any, replaced: Collection[str]) -> None:
    """The forward pass assigned to `replaced`, which is harmless if it never reads their old values."""
    for spec, node in inputs_of(program):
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
            # Such attributes are checked here, and refused where they matter.
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for each, mode in modes.items():
            each.training = mode
        for x, (version, values) in plain.items():
            if x._version != version:
                x.detach().copy_(values)
