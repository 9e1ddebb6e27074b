"""The way of a batch into a plan, and of its results back out."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch

from ...backends.runtime import Memory
from ...frontend.analysis import size_info
from ...ir.dtypes import DTYPES
from ...ir.state import slots
from ...ir.types import TensorType
from ..build.compiler import RUN
from ..engine.arrays import from_bytes
from ..engine.engine import Engine
from .sleep import put_to_sleep
from .tensors import blank, borrow

# The tensor behind each input's or output's memory, which the plans for several sizes may share.
_tensors: weakref.WeakKeyDictionary[Memory, torch.Tensor] = weakref.WeakKeyDictionary()


class Ports:
    """The engine's main plan at some sizes, on a device whose memory PyTorch cannot use.

    `settle` raises if a step met a fault.
    """

    def __init__(self, engine: Engine, sizes: Mapping[str, int], settle: Callable[[], None]) -> None:
        kind, self._engine, self._settle = engine.main_kind, engine, settle
        self._sized = engine.evaluation if kind == RUN else engine.training
        needed = engine.needed(kind, engine.all_outputs)
        self._types = {name: size_info.tensor_type(engine.graph.inputs[name], sizes) for name in needed}
        self._inputs = {name: self._memory(slots.input(name), type) for name, type in self._types.items()}
        outputs = (size_info.tensor_type(x, sizes) for x in engine.output_tensors)
        self._outputs = [self._memory(slots.output(n), type) for n, type in enumerate(outputs)]
        self.bound = engine.prepare(kind, engine.all_outputs, self._types, self._sized)

    def _memory(self, slot: str, type: TensorType) -> Memory:
        return self._sized.memory(slot, type)

    def make_current(self) -> None:
        """For what the Session says and does."""
        for name, type in self._types.items():
            self._sized.hold(name, type)
        self._engine.outputs = self.bound.outputs

    def take(self, inputs: Mapping[str, torch.Tensor]) -> None:
        for name, memory in self._inputs.items():
            words = (
                inputs[name]
                .detach()
                .to(getattr(torch, DTYPES[self._types[name].dtype].storage.name), copy=True)
            )
            self._engine.device.write(memory, words.cpu().contiguous().view(-1).numpy())

    def give(self, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
        """Each waits for the device when it is first used."""
        results = []
        for (type, memory), dtype in zip(self.bound.outputs.values(), dtypes, strict=True):
            with torch.inference_mode(False):
                results.append(torch.empty(type.shape, dtype=dtype, device="cpu"))
            if type.size:
                fill = functools.partial(_fill, self._engine.device.read_later(memory), type, self._settle)
                if not put_to_sleep(results[-1], fill):
                    fill(results[-1])
        return results


def _fill(read: Callable[[], object], type: TensorType, settle: Callable[[], None], x: torch.Tensor) -> None:
    settle()
    x.copy_(torch.from_numpy(from_bytes(read(), type)))  # type: ignore[arg-type]


class PortsInPlace(Ports):
    """Where PyTorch itself copies to and from the slots, in its own stream."""

    def __init__(
        self, engine: Engine, sizes: Mapping[str, int], settle: Callable[[], None], place: torch.device
    ) -> None:
        self._place = place
        super().__init__(engine, sizes, settle)
        self._taking = [(name, _tensors[memory]) for name, memory in self._inputs.items()]
        self._giving = [
            _tensors[memory] if type.size else torch.empty(type.shape, device=place)
            for type, memory in self.bound.outputs.values()
        ]

    def _memory(self, slot: str, type: TensorType) -> Memory:
        memory = self._sized.memories.get((slot, type))
        if memory is None or memory not in _tensors:
            tensor = blank(type, self._place)
            memory = self._sized.memories[slot, type] = borrow(self._engine.device, tensor, lasting=True)
            _tensors[memory] = tensor
        return memory

    def take(self, inputs: Mapping[str, torch.Tensor]) -> None:
        for name, slot in self._taking:
            x = inputs[name]
            x = x.detach() if x.requires_grad else x
            if slot.is_cuda and x.is_cpu and x.is_pinned():
                # The card reads pinned memory later, when the caller may have filled it again.
                x = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
            slot.copy_(x, slot.is_cuda)

    def give(self, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
        return [
            x.clone() if x.dtype is dtype else x.to(dtype)
            for x, dtype in zip(self._giving, dtypes, strict=True)
        ]
