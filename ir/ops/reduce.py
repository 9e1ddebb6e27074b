"""Reductions over a sorted tuple of axes, which stay in the result with size 1. NaN is never dropped."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..types import Shape, TensorType
from .axes import Role, along
from .base import Kind, Op, one_sweep, require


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


OPS = [
    _op("sum", np.sum, lambda b, g, y, x, axes: (b.broadcast_to(g, x.shape),)),
    _op("max", np.max, _shared_among_ties),
    _op("min", np.min, _shared_among_ties),
]
