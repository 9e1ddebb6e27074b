"""What is known of each dtype. Everything else names one by its key in DTYPES."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class DType(NamedTuple):
    """bits      how many of them a value has
    storage   an element in memory. WGSL has no one-byte buffers, so a bool takes a word on every device.
    compute   what kernels widen it to
    fraction  a float's bits after the point
    encode    rounds an array of `compute` to `storage`: to nearest, ties to even, as kernels do
    decode    widens one again
    """

    bits: int
    storage: np.dtype
    compute: str
    fraction: int = 0
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray
    decode: Callable[[np.ndarray], np.ndarray] = np.asarray

    @property
    def epsilon(self) -> float:
        """A float's gap above one."""
        return 2.0**-self.fraction

    @property
    def dropped(self) -> int:
        """How many of a float32's low bits a float lacks."""
        return 23 - self.fraction


def _to_bfloat16(x: np.ndarray) -> np.ndarray:
    # It is slow to import, and running a module does without it.
    import ml_dtypes

    return x.astype(ml_dtypes.bfloat16).view("<u2")


def _to_tf32(x: np.ndarray) -> np.ndarray:
    bits = x.view("uint32")
    nearest = (bits + 0xFFF + ((bits >> 13) & 1)) >> 13 << 13
    return np.where(np.isnan(x), np.float32("nan"), nearest.view("float32"))


SMALL_INTEGERS = ("int8", "uint8", "int16", "uint16")

DTYPES = {
    "float32": DType(32, np.dtype("<f4"), "float32", 23),
    "int32": DType(32, np.dtype("<i4"), "int32"),
    "bool": DType(1, np.dtype("<i4"), "bool"),
    # Only the inputs, outputs and constants of an imported model have these. Kernels see int32 words.
    **{name: DType(np.iinfo(name).bits, np.dtype("<i4"), name) for name in SMALL_INTEGERS},
    "int64": DType(64, np.dtype("<i8"), "int64"),
    "bfloat16": DType(
        16, np.dtype("<u2"), "float32", 7, _to_bfloat16, lambda x: (x.astype("uint32") << 16).view("float32")
    ),
    "float16": DType(
        16,
        np.dtype("<u2"),
        "float32",
        10,
        lambda x: x.astype("<f2").view("<u2"),
        lambda x: x.view("<f2").astype("float32"),
    ),
    # What tensor cores keep of a float32. No tensor has this type.
    "tf32": DType(19, np.dtype("<f4"), "float32", 10, _to_tf32),
}


def is_float(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].fraction > 0


def is_integer(dtype: str) -> bool:
    return dtype in ("int32", "int64", *SMALL_INTEGERS)


def is_padded(dtype: str) -> bool:
    """Whether an element takes a word of memory, where an array has it in less."""
    return dtype in ("bool", *SMALL_INTEGERS)


def is_half(dtype: str) -> bool:
    return is_float(dtype) and DTYPES[dtype].bits == 16


def _encoded(array: Any, dtype: str) -> np.ndarray:
    record = DTYPES[dtype]
    if record.compute == dtype:
        return np.ascontiguousarray(array, record.storage).reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return record.encode(np.asarray(array, record.compute).reshape(-1))


def rounded(array: Any, dtype: str) -> np.ndarray:
    """The nearest numbers that a float type has, as float32."""
    return DTYPES[dtype].decode(_encoded(array, dtype)).reshape(np.shape(array))


def to_memory(array: Any, dtype: str) -> np.ndarray:
    """The elements as a buffer holds them: flat, and in whole words."""
    elements = _encoded(array, dtype)
    spare = -elements.nbytes % 4 // elements.itemsize
    return np.pad(elements, (0, spare)) if spare else elements


def from_memory(raw: np.ndarray, size: int, dtype: str) -> np.ndarray:
    """The first `size` elements of a buffer, with halves as float32."""
    return DTYPES[dtype].decode(raw.view(DTYPES[dtype].storage)[:size])
