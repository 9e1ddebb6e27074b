"""The constants that PyTorch's exporter worked out from a module's parameters, and whether they can train.

Its note on each lists all that went into it. What a call gave is named after the call, as `view_2`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from .file import nodes_within
from .merged import called_by, declared_weights, folded_from

_REARRANGING = re.compile(
    "view|_unsafe_view|reshape|(un)?squeeze|(un)?flatten|permute|transpose|t|numpy_t|flip|roll"
    "|clone|contiguous|alias|to|_to_copy|type_as"
)
_SELECTING = re.compile("slice|select|narrow")
_SPLITTING = re.compile(r"split\w*|chunk|unbind|getitem")
_WITHOUT_GRADIENT = re.compile(r"detach|\w+_like|new_\w+")
# Within these calls, the exporter does no more to a weight than to change its shape or type.
_LAYER = re.compile(
    r"linear|conv\w*|\w*(group|layer|instance|rms)_norm\w*|_?prelu\w*|matmul|embedding|clamp\w*"
)


class Folded(NamedTuple):
    """Training it is training its `parameters` only if it is `faithful`."""

    parameters: tuple[str, ...]
    calls: frozenset[str]
    faithful: bool


def folded_parameters(graph: Any) -> dict[str, Folded]:
    kinds = dict(declared_weights(graph).values())
    readers = defaultdict(list)
    for node in nodes_within(graph):
        for name in node.input:
            readers[name].append(called_by(node))
    stored = {each.name for each in graph.initializer if "INT" not in each.DataType.Name(each.data_type)}
    found = {}
    for described in (*graph.value_info, *graph.input):
        name, parts = described.name, folded_from(described)
        parameters = tuple(part for part in parts if kinds.get(part) == "PARAMETER")
        if not parameters or name not in stored:
            continue
        calls = {re.sub(r"(_+\d+)+$", "", part) for part in (name, *parts) if part not in kinds} - {"val"}
        others = {call for call in calls if not _REARRANGING.fullmatch(call)}
        if others and all(map(_WITHOUT_GRADIENT.fullmatch, others)):
            continue
        moved = all(_SELECTING.fullmatch(call) or _SPLITTING.fullmatch(call) for call in others)
        known = not name.startswith("val_") or all(map(_LAYER.fullmatch, readers[name]))
        found[name] = Folded(parameters, frozenset(calls), len(parameters) == 1 and moved and known)
    return found


def unfaithful(folded: Mapping[str, Folded], stored: Collection[str]) -> set[str]:
    """Also those that share a parameter with another initializer, unless they are its separate pieces."""
    holders = defaultdict(list)
    for each in folded.values():
        for parameter in each.parameters:
            holders[parameter].append(any(map(_SPLITTING.fullmatch, each.calls)))
    shared = {name for name, pieces in holders.items() if name in stored or (pieces[1:] and not all(pieces))}
    return {name for name, each in folded.items() if not each.faithful or each.parameters[0] in shared}
