"""PyTorch's `scan`. Its body is traced once, in line, between two operators of our own."""

import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .marks import ops

_MODULE: Any = importlib.import_module("torch._higher_order_ops.scan")
_RUNNER = "_maybe_compile_and_run_fn"


def _traced(body: Callable[..., Any], init: list[Any], xs: list[Any]) -> Any:
    token, *given = ops.enter_scan(init, xs)
    made, structure = pytree.tree_flatten(body(*given))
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
