"""Which of PyTorch's operators are read, and how. PyTorch decomposes most others into these.

TVM converts those whose converters were checked. It misses type promotion, so operands are cast first. For
the others here it has no converter, or one that drops an argument, an output, the mode or named sizes.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir.ops.base import broadcast, with_size
from ...arguments import as_axis
from ...sizes import Size, is_negative, names_in
from ...tensor import Tensor
from ..common import arithmetic, indexing, integers
from ..common.arithmetic import root
from ..common.refusals import refuse_unless
from ..common.values import Value, dtype_of, is_empty, tensor
from .call import Call
from .composites import COMPOSITES
from .layers import LAYERS

Converter = Callable[[Call], Any]

_BY_TVM = """
    _log_softmax _softmax addmm argmax argmin bitwise_not bmm flip gather gelu index_select isinf
    isnan leaky_relu linear logical_and logical_not logical_or logical_xor matmul mean mm permute prelu silu
    tril triu
"""
_UNARY = """
    abs ceil cos cosh erf exp floor log log2 log10 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt
    tan tanh trunc
"""
_BINARY = "add sub mul div fmod remainder eq ne ge gt le lt bitwise_and bitwise_or bitwise_xor"
_WIDTHS = ("bool", "int32", "float32")


def _each(names: str, converter: Converter, *overloads: str) -> dict[str, Converter]:
    return {
        f"{name}.{overload}": converter for name in names.split() for overload in overloads or ["default"]
    }


def _unary(c: Call) -> Tensor:
    c.args["self"] = c.tensor("self", c.dtype)
    return c.by_tvm()


def _promoted(c: Call) -> None:
    dtypes = [c.dtype, *("int32" if isinstance(x, Size) else dtype_of(x) for x in (c["self"], c["other"]))]
    dtype = max(dtypes, key=_WIDTHS.index)
    if dtype == "bool" and not c.target.__name__.startswith("bitwise"):
        dtype = "int32"
    c.args["self"], c.args["other"] = c.tensor("self", dtype), c.tensor("other", dtype)


def _binary(c: Call) -> Tensor:
    _promoted(c)
    if c.args.get("alpha", 1) != 1:
        c.args["other"] = c["other"] * c["alpha"]
    if "alpha" in c.args:
        combine = c.g.add if c.target.__name__.startswith("add") else c.g.sub
        return c.g.cast(combine(c["self"], c["other"]), c.dtype)
    return c.g.cast(c.by_tvm(), c.dtype)


def _rounded_division(c: Call) -> Tensor:
    _promoted(c)
    if c["rounding_mode"] is None:
        return c["self"] / c["other"]
    return integers.quotient(c.g, c["self"], c["other"], floor=c["rounding_mode"] == "floor")


def _clamp(c: Call) -> Tensor:
    g, low, high = c.g, c.optional("min", c.dtype), c.optional("max", c.dtype)
    if isinstance(c["min"], Tensor) and low is not None and high is not None and c.dtype == "float32":
        # PyTorch gives the lower bound a gradient only where it is below the upper.
        low = g.where(low < high, low, g.stop_gradient(low))
    return g.clip(c.tensor("self", c.dtype), low, high)


def _hardtanh(c: Call) -> Tensor:
    """Unlike a clamp, it has no gradient at its bounds."""
    g, x, low, high = c.g, c.x, c.tensor("min_val", c.dtype), c.tensor("max_val", c.dtype)
    return g.where(x <= low, low, g.where(x >= high, high, x))


def _reduction(reduce: Callable[..., Tensor]) -> Converter:
    """No axes means all of them."""

    def convert(c: Call) -> Tensor:
        x, axes = c.tensor("self", c.dtype), c.args.get("dim")
        axes = range(len(x.shape)) if axes in (None, []) or not x.shape else np.ravel(axes)
        return reduce(c.g, x, [as_axis(axis, x) for axis in axes], bool(c.args.get("keepdim")))

    return convert


def _extreme_with_position(c: Call) -> tuple[Tensor, Tensor]:
    g, x, axis = c.g, c.x, as_axis(c["dim"], c.x)
    position = g.argmax(x if c.target.__name__ == "max.dim" else arithmetic.reversed_order(x), axis, True)
    value = indexing.gathered(g, x, indexing.element_coordinates(g, position, axis))
    shape = position.shape if c["keepdim"] else with_size(x.shape, axis)
    return g.reshape(value, shape), g.reshape(position, shape)


def _vector_norm(c: Call) -> Tensor:
    g, order, over = c.g, c["ord"], (c["dim"] or None, c["keepdim"])
    sizes = g.abs(c.x)
    if math.isinf(order):
        return (g.max if order > 0 else g.min)(sizes, *over)
    refuse_unless(order >= 1, f"the order {order} is not supported")
    return root(g, g.sum(sizes**order, *over), order)


def _variance(c: Call) -> Tensor:
    correction = 1 if c["correction"] is None else c["correction"]
    refuse_unless(correction == int(correction), "a fractional correction is not supported")
    return c.g.var(c.x, c["dim"] or None, c["keepdim"], int(correction))


def _start(c: Call, size: Any) -> Any:
    start = c["start"] or 0
    if not names_in((start, size)):
        return min(max(start + size if start < 0 else start, 0), size)
    return start + size if is_negative(start) else start


def _slice(c: Call) -> Value:
    """PyTorch has worked out where it ends, which for a named size it may have had to assume."""
    axis = c["dim"] % len(c.shape)
    start, count = _start(c, c["self"].shape[axis]), c.shape[axis]
    stop = start + (count - 1) * c["step"] + 1
    return indexing.sliced(c.g, c["self"], axis, start, stop, c["step"])


def _split(c: Call) -> tuple[Value, ...]:
    cuts = itertools.pairwise([0, *itertools.accumulate(c["split_sizes"])])
    return tuple(indexing.sliced(c.g, c["self"], c["dim"], *span, 1) for span in cuts)


def _slice_scatter(c: Call) -> Tensor:
    g, x, axis = c.g, c.x, as_axis(c["dim"], c.x)
    if is_empty(c["src"]):
        return x
    source, size, step = c.tensor("src", c.dtype), x.shape[axis], c["step"]
    offsets = g._iota(size) - _start(c, size)
    rows = g._emit("quotient", g.maximum(offsets, 0), g.scalar(step, "int32"))
    inside = g.equal(rows * step, offsets) & (rows < source.shape[axis])
    inside = g.reshape(inside, (size, *(1 for _ in x.shape[axis + 1 :])))
    return g.where(inside, g._emit("take", source, rows, axis=axis), x)


def _indexed_first(c: Call) -> tuple[Tensor, list[Tensor], list[int], int]:
    """The tensor with its indexed axes first, the indices, that order of axes, and where the results go."""
    axes = [axis for axis, index in enumerate(c["indices"]) if index is not None]
    indices = [tensor(c.g, c["indices"][axis]) for axis in axes]
    refuse_unless(all(index.dtype == "int32" for index in indices), "indexing with a mask is not supported")
    order = axes + [axis for axis in range(len(c.x.shape)) if axis not in axes]
    return c.g.transpose(c.x, order), indices, order, axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _index(c: Call) -> Tensor:
    x, indices, order, place = _indexed_first(c)
    if len(indices) == 1:
        return c.g.take(c.x, indices[0], order[0])
    found, rank = indexing.gathered(c.g, x, indices), max(len(index.shape) for index in indices)
    rest = range(rank, len(found.shape))
    return c.g.transpose(found, [*rest[:place], *range(rank), *rest[place:]])


def _index_put(c: Call) -> Tensor:
    g, values, (first, *others) = c.g, c.tensor("values", c.dtype), c["indices"]
    if not others and dtype_of(first) == "bool" and values._type.size == 1 and not c["accumulate"]:
        mask = tensor(g, first)
        mask = g.reshape(mask, mask.shape + (1,) * (len(c.shape) - len(mask.shape)))
        return g.where(mask, g.reshape(values, []), c.x)
    x, indices, order, place = _indexed_first(c)
    places, rest = broadcast("index_put", *(index.shape for index in indices)), x.shape[len(indices) :]
    values = g.broadcast_to(values, (*rest[:place], *places, *rest[place:]))
    middle = range(place, place + len(places))
    values = g.transpose(
        values, [*middle, *(axis for axis in range(len(values.shape)) if axis not in middle)]
    )
    result = indexing.scattered(g, x, indices, values, "add" if c["accumulate"] else "none")
    return g.transpose(result, np.argsort(order).tolist())


def _scatter(c: Call) -> Tensor:
    index, updates = c.tensor("index"), c.tensor("src" if "src" in c.args else "value", c.dtype)
    updates = updates[tuple(slice(size) for size in index.shape)] if updates.shape else updates
    reduction = "add" if c.target.__name__.startswith("scatter_add") else "none"
    return indexing.scattered(
        c.g, c.x, indexing.element_coordinates(c.g, index, c["dim"]), updates, reduction
    )


def _pad(c: Call) -> Tensor:
    pairs = list(zip(c["pad"][::2], c["pad"][1::2], strict=True))[::-1]
    mode = {"replicate": "edge", "circular": "wrap"}.get(
        c.args.get("mode", ""), c.args.get("mode", "constant")
    )
    pairs = [(0, 0)] * (len(c.x.shape) - len(pairs)) + pairs
    return indexing.padded(c.g, c.x, pairs, mode, c["value"] or 0, crops_first=mode == "wrap")


def _joined(c: Call) -> Value:
    parts = [c.g.cast(tensor(c.g, x), c.dtype) for x in c["tensors"] if not is_empty(x)]
    return c.g.concat(parts, c["dim"])


def _filled(name: str | None) -> Converter:
    return lambda c: indexing.filled(c.g, c.shape, c.tensor(name, c.dtype) if name else np.zeros((), c.dtype))


def _converted(c: Call) -> Value:
    return c["self"] if dtype_of(c["self"]) == c.dtype else c.tensor("self", c.dtype)


def _reshaped(c: Call) -> Value:
    return c["self"].reshape(c.shape) if isinstance(c["self"], np.ndarray) else c.g._reshape(c.x, c.shape)


def _bernoulli(c: Call) -> Tensor:
    return c.g.cast(c.g.random_uniform(c.shape) < c.args.get("p", c["self"]), c.dtype)


CONVERTERS: dict[str, Converter] = {
    **_each(_BY_TVM, Call.by_tvm),
    **_each(_UNARY, _unary),
    **_each(_BINARY, _binary, "Tensor", "Scalar"),
    **_each("maximum minimum", _binary),
    **LAYERS,
    **COMPOSITES,
    **_each("div", _rounded_division, "Tensor_mode", "Scalar_mode"),
    **_each("clamp", _clamp, "default", "Tensor"),
    **_each(
        "pow",
        lambda c: arithmetic.power(c.g, c.tensor("self", c.dtype), c.tensor("exponent", c.dtype)),
        *("Scalar", "Tensor_Scalar", "Tensor_Tensor"),
    ),
    "hardtanh.default": _hardtanh,
    "log1p.default": lambda c: c.g._emit("log1p", c.tensor("self", c.dtype)),
    "expm1.default": lambda c: arithmetic.expm1(c.g, c.tensor("self", c.dtype)),
    "where.self": lambda c: c.g.where(c.x, c.tensor("self", c.dtype), c.tensor("other", c.dtype)),
    "stop_gradient.default": lambda c: c["x"] if isinstance(c["x"], np.ndarray) else c.g.stop_gradient(c.x),
    "einsum.default": lambda c: arithmetic.einsum(c.g, c["equation"], [tensor(c.g, x) for x in c["tensors"]]),
    "sum.dim_IntList": _reduction(lambda g, *over: g.sum(*over)),
    "mean.dim": _reduction(lambda g, *over: g.mean(*over)),
    **_each("amax max", _reduction(lambda g, *over: g.max(*over))),
    **_each("amin min", _reduction(lambda g, *over: g.min(*over))),
    **_each("any", _reduction(lambda g, *over: g.max(*over)), "default", "dim", "dims"),
    **_each("prod", _reduction(arithmetic.product), "default", "dim_int"),
    **_each("max min", _extreme_with_position, "dim"),
    "var.correction": _variance,
    "std.correction": lambda c: root(c.g, _variance(c)),
    "std_mean.correction": lambda c: (
        root(c.g, _variance(c)),
        c.g.mean(c.x, c["dim"] or None, c["keepdim"]),
    ),
    "linalg_vector_norm.default": _vector_norm,
    "cumsum.default": lambda c: c.g.cumsum(c.tensor("self", c.dtype), c["dim"]),
    **_each("alias clone lift_fresh_copy _to_copy", _converted),
    **_each("view unsqueeze", _reshaped),
    **_each("squeeze", _reshaped, "dim", "dims"),
    "expand.default": _filled("self"),
    "copy.default": _filled("src"),
    "repeat.default": lambda c: c.g.tile(c.x, c["repeats"]),
    "cat.default": _joined,
    "slice.Tensor": _slice,
    "select.int": lambda c: c.x[(slice(None),) * as_axis(c["dim"], c.x) + (c["index"],)],
    "split_with_sizes.default": _split,
    "slice_scatter.default": _slice_scatter,
    "index.Tensor": _index,
    "index_put.default": _index_put,
    **_each("scatter", _scatter, "src", "value"),
    "scatter_add.default": _scatter,
    **_each("pad constant_pad_nd", _pad),
    **_each("full full_like", _filled("fill_value")),
    **_each(
        "eye",
        lambda c: c.g.cast(c.g.equal(c.g._iota(c.shape[0], 1), c.g._iota(c.shape[1])), c.dtype),
        "default",
        "m",
    ),
    "scalar_tensor.default": _filled("s"),
    **_each("empty_strided empty_permuted", _filled(None)),
    "empty.memory_format": _filled(None),
    "arange.start_step": lambda c: indexing.counted(c.g, c["start"], c["end"], c["step"], c.dtype),
    **_each("rand rand_like", lambda c: c.g.random_uniform(c.shape)),
    **_each("randn randn_like", lambda c: c.g.random_normal(c.shape)),
    **_each("bernoulli", _bernoulli, "default", "p"),
}
