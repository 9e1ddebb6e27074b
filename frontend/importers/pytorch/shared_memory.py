"""Tensors that share memory. Where training changes it, one is the parameter and the rest are its views."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...graph import Graph
from ...tensor import Tensor
from ..common.refusals import Refusals, refuse_unless
from .tensor_state import tensors_held


class View(NamedTuple):
    """`places` counts the owner's elements in the order of memory: the first of a run, or each of them."""

    owner: Any
    places: int | np.ndarray


def _trains(x: Any) -> bool:
    return isinstance(x, torch.nn.Parameter) and x.requires_grad


def _span(x: Any) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _memory_order(x: Any) -> list[int]:
    return sorted(range(x.ndim), key=lambda axis: -x.stride(axis))


def _neighbourhoods(tensors: Collection[Any]) -> Iterator[set[Any]]:
    """Groups whose ranges of addresses meet."""
    group: set[Any] = set()
    reach = ("", 0)
    for x in sorted(tensors, key=lambda x: (str(x.device), x.data_ptr())):
        if (str(x.device), x.data_ptr()) >= reach:
            yield group
            group = set()
        group.add(x)
        reach = max(reach, (str(x.device), _span(x)[1]))
    yield group


def _view(x: Any, owner: Any, owner_name: str) -> View | None:
    """None if they have no element in common, as with two halves of a matrix's columns."""
    (start, stop), (first, end) = _span(x), _span(owner)
    if stop <= first or end <= start:
        return None
    width, partly = x.element_size(), f"it shares a part of its memory with {owner_name!r}"
    refuse_unless(x.dtype == owner.dtype, f"it shares memory with {owner_name!r}, which has another dtype")
    laid, laid_owner = (each.permute(_memory_order(each)) for each in (x, owner))
    if laid.is_contiguous() and laid_owner.is_contiguous():
        refuse_unless(first <= start and stop <= end, partly)
        return View(owner, (start - first) // width)
    low = min(start, first)
    numbers = torch.full([(max(stop, end) - low) // width], -1, dtype=torch.int32)
    owned = numbers.as_strided(laid_owner.shape, laid_owner.stride(), (first - low) // width)
    owned.copy_(torch.arange(owner.numel()).view(owned.shape))
    places = numbers.as_strided(x.shape, x.stride(), (start - low) // width).numpy()
    if places.max() < 0:
        return None
    refuse_unless(places.min() >= 0, partly)
    return View(owner, places)


def views_among(names: Mapping[Any, str], refusals: Refusals) -> dict[Any, View]:
    """Of the tensors in `names`, those that lie within one that trains."""
    views: dict[Any, View] = {}
    ranks = {x: (not _trains(x), -x.numel(), n) for n, x in enumerate(names)}
    stored = [x for x in names if x.layout is torch.strided and x.numel() and x.data_ptr()]
    for group in _neighbourhoods(stored):
        owners: list[Any] = []
        for x in sorted(group, key=ranks.__getitem__):
            with refusals.noting("weights", repr(names[x])):
                if view := next(filter(None, (_view(x, owner, names[owner]) for owner in owners)), None):
                    views[x] = view
                elif _trains(x):
                    owners.append(x)
    return views


def _sharing(*names: str) -> str:
    return f"{min(names)!r} and {max(names)!r} share memory, but a tensor that is updated needs its own"


def refuse_shared_state(used: Mapping[Any, str], updated: Collection[Any], refusals: Refusals) -> None:
    """Each of the `updated` becomes a parameter of its own, whose writes no other tensor would see."""
    stored = [x for x in used if x.layout is torch.strided and x.numel() and x.data_ptr()]
    for group in _neighbourhoods(stored):
        for x in sorted(group.intersection(updated), key=used.__getitem__):
            for other in sorted(group - {x}, key=used.__getitem__):
                with refusals.noting("weights", repr(used[x])):
                    refuse_unless(_view(x, other, used[other]) is None, _sharing(used[x], used[other]))


def shared_state(module: Any, written: Collection[str]) -> str | None:
    """The refusal, if a tensor starts where one that is updated does. PyTorch cannot trace such a write."""
    names: dict[int, list[str]] = {}
    for name, x in tensors_held(module).items():
        if x.layout is torch.strided and not torch.nn.parameter.is_lazy(x) and x.data_ptr():
            names.setdefault(x.data_ptr(), []).append(name)
    shared = (each for each in names.values() if len(each) > 1)
    updated = (each for each in shared if any("running_" in name or name in written for name in each))
    return next((_sharing(*each[:2]) for each in updated), None)


def viewed(g: Graph, parameter: Tensor, view: View, x: Any) -> Tensor:
    """`x` in terms of its owner's parameter."""
    owner, places = view
    if x.is_set_to(owner) and x.requires_grad == owner.requires_grad:
        return parameter
    result = g.transpose(parameter, _memory_order(owner))
    if isinstance(places, np.ndarray):
        result = g.take(result, g.constant(places))
    else:
        shape = tuple(x.shape[axis] for axis in _memory_order(x))
        if x.numel() < owner.numel():
            result = g.reshape(result, -1)[places : places + math.prod(shape)]
        result = g.transpose(g._reshape(result, shape), np.argsort(_memory_order(x)).tolist())
    return result if x.requires_grad else g.stop_gradient(result)
