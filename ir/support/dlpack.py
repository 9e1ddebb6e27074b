"""DLPack: other libraries' tensors as NumPy arrays, and device memory that is borrowed from them or lent."""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..types import Shape

CUDA = 2

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
# Where the DLTensor lies in each kind of capsule.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _capsule_name(capsule)
    start = _TENSOR_OFFSETS.get(name)
    if start is None:
        raise BufferError(f"its __dlpack__ gave a capsule named {name!r}")
    return _Tensor.from_address(_capsule_pointer(capsule, name) + start)


class Borrowed(NamedTuple):
    """A tensor in a device's memory, which stays valid as long as `capsule` lives."""

    address: int
    shape: Shape
    dtype: str
    dense: bool
    capsule: Any


def borrow(value: Any, stream: int) -> Borrowed:
    """The tensor's own library makes `stream` wait for the work that it has queued on it."""
    capsule = _plain(value).__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    shape, dense, step = tuple(tensor.shape[: tensor.ndim]), True, 1
    for axis in reversed(range(tensor.ndim)) if tensor.strides else ():
        dense &= shape[axis] == 1 or tensor.strides[axis] == step
        step *= shape[axis]
    dtype = "bool" if tensor.code == _BOOL else f"{_KINDS.get(tensor.code, 'other')}{tensor.bits}"
    dtype += f"x{tensor.lanes}" * (tensor.lanes != 1)
    return Borrowed(tensor.data + tensor.byte_offset, shape, dtype, dense or not step, capsule)


def lend(
    owner: object, address: int, shape: Shape, dtype: str, device: tuple[int, int], max_version: Any
) -> Any:
    """A capsule of device memory, which keeps `owner` alive until its consumer has done with it.

    NumPy writes it, as if for host memory, since its deleter is safe on any thread and at exit.
    """
    layout = {"version": 3, "data": (address, False), "shape": shape, "typestr": np.dtype(dtype).str}
    never_read = np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))
    capsule = never_read.__dlpack__(max_version=max_version)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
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
