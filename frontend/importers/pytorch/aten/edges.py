"""Tensors with no elements or no axes, which are dealt with here so that no converter meets them."""

import math
from typing import Any

import torch

from ....tensor import Tensor
from ...common.refusals import UnsupportedError
from ...common.values import Value, is_empty, tensor
from .call import Call, Converter, dtype_held

# What each gives where it combines no elements.
_NEUTRAL = {
    **dict.fromkeys(
        ("sum", "any", "mm", "bmm", "matmul", "einsum", "linalg_vector_norm", "_cdist_forward"), 0
    ),
    **dict.fromkeys(("prod", "all"), 1),
    **dict.fromkeys(("mean", "var", "std", "var_mean", "std_mean", "median", "nanmedian"), math.nan),
    **dict.fromkeys(("_pdist_forward", "dist", "_trilinear", "histc"), 0),
    "logsumexp": -math.inf,
}
_LOSSES = ("huber_loss", "smooth_l1_loss", "binary_cross_entropy")
_WRITES = ("scatter", "index_put", "index_add", "index_copy", "index_fill", "index_reduce", "put")
# These make sense of an empty operand themselves, or look only at its shape.
_TAKE_EMPTIES = """
    cat slice_scatter full_like nonzero_static segment_reduce _linalg_slogdet histogram _histogramdd_bin_edges
    _histogramdd_from_bin_cts _histogramdd_from_bin_tensors
""".split()  # noqa: SIM905
_ALONG_THE_AXIS = ("self", "index", "src", "source")
_MAKE_AXES = ("unsqueeze", "squeeze")


def has_no_elements(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and any(isinstance(n, int) and not n for n in example.shape)


def _name(c: Call) -> str:
    return c.target.__name__.partition(".")[0]


def _filled(c: Call, value: Any) -> Any:
    def like(example: Any) -> Tensor:
        x = c.g.cast(tensor(c.g, value), dtype_held(example.dtype))
        return c.g.broadcast_to(x, tuple(map(c.size, example.shape)))

    example = c.node.meta["val"]
    return tuple(map(like, example)) if isinstance(example, list | tuple) else like(example)


def _of_empty_operands(c: Call) -> Value:
    name = _name(c)
    if name in _NEUTRAL:
        return _filled(c, _NEUTRAL[name])
    if name in _LOSSES:
        return _filled(c, math.nan if c["reduction"] == 1 else 0)
    if name in ("pad", "constant_pad_nd"):
        return _filled(c, c["value"] or 0)
    if name == "linear":
        return _filled(c, 0 if c["bias"] is None else c["bias"])
    if name in ("addmm", "addmv", "addbmm"):
        return _filled(c, c.x * c.tensor("beta", c.dtype) if c["beta"] != 0 else 0)
    if name.startswith(_WRITES) or name == "masked_scatter":
        return c["self"]
    raise UnsupportedError("an operand with no elements is not supported: leave the call out for it")


def converted(converter: Converter, c: Call) -> Value:
    """PyTorch lets a tensor with no axes pass for one with an axis of size 1, where a call names an axis."""
    operands = torch.utils._pytree.tree_leaves(list(c.args.values()))
    if any(map(is_empty, operands)) and _name(c) not in _TAKE_EMPTIES:
        return _of_empty_operands(c)
    names_axis = c.args.get("dim") not in (None, []) and _name(c) not in _MAKE_AXES
    if names_axis and getattr(next(iter(c.args.values())), "shape", None) == ():
        for name, x in c.args.items():
            if getattr(x, "shape", None) == () and name in _ALONG_THE_AXIS:
                c.args[name] = c.g.reshape(c.tensor(name), [1])
    return converter(c)
