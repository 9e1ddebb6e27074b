"""PyTorch's operators that count or reduce into a fixed number of bins."""

import math
from collections.abc import Sequence

from .....ir.ops.base import with_size
from ....arguments import as_axis
from ....graph import Graph
from ....tensor import Tensor
from ...common import indexing
from ...common.values import is_empty, tensor
from .call import Call, Converter, each
from .spacings import evenly_spaced

_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def _bounds(g: Graph, x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Those of the data unless they are given, and moved apart if they are equal."""
    low, high = (g.scalar(float(end)) for end in given) if given else (g.min(x), g.max(x))
    if not given:
        finite = (low > -math.inf) & (high < math.inf)
        low = g._asserted(low, finite, "the range of a histogram is not finite")
    apart = g.where(g.equal(low, high), margin, 0.0)
    return low - apart, high + apart


def _histc(c: Call) -> Tensor:
    g, bins = c.g, c["bins"]
    counts = g.broadcast_to(g.scalar(0, c.dtype), [bins])
    x = g.stop_gradient(g.reshape(c.tensor("self", "float32"), [-1]))
    low, high = _bounds(g, x, None if c["min"] == c["max"] else (c["min"], c["max"]), 1.0)
    inside = (x >= low) & (x <= high)
    places = g.cast(g.where(inside, (x - low) * float(bins) / (high - low), 0.0), "int32")
    return g.scatter(counts, g.minimum(places, bins - 1), g.cast(inside, c.dtype), 0, "sum")


def _columns(c: Call, count: int) -> list[Tensor]:
    """No points are as one that falls in no bin."""
    if is_empty(c["self"]):
        return [c.g.broadcast_to(math.nan, [1])] * count
    points = c.g.stop_gradient(c.g.reshape(c.x, (-1, count)))
    return [points[:, axis] for axis in range(count)]


def _even_edges(c: Call, counts: Sequence[int]) -> tuple[Tensor, ...]:
    g, edges = c.g, []
    for axis, (x, count) in enumerate(zip(_columns(c, len(counts)), counts, strict=True)):
        given = c["range"][2 * axis : 2 * axis + 2] if c["range"] else (0, 1) if is_empty(c["self"]) else None
        low, high = _bounds(g, x, given, 0.5)
        edges.append(evenly_spaced(g, low, high, count + 1))
    return tuple(edges)


def _counted(c: Call, edges: Sequence[Tensor]) -> Tensor:
    """The last bin on each axis includes its upper edge."""
    g, shape = c.g, [each.shape[0] - 1 for each in edges]
    places, weights = g.scalar(0, "int32"), g.scalar(1.0)
    if c["weight"] is not None and not is_empty(c["weight"]):
        weights = g.reshape(c.tensor("weight"), [-1])
    for x, ends, count in zip(_columns(c, len(edges)), edges, shape, strict=True):
        places = places * count + g.clip(g.searchsorted(ends, x, right=True) - 1, 0, count - 1)
        weights = g.where((x >= ends[0]) & (x <= ends[-1]), weights, 0.0)
    counts = g.reshape(g.scatter_add(g.broadcast_to(0.0, [math.prod(shape)]), places, weights), shape)
    if c["density"]:
        counts = counts / g.sum(counts)
        for axis, ends in enumerate(edges):
            counts = counts / g.reshape(ends[1:] - ends[:-1], (-1, *(1 for _ in shape[axis + 1 :])))
    return g.stop_gradient(counts)


def _histogram(c: Call) -> tuple[Tensor, Tensor]:
    (edges,) = _even_edges(c, [c["bins"]]) if "range" in c.args else [c.tensor("bins")]
    return _counted(c, [edges]), edges


def _segment_reduce(c: Call) -> Tensor:
    """What lies before the first segment or after the last goes to a spare one at that end."""
    g, (reduction, neutral) = c.g, _SEGMENT_REDUCTIONS[c["reduce"]]
    start = neutral if c["initial"] is None else float(c["initial"])
    is_mean = c["reduce"] == "mean"
    unfilled = math.nan if is_mean and c["initial"] is None else start
    if is_empty(c["data"]):
        return g.broadcast_to(unfilled, c.shape)
    x, axis = c.x, as_axis(c["axis"], c.x)
    if c["offsets"] is None:
        offsets = g.pad(g.cumsum(c.tensor("lengths"), axis), [(0, 0)] * axis + [(1, 0)])
    else:
        offsets = c.tensor("offsets")
    lengths = offsets[..., 1:] - offsets[..., :-1]
    if c["offsets"] is None and not c["unsafe"]:
        fits = g.min(lengths >= 0) & g.min(g.equal(offsets[..., -1], x.shape[axis]))
        x = g._asserted(x, fits, "the lengths of the segments are negative or do not add up to the axis")
    positions = g.broadcast_to(g._iota(x.shape[axis]), x.shape[: axis + 1])
    spread = (..., *(None for _ in x.shape[axis + 1 :]))
    ids = g.broadcast_to(g.searchsorted(offsets, positions, right=True)[spread], x.shape)
    bins = g.broadcast_to(start, with_size(c.shape, axis, c.shape[axis] + 2))
    result = g.slice(g.scatter(bins, ids, x, axis, reduction), axis, 1, -1)
    counts = g.cast(lengths, "float32")[spread]
    return g.where(counts > 0.0, result / g.maximum(counts, 1.0), unfilled) if is_mean else result


def _nonzero_static(c: Call) -> Tensor:
    g, filler = c.g, c.g.scalar(c["fill_value"], "int32")
    if is_empty(c["self"]):
        return g.broadcast_to(filler, c.shape)
    seen = g.cumsum(g.cast(g.cast(g.reshape(c.x, [-1]), "bool"), "int32"), 0)
    places = g.searchsorted(seen, g._iota(c["size"]), right=True)
    coordinates = [
        g.take(
            g.broadcast_to(indexing.along(g, c.x.shape, axis), c.x.shape),
            g.minimum(places, seen.shape[0] - 1),
        )
        for axis in range(len(c.x.shape))
    ]
    return g.where((places < seen.shape[0])[:, None], g.concat([x[:, None] for x in coordinates], 1), filler)


HISTOGRAMS: dict[str, Converter] = {
    "histc.default": _histc,
    **each("histogram", _histogram, "bin_ct", "bins_tensor"),
    "_histogramdd_bin_edges.default": lambda c: _even_edges(c, c["bins"]),
    "_histogramdd_from_bin_cts.default": lambda c: _counted(c, _even_edges(c, c["bins"])),
    "_histogramdd_from_bin_tensors.default": lambda c: _counted(c, [tensor(c.g, x) for x in c["bins"]]),
    "segment_reduce.default": _segment_reduce,
    "nonzero_static.default": _nonzero_static,
}
