"""PyTorch's operators that sort or accumulate along an axis."""

import math
from collections.abc import Callable
from typing import Any

from ....tensor import Tensor
from ...common.values import dtype_of, is_empty
from .call import Call, Converter, each


def _along(convert: Callable[[Call, Tensor], Any]) -> Converter:
    """PyTorch takes a tensor with no axes as one element along axis 0."""

    def converter(c: Call) -> Any:
        made = convert(c, c.x if c.x.shape else c.x[None])
        if isinstance(made, Tensor):
            return c.g.reshape(made, c.shape)
        return tuple(x if c.x.shape else c.g.reshape(x, []) for x in made)

    return converter


def _median(c: Call, x: Tensor) -> Any:
    skips = c.target.__name__.startswith("nan")
    return c.g.median(x, c.args.get("dim"), c.args.get("keepdim", False), skips)


def _median_of_all(c: Call) -> Any:
    return c.g.scalar(math.nan) if is_empty(c["self"]) and c.dtype == "float32" else _along(_median)(c)


def _quantile(c: Call, x: Tensor) -> Tensor:
    skips = c.target.__name__.startswith("nan")
    return c.g.quantile(x, c.tensor("q", "float32"), c["dim"], c["keepdim"], c["interpolation"], skips)


def _search(c: Call, name: str) -> Tensor:
    if is_empty(c[name]):
        return c.g.broadcast_to(c.g.scalar(0, "int32"), c.shape)
    floats = isinstance(c["self"], float) or "float32" in (dtype_of(c[name]), c.tensor("self").dtype)
    sequence, values = (c.tensor(each, "float32" if floats else "int32") for each in (name, "self"))
    if c.args.get("sorter") is not None:
        sequence = c.g.gather(sequence, c.tensor("sorter"), -1)
    return c.g.searchsorted(sequence, values, c["right"] or c.args.get("side") == "right")


ORDERING: dict[str, Converter] = {
    "cumsum.default": _along(lambda c, x: c.g.cumsum(c.g.cast(x, c.dtype), c["dim"])),
    "cumprod.default": _along(lambda c, x: c.g.cumprod(c.g.cast(x, c.dtype), c["dim"])),
    "cummax.default": _along(lambda c, x: c.g.cummax(x, c["dim"])),
    "cummin.default": _along(lambda c, x: c.g.cummin(x, c["dim"])),
    "logcumsumexp.default": _along(lambda c, x: c.g.logcumsumexp(x, c["dim"])),
    **each("sort", _along(lambda c, x: c.g.sort(x, c["dim"], c["descending"])), "default", "stable"),
    "topk.default": _along(lambda c, x: c.g.topk(x, c["k"], c["dim"], c["largest"])),
    "kthvalue.default": _along(lambda c, x: c.g.kthvalue(x, c["k"], c["dim"], c["keepdim"])),
    "mode.default": _along(lambda c, x: c.g.mode(x, c["dim"], c["keepdim"])),
    **each("median nanmedian", _median_of_all),
    **each("median nanmedian", _along(_median), "dim"),
    **each("quantile nanquantile", _along(_quantile), "default", "scalar"),
    **each("searchsorted", lambda c: _search(c, "sorted_sequence"), "Tensor", "Scalar"),
    **each("bucketize", lambda c: _search(c, "boundaries"), "Tensor", "Scalar"),
}
