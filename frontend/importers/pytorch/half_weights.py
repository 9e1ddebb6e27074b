"""Weights in bfloat16 or float16, which are stored in their own type for as long as they are frozen."""

from typing import Any

import torch

from ....ir.state.packed import InMemory
from ....ir.state.storage import HALVES
from ...graph import Graph
from ...tensor import Tensor
from .aten.call import array_of, dtype_name

_STORAGES = {dtype: storage for storage, dtype in HALVES.items()}


def declared_weight(g: Graph, name: str, x: Any, trainable: bool, with_values: bool = True) -> Tensor:
    dtype, init = dtype_name(x.dtype), None
    if with_values:
        init = _in_own_type(x) if dtype in _STORAGES and x.isfinite().all() else array_of(x)
    parameter = g.parameter(name, tuple(x.shape), init, trainable)
    if dtype in _STORAGES:
        g._storage[name] = _STORAGES[dtype]
    return parameter


def _in_own_type(x: Any) -> Any:
    """Not for a mask, whose infinities a checkpoint must be able to compare with its declared array."""
    bits = x.detach().to("cpu", copy=True).reshape(-1).view(torch.int16)
    return InMemory(dtype_name(x.dtype), bits.numpy().view("<u2"))
