"""Checking users' arrays, and turning them into the bytes that a device stores."""

import functools
import math
from typing import Any

import numpy as np

from ...backends.runtime import Device, Memory
from ...ir.dtypes import DTYPES, from_memory, is_half, to_memory
from ...ir.state.packed import InMemory, Packed, packed
from ...ir.support.dlpack import from_dlpack
from ...ir.support.errors import InputError
from ...ir.types import Shape, TensorType, show

_FOR_LONG_INPUTS = ". An imported model takes 64 bits in the inputs that `int64_inputs=` names"


def as_array(value: Any, what: str) -> np.ndarray:
    """A NumPy array of real numbers, sharing the caller's memory where it can."""
    try:
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            value = from_dlpack(value)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from None
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.name == "bfloat16":
        return array.astype("float32")
    raise InputError(f"{what} needs real numbers, but got {type(value).__name__} of dtype {array.dtype}")


def check_values(array: np.ndarray, dtype: str, what: str) -> None:
    """Refuses what `dtype` cannot hold."""
    if dtype == "float32" or array.dtype.kind == "b" or array.size == 0:
        return
    if dtype == "bool":
        if ((array != 0) & (array != 1)).any():
            raise InputError(f"{what} is bool, but the array holds values other than 0 and 1")
    elif array.dtype.kind == "f":
        raise InputError(f"{what} takes integers, but got {array.dtype.name}")
    elif not np.can_cast(array.dtype, dtype):
        limits = _limits(dtype)
        for value in (int(array.min()), int(array.max())):
            if not limits[0] <= value <= limits[1]:
                advice = _FOR_LONG_INPUTS if dtype == "int32" and what.startswith("input") else ""
                raise InputError(f"{what} holds {value}, which does not fit in {dtype}{advice}")


@functools.cache
def _limits(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def check_shape(array: np.ndarray, shape: Shape, what: str) -> None:
    size = math.prod(shape)
    if array.shape != shape and (array.ndim > 1 or array.size != size):
        raise InputError(
            f"{what} needs shape {show(shape)}, or its {size} elements in 1-D, but got {show(array.shape)}"
        )


def to_storage(array: np.ndarray, dtype: str) -> np.ndarray:
    return to_memory(array, dtype) if is_half(dtype) else np.ascontiguousarray(array, DTYPES[dtype].storage)


def stored(value: Any, type: TensorType, what: str) -> np.ndarray:
    """`value`, checked, as contiguous words."""
    array = as_array(value, what)
    check_shape(array, type.shape, what)
    check_values(array, type.dtype, what)
    return to_storage(array, type.dtype)


def as_held(value: Any, type: TensorType, storage: str | None, what: str) -> np.ndarray | Packed:
    """`stored`, for a weight that may have a storage. One that is in it already keeps every bit."""
    if storage is None:
        return stored(value, type, what)
    if isinstance(value, Packed) and (value.storage, value.shape) == (storage, type.shape):
        return value
    return packed(InMemory("float32", stored(value, type, what).reshape(-1)), type.shape, storage, what)


def from_bytes(raw: np.ndarray, type: TensorType) -> np.ndarray:
    if is_half(type.dtype):
        return from_memory(raw[: type.nbytes], type.size, type.dtype).reshape(type.shape)
    words = raw[: type.nbytes].view(DTYPES[type.dtype].storage).reshape(type.shape)
    return words.astype(type.dtype, copy=not words.flags.writeable)


def is_read_only(array: object) -> bool:
    """Whether neither the array nor what it is a view of can be written."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        if array.flags.owndata:
            return True
        array = array.base
    return isinstance(array, bytes)


def read_word(device: Device, memory: Memory) -> int:
    return int(device.read(memory)[:4].view("<i4")[0])


def word(value: int) -> np.ndarray:
    """An int32 scalar that has wrapped around as the device's counters do."""
    return np.array([value & 0xFFFFFFFF], "<u4").view("<i4")
