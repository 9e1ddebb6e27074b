"""PyTorch's gathers and scatters, whose places are given by tensors."""

import numpy as np

from .....ir.ops.base import broadcast
from ....tensor import Tensor
from ...common import indexing
from ...common.refusals import refuse_unless
from ...common.values import dtype_of, tensor
from .call import Call, Converter, each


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


GATHERS: dict[str, Converter] = {
    **each("gather index_select", Call.by_tvm),
    "index.Tensor": _index,
    "index_put.default": _index_put,
    **each("scatter", _scatter, "src", "value"),
    "scatter_add.default": _scatter,
}
