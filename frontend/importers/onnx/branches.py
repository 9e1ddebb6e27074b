"""A branch on a value that is known only at run time, as a choice between the results of both sides."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any

from ...graph import Graph
from ...tensor import Tensor
from ..common.refusals import refuse_unless
from ..common.values import Contents, Value, is_empty, tensor
from .file import nodes_within


def guarded(
    contents: Contents, taken: Tensor, branch: Any, outer: MutableMapping[str, Value]
) -> MutableMapping[str, Value]:
    """The outer values as the branch sees them. Unless it is taken they get no gradient, not even a NaN."""
    g, guards = contents.g, {}
    for name in dict.fromkeys(name for node in nodes_within(branch) for name in node.input):
        x = outer.get(name)
        if isinstance(x, Tensor) and x.dtype == "float32" and contents.of(x) is None:
            guards[name] = g._emit("surrogate", x, g.where(taken, x, 0.0))
    return ChainMap(guards, outer)


def selected(g: Graph, holds: Tensor, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    alike = len(first) == len(second) and all(
        not isinstance(a, list) and not isinstance(b, list) and a.shape == b.shape
        for a, b in zip(first, second, strict=True)
    )
    refuse_unless(
        alike, "a condition that is known only at run time needs branches that give the same shapes"
    )
    pairs = zip(first, second, strict=True)
    return [a if is_empty(a) else g.where(holds, tensor(g, a), tensor(g, b)) for a, b in pairs]
