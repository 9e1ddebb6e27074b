"""The best form of each convolution on channels-last operands."""

import math
from typing import Any

from ....ir.device import DeviceSpec
from ....ir.ops import OPS
from ....ir.ops.base import with_size
from ....ir.ops.contraction import TO_FIRST, suits_strips
from ....ir.ops.full_precision import precision_of
from ....ir.program import Builder, Value
from ....ir.types import MAX_INDEX, Shape, ceil_div, round_up
from ...cost import on_tensor_cores

CONVOLUTIONS = ("conv2d", "conv2d_input_grad", "conv2d_weight_grad")

Attrs = dict[str, Any]


def transposed(b: Builder, x: Value, axes: Shape) -> Value:
    wide = [axis for axis in axes if x.shape[axis] > 1]
    if wide == sorted(wide):
        return b.reshape(x, tuple(x.shape[axis] for axis in axes))
    return b.emit("transpose", x, axes=axes)


def channels_last(b: Builder, op: str, left: Value, right: Value, attrs: Attrs, spec: DeviceSpec) -> Value:
    attrs = {**attrs, "channels_last": 1}
    shape = OPS[op].infer(left.type, right.type, **attrs).shape
    image, weights, result = {
        "conv2d": (left.shape, right.shape, shape),
        "conv2d_input_grad": (shape, right.shape, left.shape),
        "conv2d_weight_grad": (left.shape, shape, right.shape),
    }[op]
    if suits_strips(attrs["groups"], image[3], result[3], weights[1:3]):
        return b.emit(op, left, right, **attrs)
    if attrs["groups"] > 1:
        spans = tuple(
            (size - 1) * step + 1 for size, step in zip(weights[1:3], attrs["dilation"], strict=True)
        )
        fits = max(math.prod(image), math.prod(result)) * math.prod(spans) <= MAX_INDEX
        if attrs["groups"] == image[3] == result[3] and fits:
            return b.reshape(_depthwise(b, op, left, right, spans, attrs), shape)
        return b.emit(op, left, right, **attrs)
    # Channels are padded to the 16 bytes that a kernel moves at once.
    unit = 8 if on_tensor_cores(spec, left.type) else 4
    if op != "conv2d_input_grad" and _folding_pays(image, weights, result, attrs, unit):
        return _folded(b, op, left, right, weights, result, attrs, unit)
    return _dense(b, op, left, right, attrs, unit)


def _resized(b: Builder, x: Value, axis: int, size: int, start: int = 0) -> Value:
    """One axis cut or filled with zeros to that size, after `start` more zeros."""
    if start + x.shape[axis] > size:
        x = b.crop(x, with_size(x.shape, axis, size - start))
    if x.shape[axis] == size:
        return x
    return b.pad(x, with_size(x.shape, axis, size), starts=with_size((0,) * len(x.shape), axis, start))


def _dense(b: Builder, op: str, left: Value, right: Value, attrs: Attrs, unit: int) -> Value:
    def padded(x: Value, axis: int) -> Value:
        return _resized(b, x, axis, round_up(x.shape[axis], unit))

    shape = OPS[op].infer(left.type, right.type, **attrs).shape
    left, right = padded(left, 3), padded(right, 3)
    if op == "conv2d_input_grad":
        right = padded(right, 0)
    window = attrs.get("window", right.shape[1:3])
    if (window, attrs["stride"], attrs["padding"]) == ((1, 1), (1, 1), (0, 0)):
        whole = b.reshape(
            _matmul(b, op, left, right, attrs), OPS[op].infer(left.type, right.type, **attrs).shape
        )
    else:
        whole = b.emit(op, left, right, **attrs)
    return _resized(b, _resized(b, whole, 0, shape[0]), 3, shape[3])


def _matmul(b: Builder, op: str, left: Value, right: Value, attrs: Attrs) -> Value:
    left, right = (b.reshape(x, (math.prod(x.shape[:3]), x.shape[3])) for x in (left, right))
    if op == "conv2d_weight_grad":
        left, right = transposed(b, right, (1, 0)), left
    elif op == "conv2d":
        right = transposed(b, right, (1, 0))
    return b.emit("matmul", left, right, **precision_of(attrs))


def _folding_pays(image: Shape, weights: Shape, result: Shape, attrs: Attrs, unit: int) -> bool:
    stride, taps = attrs["stride"][1], ceil_div(weights[2], attrs["stride"][1])
    shorter = taps * ceil_div(image[3] * stride, unit) < weights[2] * ceil_div(image[3], unit)
    return shorter and attrs["dilation"][1] == 1 and (result[2] + taps - 1) * stride > attrs["padding"][1]


def _folded(
    b: Builder, op: str, x: Value, right: Value, weights: Shape, result: Shape, attrs: Attrs, unit: int
) -> Value:
    """With few channels, the pixels of one stride along a row become one pixel, so that less is padding."""
    (down, stride), (above, before) = attrs["stride"], attrs["padding"]
    taps = ceil_div(weights[2], stride)

    def fold(x: Value, width: int, start: int) -> Value:
        wide = _resized(b, x, 2, width * stride, start)
        return b.reshape(wide, (*x.shape[:2], width, stride * x.shape[3]))

    x, attrs = fold(x, result[2] + taps - 1, before), attrs | {"stride": (down, 1), "padding": (above, 0)}
    if op == "conv2d":
        return _dense(b, op, x, fold(right, taps, 0), attrs, unit)
    gradient = _dense(b, op, x, right, attrs | {"window": (weights[1], taps)}, unit)
    return _resized(b, b.reshape(gradient, with_size(weights, 2, taps * stride)), 2, weights[2])


def _depthwise(b: Builder, op: str, left: Value, right: Value, spans: Shape, attrs: Attrs) -> Value:
    """With odd channels or a wide window, which the depthwise template does not take: plain sums."""
    stride, padding, dilation = attrs["stride"], attrs["padding"], attrs["dilation"]
    left, right = b.cast(left, "float32"), b.cast(right, "float32")
    window = attrs.get("window", right.shape[1:3])
    starts, steps = (0, 0), dilation
    if op == "conv2d_input_grad":
        # A convolution with the filter reversed, of the gradient spread out by the stride.
        sizes = tuple(
            size + 2 * pad + span - 1 for size, pad, span in zip(attrs["size"], padding, spans, strict=True)
        )
        at, shape = (0, spans[0] - 1, spans[1] - 1, 0), (left.shape[0], *sizes, left.shape[3])
        left = b.emit("place", left, starts=at, steps=(1, *stride, 1), shape=shape, fill=0.0)
        shape = (shape[0], *(size - 2 * pad for size, pad in zip(sizes, padding, strict=True)), shape[3])
        left = b.crop(left, shape, (0, *padding, 0))
        stride, padding, starts, steps = (1, 1), (0, 0), at[1:3], (-dilation[0], -dilation[1])
    every = b.emit(
        "windows", transposed(b, left, TO_FIRST), window=spans, stride=stride, padding=padding, fill=0.0
    )
    taps = transposed(b, every, (0, 2, 3, 4, 5, 1))
    shape = (*taps.shape[:3], *window, taps.shape[5])
    taps = b.emit("slice", taps, starts=(0, 0, 0, *starts, 0), steps=(1, 1, 1, *steps, 1), shape=shape)
    if op == "conv2d_weight_grad":
        total = b.emit("sum", taps * b.reshape(right, (*shape[:3], 1, 1, shape[5])), axes=(0, 1, 2))
        return transposed(b, total, (5, 0, 1, 2, 3, 4))
    return b.emit("sum", taps * transposed(b, right, (3, 1, 2, 0)), axes=(3, 4))
