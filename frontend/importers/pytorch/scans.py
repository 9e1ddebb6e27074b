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


def _traced(body: Callable[..., Any], init: list[Any], xs: list[Any]) -> Any:
    token, *given = ops.enter_scan(init, xs)
    with _Outsiders() as outsiders:
        made, structure = pytree.tree_flatten(body(*given))
    refuse_unless(
        all(x._version == version for x, version in outsiders.versions),
        "scan's body writes in place to a tensor that it did not make: return the new value as a carry",
    )
    tensors = [x for x in made if isinstance(x, torch.Tensor)]
    results = iter(ops.leave_scan(tensors, token, len(init)))
    return pytree.tree_unflatten(
        [next(results) if isinstance(x, torch.Tensor) else x for x in made], structure
    )


def scan_replacement() -> tuple[Any, str, Callable[..., Any]]:
    """For what `scan` calls once it has flattened its operands, and put their axis first and in order."""
    thread, own = threading.get_ident(), getattr(_MODULE, _RUNNER)

    def run(function: Any, *operands: Any) -> Any:
        return _traced(*operands) if threading.get_ident() == thread else own(function, *operands)

    return _MODULE, _RUNNER, run
