"""Sums of products: matmul, and convolution with its two gradients. One template serves them all.

The convolutions take `stride`, `padding` and `dilation` as pairs, and `groups`. Both operands may be of
one half type; the sum and the result are float32 regardless. Images are NCHW and weights OIHW, until the
layout pass gives a convolution `channels_last=1`: then they are NHWC and OHWI.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..dtypes import is_float
from ..support.errors import ShapeError
from ..types import Shape, TensorType, ceil_div, show
from .axes import Fate, Fates, Role, kept, reduced
from .base import Cost, Kind, Op, require
from .full_precision import with_full_precision
from .movement import window_count

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

_RUN_LENGTHS = (128, 64)


def in_runs(op: str, attrs: Mapping[str, Any], shape: Shape) -> Shape | None:
    """The result as [runs, rows, columns], if a GPU's tiles can each hold whole runs of it.

    The kernel that makes the result can then reduce it over those rows too.
    """
    if op == "matmul":
        fits = len(shape) == 2
    else:
        # With a stride, a tile of an input gradient takes pixels that lie apart.
        in_order = op == "conv2d" or (op == "conv2d_input_grad" and attrs["stride"] == (1, 1))
        fits = in_order and "channels_last" in attrs and attrs["groups"] == 1
    if not fits or shape[-1] % 4:
        return None
    rows = math.prod(shape[:-1])
    return next(((rows // length, length, shape[-1]) for length in _RUN_LENGTHS if rows % length == 0), None)


def suits_strips(groups: int, inputs: int, outputs: int, window: Shape) -> bool:
    """Whether a channels-last convolution is depthwise, and such that a GPU's threads can each take a strip.

    They load four channels at once, and keep a row of the window in registers.
    """
    return groups == inputs == outputs >= 16 and groups % 4 == 0 and max(window) <= 11


def _infer_matmul(a: TensorType, b: TensorType) -> TensorType:
    require(a.dtype == b.dtype and is_float(a.dtype), "matmul", "float32", a, b)
    fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2]
    require(fits, "matmul", "matrices with equal batch axes", a, b)
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"matmul needs equal inner sizes, but got {show(a.shape)} @ {show(b.shape)}")
    return TensorType((*a.shape[:-1], b.shape[-1]))


def _infer_conv(
    x: TensorType, w: TensorType, stride: Shape, padding: Shape, dilation: Shape, groups: int, **_: int
) -> TensorType:
    fits = len(x.shape) == len(w.shape) == 4 and x.dtype == w.dtype and is_float(x.dtype)
    require(fits, "conv2d", "a float32 NCHW image and OIHW weights", x, w)
    fits = x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0
    need = f"NCHW and OIHW with C = I * groups and O divisible by groups={groups}"
    if x.shape[1] != w.shape[1] * groups == x.shape[3]:
        need += " (transpose a channels-last image by [0, 3, 1, 2])"
    require(fits, "conv2d", need, x, w)
    counts = map(window_count, x.shape[2:], w.shape[2:], stride, padding, dilation)
    return TensorType((x.shape[0], w.shape[0], *counts))


def _taps(window: Shape, counts: Shape, stride: Shape, dilation: Shape) -> Iterator[tuple[Any, Any]]:
    """For each tap of the window, its index in the weights and the pixels of the padded image it meets."""
    for tap in np.ndindex(window):
        spans = zip(tap, counts, stride, dilation, strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in spans))


def _grouped(x: np.ndarray, axis: int, groups: int) -> np.ndarray:
    return x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])


def _padded(x: np.ndarray, padding: Shape) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])


def _conv(
    x: np.ndarray, w: np.ndarray, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> np.ndarray:
    shape = _infer_conv(TensorType(x.shape), TensorType(w.shape), stride, padding, dilation, groups).shape
    image, weights = _grouped(_padded(x, padding), 1, groups), _grouped(w, 0, groups)
    taps = _taps(w.shape[2:], shape[2:], stride, dilation)
    terms = (np.einsum("ngihw,goi->ngohw", image[pixels], weights[tap]) for tap, pixels in taps)
    return np.reshape(sum(terms), shape)


def _conv_input_grad(
    g: np.ndarray, w: np.ndarray, size: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> np.ndarray:
    result = _padded(np.zeros((g.shape[0], w.shape[1] * groups, *size)), padding)
    image, weights = _grouped(result, 1, groups), _grouped(w, 0, groups)
    for tap, pixels in _taps(w.shape[2:], g.shape[2:], stride, dilation):
        image[pixels] += np.einsum("ngohw,goi->ngihw", _grouped(g, 1, groups), weights[tap])
    return result[:, :, padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]]


def part_length(pixels: int, parts: int) -> int:
    """The pixels in each part of a channels-last weight gradient: whole trips of a template's main loop."""
    return pixels if parts == 1 else 64 * ceil_div(pixels, 64 * parts)


