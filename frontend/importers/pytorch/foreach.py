"""PyTorch's operators on lists of tensors, which its optimizers and its clipping use, tensor by tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..common.refusals import refuse_unless

# Each means what the tensors' method of that name does.
_AS_METHODS = """
    abs acos add asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max mul neg reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh
    trunc zero
"""


def _method(name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


def _scaled(name: str, x: Any, tensor1: Any, tensor2: Any, value: Any = 1) -> Any:
    refuse_unless(not isinstance(value, torch.Tensor), f"_foreach_{name} needs its factors as numbers")
    return getattr(x, name)(tensor1, tensor2, value=value)


def _norm(x: Any, ord: Any = 2, dtype: Any = None) -> Any:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


def _on_each(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    lengths = {len(x) for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)}
    refuse_unless(len(lengths) == 1, "the lists of a foreach operator must have one length")

    def at(x: Any, n: int) -> Any:
        return x[n] if isinstance(x, list | tuple) else x

    return tuple(
        function(*(at(x, n) for x in args), **{name: at(x, n) for name, x in kwargs.items()})
        for n in range(lengths.pop())
    )


def _meanings() -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {"norm": _norm, "pow": torch.pow, "pow_": torch.Tensor.pow_}
    methods = {name: name for name in _AS_METHODS.split()} | {"maximum": "clamp_min", "minimum": "clamp_max"}
    for end in ("", "_"):
        found |= {name + end: functools.partial(_method, own + end) for name, own in methods.items()}
        found |= {name + end: functools.partial(_scaled, name + end) for name in ("addcmul", "addcdiv")}
    return found


FOREACH: dict[Any, Callable[..., Any]] = {
    getattr(torch, f"_foreach_{name}"): functools.partial(_on_each, meaning)
    for name, meaning in _meanings().items()
    if hasattr(torch, f"_foreach_{name}")
}
