"""PyTorch's `scan`. Its body is traced once, in line, between two operators of our own."""

import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..common.refusals import refuse_unless
from .marks import ops

_MODULE: Any = importlib.import_module("torch._higher_order_ops.scan")
SCAN = torch.ops.higher_order.scan
_RUNNER = "_maybe_compile_and_run_fn"


class _Outsiders(torch.overrides.TorchFunctionMode):
    """The tensors that calls read but did not make, each with the count of writes that it had at first."""

    def __init__(self) -> None:
        super().__init__()
        self.versions: list[tuple[Any, int]] = []
        self._known: dict[int, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in pytree.tree_leaves((args, kwargs)):
            if isinstance(x, torch.Tensor) and id(x) not in self._known and not x.is_inference():
                self._known[id(x)] = x
                self.versions.append((x, x._version))
        result = func(*args, **(kwargs or {}))
        self._known |= {id(x): x for x in pytree.tree_leaves(result)}
        return result


def traced(tokens: list[Any], body: Callable[..., Any], init: Any, xs: Any, shared: Any = ()) -> Any:
    """The body's checks, which it adds to `tokens`, become part of its own results."""
    (token, *given), earlier = ops.enter_scan(list(init), list(xs)), len(tokens)
    with _Outsiders() as outsiders:
        made, structure = pytree.tree_flatten(body(*given, *shared))
    refuse_unless(
        all(x._version == version for x, version in outsiders.versions),
        "scan's body writes in place to a tensor that it did not make: return the new value as a carry",
    )
    tensors = [x for x in made if isinstance(x, torch.Tensor)]
    if tokens[earlier:] and tensors:
        tensors, tokens[earlier:] = ops.finish(tensors, tokens[earlier:]), []
    results = iter(ops.leave_scan(tensors, token, len(init)))
    return pytree.tree_unflatten(
        [next(results) if isinstance(x, torch.Tensor) else x for x in made], structure
    )


def outlined(body: Callable[..., Any], init: Any, xs: Any, shared: Any) -> list[Any]:
    """Results of the right shapes, from as many trips as a gradient needs to reach every carry."""
    carries, count = list(init), len(init)
    for _ in range(min(count + 1, xs[0].shape[0])):
        made = body(*carries, *(x[0] for x in xs), *shared)
        carries = list(made[:count])
    stacks = (y if y is None else y.expand(xs[0].shape[0], *y.shape) for y in made[count:])
    return [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in (*carries, *stacks)]


def scan_replacement(tokens: list[Any]) -> tuple[Any, str, Callable[..., Any]]:
    """For what `scan` calls once it has flattened its operands, and put their axis first and in order."""
    thread, own = threading.get_ident(), getattr(_MODULE, _RUNNER)

    def run(function: Any, *operands: Any) -> Any:
        return traced(tokens, *operands) if threading.get_ident() == thread else own(function, *operands)

    return _MODULE, _RUNNER, run
