"""Reductions, softmax, and what accumulates or orders along an axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .....ir.ops.base import with_size
from ....arguments import as_axes
from ....graph import Graph
from ....tensor import Tensor
from ...common import arithmetic
from ...common.indexing import along
from ...common.refusals import refuse_unless
from ...common.values import Value, is_empty, nothing
from ..node import Converter, Node

Reduction = Callable[[Graph, Tensor, Any, bool], Tensor]


def _log_sum_exp(g: Graph, x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    largest = g.stop_gradient(g.max(x, axes, True))
    shift = g.where(g.abs(largest) < math.inf, largest, 0.0)
    return g.sum(g.log(g.sum(g.exp(x - shift), axes, True)) + shift, axes, keepdims)


def _length(g: Graph, x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    return g.cast(arithmetic.root(g, g.cast(g.sum(x * x, axes, keepdims), "float32")), x.dtype)


# With what each gives for no elements.
_REDUCTIONS: dict[str, tuple[Reduction, float]] = {
    "ReduceSum": (Graph.sum, 0),
    "ReduceMean": (lambda g, x, *over: g.cast(g.mean(x, *over), x.dtype), math.nan),
    "ReduceMax": (Graph.max, -math.inf),
    "ReduceMin": (Graph.min, math.inf),
    "ReduceProd": (Graph.prod, 1),
    "ReduceL1": (lambda g, x, *over: g.sum(g.abs(x), *over), 0),
    "ReduceL2": (_length, 0),
    "ReduceSumSquare": (lambda g, x, *over: g.sum(x * x, *over), 0),
    "ReduceLogSum": (lambda g, x, *over: g.log(g.sum(x, *over)), -math.inf),
    "ReduceLogSumExp": (_log_sum_exp, -math.inf),
}


def _reduce(n: Node) -> Value:
    """Over no axes, the rest of the operator still applies, such as the square."""
    (reduce, of_nothing), x = _REDUCTIONS[n.op], n.inputs[0]
    keepdims, over_none = bool(n.attrs.get("keepdims", 1)), n.attrs.get("noop_with_empty_axes")
    axes = n.setting("axes", 1) or ([] if over_none else None)
    if not is_empty(x):
        return reduce(n.g, n.tensor(0), as_axes(axes, n.tensor(0)), keepdims)
    shape = x.sum(None if axes is None else tuple(axes), keepdims=keepdims).shape
    defined = x.dtype.kind != "i" or math.isfinite(of_nothing) or 0 in shape
    refuse_unless(defined, "it has no result for integers with no elements")
    return np.full(shape, of_nothing if x.dtype.kind == "f" else of_nothing > 0, x.dtype)


def _position_of_extreme(n: Node) -> Tensor:
    g, x, axis, keepdims = n.g, n.tensor(0), n.axis(0), bool(n.attrs.get("keepdims", 1))
    x = arithmetic.reversed_order(x) if n.op == "ArgMin" else x
    if not n.attrs.get("select_last_index"):
        return g.argmax(x, axis, keepdims)
    return g.sub(x.shape[axis] - 1, g.argmax(g.slice(x, axis, step=-1), axis, keepdims))


def _log_softmax(g: Graph, x: Tensor, axis: int) -> Tensor:
    """The standard asks for log-probabilities that keep their precision near zero."""
    shifted = g._shifted(x, axis)
    largest = g.equal(shifted, 0.0)
    others = g.sum(g.where(largest, 0.0, g.exp(shifted)), axis, True)
    ties = g.sum(g.cast(largest, "float32"), axis, True) - 1.0
    return g._emit("surrogate", shifted - g.log1p(others + ties), g.log_softmax(x, axis))


def _hardmax(g: Graph, x: Tensor, axis: int) -> Tensor:
    return g.cast(g.equal(g.argmax(x, axis, True), along(g, x.shape, axis)), "float32")


def _over_classes(function: Callable[[Graph, Tensor, int], Tensor]) -> Converter:
    """Before operator set 13, the axis and all after it count as one."""

    def convert(n: Node) -> Tensor:
        g, x = n.g, n.tensor(0)
        if n.opset >= 13:
            return function(g, x, n.axis(-1))
        axis = n.axis(1 if len(x.shape) > 1 else 0)
        rows = g.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
        return g.reshape(function(g, rows, 1), x.shape)

    return convert


def _cumulative(method: Callable[..., Tensor]) -> Converter:
    def convert(n: Node) -> Tensor:
        options = (bool(n.attrs.get(name)) for name in ("reverse", "exclusive"))
        return method(n.g, n.tensor(0), n.as_axis(n.number("axis", 1)), *options)

    return convert


def _cumprod(g: Graph, x: Tensor, axis: int, reverse: bool, exclusive: bool) -> Tensor:
    step = -1 if reverse else 1
    x = g.slice(x, axis, step=step)
    if exclusive:
        pads = [(int(each == axis), 0) for each in range(len(x.shape))]
        x = g.slice(g.pad(x, pads, 1), axis, 0, x.shape[axis])
    return g.slice(g.cumprod(x, axis), axis, step=step)


def _top_k(n: Node) -> tuple[Value, ...]:
    """Sorted in any case, since with `sorted=0` any order will do."""
    x, k, axis, largest = n.tensor(0), n.number("k", 1), n.axis(-1), bool(n.attrs.get("largest", 1))
    n.attrs.get("sorted")
    if k == 0:
        return tuple(nothing(n.g, with_size(x.shape, axis, 0), dtype) for dtype in (x.dtype, "int32"))
    return tuple(n.g.topk(x, k, axis, largest))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position_of_extreme),
    "Softmax": _over_classes(Graph.softmax),
    "LogSoftmax": _over_classes(_log_softmax),
    "Hardmax": _over_classes(_hardmax),
    "CumSum": _cumulative(Graph.cumsum),
    "CumProd": _cumulative(_cumprod),
    "LogCumSumExp": lambda n: n.g.logcumsumexp(n.tensor(0), n.axis(0)),
    "TopK": _top_k,
}
