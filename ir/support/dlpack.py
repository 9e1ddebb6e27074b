"""DLPack: other libraries' tensors as NumPy arrays, and device memory that is borrowed from them or lent."""

import ctypes
import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..types import Shape

_CPU, CUDA = 1, 2

# Where the DLTensor lies in each kind of capsule.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_dtype_name = functools.cache(str)


class _Place(ctypes.Structure):
    """What a DLTensor says of where it lies."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("layout", ctypes.c_byte * 24),
        ("byte_offset", ctypes.c_uint64),
    )


def _place_in(capsule: Any) -> _Place:
    name = _capsule_name(capsule)
    start = _TENSOR_OFFSETS.get(name)
    if start is None:
        raise BufferError(f"its __dlpack__ gave a capsule named {name!r}")
    return _Place.from_address(_capsule_pointer(capsule, name) + start)


class Borrowed(NamedTuple):
    """A tensor in a device's memory, which stays valid as long as `capsule` lives."""

    address: int
    shape: Shape
    dtype: str
    dense: bool
    capsule: Any


def borrow(value: Any, stream: int) -> Borrowed:
    """The tensor's own library makes `stream` wait for the work that it has queued on it.

    NumPy parses the capsule, as if for host memory. It has no bfloat16, so such a tensor is only described.
    """
    capsule = _plain(value).__dlpack__(stream=stream)
    place = _place_in(capsule)
    kind, place.device_type = place.device_type, _CPU
    try:
        never_read = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    except (RuntimeError, BufferError):
        if not str(getattr(value, "dtype", "")).endswith("bfloat16"):
            raise
        return Borrowed(0, tuple(value.shape), "bfloat16", False, None)
    finally:
        place.device_type = kind
    address, dtype = place.data + place.byte_offset, _dtype_name(never_read.dtype)
    return Borrowed(address, never_read.shape, dtype, never_read.flags.c_contiguous, never_read.base)


def lend(
    owner: object, address: int, shape: Shape, dtype: str, device: tuple[int, int], max_version: Any
) -> Any:
    """A capsule of device memory, which keeps `owner` alive until its consumer has done with it.

    NumPy writes it, as if for host memory, since its deleter is safe on any thread and at exit.
    """
    layout = {"version": 3, "data": (address, False), "shape": shape, "typestr": np.dtype(dtype).str}
    never_read = np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))
    capsule = never_read.__dlpack__(max_version=max_version)
    place = _place_in(capsule)
    place.device_type, place.device_id = device
    return capsule


def _plain(value: Any) -> Any:
    """PyTorch exports no tensor that tracks gradients, and a lazily negated view without the sign."""
    if getattr(value, "requires_grad", False):
        value = value.detach()
    return value.resolve_neg() if hasattr(value, "resolve_neg") else value


def from_dlpack(value: Any) -> np.ndarray:
    value = _plain(value)
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        value = value.float()
    try:
        return np.from_dlpack(value)
    except (RuntimeError, BufferError):
        return np.from_dlpack(value, device="cpu")
