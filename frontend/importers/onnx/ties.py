"""Which copies of a weight are one weight. PyTorch's exporters may transpose it anew for each call."""

import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....ir.support.errors import InputError

Tied = bool | Mapping[str, bool] | None

# The older exporter names the nodes of a layer's later calls /layer_1/MatMul, and so on.
_LATER_CALL = re.compile(r"_\d+(?=/)")


class Ties(NamedTuple):
    """The first copy, by each later one that is `certain` to be the same weight, or is `doubtful`."""

    certain: dict[str, str]
    doubtful: dict[str, str]


def _equal_groups(arrays: Mapping[str, np.ndarray]) -> list[list[str]]:
    groups: dict[Any, list[list[str]]] = defaultdict(list)
    for name, array in arrays.items():
        alike = groups[array.shape, zlib.crc32(array.tobytes())]
        if group := next((each for each in alike if np.array_equal(arrays[each[0]], array)), None):
            group.append(name)
        else:
            alike.append([name])
    return [group for alike in groups.values() for group in alike if len(group) > 1]


def find_ties(graph: Any, computed: Mapping[str, np.ndarray], origins: Mapping[str, Any]) -> Ties:
    """Among what the exporter `computed`. The newer one gives `origins`: from what, and how."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input if node.op_type != "Identity" else ():
            readers[name].append(node)
    stored = {each.name for each in graph.initializer}

    def biases(node: Any) -> set[str]:
        sums = [each for each in readers[node.output[0]] if each.op_type == "Add"]
        return {name for each in sums for name in each.input if name in stored and name.endswith("bias")}

    ties = Ties({}, {})
    for group in _equal_groups({name: array for name, array in computed.items() if readers[name]}):
        callers = {node.name: name for name in group for node in readers[name]}
        marks: dict[Any, str] = {}
        for name in group:
            products = [node for node in readers[name] if node.op_type in ("MatMul", "Gemm")]
            own = [origins[name]] if name in origins else [x for node in products for x in biases(node)]
            earlier = [callers.get(_LATER_CALL.sub("", node.name), name) for node in readers[name]]
            earlier += [marks.setdefault(mark, name) for mark in own]
            if first := next((each for each in earlier if each != name), None):
                ties.certain[name] = ties.certain.get(first, first)
            elif products and name.startswith("onnx::") and name != group[0]:
                ties.doubtful[name] = group[0]
    return ties


def settled(ties: Ties, tied: Tied) -> Ties:
    """With the user's word on them."""
    if tied is None:
        return ties
    said = dict.fromkeys(ties.doubtful, tied) if isinstance(tied, bool) else tied
    if not isinstance(said, Mapping) or not all(isinstance(each, bool) for each in said.values()):
        raise InputError(f"tied= takes True, False or a dict of them by name, but got {tied!r}")
    copies = ties.certain | ties.doubtful
    if unknown := [name for name in said if name not in copies]:
        raise InputError(f"tied= names {unknown}, but the file's later copies of a weight are {list(copies)}")
    certain = {name: first for name, first in copies.items() if said.get(name, name in ties.certain)}
    return Ties(certain, {name: first for name, first in ties.doubtful.items() if name not in said})
