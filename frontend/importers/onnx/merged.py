"""Undoing an exporter's merging of weights that were merely equal, as fresh LayerNorms are.

PyTorch notes on each node the call that it came from, with the module's weights among its arguments.
"""

import itertools
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from .file import OnnxFile, nodes_within

KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_DECLARED = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.MULTILINE)
_CALLED = re.compile(r"target=torch\.ops\.aten\.(\w+)")
_PRODUCT = re.compile(r"linear|addmm|conv\w*")
_NORM = re.compile(r"\w*(layer|batch|instance|group)_norm\w*")


class Merges(NamedTuple):
    """`parted` has the initializer that each new one copies. The `doubtful` may still be several weights."""

    parted: dict[str, str]
    doubtful: set[str]


class _Weight(NamedTuple):
    """One of the module's."""

    name: str
    kind: str


_NO_WEIGHT = _Weight("", "CONSTANT_TENSOR")


class _Use(NamedTuple):
    node: Any
    position: int

    @property
    def initializer(self) -> str:
        return str(self.node.input[self.position])

    @property
    def is_bias(self) -> bool:
        """If it is a product's operand at all."""
        return bool(self.node.op_type == "Add" or self.position == 2)


def notes_on(proto: Any) -> dict[str, str]:
    return {note.key: note.value for note in proto.metadata_props}


def declared_weights(graph: Any) -> dict[str, _Weight]:
    """By the names that calls have for them."""
    signature = notes_on(graph).get(_SIGNATURE, "")
    return {argument: _Weight(name, kind) for argument, kind, name in _DECLARED.findall(signature)}


def folded_from(described: Any) -> list[str]:
    return re.findall(r"'(.*?)'", notes_on(described).get(FOLDED_FROM, ""))


def called_by(node: Any) -> str:
    return "".join(_CALLED.findall(notes_on(node).get(_CALL, ""))[:1])


def part_merged(file: OnnxFile) -> Merges:
    """Edits the model, so that each of the module's weights has an initializer of its own."""
    graph = file.model.graph
    stored = {each.name: each for each in graph.initializer if _holds_floats(each)}
    uses = [
        _Use(node, position)
        for node in nodes_within(graph)
        for position, name in enumerate(node.input)
        if name in stored
    ]
    weights = declared_weights(graph)
    if not weights:
        return Merges({}, _fresh_and_shared(file, stored, uses))
    notes = {each.name: notes_on(each) for each in (*graph.input, *graph.value_info)}
    named = {weight.name: weight for weight in weights.values()}
    owners = {name: named[name] for name in stored if name in named}
    for each in (*graph.input, *graph.value_info):
        sources = [named[part] for part in folded_from(each) if part in named]
        if each.name in stored and len(sources) == 1:
            owners.setdefault(each.name, sources[0])
    calls: dict[str, list[_Use]] = defaultdict(list)
    for use in uses:
        calls[notes_on(use.node).get(_CALL, "")].append(use)
    origins: dict[str, list[tuple[_Use, _Weight | None]]] = defaultdict(list)
    for call, its_uses in calls.items():
        given = [weights[x] for x in re.findall(r"%(\w+)", call.partition("args =")[2]) if x in weights]
        for use, weight in zip(its_uses, _matched(its_uses, given, owners), strict=True):
            origins[use.initializer].append((use, weight))

    traced = {weight for found in origins.values() for _, weight in found}.union(owners.values())
    some_are_lost = any(weight.kind == "PARAMETER" and weight not in traced for weight in weights.values())
    merges, copier = Merges({}, set()), _Copier(graph)
    for name, found in origins.items():
        if len(found) == 1:
            continue
        own = owners.get(name) or next((weight for _, weight in found if weight), None)
        for use, weight in found:
            if weight and weight != own:
                transposed = use.node.op_type == "MatMul" and "aten.linear" in notes_on(use.node)[_CALL]
                computed = transposed or weight == _NO_WEIGHT or KIND not in notes.get(name, {})
                use.node.input[use.position] = copier.copy(stored[name], weight, computed)
                if use.initializer not in stored:
                    merges.parted[use.initializer] = name
        staying = [weight for _, weight in found if weight in (own, None)]
        if some_are_lost and None in staying and len(staying) > 1:
            merges.doubtful.add(name)
    return merges


