"""Between the tensors of a call, in any order of axes and on any device, and the memory that a plan uses."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ....frontend.importers.pytorch.dynamo.survey import Layout
from ....ir.support.errors import DeviceError, InputError
from ..tensors import fits, restored, stored


def common_place(layouts: Iterable[Layout]) -> torch.device:
    """Tensors on the CPU may be among a card's, as PyTorch's own scalars are."""
    places = {layout.device for layout in layouts if layout.device.type != "cpu"}
    if len(places) > 1:
        names = " and ".join(sorted(map(str, places)))
        raise DeviceError(f"one graph has tensors on {names}: compile each device's part of the model alone")
    return places.pop() if places else torch.device("cpu")


def lies_ready(x: Any, layout: Layout, place: torch.device) -> bool:
    return x.device == place and not layout.permuted and layout.room is None and fits(x)


def in_memory(x: Any, layout: Layout, place: torch.device) -> Any:
    """A view where that will do, and otherwise a copy."""
    x = x.permute(layout.order) if layout.permuted else x
    if x.device != place:
        # The driver has read memory that is not pinned by the time that it returns.
        x = x.to(place, non_blocking=not x.is_pinned())
    return stored(x, layout.type.dtype, layout.room)


def from_memory(raw: Any, layout: Layout) -> Any:
    x = restored(raw, layout.type)
    x = x.permute(layout.inverse).detach() if layout.permuted else x
    return x if x.device == layout.device else x.to(layout.device)


class SharedMemoryCheck:
    """A trace takes its inputs to be apart, which matters where it changes one."""

    def __init__(self, examples: Sequence[Any], changed: Sequence[int]) -> None:
        self._changed, self._passed = set(changed), list[int]()
        self._spans = [
            (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize
            if x.numel()
            else 0
            for x in examples
        ]

    def __call__(self, inputs: Sequence[Any]) -> None:
        if not self._changed or (starts := list(map(torch.Tensor.data_ptr, inputs))) == self._passed:
            return
        end = end_of_changed = 0
        for number in sorted(range(len(starts)), key=starts.__getitem__):
            start, span, is_changed = starts[number], self._spans[number], number in self._changed
            if span and start < (end if is_changed else end_of_changed):
                raise InputError(
                    "a compiled graph changes a tensor in place that shares memory with another of its "
                    f"inputs, one of them of shape {list(inputs[number].shape)}: give it a clone of either"
                )
            end = max(end, start + span)
            end_of_changed = max(end_of_changed, start + span) if is_changed else end_of_changed
        self._passed = starts
