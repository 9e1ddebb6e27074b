"""PyTorch's tensors as a device's memory, and the order of the two libraries' work on them.

PyTorch's own work, which includes `stored`, `blank` and `restored`, goes before or after an `ordered` block
and ours inside it. A tensor that ours touches is held until the block ends. PyTorch's allocator may then
give its memory away at once, since whatever uses that next is queued behind our work.
"""

import contextlib
from typing import TYPE_CHECKING, Any, cast

import torch

from ...backends.devices import open_device
from ...backends.runtime import Device, Memory
from ...ir.dtypes import DTYPES, is_padded
from ...ir.support.errors import DeviceError
from ...ir.types import TensorType

if TYPE_CHECKING:
    from ...backends.cuda.runtime.device import CudaDevice

_ALIGNMENT = 16

# How each of our dtypes lies in memory.
_STORED_AS = {
    name: torch.int32 if is_padded(name) else getattr(torch, name) for name in DTYPES if name != "tf32"
}
_WIDE_ENOUGH = frozenset(_STORED_AS.values())


def device_of(place: torch.device) -> Device:
    """The device whose memory holds the tensors that PyTorch has there."""
    if place.type == "cpu":
        return open_device("cpu")
    if place.type == "cuda" and not torch.version.hip:
        return open_device(f"cuda:{torch.cuda.current_device() if place.index is None else place.index}")
    raise DeviceError(f"gradkiln can work on PyTorch's tensors on the CPU and NVIDIA's cards, not on {place}")


def shares_memory(device: Device, place: torch.device) -> bool:
    return place.type == device.spec.backend and device_of(place) is device


def fits(tensor: torch.Tensor) -> bool:
    """Whether kernels can use it where it lies. They see whole words, and a word for each bool or byte."""
    return (
        tensor.dtype in _WIDE_ENOUGH
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.nbytes % 4 == 0
        # Autograd has tensors of zeros with no memory.
        and (tensor.data_ptr() != 0 or not tensor.nbytes)
        and tensor.data_ptr() % (4 if tensor.is_cpu else _ALIGNMENT) == 0
    )


def blank(type: TensorType, place: torch.device) -> torch.Tensor:
    """A new tensor that fits, for kernels to write. An odd number of halves is flat, with one to spare."""
    dtype = _STORED_AS[type.dtype]
    whole = type.size * dtype.itemsize == type.nbytes
    return torch.empty(type.shape if whole else type.size + 1, dtype=dtype, device=place)


def stored(tensor: torch.Tensor, dtype: str, room: TensorType | None = None) -> torch.Tensor:
    """Its values as a slot of that dtype holds them: the tensor itself, or else a copy on its device.

    They come first in a slot of the flat type `room`.
    """
    if tensor.dtype is _STORED_AS[dtype] and fits(tensor) and (room is None or room.size == tensor.numel()):
        return tensor
    type = TensorType(tuple(tensor.shape), dtype)
    raw = blank(room or type, tensor.device)
    _elements(raw, type).copy_(tensor.detach())
    return raw


def restored(raw: torch.Tensor, type: TensorType) -> torch.Tensor:
    """What a `blank` holds, with its own shape and dtype. Only bools and small integers are copied."""
    elements = _elements(raw, type)
    return elements.to(getattr(torch, type.dtype)) if is_padded(type.dtype) else elements


def _elements(raw: torch.Tensor, type: TensorType) -> torch.Tensor:
    # Detached, since autograd treats a view as part of its base.
    return raw if raw.shape == type.shape else raw[: type.size].view(type.shape).detach()


def borrow(device: Device, tensor: torch.Tensor, *, lasting: bool = False) -> Memory:
    """The tensor's own bytes, which stay valid even if it is given other `.data`.

    Memory that is `lasting` may be used outside `ordered` blocks too: PyTorch's allocator is told to wait for
    our queue before it uses it again.
    """
    if not fits(tensor):
        raise ValueError(
            f"kernels cannot use a tensor of {tensor.dtype} with strides {tensor.stride()} there"
        )
    if lasting and tensor.is_cuda:
        tensor.record_stream(torch.cuda.ExternalStream(cast("CudaDevice", device).stream, tensor.device))
    return device.borrow(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())


class _BetweenEvents:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self._stream = device, torch._C._cuda_getCurrentRawStream(device.index)

    def __enter__(self) -> None:
        self._device.follow(self._stream)

    def __exit__(self, *_: object) -> None:
        self._device.lead(self._stream)


_IN_ORDER = contextlib.nullcontext()


def ordered(device: Device) -> contextlib.AbstractContextManager[Any]:
    """The block's work takes its place in PyTorch's current stream. The host waits for neither library."""
    if hasattr(device, "follow") and torch.cuda.is_initialized():
        return _BetweenEvents(cast("CudaDevice", device))
    return _IN_ORDER