def _holds_floats(stored: Any) -> bool:
    return bool(re.search("FLOAT|DOUBLE", stored.DataType.Name(stored.data_type)))


def _matched(uses: list[_Use], given: list[_Weight], owners: dict[str, _Weight]) -> list[_Weight | None]:
    """Which of a call's weights each use stands for, where that is certain."""
    called = called_by(uses[0].node)
    if "group_norm" in called and any(use.node.op_type != "GroupNormalization" for use in uses):
        # It is spelled out, around an instance norm whose scale and bias are the exporter's own.
        roles = dict(zip(("Mul", "Add"), given, strict=False)) if len(given) == 2 else {}
        return [(roles | {"InstanceNormalization": _NO_WEIGHT}).get(use.node.op_type) for use in uses]
    if called == "addmm":
        given = given[::-1]
    # A later call may have been fused into the node, which then has that one's notes.
    fused = not _PRODUCT.fullmatch(called) and any(use.node.op_type in ("Conv", "Gemm") for use in uses)
    if _PRODUCT.fullmatch(called) and len(given) == 2 and [use.is_bias for use in uses] == [False]:
        # A bias of zeros is left out.
        return [given[0]]
    if len(uses) == len(given) and not fused and (_PRODUCT.fullmatch(called) or _NORM.fullmatch(called)):
        return list(given)
    found, left = list[_Weight | None](), list(given)
    for use in uses:
        owner = owners.get(use.initializer)
        found.append(left.pop(left.index(owner)) if owner and owner in left else None)
    if len(left) == found.count(None) == 1 and not fused:
        found[found.index(None)] = left[0]
    return found


class _Copier:
    def __init__(self, graph: Any) -> None:
        self._graph, self._copies = graph, dict[tuple[str, str], str]()
        self._initializers = {each.name for each in graph.initializer}
        self._taken = {name for node in nodes_within(graph) for name in (*node.input, *node.output)}
        self._taken |= self._initializers | {each.name for each in (*graph.input, *graph.value_info)}
        self._made_up = (f"val_{n}" for n in itertools.count() if f"val_{n}" not in self._taken)

    def copy(self, stored: Any, weight: _Weight, computed: bool) -> str:
        """Under the weight's own name, unless it is only `computed` from that."""
        if not computed and weight.name in self._initializers:
            return weight.name
        key = stored.name, weight.name
        if key not in self._copies:
            name = next(self._made_up) if computed or weight.name in self._taken else weight.name
            self._graph.initializer.append(stored)
            self._graph.initializer[-1].name = self._copies[key] = name
            self._initializers.add(name)
            note = (FOLDED_FROM, repr([weight.name])) if computed else (KIND, weight.kind)
            self._graph.value_info.add(name=name).metadata_props.add(key=note[0], value=note[1])
        return self._copies[key]


def _fresh_and_shared(file: OnnxFile, stored: dict[str, Any], uses: list[_Use]) -> set[str]:
    """Without notes, a tie cannot be told from a merge. Fresh weights that are equal hold one number."""
    # PyTorch's older exporter, which names its nodes otherwise, keeps a name for each weight.
    newer = file.from_torch and any(node.name.startswith("node_") for node in file.model.graph.node)
    if not (newer or file.model.producer_name == "tf2onnx"):
        return set()
    counts = Counter(use.initializer for use in uses)
    shared = ((name, file.array(stored[name])) for name, count in counts.items() if count > 1)
    return {name for name, array in shared if array.size and array.min() == array.max()}
