"""Products of groups of rows, whose sizes are known only on the device.

The last operand has, for each group, the row before which it ends. It must not fall, and is held to the count
of rows. Rows after the last group belong to none. With ends that fall the result means nothing, but a kernel
still keeps to its own memory. Dtypes are as in `matmul`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dtypes import is_float
from ..types import TensorType
from .axes import Fate, Fates, Role, kept, reduced
from .base import Cost, Kind, Op, require
from .full_precision import with_full_precision

GROUPED = ("grouped_matmul", "grouped_weight_grad")

_MIXED = Fate(Role.MIXED)
_SWAP = 0, 2, 1


def _check(op: str, x: TensorType, other: TensorType, ends: TensorType) -> None:
    require(x.dtype == other.dtype and is_float(x.dtype), op, "float32", x, other)
    require(ends.dtype == "int32" and len(ends.shape) == 1, op, "an integer for each group", ends)


def _infer_matmul(x: TensorType, w: TensorType, ends: TensorType) -> TensorType:
    _check("grouped_matmul", x, w, ends)
    fits = len(x.shape) == 2 and len(w.shape) == 3 and w.shape[:2] == (*ends.shape, x.shape[1])
    require(fits, "grouped_matmul", "[rows, inner], [groups, inner, columns] and [groups]", x, w, ends)
    return TensorType((x.shape[0], w.shape[2]))


def _infer_weight_grad(x: TensorType, g: TensorType, ends: TensorType) -> TensorType:
    _check("grouped_weight_grad", x, g, ends)
    fits = len(x.shape) == len(g.shape) == 2 and x.shape[0] == g.shape[0]
    require(fits, "grouped_weight_grad", "matrices with equal rows", x, g)
    return TensorType((*ends.shape, x.shape[1], g.shape[1]))


def _groups(ends: np.ndarray) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *np.maximum(ends, 0).tolist()]))


def _matmul(x: np.ndarray, w: np.ndarray, ends: np.ndarray) -> np.ndarray:
    result = np.zeros((len(x), w.shape[2]), x.dtype)
    for rows, own in zip(_groups(ends), w, strict=True):
        result[rows] = x[rows] @ own
    return result


def _weight_grad(x: np.ndarray, g: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.stack([x[rows].T @ g[rows] for rows in _groups(ends)])


def _matmul_gradient(b: Any, g: Any, y: Any, x: Any, w: Any, ends: Any, **attrs: Any) -> tuple[Any, ...]:
    to_x = b.emit("grouped_matmul", g, b.emit("transpose", w, axes=_SWAP), ends, **attrs)
    if not _is_swapped(w):
        return to_x, b.emit("grouped_weight_grad", x, g, ends, **attrs), None
    # Made in the order of the stored weights, it can go straight into their update.
    return to_x, b.emit("transpose", b.emit("grouped_weight_grad", g, x, ends, **attrs), axes=_SWAP), None


def _is_swapped(w: Any) -> bool:
    while w.op == "cast":
        w = w.args[0]
    return w.op == "transpose" and w.attrs["axes"] == _SWAP


def _weight_grad_gradient(
    b: Any, g: Any, y: Any, x: Any, result: Any, ends: Any, **attrs: Any
) -> tuple[Any, ...]:
    to_x = b.emit("grouped_matmul", result, b.emit("transpose", g, axes=_SWAP), ends, **attrs)
    return to_x, b.emit("grouped_matmul", x, g, ends, **attrs), None


def _matmul_axes(*_: TensorType, **__: Any) -> Fates:
    """A row's result depends on where the row stands."""
    return [(Fate(Role.MIXED, 0), *reduced(0)), (_MIXED, *reduced(0), *kept(1)), (_MIXED,)]


def _weight_grad_axes(*_: TensorType, **__: Any) -> Fates:
    return [(_MIXED, *kept(1)), (_MIXED, *kept(2)), (Fate(Role.MIXED, 0),)]


def _work(y: TensorType, x: TensorType, other: TensorType, ends: TensorType) -> Cost:
    products = x.size * y.shape[-1]
    return Cost(2 * products, (products, products, ends.size))


_OPS = [
    # (rows, a matrix for each group, ends). A row of no group gives zeros.
    Op(
        "grouped_matmul",
        Kind.CONTRACTION,
        _infer_matmul,
        _matmul,
        _matmul_gradient,
        axes=_matmul_axes,
        work=_work,
    ),
    # (rows, gradient of the result, ends) to the gradient of each group's matrix.
    Op(
        "grouped_weight_grad",
        Kind.CONTRACTION,
        _infer_weight_grad,
        _weight_grad,
        _weight_grad_gradient,
        axes=_weight_grad_axes,
        work=_work,
    ),
]
OPS = [with_full_precision(op) for op in _OPS]