def _infer_weight_grad(
    x: TensorType, g: TensorType, window: Shape, groups: int, parts: int, **attrs: Any
) -> TensorType:
    fits = x.shape[0] % parts == 0 or "channels_last" in attrs
    require(fits, "conv2d_weight_grad", f"a batch that divides into {parts} parts", x)
    return TensorType((parts * g.shape[1], x.shape[1] // groups, *window))


def _conv_weight_grad(
    x: np.ndarray,
    g: np.ndarray,
    window: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    parts: int,
) -> np.ndarray:
    image, grad = (_grouped(_grouped(a, 1, groups), 0, parts) for a in (_padded(x, padding), g))
    result = np.zeros((parts, groups, grad.shape[3], image.shape[3], *window))
    for tap, pixels in _taps(window, g.shape[2:], stride, dilation):
        result[tap] = np.einsum("pngihw,pngohw->pgoi", image[pixels], grad)
    return result.reshape(-1, *result.shape[3:])


def _weight_grad_by_pixels(x: np.ndarray, g: np.ndarray, parts: int, **attrs: Any) -> np.ndarray:
    area, found = g[0, 0].size, []
    length = part_length(len(g) * area, parts)
    part_of = np.arange(len(g) * area).reshape(-1, 1, *g.shape[2:]) // length
    for part in range(parts):
        images = slice(min(part * length // area, len(g) - 1), ceil_div((part + 1) * length, area))
        own = np.where(part_of[images] == part, g[images], 0)
        found.append(_conv_weight_grad(x[images], own, parts=1, **attrs))
    return np.concatenate(found)


def _products(count: int) -> Cost:
    return Cost(2 * count, (count, count))


def _matmul_axes(y: TensorType, a: TensorType, b: TensorType, **_: Any) -> Fates:
    *batch, rows, columns = kept(*range(len(y.shape)))
    return [(*batch, rows, *reduced(0)), (*batch, *reduced(0), columns)]


_PIXELS = (Fate(Role.WINDOWED, 2), Fate(Role.WINDOWED, 3))
_TAPS = (Fate(Role.MIXED),) * 2


def _conv_axes(groups: int, **_: Any) -> Fates:
    if groups > 1:
        return [(*kept(0), Fate(Role.MIXED, 1), *_PIXELS), (Fate(Role.MIXED, 1), Fate(Role.MIXED), *_TAPS)]
    return [(*kept(0), *reduced(0), *_PIXELS), (*kept(1), *reduced(0), *_TAPS)]


def _input_grad_axes(**attrs: Any) -> Fates:
    image, (outputs, inputs, *taps) = _conv_axes(**attrs)
    return [image, (inputs, outputs, *taps)]


def _weight_grad_axes(groups: int, parts: int, **_: Any) -> Fates:
    role, batch = (Role.KEPT, Role.REDUCED) if groups == parts == 1 else (Role.MIXED, Role.MIXED)
    return [(Fate(batch), Fate(role, 1), *_TAPS), (Fate(batch), Fate(role, 0), *_TAPS)]


def _convolution(
    name: str,
    infer: Callable[..., TensorType],
    reference: Callable[..., np.ndarray],
    gradient: Callable[..., Any],
    axes: Callable[..., Fates],
    products: Callable[..., int],
    reference_if_last: Callable[..., np.ndarray] | None = None,
) -> Op:
    """In either layout, from callables that see channels first. Gradients are taken before layout."""

    def moved(x: TensorType, axes: Shape) -> TensorType:
        return TensorType(tuple(x.shape[axis] for axis in axes), x.dtype)

    def infer_either(*operands: TensorType, **attrs: Any) -> TensorType:
        if "channels_last" not in attrs:
            return infer(*operands, **attrs)
        return moved(infer(*(moved(x, TO_FIRST) for x in operands), **attrs), TO_LAST)

    def either(*operands: np.ndarray, channels_last: int = 0, **attrs: Any) -> np.ndarray:
        if not channels_last:
            return reference(*operands, **attrs)
        first = (x.transpose(TO_FIRST) for x in operands)
        return (reference_if_last or reference)(*first, **attrs).transpose(TO_LAST)

    def axes_either(*_: TensorType, **attrs: Any) -> Fates:
        if "channels_last" not in attrs:
            return axes(**attrs)
        last = [[each[axis] for axis in TO_LAST] for each in axes(**attrs)]
        return [tuple(f if f.to is None else f._replace(to=TO_FIRST[f.to]) for f in each) for each in last]

    def work(*types: TensorType) -> Cost:
        return _products(products(*types))

    return Op(name, Kind.CONTRACTION, infer_either, either, gradient, axes=axes_either, work=work)


def _matmul_gradient(b: Any, g: Any, y: Any, left: Any, right: Any, **attrs: Any) -> tuple[Any, Any]:
    rank = len(y.shape)
    swap = (*range(rank - 2), rank - 1, rank - 2)
    to_left = b.emit("matmul", g, b.emit("transpose", right, axes=swap), **attrs)
    return to_left, b.emit("matmul", b.emit("transpose", left, axes=swap), g, **attrs)


# The three convolutions are the three derivatives of one trilinear form, so each one's are the other two.
def _to_image(b: Any, result: Any, w: Any, like: Any, attrs: dict[str, Any]) -> Any:
    return b.emit("conv2d_input_grad", result, w, size=like.shape[2:], **attrs)


def _to_weights(b: Any, x: Any, result: Any, like: Any, attrs: dict[str, Any]) -> Any:
    return b.emit("conv2d_weight_grad", x, result, window=like.shape[2:], parts=1, **attrs)


def _conv_gradient(b: Any, g: Any, y: Any, x: Any, w: Any, **attrs: Any) -> tuple[Any, Any]:
    return _to_image(b, g, w, x, attrs), _to_weights(b, x, g, w, attrs)


def _input_grad_gradient(
    b: Any, g: Any, y: Any, result: Any, w: Any, size: Shape, **attrs: Any
) -> tuple[Any, Any]:
    return b.emit("conv2d", g, w, **attrs), _to_weights(b, g, result, w, attrs)


def _weight_grad_gradient(
    b: Any, g: Any, y: Any, x: Any, result: Any, window: Shape, parts: int, **attrs: Any
) -> tuple[Any, Any]:
    """`parts` is always 1 here: sums are split after autodiff."""
    return _to_image(b, result, g, x, attrs), b.emit("conv2d", x, g, **attrs)


_OPS = [
    Op(
        "matmul",
        Kind.CONTRACTION,
        _infer_matmul,
        np.matmul,
        _matmul_gradient,
        relax="matmul",
        axes=_matmul_axes,
        work=lambda y, a, b: _products(y.size * a.shape[-1]),
    ),
    _convolution(
        "conv2d",
        _infer_conv,
        _conv,
        _conv_gradient,
        _conv_axes,
        lambda y, x, w: y.size * w.size // w.shape[0],
    ),
    # (gradient of the result, weights) to the gradient of an image of height and width `size`.
    _convolution(
        "conv2d_input_grad",
        lambda g, w, size, groups, **_: TensorType((g.shape[0], w.shape[1] * groups, *size)),
        _conv_input_grad,
        _input_grad_gradient,
        _input_grad_axes,
        lambda y, g, w: g.size * w.size // w.shape[0],
    ),
    # (image, gradient of the result) to the weights' gradient: one for each of `parts` runs of the
    # batch, stacked on the first axis, so that a long sum can be spread over a large device. With
    # channels last the runs are of `part_length` pixels, and need not end where an image does.
    _convolution(
        "conv2d_weight_grad",
        _infer_weight_grad,
        _conv_weight_grad,
        _weight_grad_gradient,
        _weight_grad_axes,
        lambda y, x, g: g.size * y.size // y.shape[0],
        _weight_grad_by_pixels,
    ),
]
OPS = [with_full_precision(op) for op in _OPS]
