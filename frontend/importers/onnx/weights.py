"""Which of an ONNX file's initializers are parameters, and which of those train. The format does not say."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from ...graph import Graph
from ...provenance import provenance_of
from ...tensor import Tensor
from ..common.refusals import Refusals
from ..common.values import Value, hides_only
from .file import OnnxFile, nodes_within
from .folded import folded_parameters, unfaithful
from .merged import FOLDED_FROM, KIND, notes_on
from .node import dtype_numbered
from .ties import Tied, find_ties, settled

Use = tuple[str, int]

STATISTICS = {("BatchNormalization", 3), ("BatchNormalization", 4)}
_SETTINGS = {
    (op, position)
    for op, positions in {
        "Clip": (1, 2),
        "Dropout": (1,),
        "OneHot": (1, 2),
        "Pad": (2,),
        "Pow": (1,),
        "Range": (0, 1, 2),
        "Resize": (1, 2),
        "Upsample": (1,),
    }.items()
    for position in positions
}
_LEARNABLE = {("Clip", 1), ("Clip", 2), ("Pow", 1)}
_TABLES = {("RotaryEmbedding", 1), ("RotaryEmbedding", 2)}
_WEIGHTS = {("MatMul", 1), *((op, n) for op in ("Conv", "ConvTranspose", "Gemm") for n in (1, 2))}
_WEIGHTS |= {(op, n) for op in ("LSTM", "GRU", "RNN") for n in (1, 2, 3)}
_MADE_UP_NAME = re.compile(r"val_\d+|onnx::\w+_\d+|t(_\d+)?|permute(_\d+)?")


def uses_of(graph: Any) -> dict[str, set[Use]]:
    uses: dict[str, set[Use]] = defaultdict(set)
    for node in nodes_within(graph):
        for position, name in enumerate(node.input):
            uses[name].add((node.op_type, position))
    for output in graph.output:
        uses[output.name].add(("output", 0))
    return uses


def _copies(graph: Any) -> dict[str, str]:
    """PyTorch's older exporter stores equal weights once, and makes the others with Identity."""
    stored = {each.name for each in graph.initializer}
    return {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Identity" and node.input[0] in stored
    }


def _transposed_from(array: np.ndarray, named: dict[str, np.ndarray]) -> str | None:
    """Exporters fold the transpose of a tied weight into a second initializer, under a name of their own."""
    if array.ndim != 2 or array.min() == array.max():
        return None
    alike = (name for name, other in named.items() if other.shape == array.shape[::-1])
    return next(
        (n for n in alike if named[n][0, 0] == array[0, 0] and np.array_equal(named[n].T, array)), None
    )


def declare_weights(g: Graph, file: OnnxFile, refusals: Refusals, tied: Tied) -> dict[str, Value]:
    graph, from_torch = file.model.graph, file.from_torch
    uses, arrays = uses_of(graph), {}
    for stored in graph.initializer:
        with refusals.noting("initializer", repr(stored.name)):
            dtype_numbered(stored.data_type)
            arrays[stored.name] = stored
    arrays = {name: file.array(stored) for name, stored in arrays.items()}
    if from_torch:
        arrays |= {name: arrays[source] for name, source in _copies(graph).items() if source in arrays}
    described = (*graph.value_info, *graph.input)
    kinds = {x.name: note.value for x in described for note in x.metadata_props if note.key == KIND}
    folded = {x.name: notes_on(x)[FOLDED_FROM] for x in described if FOLDED_FROM in notes_on(x)}
    made_up = {name for name in arrays if from_torch and _MADE_UP_NAME.fullmatch(name)}
    origins = folded_parameters(graph)
    computed = {name: array for name, array in arrays.items() if name in made_up}
    whole = {name: each for name, each in origins.items() if len(each.parameters) == 1 and not each.calls}
    ties = find_ties(graph, computed, whole)
    repeats, doubtful = settled(ties, tied)
    unlike = unfaithful({name: each for name, each in origins.items() if name not in ties.certain}, arrays)
    values: dict[str, Value] = dict(arrays)
    named: dict[str, np.ndarray] = {}
    for name in sorted(arrays, key=made_up.__contains__):
        array, kind = arrays[name], kinds.get(name)
        setting = uses[name] <= _SETTINGS
        learnt = kind == "PARAMETER" or name in origins
        if (
            array.dtype.kind != "f"
            or array.size == 0
            or (setting and not (learnt and uses[name] & _LEARNABLE))
        ):
            continue
        if kinds:
            trains = kind == "PARAMETER" or (kind is None and array.ndim > 0 and bool(uses[name] & _WEIGHTS))
        else:
            trains = array.ndim > 0 or (from_torch and name not in made_up)
        constant = setting or (not trains and (array.ndim == 0 or (name in made_up and not array.any())))
        if hides_only(array) or (constant and not learnt):
            continue
        if name in repeats and isinstance(values[repeats[name]], Tensor):
            values[name], provenance_of(g).tied_copies[name] = values[repeats[name]], repeats[name]
            continue
        sources = {n: x for n, x in named.items() if repr([n]) == folded[name]} if name in folded else named
        source = _transposed_from(array, sources) if name in made_up and not constant else None
        if source is not None:
            values[name] = g.transpose(values[source])
            continue
        if name not in made_up:
            named[name] = array
        trainable = (trains or learnt) and not uses[name] <= STATISTICS | _TABLES
        values[name] = g.parameter(name, array.shape, array, trainable)
        if learnt and (setting or not trains):
            provenance_of(g).once_fixed.add(name)
            if constant:
                provenance_of(g).once_constant.add(name)
            if name in unlike:
                provenance_of(g).untrainable[name] = (
                    f"the exporter folded {', '.join(map(repr, origins[name].parameters))} into the constant "
                    f"{name!r}: export with optimize=False, or call g.freeze({name!r})"
                )
        if name in doubtful:
            for each in (doubtful[name], name):
                provenance_of(g).untrainable[each] = (
                    f"the ONNX file does not tell whether {name!r} is tied to {doubtful[name]!r} or only "
                    f"equal to it: give load_onnx tied=True or tied=False, or tied={{{name!r}: True}} for one"
                )
    return values
