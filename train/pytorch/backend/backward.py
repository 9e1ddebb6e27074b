"""A region's backward pass. It is compiled for the results whose gradients come, when they first do."""

import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ....backends.runtime import Device
from ....frontend.importers.pytorch.dynamo.region import Region
from ....frontend.importers.pytorch.dynamo.survey import Survey
from ....ir.state import slots
from ....ir.support.errors import GradientError
from ..tensors import fits
from .launcher import Home, Launcher, packed
from .layouts import in_memory
from .plans import Plans

_KIND, _IS_CONTIGUOUS = operator.attrgetter("nbytes", "dtype", "device"), torch.Tensor.is_contiguous


class _Pass(NamedTuple):
    """A run works on the kept tensors, the incoming gradients, and new blocks for the inputs' gradients.

    blocks  the number of elements and the dtype of each
    views   each input's number, its gradient's block, and its first element's place there
    zeros   the inputs that have a gradient, though no value depends on them
    """

    launch: Launcher | None
    blocks: list[tuple[int, Any]]
    views: list[tuple[int, int, int]]
    zeros: list[int]


def kinds_of(kept: Sequence[Any]) -> list[Any]:
    return list(map(_KIND, kept))


def _as_saved(kept: Sequence[Any], kinds: list[Any], alignment: int) -> Sequence[Any]:
    """Hooks on saved tensors, and assignments to `.data`, may give back other memory than was saved."""
    addresses = list(map(torch.Tensor.data_ptr, kept))
    if kinds_of(kept) != kinds or 0 in addresses:
        raise GradientError(
            "a tensor that the backward pass needs has been freed, or given another size, dtype or device, "
            "since the forward pass"
        )
    if functools.reduce(operator.or_, addresses, 0) % alignment or not all(map(_IS_CONTIGUOUS, kept)):
        return [x if fits(x) else x.clone(memory_format=torch.contiguous_format) for x in kept]
    return kept


class Backward:
    """`kept` has the home of each slot that the forward pass leaves. `weights` are some of those tensors."""

    def __init__(
        self,
        region: Region,
        plans: Plans,
        device: Device,
        place: torch.device,
        kept: Mapping[str, Home],
        weights: Collection[int],
    ) -> None:
        self._region, self._plans, self._device, self._place = region, plans, device, place
        self._kept, self._weights, self._lock = kept, weights, threading.Lock()
        self._passes: dict[tuple[int, ...], _Pass] = {}
        self._elsewhere = [n for n, layout in enumerate(region.survey.inputs) if layout.device != place]

    def __call__(
        self, survey: Survey, kept: Sequence[Any], kinds: list[Any], incoming: Sequence[Any]
    ) -> list[Any]:
        """The gradient of each input. As in eager PyTorch it is None unless one that came reaches it."""
        place = self._place
        kept = _as_saved(kept, kinds, self._device.borrowed_alignment)
        present = tuple([n for n, x in enumerate(incoming) if x is not None])
        launch, sizes, views, zeros = self._passes.get(present) or self._compile(survey, present, len(kept))
        blocks = [torch.empty(count, dtype=dtype, device=place) for count, dtype in sizes]
        if launch:
            launch(
                [*kept, *[in_memory(incoming[n], survey.results[n].layout, place) for n in present], *blocks]
            )
        gradients: list[Any] = [None] * len(survey.inputs)
        for number, block, start in views:
            layout = survey.inputs[number]
            gradients[number] = blocks[block].as_strided(layout.shape, layout.strides, start)
        for number, layout in ((n, survey.inputs[n]) for n in zeros):
            gradients[number] = torch.zeros(layout.shape, dtype=layout.dtype, device=layout.device)
        for number in self._elsewhere:
            if gradients[number] is not None:
                gradients[number] = gradients[number].to(survey.inputs[number].device)
        return gradients

    def _compile(self, survey: Survey, present: tuple[int, ...], first: int) -> _Pass:
        with self._lock:
            if present not in self._passes:
                self._passes[present] = self._pass(survey, present, first)
            return self._passes[present]

    def _pass(self, survey: Survey, present: tuple[int, ...], first: int) -> _Pass:
        region = self._region
        reached = set().union(*(survey.results[n].reaches for n in present))
        homes = {**self._kept, **{slots.incoming(n): Home(first + at) for at, n in enumerate(present)}}
        # The weights' gradients share a block, which takes one allocation and has one address.
        groups = defaultdict(list)
        for number in sorted(reached & region.sources.keys()):
            groups[survey.inputs[number].dtype, -1 if number in region.weights else number].append(number)
        blocks, views = [], []
        for block, ((dtype, _), numbers) in enumerate(groups.items()):
            layouts = [survey.inputs[n] for n in numbers]
            offsets, nbytes = packed(((x.room or x.type).nbytes for x in layouts), self._device)
            blocks.append((nbytes // dtype.itemsize, dtype))
            for number, offset in zip(numbers, offsets, strict=True):
                homes[slots.gradient(str(number))] = Home(first + len(present) + block, offset)
                views.append((number, block, offset // dtype.itemsize))
        launch = None
        if views:
            absent = {slots.incoming(n) for n in survey.differentiable if n not in present}
            plan = self._plans.backward(absent, homes.keys())
            launch = Launcher(self._device, self._place, plan, homes, self._weights)
        return _Pass(launch, blocks, views, sorted(reached - region.sources.keys()))
