"""PyTorch's operators that move elements to places that are known before the graph runs."""

import itertools
from typing import Any

import numpy as np

from .....ir.ops.base import with_size
from ....arguments import as_axis
from ....sizes import is_negative, larger, names_in
from ....tensor import Tensor
from ...common import indexing
from ...common.values import Value, is_empty, tensor
from .call import Call, Converter, each


def _start(c: Call, size: Any) -> Any:
    start = c["start"] or 0
    if not names_in((start, size)):
        return min(max(start + size if start < 0 else start, 0), size)
    return larger(start + size, 0) if is_negative(start) else start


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


def _pad(c: Call) -> Tensor:
    pairs = list(zip(c["pad"][::2], c["pad"][1::2], strict=True))[::-1]
    mode = {"replicate": "edge", "circular": "wrap"}.get(
        c.args.get("mode", ""), c.args.get("mode", "constant")
    )
    pairs = [(0, 0)] * (len(c.x.shape) - len(pairs)) + pairs
    return indexing.padded(c.g, c.x, pairs, mode, c["value"] or 0, crops_first=mode == "wrap")


def _padded_from_inside(mode: str) -> Converter:
    def convert(c: Call) -> Tensor:
        c.args |= {"pad": c["padding"], "mode": mode, "value": None}
        return _pad(c)

    return convert


def _select_scatter(c: Call) -> Tensor:
    g, x, axis = c.g, c.x, as_axis(c["dim"], c.x)
    index = c["index"] + x.shape[axis] if is_negative(c["index"]) else c["index"]
    source = g._reshape(c.tensor("src", c.dtype), with_size(x.shape, axis, 1))
    return g.where(g.equal(indexing.along(g, x.shape, axis), index), source, x)


def _swapped(c: Call) -> Tensor:
    order = list(range(len(c.shape)))
    if order:
        order[c["dim0"]], order[c["dim1"]] = order[c["dim1"]], order[c["dim0"]]
    return c.g.transpose(c.x, order)


def _flipped(c: Call) -> Tensor:
    rank = len(c.shape)
    axes = {axis % max(rank, 1) for axis in c["dims"]}
    return c.x[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(rank))]


def _joined(c: Call) -> Value:
    parts = [c.g.cast(tensor(c.g, x), c.dtype) for x in c["tensors"] if not is_empty(x)]
    return c.g.concat(parts, c["dim"])


def _reshaped(c: Call) -> Value:
    return c["self"].reshape(c.shape) if isinstance(c["self"], np.ndarray) else c.g._reshape(c.x, c.shape)


MOVEMENT: dict[str, Converter] = {
    "permute.default": lambda c: c.g.transpose(c.x, c["dims"]),
    "transpose.int": _swapped,
    "flip.default": _flipped,
    "tril.default": lambda c: indexing.triangle(c.g, c.x, c["diagonal"], upper=False),
    "triu.default": lambda c: indexing.triangle(c.g, c.x, c["diagonal"], upper=True),
    "select_scatter.default": _select_scatter,
    **{f"reflection_pad{rank}d.default": _padded_from_inside("reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d.default": _padded_from_inside("replicate") for rank in (1, 2, 3)},
    **each("view reshape unsqueeze", _reshaped),
    **each("squeeze", _reshaped, "dim", "dims"),
    "repeat.default": lambda c: c.g.tile(c.x, c["repeats"]),
    "cat.default": _joined,
    "slice.Tensor": _slice,
    "select.int": lambda c: c.x[(slice(None),) * as_axis(c["dim"], c.x) + (c["index"],)],
    "split_with_sizes.default": _split,
    "slice_scatter.default": _slice_scatter,
    **each("pad constant_pad_nd", _pad),
}
