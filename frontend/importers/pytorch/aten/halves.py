"""Where a module's bfloat16 and float16 values are rounded. All of them are held as float32.

The dtype of a module's weights is only its working precision, for which a build's `precision` stands in. So
its operators do not round, and nor does the `.to(input_dtype)` that ends a part computed in float32.
Any other half is there for its rounding, and gets it, as does its gradient.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .....ir.dtypes import rounded
from .....ir.ops import OPS, Kind
from ....tensor import Tensor
from ...common.values import Contents, Value
from .call import dtype_name

_HALVES = (torch.bfloat16, torch.float16)
_CAST = torch.ops.aten._to_copy.default


def _dtype(node: Any) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _only_moves(node: Tensor) -> bool:
    return (
        node.dtype != "float32" or node._op not in OPS or OPS[node._op].kind in (Kind.MOVEMENT, Kind.MARKER)
    )


class Halves:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._working: set[Any] = set()
        self._from_weights: set[Any] = set()

    def begin(self, module: Any, values: Mapping[Any, Value]) -> None:
        """`values` has those of the fx module's placeholders."""
        for node in module.graph.nodes:
            if _dtype(node) in _HALVES and getattr(values.get(node), "_op", "") == "parameter":
                self._working.add(_dtype(node))
                self._from_weights.add(node)
            elif not self._from_weights.isdisjoint(node.all_input_nodes):
                self._from_weights.add(node)

    def result(self, node: Any, x: Value, made: Sequence[Tensor]) -> Value:
        """`x` as the call `node` leaves it. `made` are the nodes that it was converted to."""
        dtype, g = _dtype(node), self._contents.g
        if dtype not in _HALVES:
            return x
        name, known = dtype_name(dtype), self._contents.settled(x)
        if isinstance(known, np.ndarray):
            return rounded(known, name)
        if not self._rounds(node, made):
            return x
        return g.custom_gradient(lambda x: g.cast(x, name), lambda gradient, *_: g.cast(gradient, name))(x)

    def _rounds(self, node: Any, made: Sequence[Tensor]) -> bool:
        dtype = _dtype(node)
        converts = node.target is _CAST and _dtype(node.args[0]) != dtype
        if dtype not in self._working:
            joins = any(_dtype(each) not in (dtype, torch.long, None) for each in node.all_input_nodes)
            return joins or converts or node.target is operator.getitem or not all(map(_only_moves, made))
        widened_again = all(user.target is _CAST and _dtype(user) != dtype for user in node.users)
        return converts and (widened_again or node not in self._from_weights)
