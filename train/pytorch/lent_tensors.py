"""A model's and an optimizer's tensors as a Session's slots, where the device works in PyTorch's memory."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...backends.runtime import Device, Memory
from ...ir.types import TensorType
from .tensors import blank, borrow, fits

_MARKS = (torch.Tensor.data_ptr, torch.Tensor.is_contiguous, torch.Tensor.numel)


class Lent:
    """A tensor that kernels cannot use where it lies has a copy, which each call brings up to date.

    So have those whose ids are among the `restless`, whose `.data` keeps being replaced. Slots are float32,
    but for the `halves`, which have the dtype of their frozen tensors.
    """

    def __init__(
        self,
        device: Device,
        tensors: Mapping[str, torch.Tensor],
        halves: Mapping[str, str],
        restless: Collection[int],
    ) -> None:
        self._tensors = dict(tensors)
        self._copies = {
            slot: blank(TensorType(tuple(x.shape), halves.get(slot, "float32")), x.device)
            for slot, x in tensors.items()
            if (x.dtype is not torch.float32 and slot not in halves) or not fits(x) or id(x) in restless
        }
        self.memory: dict[str, Memory] = {
            slot: borrow(device, self._copies.get(slot, x), lasting=True) for slot, x in tensors.items()
        }
        # Without the spare one that follows an odd number of halves.
        self._copies = {
            slot: copy.view(-1)[: tensors[slot].numel()].view(tensors[slot].shape)
            for slot, copy in self._copies.items()
        }
        self._lent = [x for slot, x in tensors.items() if slot not in self._copies]
        self._marks = self._marks_now()
        self._copied = [
            (tensors[slot], x.dtype, x.device, x.shape) for slot in self._copies for x in [tensors[slot]]
        ]
        self.expect_writes(())

    def _marks_now(self) -> list[list[Any]]:
        return [list(map(mark, self._lent)) for mark in _MARKS]

    def moved(self) -> list[torch.Tensor]:
        """The tensors that are no longer where they were, or as they were."""
        found = [x for x, *kind in self._copied if [x.dtype, x.device, x.shape] != kind]
        if (marks := self._marks_now()) != self._marks:
            pairs = zip(self._lent, zip(*marks, strict=True), zip(*self._marks, strict=True), strict=True)
            found += [x for x, now, before in pairs if now != before]
        return found

    def copies_any(self) -> bool:
        """Whether the next step copies a tensor, whose memory may then have changed without being `moved`."""
        return bool(self._copies)

    def expect_writes(self, slots: Collection[str]) -> None:
        written = [slot for slot in self._tensors if slot in slots]
        self._written = [self._tensors[slot] for slot in written if slot not in self._copies]
        self._returning = [
            (self._tensors[slot], self._copies[slot]) for slot in written if slot in self._copies
        ]

    def before_step(self) -> None:
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), [x for x, *_ in self._copied])

    def after_step(self) -> None:
        torch.autograd.graph.increment_version(self._written)
        if self._returning:
            with torch.no_grad():
                for x, values in self._returning:
                    # A mean over ranks may be a little off a whole number.
                    x.copy_(values if x.is_floating_point() else values.round())
