"""Constants that a module computes in float64, which no device here has. PyTorch works them out."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from .....ir.support.reachable import reachable
from ...common.refusals import UnsupportedError
from ...common.values import Value
from .call import array_of

# Rounding before one of these gives the same as rounding after it.
_MOVES = """
    _to_copy alias clone embedding expand gather index index_select permute select slice squeeze stop_gradient
    unsqueeze view
"""


def _examples(*nodes: Any) -> list[Any]:
    return [x for node in nodes for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _any_double(*nodes: Any) -> bool:
    return any(x.dtype is torch.float64 for x in _examples(*nodes))


def _is_known(value: Value) -> bool:
    return all(map(_is_known, value)) if isinstance(value, tuple) else isinstance(value, np.ndarray | int)


def _is_pure(node: Any) -> bool:
    is_operator = getattr(node.target, "namespace", "") in ("aten", "prims")
    is_operator |= getattr(node.target, "__name__", "") == "stop_gradient.default"
    drawn = is_operator and torch.Tag.nondeterministic_seeded in node.target.tags
    sized = isinstance(node.meta.get("val"), torch.SymInt)
    return (is_operator or node.target is operator.getitem) and not drawn and not sized


def _as_torch(value: Value, example: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_torch, value, example))
    return torch.from_numpy(value.copy()).to(example.dtype) if isinstance(value, np.ndarray) else value


def _needs_no_double(node: Any) -> bool:
    """Whether it gives the same on the nearest float32 of a float64 operand."""
    if _any_double(node):
        name = node.target.__name__.partition(".")[0]
        return name in _MOVES.split() and _any_double(*node.all_input_nodes)
    # A float64 with no axes takes the dtype of a float that has some.
    floats = [x for x in _examples(*node.all_input_nodes) if x.is_floating_point() and x.ndim]
    demoted = bool(floats) and all(x.dtype is not torch.float64 for x in floats)
    return demoted or all(x.is_floating_point() for x in _examples(node))


def folded_in_float64(node: Any, values: Mapping[Any, Value]) -> Value | None:
    """The result of a call that takes or gives float64. None for one that is read as any other is."""
    operands = node.all_input_nodes
    if not _any_double(node, *operands) or not all(each in values for each in operands):
        return None
    needed = reachable([node], lambda each: () if _is_known(values.get(each)) else each.all_input_nodes)
    if not all(_is_known(values.get(each)) or _is_pure(each) for each in needed):
        if _needs_no_double(node):
            return None
        raise UnsupportedError(
            "the dtype float64 is not supported but for constants, and this depends on an input, a weight, "
            "a named size or chance: compute it in float32"
        )
    results: dict[Any, Any] = {}
    for each in sorted(needed):
        if _is_known(values.get(each)):
            results[each] = _as_torch(values[each], each.meta.get("val"))
        else:
            args, kwargs = torch.fx.node.map_arg((each.args, each.kwargs), results.__getitem__)
            results[each] = each.target(
                *args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})}
            )
    result = results[node]
    return tree_map(array_of, tuple(result) if isinstance(result, list | tuple) else result)
