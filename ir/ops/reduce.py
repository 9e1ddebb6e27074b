"""Reductions over a sorted tuple of axes, which stay in the result with size 1. NaN is never dropped.

A cumulative operator reduces, along one axis, the elements up to each: from the far end if `reverse`, and
without that element itself if `exclusive`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..types import Shape, TensorType
from .axes import Fates, Role, along
from .base import Kind, Op, one_sweep, require

# The reduction that each one runs.
CUMULATIVE = {"cumsum": "sum"}


def _op(name: str, reduce: Callable[..., Any], gradient: Callable[..., Any]) -> Op:
    def infer(x: TensorType, axes: Shape) -> TensorType:
        require(x.dtype in ("float32", "int32"), name, "float32 or int32", x)
        return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)

    def reference(x: np.ndarray, axes: Shape) -> np.ndarray:
        return reduce(x, axis=axes, keepdims=True).astype(x.dtype)

    return Op(
        name,
        Kind.REDUCE,
        infer,
        reference,
        gradient,
        relax=name,
        axes=lambda y, x, axes: [along(Role.REDUCED, x, *axes)],
        work=one_sweep,
    )


def _shared_among_ties(b: Any, g: Any, y: Any, x: Any, axes: Shape) -> tuple[Any]:
    chosen = b.emit("cast", b.emit("equal", x, y), dtype="float32")
    return (chosen * (g / b.emit("sum", chosen, axes=axes)),)


def _infer_cumsum(x: TensorType, **_: Any) -> TensorType:
    require(x.dtype in ("float32", "int32"), "cumsum", "float32 or int32", x)
    return x


def _cumsum(x: np.ndarray, axis: int, reverse: bool, exclusive: bool) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    x = np.moveaxis(x, axis, 0)[order]
    terms = np.concatenate([np.zeros_like(x[:1]), x[:-1]]) if exclusive else x
    return np.moveaxis(np.cumsum(terms, 0, x.dtype)[order], 0, axis)


def _cumsum_gradient(b: Any, g: Any, y: Any, x: Any, reverse: bool, **attrs: Any) -> tuple[Any]:
    return (b.emit("cumsum", g, reverse=not reverse, **attrs),)


def _cumulative_axes(y: TensorType, x: TensorType, axis: int, reverse: bool, exclusive: bool) -> Fates:
    return [along(Role.MIXED if reverse else Role.ORDERED, x, axis)]


OPS = [
    _op("sum", np.sum, lambda b, g, y, x, axes: (b.broadcast_to(g, x.shape),)),
    _op("max", np.max, _shared_among_ties),
    _op("min", np.min, _shared_among_ties),
    Op("cumsum", Kind.OTHER, _infer_cumsum, _cumsum, _cumsum_gradient, axes=_cumulative_axes, work=one_sweep),
]
