"""Markers for the integers of an imported model that have another width. Lowering resolves them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..types import TensorType
from .axes import elementwise
from .base import Kind, Op, one_sweep


def _marker(name: str, reference: Callable[..., Any], typed: bool = False) -> Op:
    def infer(x: TensorType, *_: TensorType, **attrs: Any) -> TensorType:
        return TensorType(x.shape, attrs["dtype"] if typed else "int32")

    def gradient(b: Any, g: Any, y: Any, *operands: Any, **_: Any) -> list[None]:
        return [None] * len(operands)

    return Op(name, Kind.MARKER, infer, reference, gradient, axes=elementwise, work=one_sweep)


def _divided(_: np.ndarray, a: np.ndarray, b: np.ndarray, rest: bool, floor: bool) -> np.ndarray:
    b = np.where(b == 0, 1, b)
    left = np.mod(a, b) if floor else np.fmod(a, b)
    return left if rest else a // b if floor else (a - left) // b


OPS = [
    # An input, a constant or an output in another integer dtype, as an integer to compute with.
    _marker("as_integer", lambda x: x),
    # The way back, for an output that fits the dtype.
    _marker("as_output", lambda x, dtype: x, typed=True),
    # The low bits that the dtype has, as a number of that dtype.
    _marker("wrapped", lambda x, dtype: x.astype(dtype)),
    # The quotient or the `rest` of its last two operands. The first is that where both fit in 32 bits.
    _marker("divided", _divided),
]
WIDTH_MARKERS = tuple(op.name for op in OPS)
