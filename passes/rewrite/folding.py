"""Works out, while compiling, the values that depend only on literals and constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.dtypes import is_half
from ...ir.ops import ANCHORS, OPS, Kind
from ...ir.program import Value
from ...ir.types import Constant, TensorType

MAX_ELEMENTS = 2**20
MAX_ANCHOR_ELEMENTS = 2**14
VIEWS = ("reshape", "transpose", "broadcast_to", "slice")

Folded = tuple[str, dict[str, Any]]


def fold(op: str, args: Sequence[Value], attrs: dict[str, Any], type: TensorType) -> Folded | None:
    """The literal or constant that an operator gives, if that is known and takes no more memory."""
    if op == "constant":
        data = attrs["data"]
        return None if _is_stream(type) or not _is_uniform(data.array) else _literal(data.array, type)
    if is_half(type.dtype) or op == "scan":
        return None
    if not args or not all(
        arg.op == "full" or (arg.op == "constant" and not _is_stream(arg.type)) for arg in args
    ):
        return None
    kind, stored = OPS[op].kind, sum(arg.type.size for arg in args if arg.op == "constant")
    if not stored and op in VIEWS:
        return "full", {**args[0].attrs, "shape": type.shape}
    if not stored and kind is Kind.POINTWISE:
        return _literal(_evaluate(op, [_array(arg, ()) for arg in args], attrs, type), type)
    largest = max(type.size, *(arg.type.size for arg in args))
    if type.size > max(stored, 1) or largest > (MAX_ANCHOR_ELEMENTS if kind in ANCHORS else MAX_ELEMENTS):
        return None
    array = _evaluate(op, [_array(arg, arg.shape) for arg in args], attrs, type)
    return _literal(array, type) if _is_uniform(array) else ("constant", {"data": Constant(array)})


def _is_stream(type: TensorType) -> bool:
    """A lone integer names a random stream. It stays in memory, so that every layer can share one kernel."""
    return type.dtype == "int32" and type.size == 1


def _is_uniform(array: np.ndarray) -> bool:
    bits = array.view("int32") if array.dtype == np.float32 else array
    return bool((bits == bits.flat[0]).all())


def _literal(array: np.ndarray, type: TensorType) -> Folded:
    value = float(array.flat[0]) if type.dtype == "float32" else int(array.flat[0])
    return "full", {"value": value, "shape": type.shape, "dtype": type.dtype}


def _array(value: Value, shape: tuple[int, ...]) -> np.ndarray:
    """A literal is rounded first, as a kernel would round it."""
    with np.errstate(all="ignore"):
        array = value.attrs["data"].array if value.op == "constant" else np.full(shape, value.attrs["value"])
        rounded = array.astype(value.dtype)
        return rounded.astype("float64") if value.dtype == "float32" else rounded


def _evaluate(op: str, arrays: Sequence[np.ndarray], attrs: dict[str, Any], type: TensorType) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(OPS[op].reference(*arrays, **attrs)).astype(type.dtype)
