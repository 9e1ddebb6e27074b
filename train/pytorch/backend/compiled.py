"""A region at one set of sizes, as a function of PyTorch's tensors that its autograd can go through."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....frontend.analysis.fault_info import fault_message
from ....frontend.importers.pytorch.dynamo.region import Region
from ....frontend.importers.pytorch.dynamo.survey import Number, Output, Survey
from ....ir.state import slots
from ....ir.support.errors import GradientError, InputError
from ..tensors import blank, device_of
from .backward import Backward, kinds_of
from .launcher import Home, Launcher, packed
from .layouts import SharedMemoryCheck, common_place, from_memory, in_memory, lies_ready
from .plans import Plans

_FAULT = "gradkiln: an index or an integer is out of range, or a check failed. Run it on the CPU to see which"


class Passes:
    """A region's plans for some `bounds` of its named sizes, if it has any.

    A forward run works on a list of tensors: the inputs, the results, and then these four.

    saved  all that is kept for the backward pass alone
    seeds  the seed and the draw counter, from PyTorch's generator
    fault  the code of a failed check
    sizes  the true values of the named sizes
    """

    def __init__(self, region: Region, bounds: Mapping[str, int]) -> None:
        self.region, self.bounds, survey = region, bounds, region.survey
        place = self.place = common_place([*survey.inputs, *(each.layout for each in survey.results)])
        device = self.device = device_of(place)
        plans = Plans(region, device.spec, bounds)
        homes, self.saved_bytes = self._homes(plans)
        self.launch = Launcher(device, place, plans.forward, homes, region.weights)
        used = {buffer.slot for buffer in plans.forward.buffers} | plans.read
        self.draws, self.may_fault = slots.SEED in used, slots.FAULT in used
        self.kept = sorted({homes[slot].tensor for slot in plans.read})
        # PyTorch writes to these before the backward pass reads them.
        self.cloned = [n for n in survey.rewritten if n in self.kept]
        kept = {slot: Home(self.kept.index(homes[slot].tensor), homes[slot].offset) for slot in plans.read}
        weights = [n for n, number in enumerate(self.kept) if number in region.weights]
        self.backward = Backward(region, plans, device, place, kept, weights)
        self.constant = [n for n, result in enumerate(survey.results) if not result.reaches]

    def _homes(self, plans: Plans) -> tuple[dict[str, Home], int]:
        first, count = len(self.region.survey.inputs), len(self.region.survey.results)
        saved, seeds, fault, sizes = range(first + count, first + count + 4)
        offsets, nbytes = packed(plans.saved.values(), self.device)
        return {
            **{slot: Home(n) for n, slot in self.region.sources.items()},
            **{slots.output(n): Home(first + n) for n in range(count)},
            **{slot: Home(saved, at) for slot, at in zip(plans.saved, offsets, strict=True)},
            **{slots.SEED: Home(seeds), slots.DRAWS: Home(seeds, 16), slots.FAULT: Home(fault)},
            slots.SIZES: Home(sizes),
        }, nbytes


class Compiled:
    """`survey` is at the sizes of the `examples`, of which `sizes` are the named ones."""

    def __init__(
        self, passes: Passes, survey: Survey, examples: Sequence[Any], sizes: Mapping[str, int]
    ) -> None:
        region, place = passes.region, passes.place
        self.passes, self.survey, self._region = passes, survey, region
        self._differentiable = bool(survey.differentiable)
        self._copied = [n for n in region.sources if not lies_ready(examples[n], survey.inputs[n], place)]
        self._check = SharedMemoryCheck(examples, [*region.changed, *survey.rewritten])
        self._sizes = None
        if sizes:
            with torch.inference_mode(False):
                self._sizes = torch.tensor([sizes[x] for x in sorted(sizes)], dtype=torch.int32, device=place)
        # Of the kept tensors. They are the same in every call.
        self.kinds: list[Any] = []

    def __call__(self, inputs: list[Any], numbers: Mapping[Any, Any]) -> list[Any]:
        survey, grad_enabled = self.survey, torch.is_grad_enabled()
        self._check(inputs)
        # The survey has said what has a gradient, whatever the mode that the graph starts in.
        torch.set_grad_enabled(True)
        try:
            results = _Step.apply(self, *inputs) if self._differentiable else self.forward(inputs)[0]
            for number, result in survey.rewritten.items():
                inputs[number].copy_(results[result])
            bases = [*inputs, *results]
            grad_enabled = survey.grad_enabled_after
            return [
                _number(x, numbers) if isinstance(x, Number) else _tensor(x, bases) for x in survey.outputs
            ]
        finally:
            torch.set_grad_enabled(grad_enabled)

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and the tensors that the backward pass needs."""
        passes, survey, place, held = self.passes, self.survey, self.passes.place, list(inputs)
        addresses = functools.reduce(operator.or_, map(torch.Tensor.data_ptr, inputs), 0)
        for n in self._region.sources if addresses % passes.device.borrowed_alignment else self._copied:
            held[n] = in_memory(inputs[n], survey.inputs[n], place)
        for n in passes.cloned:
            held[n] = held[n].clone()
        raw = [blank(result.layout.room or result.layout.type, place) for result in survey.results]
        saved = (
            torch.empty(passes.saved_bytes, dtype=torch.uint8, device=place) if passes.saved_bytes else None
        )
        seeds = torch.randint(2**31 - 1, (8,), dtype=torch.int32, device=place) if passes.draws else None
        fault = torch.empty((), dtype=torch.int32, device=place) if passes.may_fault else None
        tensors = [*held, *raw, saved, seeds, fault, self._sizes]
        passes.launch(tensors)
        if self._region.changed:
            self._write_back(inputs, held)
        if fault is not None:
            self._report(fault)
        results = [from_memory(x, result.layout) for x, result in zip(raw, survey.results, strict=True)]
        return results, [tensors[n] for n in passes.kept]

    def _write_back(self, inputs: Sequence[Any], held: Sequence[Any]) -> None:
        for n in self._region.changed:
            if held[n] is not inputs[n] and held[n].data_ptr() != inputs[n].data_ptr():
                inputs[n].detach().copy_(from_memory(held[n], self.survey.inputs[n]))
        torch.autograd.graph.increment_version([inputs[n] for n in self._region.changed])

    def _report(self, fault: torch.Tensor) -> None:
        """On a card it stops the stream, as PyTorch's own kernels do, since the host must not wait."""
        if fault.is_cuda:
            torch._assert_async(fault == 0, _FAULT)
        elif code := fault.item():
            raise InputError(fault_message(self._region.graph, code))


def _number(output: Number, numbers: Mapping[Any, Any]) -> Any:
    return output.value if output.node is None else numbers[output.node]


def _tensor(output: Output, bases: Sequence[Any]) -> Any:
    base = bases[output.base]
    if output.view is None:
        return base
    shape, strides, offset = output.view
    return (base.detach() if output.detached else base).as_strided(
        shape, strides, base.storage_offset() + offset
    )


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compiled: Compiled, *inputs: Any) -> tuple[Any, ...]:
        results, kept = compiled.forward(inputs)
        context.compiled = compiled
        compiled.kinds = compiled.kinds or kinds_of(kept)
        context.save_for_backward(*kept)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*[results[n] for n in compiled.passes.constant])
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *incoming: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise GradientError(
                "the gradkiln back end has no double backward, which create_graph=True asks for: "
                "leave that part of the model uncompiled, or use gk.compile"
            )
        compiled = context.compiled
        return None, *compiled.passes.backward(
            compiled.survey, context.saved_tensors, compiled.kinds, incoming
        )
