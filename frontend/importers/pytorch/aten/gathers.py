"""PyTorch's gathers and scatters, whose places are given by tensors."""

import numpy as np

from .....ir.ops.base import broadcast
from ....tensor import Tensor
from ...common import indexing
from ...common.refusals import refuse_unless
from ...common.values import dtype_of, is_empty, tensor
from .call import Call, Converter, each

_REDUCTIONS = {"add": "sum", "multiply": "prod"}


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
    if is_empty(c["values"]):
        return c.x
    g, values, (first, *others) = c.g, c.tensor("values", c.dtype), c["indices"]
    if not others and dtype_of(first) == "bool":
        spare = len(c.shape) - len(first.shape)
        # Then every chosen place gets the same, however many there are.
        if all(size == 1 for size in values.shape[::-1][spare:]):
            values = g.reshape(values, values.shape[::-1][:spare][::-1])
            mask = g.reshape(tensor(g, first), (*first.shape, *(1,) * spare))
            return g.where(mask, c.x + values if c["accumulate"] else values, c.x)
    if any(index is not None and is_empty(index) for index in c["indices"]):
        return c.x
    x, indices, order, place = _indexed_first(c)
    places, rest = broadcast("index_put", *(index.shape for index in indices)), x.shape[len(indices) :]
    values = g.broadcast_to(values, (*rest[:place], *places, *rest[place:]))
    middle = range(place, place + len(places))
    values = g.transpose(
        values, [*middle, *(axis for axis in range(len(values.shape)) if axis not in middle)]
    )
    result = indexing.scattered(g, x, indices, values, "add" if c["accumulate"] else "none")
    return g.transpose(result, np.argsort(order).tolist())


def _lined(x: Tensor) -> Tensor:
    """PyTorch lets a tensor with no axes be indexed as if it had one."""
    return x if x.shape else x[None]


def _gather(c: Call) -> Tensor:
    return c.g.reshape(c.g.gather(_lined(c.x), _lined(c.tensor("index")), c["dim"]), c.shape)


def _index_select(c: Call) -> Tensor:
    return c.g.reshape(c.g.take(_lined(c.x), _lined(c.tensor("index")), c["dim"]), c.shape)


def _writing(convert: Converter) -> Converter:
    """With no index, nothing is written."""
    return lambda c: c["self"] if is_empty(c["index"]) else c.g.reshape(convert(c), c.shape)


def _scatter(c: Call, reduce: str | None = None) -> Tensor:
    updates = c.tensor("src" if "src" in c.args else "value", c.dtype)
    reduce = _REDUCTIONS.get(c["reduce"], c["reduce"]) if "reduce" in c.args else reduce
    index, keeps = _lined(c.tensor("index")), c.args.get("include_self", True)
    return c.g.scatter(_lined(c.x), index, updates, c["dim"], reduce, keeps)


def _index_reduce(c: Call, reduce: str | None = None) -> Tensor:
    source = c.tensor("source", c.dtype)
    if c.args.get("alpha", 1) != 1:
        alpha = c.tensor("alpha", c.dtype)
        source = source & alpha if c.dtype == "bool" else source * alpha
    index, keeps = _lined(c.tensor("index")), c.args.get("include_self", True)
    return c.g.index_reduce(_lined(c.x), index, _lined(source), c["dim"], c.args.get("reduce", reduce), keeps)


def _put(c: Call) -> Tensor:
    x, index, source = (c.g.reshape(c.tensor(name), [-1]) for name in ("self", "index", "source"))
    return c.g.index_put(x, [index], source, "sum" if c["accumulate"] else None)


def _masked_scatter(c: Call) -> Tensor:
    refuse_unless(not is_empty(c["source"]), "a source with no elements is not supported")
    return c.g.masked_scatter(c.x, c.tensor("mask"), c.tensor("source"))


def _one_hot(c: Call) -> Tensor:
    refuse_unless(c["num_classes"] != -1, "its shape depends on values. Give num_classes")
    return c.g.one_hot(c.x, c["num_classes"])


def _embedding_bag(c: Call) -> tuple[Tensor]:
    """Its other results serve only PyTorch's own backward."""
    refuse_unless(not c["scale_grad_by_freq"], "scale_grad_by_freq is not supported")
    g, table, bags = c.g, c.tensor("weight"), c["offsets"].shape[0] - int(c["include_last_offset"])
    if is_empty(c["indices"]):
        return (g.broadcast_to(0.0, (bags, table.shape[1])),)
    ids, weights = g.reshape(c.tensor("indices"), [-1]), c.optional("per_sample_weights")
    weights = None if weights is None else g.reshape(weights, [-1])
    padding = None if c["padding_idx"] < 0 else c["padding_idx"]
    mode = ("sum", "mean", "max")[c["mode"]]
    return (g.embedding_bag(ids, table, c.tensor("offsets"), mode, weights, padding)[:bags],)


GATHERS: dict[str, Converter] = {
    "gather.default": _gather,
    "index_select.default": _index_select,
    "index.Tensor": _index,
    "index_put.default": _index_put,
    **each("scatter", _writing(_scatter), "src", "value", "reduce", "value_reduce"),
    "scatter_add.default": _writing(lambda c: _scatter(c, "sum")),
    "scatter_reduce.two": _writing(_scatter),
    **each("index_copy index_reduce", _writing(_index_reduce)),
    "index_add.default": _writing(lambda c: _index_reduce(c, "sum")),
    "put.default": _writing(_put),
    "masked_scatter.default": _masked_scatter,
    "one_hot.default": _one_hot,
    **each("_embedding_bag _embedding_bag_forward_only", _embedding_bag),
}
