"""Gathers, scatters, and other choices by position."""

import numpy as np

from ....tensor import Tensor
from ...common import indexing
from ...common.integers import remainder
from ...common.refusals import refuse_unless
from ...common.values import Value, is_empty
from ..node import Converter, Node

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _gather(n: Node) -> Value:
    x, ids, axis = n.inputs[0], n.inputs[1], n.axis(0)
    if isinstance(x, np.ndarray) and isinstance(ids, np.ndarray):
        inside = np.all((ids >= -x.shape[axis]) & (ids < x.shape[axis]))
        refuse_unless(inside, f"an index is out of range for an axis of {x.shape[axis]}")
        return np.asarray(np.take(x, ids, axis))
    x = n.tensor(0)
    if isinstance(ids, np.ndarray) and ids.ndim == 0:
        return x[(slice(None),) * axis + (int(ids),)]
    return n.g.take(x, n.tensor(1), axis)


def _element_positions(n: Node) -> Tensor:
    return n.g._positions(n.tensor(1), n.inputs[0].shape[n.axis(0)])


def _coordinates(n: Node) -> list[Tensor]:
    return indexing.last_axis_coordinates(n.g, n.tensor(1), n.attrs.get("batch_dims", 0))


def _scatter(n: Node) -> Value:
    reduction = _REDUCTIONS[n.attrs.choice("reduction", *_REDUCTIONS)]
    axis = None if n.op == "ScatterND" else n.axis(0)
    if is_empty(n.inputs[2]):
        return n.inputs[0]
    if axis is None:
        return n.g.index_put(n.tensor(0), _coordinates(n), n.tensor(2), reduction)
    return n.g.scatter(n.tensor(0), _element_positions(n), n.tensor(2), axis, reduction)


def _one_hot(n: Node) -> Tensor:
    g, depth, choices = n.g, int(n.number("depth", 1)), n.tensor(2)
    ids = g.cast(n.tensor(0), "int32")
    axis = n.as_axis(n.attrs.get("axis", -1), len(ids.shape) + 1)
    ids = g.reshape(g.where(ids < 0, ids + depth, ids), (*ids.shape[:axis], 1, *ids.shape[axis:]))
    classes = g._iota(depth, *(1,) * (len(ids.shape) - axis - 1))
    return g.where(g.equal(ids, classes), choices[1], choices[0])


def _trilu(n: Node) -> Tensor:
    diagonal = 0 if n.input(1) is None else n.g.reshape(n.tensor(1), [])
    return indexing.triangle(n.g, n.tensor(0), diagonal, bool(n.attrs.get("upper", 1)))


def _reverse_sequence(n: Node) -> Tensor:
    g, x = n.g, n.tensor(0)
    batch, time = n.as_axis(n.attrs.get("batch_axis", 1)), n.as_axis(n.attrs.get("time_axis", 0))
    refuse_unless(batch + time == 1, "needs the batch and the time on the first two axes")
    lengths = g.reshape(n.tensor(1), (x.shape[0], 1) if batch == 0 else (1, x.shape[1]))
    steps = indexing.along(g, x.shape[:2], time)
    sources = g.where(steps < lengths, lengths - 1 - steps, steps)
    sources = g.reshape(sources, (*x.shape[:2], *(1 for _ in x.shape[2:])))
    return g.gather(x, g.broadcast_to(sources, x.shape), time)


def _tensor_scatter(n: Node) -> Tensor:
    """Each place of the cache picks the update that lands on it, if one does."""
    g, cache, update, axis = n.g, n.tensor(0), n.tensor(1), n.axis(-2)
    size, count = cache.shape[axis], update.shape[axis]
    starts = g.scalar(0, "int32") if n.input(2) is None else n.tensor(2)
    circular = n.attrs.choice("mode", "linear", "circular") == "circular"
    starts = starts if circular else g._ids(starts, "write index", 0, size - count + 1)
    sources = indexing.along(g, cache.shape, axis) - g.reshape(starts, (-1, *(1 for _ in cache.shape[1:])))
    if circular:
        sources = remainder(g, sources, g.scalar(size, "int32"), floor=True)
    nearest = g.broadcast_to(g.clip(sources, 0, count - 1), cache.shape)
    picked = g.gather(update, nearest, axis)
    return g.where((sources > -1) & (sources < count), picked, cache)


CONVERTERS: dict[str, Converter] = {
    "Gather": _gather,
    "GatherElements": lambda n: n.g.gather(n.tensor(0), _element_positions(n), n.axis(0)),
    "GatherND": lambda n: indexing.gathered(n.g, n.tensor(0), _coordinates(n)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter),
    "TensorScatter": _tensor_scatter,
    "OneHot": _one_hot,
    "Trilu": _trilu,
    "ReverseSequence": _reverse_sequence,
}
