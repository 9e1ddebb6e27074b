"""Relax's operators in terms of Graph's. A rule takes the graph, the call's attributes and its operands."""

import math
from collections.abc import Callable
from typing import Any

from ....ir.ops.base import with_size
from ...arguments import as_axes
from ...graph import Graph
from ...tensor import Tensor
from . import arithmetic, indexing, windows
from .arithmetic import differ, floor
from .dtypes import held_as
from .integers import quotient, remainder
from .refusals import refuse_unless
from .values import vector_of

Rule = Callable[..., Any]


def _ints(values: Any) -> Any:
    return None if values is None else [int(value) for value in values]


def _plain(function: Callable[..., Any]) -> Rule:
    return lambda g, attrs, *operands: function(g, *operands)


def _logical(function: Callable[..., Any]) -> Rule:
    def rule(g: Graph, attrs: Any, *operands: Tensor) -> Tensor:
        refuse_unless(operands[0].dtype == "bool", "bitwise operators on integers are not supported")
        return function(g, *operands)

    return rule


def _reduction(function: Callable[..., Any]) -> Rule:
    return lambda g, attrs, x: function(g, x, as_axes(_ints(attrs.axis), x), bool(attrs.keepdims))


def _position_of_largest(g: Graph, attrs: Any, x: Tensor) -> Tensor:
    return g.argmax(x, None if attrs.axis is None else int(attrs.axis), bool(attrs.keepdims))


def _expand_dims(g: Graph, attrs: Any, x: Tensor) -> Tensor:
    shape, rank = list(x.shape), len(x.shape) + len(attrs.axis)
    for axis in sorted(int(axis) % rank for axis in attrs.axis):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


