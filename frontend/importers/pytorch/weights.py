"""Declaring a weight. One in bfloat16 or float16 is stored in its own type for as long as it is frozen."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ....ir.state.packed import InMemory, Streamed
from ....ir.state.storage import HALVES
from ...graph import Graph
from ...tensor import Tensor
from .aten.call import array_of, dtype_name

_STORAGES = {dtype: storage for storage, dtype in HALVES.items()}
_elsewhere = WeakIdKeyDictionary()


def take_values_from(parameter: Any, values: Streamed) -> None:
    """An import gives that parameter these values in place of its own."""
    _elsewhere[parameter] = values


def declared_weight(g: Graph, name: str, x: Any, trainable: bool, with_values: bool = True) -> Tensor:
    dtype, init = dtype_name(x.dtype), _elsewhere.get(x)
    if with_values and init is None:
        init = _in_own_type(x) if dtype in _STORAGES and x.isfinite().all() else array_of(x)
    parameter = g.parameter(name, tuple(x.shape), init, trainable)
    if dtype in _STORAGES:
        g._storage[name] = _STORAGES[dtype]
    return parameter


def _in_own_type(x: Any) -> Any:
    """Not for a mask, whose infinities a checkpoint must be able to compare with its declared array."""
    bits = x.detach().to("cpu", copy=True).reshape(-1).view(torch.int16)
    return InMemory(dtype_name(x.dtype), bits.numpy().view("<u2"))
