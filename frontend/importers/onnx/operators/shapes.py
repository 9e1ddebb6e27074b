"""Operators that rearrange, cut or join tensors. Constants stay arrays, since they may be settings."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .....ir.ops.base import broadcast, with_size
from .....ir.types import show
from ....sizes import Dim, names_in
from ....tensor import Tensor
from ...common import indexing
from ...common.integers import quotient
from ...common.refusals import refuse_unless
from ...common.values import Value, dtype_of, is_empty, nothing
from ..node import Converter, Node


def _reshaped(n: Node, shape: Sequence[Dim]) -> Value:
    x = n.inputs[0]
    if is_empty(x) and 0 in shape:
        return nothing(n.g, shape, dtype_of(x))
    if isinstance(x, np.ndarray) and not names_in(tuple(shape)):
        return x.reshape(shape)
    return n.g.reshape(n.tensor(0), shape)


def _reshape(n: Node) -> Value:
    x, shape = n.inputs[0], n.setting("shape", 1)
    if not n.attrs.get("allowzero"):
        shape = [x.shape[n.as_axis(axis)] if size == 0 else size for axis, size in enumerate(shape)]
    return _reshaped(n, shape)


def _flatten(n: Node) -> Value:
    shape, axis = n.inputs[0].shape, n.attrs.get("axis", 1)
    axis = axis if axis == len(shape) else n.as_axis(axis)
    return _reshaped(n, (math.prod(shape[:axis]), math.prod(shape[axis:])))


def _squeeze(n: Node) -> Value:
    shape = n.inputs[0].shape
    axes = [n.as_axis(axis) for axis in n.setting("axes", 1, [])]
    fits = all(shape[axis] == 1 or names_in(shape[axis]) for axis in axes)
    refuse_unless(fits, f"needs the axes {axes} to have one element, but got {show(shape)}")
    axes = axes or [axis for axis, size in enumerate(shape) if size == 1]
    return _reshaped(n, [size for axis, size in enumerate(shape) if axis not in axes])


def _unsqueeze(n: Node) -> Value:
    shape, given = list(n.inputs[0].shape), n.setting("axes", 1, [])
    axes = sorted({n.as_axis(axis, len(shape) + len(given)) for axis in given})
    refuse_unless(len(axes) == len(given), f"needs each axis at most once, but got {given}")
    for axis in axes:
        shape.insert(axis, 1)
    return _reshaped(n, shape)


def _depth_to_space(n: Node) -> Tensor:
    g, x, side = n.g, n.tensor(0), n.attrs["blocksize"]
    refuse_unless(len(x.shape) == 4, f"needs [batch, channels, height, width], but got {x._type}")
    batch, _, height, width = x.shape
    if n.attrs.choice("mode", "DCR", "CRD") == "DCR":
        blocks = g.transpose(g.reshape(x, (batch, side, side, -1, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = g.transpose(g.reshape(x, (batch, -1, side, side, height, width)), (0, 1, 4, 2, 5, 3))
    return g.reshape(blocks, (batch, -1, height * side, width * side))


def _sliced(n: Node, x: Value, axis: int, *span: Any) -> Value:
    if not names_in((x.shape[axis], *span)):
        count = len(range(x.shape[axis])[slice(*span)])
        if count == 0 or is_empty(x):
            return nothing(n.g, with_size(x.shape, axis, count), dtype_of(x))
    return indexing.sliced(n.g, x, axis, *span)


def _slice(n: Node) -> Value:
    x, starts, stops = n.inputs[0], n.setting("starts", 1), n.setting("ends", 2)
    axes, steps = n.setting("axes", 3, range(len(starts))), n.setting("steps", 4, [1] * len(starts))
    refuse_unless(
        len(starts) == len(stops) == len(axes) == len(steps), "needs as many starts, ends, axes and steps"
    )
    refuse_unless(0 not in steps, "needs steps other than zero")
    for axis, start, stop, step in zip(map(n.as_axis, axes), starts, stops, steps, strict=True):
        size = x.shape[axis]
        # Going backwards, ONNX moves a start before the beginning up to it, where Python gives nothing.
        start = max(start, -size) if not names_in((start, size)) else start
        if step > 0:
            start, stop = n.contents.clamped(size, start, stop)
        x = _sliced(n, x, axis, start, stop, step)
    return x


def _parts(n: Node, axis: int, lengths: list[Any]) -> list[Value]:
    cuts = [0, *itertools.accumulate(lengths[:-1]), None]
    return [_sliced(n, n.inputs[0], axis, *span, 1) for span in itertools.pairwise(cuts)]


def _split(n: Node) -> tuple[Value, ...]:
    axis, count = n.axis(0), n.attrs.get("num_outputs", len(n.outputs))
    size, lengths = n.inputs[0].shape[axis], n.setting("split", 1)
    fits = not lengths or names_in((size, *lengths)) or (sum(lengths) == size and min(lengths) >= 0)
    refuse_unless(fits, f"needs lengths that add up to {size}, but got {lengths}")
    refuse_unless(len(lengths or range(count)) == len(n.outputs), "needs an output for each part")
    return tuple(_parts(n, axis, lengths or [(size + count - 1) // count] * count))


def _split_to_sequence(n: Node) -> list[Value]:
    """A sequence is a list, of a length that is fixed."""
    x = n.tensor(0)
    axis, keepdims = n.axis(0), n.attrs.get("keepdims", 1)
    if n.input(1) is None and not keepdims:
        return [x[(slice(None),) * axis + (at,)] for at in range(int(x.shape[axis]))]
    lengths = n.setting("split", 1, [1])
    if n.input(1) is None or n.inputs[1].shape == ():
        lengths *= -(-int(x.shape[axis]) // lengths[0])
    return _parts(n, axis, lengths)


def _sequence_at(n: Node) -> Value:
    parts, position = n.inputs[0], n.number("position", 1)
    refuse_unless(isinstance(parts, list), "needs a sequence")
    refuse_unless(-len(parts) <= position < len(parts), f"a sequence of {len(parts)} has no item {position}")
    return parts[position]


def _pad(n: Node) -> Value:
    x, pads, mode = n.inputs[0], n.setting("pads", 1), n.attrs.text("mode", "constant")
    axes = [n.as_axis(axis) for axis in n.setting("axes", 3, range(len(x.shape)))]
    refuse_unless(len(pads) == 2 * len(axes), f"needs two pads for each of {len(axes)} axes, but got {pads}")
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    every = [pairs.get(axis, (0, 0)) for axis in range(len(x.shape))]
    value = (n.setting("value", 2) or [0])[0]
    shape = [size + sum(pair) for size, pair in zip(x.shape, every, strict=True)]
    if 0 in shape or (is_empty(x) and mode == "constant"):
        return indexing.filled(n.g, shape, np.array(value, dtype_of(x)))
    return indexing.padded(n.g, n.tensor(0), every, mode, value)


def _center_crop_pad(n: Node) -> Tensor | None:
    """Under a named size, whether an axis is cropped or padded is not known yet."""
    g, x, wanted = n.g, n.tensor(0), n.setting("shape", 1)
    if not names_in((*x.shape, *wanted)):
        return None
    for axis, count in zip(map(n.as_axis, n.attrs.get("axes", range(len(x.shape)))), wanted, strict=True):
        if count != (size := x.shape[axis]):
            places = g._iota(count) + quotient(g, g.scalar(size - count, "int32"), g.scalar(2, "int32"))
            inside = g.reshape((places > -1) & (places < size), (count, *(1 for _ in x.shape[axis + 1 :])))
            x = g.where(inside, g._emit("take", x, g.clip(places, 0, size - 1), axis=axis), 0)
    return x


def _spread(n: Node, shape: Sequence[Dim]) -> Value:
    return indexing.filled(n.g, shape, n.inputs[0])


def _tile(n: Node) -> Value:
    repeats = n.setting("repeats", 1)
    if 0 not in repeats:
        return n.g.tile(n.tensor(0), repeats)
    return _spread(n, [size * count for size, count in zip(n.inputs[0].shape, repeats, strict=True)])


CONVERTERS: dict[str, Converter] = {
    "Identity": lambda n: n.inputs[0],
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda n: n.g.transpose(n.tensor(0), n.attrs.get("perm")),
    "DepthToSpace": _depth_to_space,
    "Concat": lambda n: indexing.joined(n.g, n.inputs, n.attrs.get("axis", 1)),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": _sequence_at,
    "CenterCropPad": _center_crop_pad,
    "Pad": _pad,
    "Expand": lambda n: _spread(n, broadcast("Expand", n.inputs[0].shape, tuple(n.setting("shape", 1)))),
    "Tile": _tile,
}