def _squeeze(g: Graph, attrs: Any, x: Tensor) -> Tensor:
    axes = as_axes(_ints(attrs.axis), x)
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def _stack(g: Graph, attrs: Any, parts: tuple[Tensor, ...]) -> Tensor:
    axis = int(attrs.axis or 0) % (len(parts[0].shape) + 1)
    return g.concat([g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _one_hot(g: Graph, attrs: Any, ids: Tensor, on: float, off: float) -> Tensor:
    axis, depth = int(attrs.axis) % (len(ids.shape) + 1), int(attrs.depth)
    ids = g.reshape(ids, (*ids.shape[:axis], 1, *ids.shape[axis:]))
    chosen = g.equal(ids, indexing.along(g, with_size(ids.shape, axis, depth), axis))
    return g.where(chosen, g.scalar(on, "int32" if isinstance(on, int) else "float32"), off)


def _clip(g: Graph, attrs: Any, x: Tensor, low: float, high: float) -> Tensor:
    bounds = [None if math.isinf(bound) else bound for bound in (low, high)]
    return x if bounds == [None, None] else g.clip(x, *bounds)


def _prelu(g: Graph, attrs: Any, x: Tensor, slopes: Tensor) -> Tensor:
    trailing = len(x.shape) - 1 - int(attrs.axis) % len(x.shape)
    return g.where(x > 0.0, x, x * g.reshape(slopes, (-1, *(1,) * trailing)))


def _windows(attrs: Any, sizes: Any) -> list[windows.Window]:
    pads = _ints(attrs.padding)
    steps = _ints(attrs.strides), _ints(attrs.dilation)
    columns = zip(_ints(sizes), *steps, pads[: len(sizes)], pads[len(sizes) :], strict=True)
    return [windows.Window(*column) for column in columns]


def _convolution(g: Graph, attrs: Any, x: Tensor, w: Tensor) -> Tensor:
    return windows.convolution(g, x, w, _windows(attrs, w.shape[2:]), int(attrs.groups))


def _transposed_convolution(g: Graph, attrs: Any, x: Tensor, w: Tensor) -> Tensor:
    extra = _ints(attrs.output_padding)
    return windows.transposed_convolution(g, x, w, _windows(attrs, w.shape[2:]), int(attrs.groups), extra)


def _pool(largest: bool) -> Rule:
    def rule(g: Graph, attrs: Any, x: Tensor) -> Tensor:
        options = bool(attrs.ceil_mode), bool(attrs.count_include_pad)
        return windows.pool(g, x, _windows(attrs, attrs.pool_size), largest, *options)

    return rule


def _layer_norm(g: Graph, attrs: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    last = tuple(range(len(x.shape) - len(weight.shape), len(x.shape)))
    refuse_unless(as_axes(_ints(attrs.axes), x) == last, "only the last axes can be normalised")
    return g.layer_norm(x, weight, bias, float(attrs.epsilon))


def _group_norm(g: Graph, attrs: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    affine = weight if attrs.scale else None, bias if attrs.center else None
    return g.group_norm(x, int(attrs.num_groups), *affine, float(attrs.epsilon))


def _like(value: float) -> Rule:
    return lambda g, attrs, x: g.broadcast_to(g.scalar(value, x.dtype), x.shape)


_LOGIC: dict[str, Rule] = {"and": Graph._and, "or": Graph._or, "xor": differ, "not": Graph._not}
_SAME_NAME = (
    "abs add cos equal erf exp greater less log matmul maximum minimum rsqrt sigmoid sin sqrt tanh where"
)

RULES: dict[str, Rule] = {
    **{name: _plain(getattr(Graph, name)) for name in _SAME_NAME.split()},
    "subtract": _plain(Graph.sub),
    "multiply": _plain(Graph.mul),
    "negative": _plain(Graph.neg),
    "divide": lambda g, attrs, a, b: a / b if a.dtype == "float32" else quotient(g, a, b),
    "floor_divide": lambda g, attrs, a, b: quotient(g, a, b, floor=True),
    "mod": _plain(remainder),
    "floor_mod": lambda g, attrs, a, b: remainder(g, a, b, floor=True),
    "power": _plain(arithmetic.power),
    "sign": _plain(arithmetic.sign),
    "floor": _plain(floor),
    "ceil": lambda g, attrs, x: -floor(g, -x),
    "trunc": _plain(arithmetic.truncated),
    "round": _plain(arithmetic.nearest),
    "tan": lambda g, attrs, x: g.sin(x) / g.cos(x),
    "cosh": _plain(arithmetic.cosh),
    "sinh": _plain(arithmetic.sinh),
    "clip": _clip,
    "astype": lambda g, attrs, x: g.cast(x, held_as(attrs.dtype)),
    "isnan": lambda g, attrs, x: differ(g, x, x),
    "isinf": lambda g, attrs, x: g.equal(g.abs(g.cast(x, "float32")), math.inf),
    "not_equal": _plain(differ),
    "less_equal": _plain(Graph._less_equal),
    "greater_equal": _plain(Graph._greater_equal),
    **{
        f"{kind}_{name}": _logical(function)
        for kind in ("logical", "bitwise")
        for name, function in _LOGIC.items()
    },
    "nn.relu": _plain(Graph.relu),
    "nn.silu": _plain(Graph.silu),
    "nn.gelu": _plain(Graph.gelu),
    "nn.gelu_tanh": lambda g, attrs, x: g.gelu(x, "tanh"),
    "nn.leakyrelu": lambda g, attrs, x: g.leaky_relu(x, float(attrs.alpha)),
    "nn.prelu": _prelu,
    "nn.softmax": lambda g, attrs, x: g.softmax(x, int(attrs.axis)),
    "nn.log_softmax": lambda g, attrs, x: g.log_softmax(x, int(attrs.axis)),
    "nn.layer_norm": _layer_norm,
    "nn.group_norm": _group_norm,
    **{f"nn.conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"nn.conv{rank}d_transpose": _transposed_convolution for rank in (1, 2, 3)},
    **{f"nn.{kind}_pool{rank}d": _pool(kind == "max") for kind in ("max", "avg") for rank in (1, 2, 3)},
    "sum": _reduction(Graph.sum),
    "mean": _reduction(lambda g, x, *over: g.cast(g.mean(x, *over), x.dtype)),
    "max": _reduction(Graph.max),
    "min": _reduction(Graph.min),
    "prod": _reduction(arithmetic.product),
    "argmax": _position_of_largest,
    "argmin": lambda g, attrs, x: _position_of_largest(g, attrs, arithmetic.reversed_order(x)),
    "reshape": _plain(Graph.reshape),
    "broadcast_to": _plain(Graph.broadcast_to),
    "permute_dims": lambda g, attrs, x: g.transpose(x, _ints(attrs.axes)),
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "stack": _stack,
    "flip": lambda g, attrs, x: g.slice(x, int(attrs.axis), step=-1),
    "tile": lambda g, attrs, x: g.tile(x, _ints(attrs.repeats)),
    "take": lambda g, attrs, x, ids: g.take(x, ids, None if attrs.axis is None else int(attrs.axis)),
    "gather_elements": lambda g, attrs, x, ids: indexing.gathered(
        g, x, indexing.element_coordinates(g, ids, int(attrs.axis))
    ),
    "tril": lambda g, attrs, x, diagonal: indexing.triangle(g, x, diagonal, upper=False),
    "triu": lambda g, attrs, x, diagonal: indexing.triangle(g, x, diagonal, upper=True),
    "one_hot": _one_hot,
    "zeros_like": _like(0),
    "ones_like": _like(1),
    "shape_of": lambda g, attrs, x: list(x.shape),
    "shape_to_tensor": lambda g, attrs, shape: vector_of(g, shape),
}
