"""Operators that only move elements. Kernels read through them, so they rarely cost a copy.

Axes are never negative here, and attributes that describe axes have one entry per axis.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..types import Constant, Shape, TensorType, ceil_div, show
from .axes import Fate, Fates, Role, along, elementwise, kept, reduced
from .base import Cost, Kind, Op, broadcast, one_sweep, require, with_size


def _infer_reshape(x: TensorType, shape: Shape) -> TensorType:
    require(math.prod(shape) == x.size, "reshape", f"as many elements as {show(shape)}", x)
    return TensorType(shape, x.dtype)


def _infer_transpose(x: TensorType, axes: Shape) -> TensorType:
    require(sorted(axes) == list(range(len(x.shape))), "transpose", f"each axis once in {show(axes)}", x)
    return TensorType(tuple(x.shape[axis] for axis in axes), x.dtype)


def _infer_broadcast(x: TensorType, shape: Shape) -> TensorType:
    fits = broadcast("broadcast_to", x.shape, shape) == shape
    require(fits, "broadcast_to", f"a tensor that broadcasts to {show(shape)}", x)
    return TensorType(shape, x.dtype)


def _infer_slice(x: TensorType, starts: Shape, steps: Shape, shape: Shape) -> TensorType:
    require(len(starts) == len(steps) == len(shape) == len(x.shape), "slice", "one range per axis", x)
    return TensorType(shape, x.dtype)


def _positions(starts: Shape, steps: Shape, shape: Shape) -> tuple[np.ndarray, ...]:
    return np.ix_(*(start + step * np.arange(n) for start, step, n in zip(starts, steps, shape, strict=True)))


def _place(x: np.ndarray, starts: Shape, steps: Shape, shape: Shape, fill: float) -> np.ndarray:
    result = np.full(shape, fill, x.dtype)
    result[_positions(starts, steps, x.shape)] = x
    return result


def _infer_concat(*parts: TensorType, axis: int) -> TensorType:
    rest = {(with_size(part.shape, axis), len(part.shape), part.dtype) for part in parts}
    require(len(rest) == 1, "concat", f"one dtype and equal sizes apart from axis {axis}", *parts)
    return TensorType(with_size(parts[0].shape, axis, sum(p.shape[axis] for p in parts)), parts[0].dtype)


def _infer_take(x: TensorType, ids: TensorType, axis: int) -> TensorType:
    require(ids.dtype == "int32", "take", "int32 indices", x, ids)
    return TensorType(with_size(x.shape, axis, *ids.shape), x.dtype)


def _take(x: np.ndarray, ids: np.ndarray, axis: int) -> np.ndarray:
    size = x.shape[axis]
    with_zero = np.concatenate([x, np.zeros(with_size(x.shape, axis, 1), x.dtype)], axis)
    return np.take(with_zero, np.where((ids >= 0) & (ids < size), ids, size), axis)


def _infer_scatter(base: TensorType, ids: TensorType, updates: TensorType, axis: int) -> TensorType:
    expected = with_size(base.shape, axis, *ids.shape)
    fits = ids.dtype == "int32" and updates == TensorType(expected) and base.dtype == "float32"
    require(fits, "scatter_add", f"int32 indices and float32 updates of {show(expected)}", base, ids, updates)
    return base


def _scatter_add(base: np.ndarray, ids: np.ndarray, updates: np.ndarray, axis: int) -> np.ndarray:
    result, flat = base.copy(), ids.reshape(-1)
    valid = (flat >= 0) & (flat < base.shape[axis])
    rows = np.moveaxis(updates.reshape(with_size(base.shape, axis, flat.size)), axis, 0)
    np.add.at(np.moveaxis(result, axis, 0), flat[valid], rows[valid])
    return result


def window_count(size: int, window: int, stride: int, padding: int, dilation: int = 1) -> int:
    return (size + 2 * padding - dilation * (window - 1) - 1) // stride + 1


def _infer_windows(x: TensorType, window: Shape, stride: Shape, padding: Shape, fill: float) -> TensorType:
    require(len(x.shape) == 4, "pooling", "[batch, channels, height, width]", x)
    counts = map(window_count, x.shape[2:], window, stride, padding)
    return TensorType((*x.shape[:2], *counts, *window), x.dtype)


def _windows(x: np.ndarray, window: Shape, stride: Shape, padding: Shape, fill: float) -> np.ndarray:
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    every = np.lib.stride_tricks.sliding_window_view(padded, window, axis=(2, 3))
    return every[:, :, :: stride[0], :: stride[1]]


def _infer_overlaps(x: TensorType, size: Shape, stride: Shape, padding: Shape) -> TensorType:
    return TensorType((*x.shape[:2], *size, *map(ceil_div, x.shape[4:], stride)), x.dtype)


def _overlaps(x: np.ndarray, size: Shape, stride: Shape, padding: Shape) -> np.ndarray:
    result = np.zeros(_infer_overlaps(TensorType(x.shape), size, stride, padding).shape, x.dtype)
    for row, column, i, j in np.ndindex(x.shape[2:]):
        h, w = row * stride[0] + i - padding[0], column * stride[1] + j - padding[1]
        if 0 <= h < size[0] and 0 <= w < size[1]:
            result[:, :, h, w, i // stride[0], j // stride[1]] = x[:, :, row, column, i, j]
    return result


def _transpose_gradient(b: Any, g: Any, y: Any, x: Any, axes: Shape) -> tuple[Any]:
    return (b.emit("transpose", g, axes=tuple(axes.index(axis) for axis in range(len(axes)))),)


def _slice_gradient(b: Any, g: Any, y: Any, x: Any, starts: Shape, steps: Shape, shape: Shape) -> tuple[Any]:
    if shape == x.shape:  # a reversal, which is its own inverse
        return (b.emit("slice", g, starts=starts, steps=steps, shape=shape),)
    return (b.emit("place", g, starts=starts, steps=steps, shape=x.shape, fill=0.0),)


def _place_gradient(b: Any, g: Any, y: Any, x: Any, starts: Shape, steps: Shape, **_: Any) -> tuple[Any]:
    return (b.emit("slice", g, starts=starts, steps=steps, shape=x.shape),)


def _concat_gradient(b: Any, g: Any, y: Any, *parts: Any, axis: int) -> list[Any]:
    start, gradients = 0, []
    for part in parts:
        gradients.append(b.crop(g, part.shape, with_size((0,) * len(y.shape), axis, start)))
        start += part.shape[axis]
    return gradients


def _take_gradient(b: Any, g: Any, y: Any, x: Any, ids: Any, axis: int) -> tuple[Any, None]:
    return b.emit("scatter_add", b.full(0.0, x.shape), ids, g, axis=axis), None


def _windows_gradient(b: Any, g: Any, y: Any, x: Any, stride: Shape, padding: Shape, **_: Any) -> tuple[Any]:
    shares = b.emit("overlaps", g, size=x.shape[2:], stride=stride, padding=padding)
    if shares.shape[4:] != (1, 1):
        shares = b.emit("sum", shares, axes=(4, 5))
    return (b.reshape(shares, x.shape),)


def _overlaps_gradient(
    b: Any, g: Any, y: Any, x: Any, size: Shape, stride: Shape, padding: Shape
) -> tuple[Any]:
    """Takes windows of every layer of `g`, and keeps for each tap the layer that it was put in."""
    window, layers = x.shape[4:], math.prod(y.shape[4:])
    planes = b.reshape(
        b.emit("transpose", g, axes=(4, 5, 0, 1, 2, 3)), (layers, math.prod(x.shape[:2]), *size)
    )
    every = b.emit("windows", planes, window=window, stride=stride, padding=padding, fill=0.0)
    rows, columns = np.indices(window)
    layer = Constant((rows // stride[0] * y.shape[5] + columns // stride[1]).astype("int32"))
    own = b.emit("equal", b.emit("iota", shape=(layers, 1, 1, 1, 1, 1)), b.emit("constant", data=layer))
    return (b.reshape(b.emit("sum", b.emit("where", own, every, 0.0), axes=(0,)), x.shape),)


def _reshape_axes(y: TensorType, x: TensorType, shape: Shape) -> Fates:
    places = {(math.prod(shape[:axis]), size): axis for axis, size in enumerate(shape)}
    found = (places.pop((math.prod(x.shape[:axis]), size), None) for axis, size in enumerate(x.shape))
    return [tuple(Fate(Role.REGROUPED if to is None else Role.KEPT, to) for to in found)]


def _span_axes(y: TensorType, x: TensorType, starts: Shape, steps: Shape, **_: Any) -> Fates:
    spans = enumerate(zip(starts, steps, y.shape, strict=True))
    return [along(Role.SHIFTED, x, *(axis for axis, span in spans if span != (0, 1, x.shape[axis])))]


def _take_axes(y: TensorType, x: TensorType, ids: TensorType, axis: int) -> Fates:
    after = axis + len(ids.shape)
    table = (*kept(*range(axis)), Fate(Role.INDEXED), *kept(*range(after, len(y.shape))))
    return [table, kept(*range(axis, after))]


def _scatter_axes(y: TensorType, base: TensorType, ids: TensorType, updates: TensorType, axis: int) -> Fates:
    summed = reduced(*range(len(ids.shape)))
    others = (*kept(*range(axis)), *summed, *kept(*range(axis + 1, len(y.shape))))
    return [along(Role.INDEXED, base, axis), summed, others]


def _picks(flops: int, *reused: int) -> Callable[..., Cost]:
    """Each element of the result reads every operand, after `flops` of integer work to find its place."""
    return lambda y, *operands: Cost(flops * y.size, [y.size] * len(operands), reused)


def _spreads(flops: int) -> Callable[..., Cost]:
    """Each element of the operands goes to one place in the result."""
    return lambda y, *operands: Cost(flops * y.size, [x.size for x in operands])


OPS = [
    Op(
        "reshape",
        Kind.MOVEMENT,
        _infer_reshape,
        lambda x, shape: x.reshape(shape),
        lambda b, g, y, x, shape: (b.reshape(g, x.shape),),
        relax="reshape",
        axes=_reshape_axes,
        work=_picks(0),
    ),
    Op(
        "transpose",
        Kind.MOVEMENT,
        _infer_transpose,
        np.transpose,
        _transpose_gradient,
        relax="permute_dims",
        axes=lambda y, x, axes: [kept(*map(axes.index, range(len(axes))))],
        work=_picks(0),
    ),
    Op(
        "broadcast_to",
        Kind.MOVEMENT,
        _infer_broadcast,
        np.broadcast_to,
        lambda b, g, y, x, shape: (g,),
        relax="broadcast_to",
        axes=elementwise,
        work=_picks(0, 0),
    ),
    # result[i] = x[starts + steps * i]; a step may be negative.
    Op(
        "slice",
        Kind.MOVEMENT,
        _infer_slice,
        lambda x, **where: x[_positions(**where)],
        _slice_gradient,
        axes=_span_axes,
        work=_picks(0),
    ),
    # The inverse of slice: result[starts + steps * i] = x[i], and `fill` elsewhere. Padding is one.
    Op(
        "place",
        Kind.MOVEMENT,
        lambda x, starts, steps, shape, fill: TensorType(shape, x.dtype),
        _place,
        _place_gradient,
        axes=_span_axes,
        work=_spreads(4),
    ),
    Op(
        "concat",
        Kind.MOVEMENT,
        _infer_concat,
        lambda *xs, axis: np.concatenate(xs, axis),
        _concat_gradient,
        relax="concat",
        axes=lambda y, *xs, axis: [along(Role.SHIFTED, x, axis) for x in xs],
        work=_spreads(4),
    ),
    # An index out of range reads zero and scatters nothing; the front end reports it.
    Op("take", Kind.MOVEMENT, _infer_take, _take, _take_gradient, axes=_take_axes, work=_picks(4, 1)),
    Op(
        "scatter_add",
        Kind.SCATTER,
        _infer_scatter,
        _scatter_add,
        lambda b, g, y, base, ids, updates, axis: (g, None, b.emit("take", g, ids, axis=axis)),
        axes=_scatter_axes,
        work=one_sweep,
        least=lambda y, base, ids, updates, axis: {"sums": updates.size},
    ),
    # [N, C, H, W] to [N, C, rows, columns, window height, window width]; pooling reduces the last two.
    Op(
        "windows",
        Kind.MOVEMENT,
        _infer_windows,
        _windows,
        _windows_gradient,
        axes=lambda y, x, **_: [along(Role.WINDOWED, x, 2, 3)],
        work=_picks(4),
    ),
    # The way back: for each pixel, its entry in each window that covers it (or zero) on the last two axes.
    Op(
        "overlaps",
        Kind.MOVEMENT,
        _infer_overlaps,
        _overlaps,
        _overlaps_gradient,
        axes=lambda y, x, **_: [along(Role.MIXED, x, 2, 3, 4, 5)],
        work=_spreads(8),
    ),
]
