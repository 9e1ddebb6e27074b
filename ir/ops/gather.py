"""The gather in which each element has an index of its own. One out of range reads zero."""

import math
from typing import Any

import numpy as np

from ..types import TensorType
from .axes import Fate, Fates, Role, along
from .base import Cost, Kind, Op, require, with_size

# The movements whose second operand says which elements of the first they read.
LOOKUPS = ("take", "gather")

# So few picks from a line are cheaper to compare with each of its places than to scatter.
_FEW_PICKS = 8


def _infer(x: TensorType, ids: TensorType, axis: int) -> TensorType:
    alike = len(x.shape) == len(ids.shape) and with_size(x.shape, axis) == with_size(ids.shape, axis)
    need = f"int32 indices and equal sizes apart from axis {axis}"
    require(alike and ids.dtype == "int32", "gather", need, x, ids)
    return TensorType(ids.shape, x.dtype)


def _reference(x: np.ndarray, ids: np.ndarray, axis: int) -> np.ndarray:
    inside = (ids >= 0) & (ids < x.shape[axis])
    return np.where(inside, np.take_along_axis(x, np.where(inside, ids, 0), axis), np.zeros((), x.dtype))


def _gradient(b: Any, g: Any, y: Any, x: Any, ids: Any, axis: int) -> tuple[Any, None]:
    ones, count, length = (1,) * len(x.shape), ids.shape[axis], x.shape[axis]
    if count <= _FEW_PICKS:
        places, line, total = (
            b.emit("iota", shape=with_size(ones, axis, length)),
            with_size(y.shape, axis, 1),
            None,
        )
        for n in range(count):
            id, share = (b.crop(each, line, with_size((0,) * len(ones), axis, n)) for each in (ids, g))
            term = b.emit("where", b.emit("equal", id, places), share, 0.0)
            total = term if total is None else total + term
        return total, None
    inner = math.prod(x.shape[axis + 1 :])
    slabs = b.emit("iota", shape=(*x.shape[:axis], *ones[axis:]))
    columns = b.emit("iota", shape=(*ones[: axis + 1], *x.shape[axis + 1 :]))
    inside = b.emit("and", b.emit("greater", ids, -1), b.emit("less", ids, length))
    flat = b.emit("where", inside, (slabs * length + b.emit("where", inside, ids, 0)) * inner + columns, -1)
    return b.reshape(b.emit("scatter_add", b.full(0.0, (x.type.size,)), flat, g, axis=0), x.shape), None


def _axes(y: TensorType, x: TensorType, ids: TensorType, axis: int) -> Fates:
    table = along(Role.KEPT, x)
    return [(*table[:axis], Fate(Role.INDEXED), *table[axis + 1 :]), along(Role.KEPT, ids)]


OPS = [
    Op(
        "gather",
        Kind.MOVEMENT,
        _infer,
        _reference,
        _gradient,
        axes=_axes,
        work=lambda y, x, ids: Cost(4 * y.size, [y.size, y.size]),
    )
]
