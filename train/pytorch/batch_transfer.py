"""The way of a batch into a plan, and of its results back out."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence, Set

import torch

from ...backends.runtime import Device, Memory
from ...frontend.analysis import size_info
from ...ir.dtypes import DTYPES
from ...ir.types import TensorType
from ..build.compiler import RUN
from ..engine.arrays import from_bytes
from ..engine.binding import BoundPlan
from ..engine.engine import Engine
from ..engine.named_memory import DeviceArray, Room, SizedMemory
from .fetch_on_use import put_to_sleep
from .tensors import blank, borrow

# The tensor behind each input's or output's memory, which the plans for several sizes may share.
_tensors: weakref.WeakKeyDictionary[Memory, torch.Tensor] = weakref.WeakKeyDictionary()


class TensorMemory(SizedMemory):
    """Of PyTorch's, so that it can copy to and from it."""

    def __init__(self, device: Device, room: Room, place: torch.device) -> None:
        super().__init__(device, room)
        self._place = place

    @torch.inference_mode(False)
    def memory(self, slot: str, type: TensorType) -> Memory:
        memory = self.memories.get((slot, type))
        if memory is None:
            tensor = blank(type, self._place)
            memory = self.memories[slot, type] = borrow(self._device, tensor, lasting=True)
            _tensors[memory] = tensor
        return memory


@torch.inference_mode(False)
def _true_elements(held: DeviceArray) -> torch.Tensor:
    """They come first in memory that has room for the bounds."""
    return _tensors[held.memory].view(-1)[: held.type.size].view(held.type.shape)


def _memory_of(engine: Engine) -> SizedMemory:
    return engine.evaluation if engine.main_kind == RUN else engine.training


def main_plan(engine: Engine, sizes: Mapping[str, int]) -> BoundPlan:
    kind, outputs, inputs = engine.main_kind, engine.all_outputs, engine.graph.inputs
    types = {name: size_info.tensor_type(inputs[name], sizes) for name in engine.needed(kind, outputs)}
    return engine.prepare(kind, outputs, types, _memory_of(engine))


class Transfer:
    """Of the engine's main plan at some sizes, on a device whose memory PyTorch cannot use.

    `written` are the slots that the plan writes. `settle` raises if a step met a fault.
    """

    def __init__(
        self, engine: Engine, bound: BoundPlan, written: Set[str], settle: Callable[[], None]
    ) -> None:
        self._engine, self.written, self._settle = engine, written, settle
        self._inputs, self._outputs = bound.inputs, bound.outputs

    def make_current(self) -> None:
        """For what the Session says and does."""
        _memory_of(self._engine).inputs.update(self._inputs)
        self._engine.outputs = self._outputs

    def take(self, inputs: Mapping[str, torch.Tensor]) -> None:
        for name, (type, memory) in self._inputs.items():
            words = inputs[name].detach().to(getattr(torch, DTYPES[type.dtype].storage.name), copy=True)
            self._engine.device.write(memory, words.cpu().contiguous().view(-1).numpy())

    def give(self, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
        """Each waits for the device when it is first used."""
        results = []
        for (type, memory), dtype in zip(self._outputs.values(), dtypes, strict=True):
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


class TransferInPlace(Transfer):
    """Where PyTorch itself copies to and from the slots, in its own stream."""

    def __init__(
        self, engine: Engine, bound: BoundPlan, written: Set[str], settle: Callable[[], None]
    ) -> None:
        super().__init__(engine, bound, written, settle)
        self._taking = list(map(_true_elements, bound.inputs.values()))
        self._giving = list(map(_true_elements, bound.outputs.values()))

    def take(self, inputs: Mapping[str, torch.Tensor]) -> None:
        if self._taking:
            on_card = self._taking[0].is_cuda
            torch._foreach_copy_(
                self._taking, [_source(inputs[name], on_card) for name in self._inputs], on_card
            )

    def give(self, dtypes: Sequence[torch.dtype]) -> list[torch.Tensor]:
        return [
            x.clone() if x.dtype is dtype else x.to(dtype)
            for x, dtype in zip(self._giving, dtypes, strict=True)
        ]


def _source(x: torch.Tensor, for_card: bool) -> torch.Tensor:
    x = x.detach() if x.requires_grad else x
    if for_card and x.is_cpu and x.is_pinned():
        # The card reads pinned memory later, when the caller may have filled it again.
        return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
    return x
