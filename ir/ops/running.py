"""The cumulative operators besides `cumsum`, which all take their gradients through `recurrence`.

running     reduces the elements up to each along `axis`: by "sum", "prod", "max", "min" or "logsumexp". A
            second operand, of bools, marks the elements at which it starts afresh.
recurrence  h = a * h + b along `axis`, from zero, and from the far end if `reverse`.

Templates multiply in an order of their own, in which a product may overflow that in turn would not. So zero
times an infinity is zero here, and in a recurrence so is zero times NaN.
"""

import math
from typing import Any

import numpy as np

from ..types import TensorType
from .axes import Role, along
from .base import Kind, Op, one_sweep, require, with_size


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(((a == 0) & np.isinf(b)) | (np.isinf(a) & (b == 0)), 0, a * b)


_PAIRWISE: dict[str, Any] = {
    "sum": np.add,
    "prod": _times,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
}


def identity(reduction: str, dtype: str) -> float:
    """Where a reduction starts."""
    low, high = (-math.inf, math.inf) if dtype == "float32" else (-(2**31), 2**31 - 1)
    one = 1.0 if dtype == "float32" else 1
    return {"sum": 0 * one, "prod": one, "max": low, "min": high, "logsumexp": low}[reduction]


def _infer_running(x: TensorType, *restarts: TensorType, axis: int, reduction: str) -> TensorType:
    takes = ("float32",) if reduction == "logsumexp" else ("float32", "int32")
    require(x.dtype in takes, f"a running {reduction}", " or ".join(takes), x)
    marks = TensorType(x.shape, "bool")
    require(all(each == marks for each in restarts), "running", "a bool for each element", x, *restarts)
    return x


def _running(x: np.ndarray, *restarts: np.ndarray, axis: int, reduction: str) -> np.ndarray:
    result = np.moveaxis(x, axis, 0).copy()
    fresh = np.moveaxis(restarts[0], axis, 0) if restarts else np.zeros(len(result), bool)
    for n in range(1, len(result)):
        result[n] = np.where(fresh[n], result[n], _PAIRWISE[reduction](result[n - 1], result[n]))
    return np.moveaxis(result, 0, axis)


def _infer_recurrence(a: TensorType, b: TensorType, axis: int, reverse: bool) -> TensorType:
    require(a == b and a.dtype == "float32", "recurrence", "float32 of one shape", a, b)
    return b


def _recurrence(a: np.ndarray, b: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    a, h = (np.moveaxis(each, axis, 0)[order].copy() for each in (a, b))
    for n in range(1, len(h)):
        h[n] += np.where((a[n] == 0) | (h[n - 1] == 0), 0, a[n] * h[n - 1])
    return np.moveaxis(h[order], 0, axis)


def preceding(b: Any, x: Any, axis: int, fill: float, reverse: bool = False) -> Any:
    """For each element the one before it along the axis, or with `reverse` the one after."""
    if x.shape[axis] == 1:
        return b.full(fill, x.shape, x.dtype)
    second, shorter = with_size((0,) * len(x.shape), axis, 1), with_size(x.shape, axis, x.shape[axis] - 1)
    return b.pad(b.crop(x, shorter, second if reverse else ()), x.shape, fill, () if reverse else second)


def _passed_back(b: Any, g: Any, links: Any, axis: int, reverse: bool = False) -> Any:
    """The whole gradient of each result, where `links` are their derivatives by the ones before them."""
    later = preceding(b, b.broadcast_to(links, g.shape), axis, 0.0, not reverse)
    return b.emit("recurrence", later, g, axis=axis, reverse=not reverse)


def _running_gradient(b: Any, g: Any, y: Any, x: Any, *restarts: Any, axis: int, reduction: str) -> list[Any]:
    def afresh(fill: float, otherwise: Any) -> Any:
        return b.emit("where", restarts[0], fill, otherwise) if restarts else otherwise

    if reduction in ("max", "min"):
        # The latest of equals is the one chosen, and so is the latest NaN.
        chosen = b.emit("or", b.emit("equal", x, y), b.emit("not", b.emit("equal", x, x)))
        whole = _passed_back(b, g, b.emit("where", chosen, 0.0, 1.0), axis)
        return [b.emit("where", chosen, whole, 0.0), *[None] * len(restarts)]
    if reduction == "logsumexp":
        # In units of whole powers of e nearly all links are exactly one, so their rounding does not build up.
        empty = b.emit("equal", y, -math.inf)
        level = b.emit("where", empty, 0.0, b.emit("floor", y))
        before = preceding(b, b.emit("where", empty, -math.inf, level), axis, -math.inf)
        own, links = b.emit("exp", x - level), b.emit("exp", before - level)
        g = g * b.emit("exp", level - b.emit("where", empty, 0.0, y))
    elif reduction == "prod":
        own, links = afresh(1.0, preceding(b, y, axis, 1.0)), x
    else:
        own = links = b.full(1.0)
    whole = _passed_back(b, g, afresh(0.0, links), axis)
    if reduction == "prod":
        # After a zero nothing has a gradient, however large the later factors are.
        overflowed = b.emit("equal", b.emit("abs", whole), math.inf)
        whole = b.emit("where", b.emit("and", b.emit("equal", own, 0.0), overflowed), 0.0, whole)
    return [own * whole, *[None] * len(restarts)]


def _recurrence_gradient(b: Any, g: Any, y: Any, a: Any, _: Any, axis: int, reverse: bool) -> tuple[Any, Any]:
    whole = _passed_back(b, g, a, axis, reverse)
    return whole * preceding(b, y, axis, 0.0, reverse), whole


def _axes(y: TensorType, *operands: TensorType, axis: int, reverse: bool = False, **_: Any) -> Any:
    return [along(Role.MIXED if reverse else Role.ORDERED, x, axis) for x in operands]


OPS = [
    Op("running", Kind.OTHER, _infer_running, _running, _running_gradient, axes=_axes, work=one_sweep),
    Op(
        "recurrence",
        Kind.OTHER,
        _infer_recurrence,
        _recurrence,
        _recurrence_gradient,
        axes=_axes,
        work=one_sweep,
    ),
]
