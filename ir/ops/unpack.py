"""The operator that widens a weight from its codes. Only passes/precision/widen_weights.py makes it."""

import numpy as np

from ..dtypes import is_half, rounded
from ..state.packed import Packed
from ..state.storage import stored_type
from ..types import Shape, TensorType
from .axes import mixed
from .base import Cost, Kind, Op, require

_FLOPS = 6


def _infer(words: TensorType, *after: TensorType, shape: Shape, storage: str, dtype: str) -> TensorType:
    require(words == stored_type(shape, storage), "unpack", f"the words of {storage}", words)
    return TensorType(shape, dtype)


def _reference(words: np.ndarray, *after: np.ndarray, shape: Shape, storage: str, dtype: str) -> np.ndarray:
    values = np.asarray(Packed.from_bytes(words.astype("<i4"), shape, storage))
    return rounded(values, dtype) if is_half(dtype) else values


def _work(y: TensorType, *operands: TensorType) -> Cost:
    return Cost(_FLOPS * y.size, [x.size for x in operands])


# Kernels compute it wherever it is read, as they do any movement. A second operand is one number that is
# never looked at: as for a barrier, the result is a value of its own that cannot be had before that number.
OPS = [Op("unpack", Kind.MOVEMENT, _infer, _reference, lambda *_, **__: (None,), axes=mixed, work=_work)]
