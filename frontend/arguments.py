"""Checks of the plain arguments that Graph methods take: shapes, axes, dtypes, numbers and arrays."""

import math
import numbers
from typing import Any

import numpy as np

from ..ir.support.dlpack import from_dlpack
from ..ir.support.errors import ShapeError
from ..ir.types import MAX_ELEMENTS, MAX_INDEX, Shape, show
from .sizes import Dim, Dims, Size, is_int, is_negative, named
from .tensor import Tensor

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


class Needs(ShapeError):
    """A complaint that the calling Graph method completes with its own name."""

    def __init__(self, what: str, *got: Any) -> None:
        shown = (str(x._type) if isinstance(x, Tensor) else _brief(x) for x in got)
        super().__init__(f"needs {what}, but got {' and '.join(shown)}")


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 and "\n" not in text else f"a {type(value).__name__}"


def need(holds: bool, what: str, *got: Any) -> None:
    if not holds:
        raise Needs(what, *got)


def _fixed_count(shape: Dims) -> int:
    return math.prod(size for size in shape if not isinstance(size, Size))


def check_extent(shape: Dims) -> None:
    if any(is_negative(size) if isinstance(size, Size) else size < 1 for size in shape):
        raise ShapeError(f"the shape {show(shape)} has an empty or negative size")
    if _fixed_count(shape) > MAX_ELEMENTS:
        raise ShapeError(f"the shape {show(shape)} has more than {MAX_ELEMENTS:,} elements")
    if any(_fixed_count((size,)) > MAX_INDEX for size in shape):
        raise ShapeError(f"the shape {show(shape)} has more than {MAX_INDEX:,} elements along one axis")


def check_countable(shape: Dims) -> None:
    """For positions in such a shape, and for sums of that many integers."""
    if _fixed_count(shape) > MAX_INDEX:
        raise ShapeError(
            f"cannot count the elements of {show(shape)}, since int32 ends at {MAX_INDEX:,}: "
            "take one axis at a time"
        )


def as_list(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def as_size(value: Any, what: str = "sizes that are ints or names") -> Dim:
    if isinstance(value, str) and value:
        return named(value)
    need(isinstance(value, Size) or is_int(value), what, value)
    return value if isinstance(value, Size) else int(value)


def as_shape(value: Any) -> Dims:
    shape = tuple(map(as_size, as_list(value)))
    check_extent(shape)
    return shape


def as_int(value: Any, name: str, least: int = INT_MIN) -> int:
    bound = "" if least == INT_MIN else f" of at least {least}"
    need(is_int(value) and least <= value <= INT_MAX, f"{name} to be a 32-bit int{bound}", value)
    return int(value)


def as_real(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
    fits = isinstance(value, numbers.Real) and math.isfinite(value) and least <= float(value) <= most
    need(fits, f"{name} to be a finite number{bounds if least > -math.inf else ''}", value)
    return float(value)


def as_flag(value: Any, name: str) -> bool:
    need(isinstance(value, bool | np.bool_), f"{name} to be True or False", value)
    return bool(value)


def as_ints(value: Any, name: str, count: int, least: int) -> Shape:
    """One for each of two or three axes."""
    values = as_list(value)
    need(len(values) in (1, count), f"{name} to be an int or a {'pair' if count == 2 else 'triple'}", value)
    return tuple(as_int(each, name, least) for each in values) * (count // len(values))


def as_pair(value: Any, name: str, least: int) -> Shape:
    return as_ints(value, name, 2, least)


def as_axis(value: Any, x: Tensor) -> int:
    rank = len(x.shape)
    if not is_int(value) or not -rank <= value < rank:
        raise Needs(f"an axis of {x._type}", value)
    return int(value) % rank


def as_axes(value: Any, x: Tensor) -> Shape:
    """Sorted; None is all of them."""
    if value is None:
        return tuple(range(len(x.shape)))
    axes = sorted(as_axis(each, x) for each in as_list(value))
    need(len(set(axes)) == len(axes), "each axis at most once", value)
    return tuple(axes)


def as_dtype(value: Any) -> str:
    """Every integer type is held as int32."""
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and dtype.kind in "iub":
        return "bool" if dtype.kind == "b" else "int32"
    need(dtype == np.float32 or value in (float, "float"), 'the dtype "float32", "int32" or "bool"', value)
    return "float32"


def as_array(value: Any, dtype: str | None = None) -> np.ndarray:
    """A copy as float32, int32 or bool, from NumPy, lists or DLPack."""
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = from_dlpack(value) if foreign else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ShapeError(f"a {type(value).__name__} could not be read as an array: {error}") from None
    need(array.dtype.kind in "fiub", "a tensor or an array of real numbers", value)
    check_extent(array.shape)
    dtype = dtype or {"f": "float32", "b": "bool"}.get(array.dtype.kind, "int32")
    with np.errstate(all="ignore"):
        held = np.array(array, dtype, order="C")
    if held.dtype == array.dtype:
        return held
    lost = np.isinf(held) & np.isfinite(array) if dtype == "float32" else held != array
    if lost.any():
        raise Needs(f"values that fit {dtype}", array[lost][0].item())
    return held
