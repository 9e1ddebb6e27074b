"""Checking the keywords of the build functions against a graph."""

import dataclasses
import fnmatch
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...frontend.analysis import graph_info, parameter_info
from ...frontend.graph import Graph
from ...frontend.provenance import provenance_of
from ...ir.state.precision import FIRST_SCALE, PRECISIONS, SCALE_RANGE, Precision
from ...ir.support.checks import check_name, listed, one_or_several, real_number
from ...ir.support.errors import GraphError, InputError


def check_graph(graph: Any) -> Graph:
    """A copy that later edits of the graph do not touch."""
    if not isinstance(graph, Graph):
        advice = "; gk.from_torch makes one from a PyTorch module" * hasattr(graph, "state_dict")
        raise InputError(f"a Graph is needed, but got {type(graph).__name__}{advice}")
    graph_info.output_tensors(graph)
    return graph_info.snapshot(graph)


def check_precision(precision: Any) -> str:
    name = str(precision).lower()
    if name not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}: use one of {listed(PRECISIONS)}")
    return name


def check_loss_scale(scale: Any) -> float:
    low, high = SCALE_RANGE
    if not low <= real_number(scale, "loss_scale") <= high:
        raise InputError(f"loss_scale must be from {low:g} to {high:g}, but got {scale!r}")
    return float(scale)


def precision_for(
    graph: Graph, name: str, training: bool, loss_scale: Any, storages: Mapping[str, str] | None = None
) -> tuple[Precision, float]:
    """With the loss scale to start from. Only fp16 changes it later. `storages` override the graph's."""
    storages = parameter_info.storages(graph) if storages is None else storages
    overflows = PRECISIONS[name].overflows
    default = FIRST_SCALE if overflows else 1.0
    scale = default if loss_scale is None else check_loss_scale(loss_scale)
    precision = Precision(name, scaled=training and (overflows or scale != 1), stored=tuple(storages.items()))
    if precision.is_half:
        copied = tuple(each for each in parameter_info.contracted(graph) if each not in storages)
        precision = dataclasses.replace(precision, copied=copied)
    return precision, scale


def output_index(names: Sequence[Any], output: Any) -> int:
    """An output's position, from its name or its index."""
    if isinstance(output, str):
        check_name(output, [name for name in names if name], "output")
        return names.index(output)
    if isinstance(output, bool) or not isinstance(output, numbers.Integral):
        raise InputError(f"an output is chosen by name or index, but got {output!r}")
    if not -len(names) <= int(output) < len(names):
        raise InputError(f"there is no output {output}: the graph has {len(names)}")
    return int(output) % len(names)


def output_indices(names: Sequence[Any], outputs: Any) -> list[int]:
    return [output_index(names, each) for each in one_or_several(outputs)]


def is_loss(tensor: Any) -> bool:
    return tensor.dtype == "float32" and all(size == 1 for size in tensor.shape)


def loss_index(graph: Graph, loss: int | str | None) -> int:
    index = output_index(graph_info.output_names(graph), 0 if loss is None else loss)
    tensor = graph_info.output_tensors(graph)[index]
    if not is_loss(tensor):
        raise GraphError(
            f"the loss must be one float32 number, but output {index} is {tensor.dtype}{list(tensor.shape)}: "
            "reduce it with mean_all, choose another with loss=, or use build_inference_session"
        )
    return index


def trained_names(
    graph: Graph, loss: int, patterns: str | Iterable[str] | None
) -> tuple[tuple[str, ...], frozenset[str]]:
    """The chosen parameters that the loss depends on, and those that it does not, which are left alone."""
    trainable = parameter_info.trainable(graph)
    if patterns is None:
        chosen = set(trainable)
    else:
        chosen = set()
        for pattern in one_or_several(patterns):
            if not isinstance(pattern, str):
                raise InputError(f"params= takes patterns of names, such as 'head.*', but got {pattern!r}")
            found = [name for name in trainable if name == pattern or fnmatch.fnmatchcase(name, pattern)]
            if not found:
                raise InputError(
                    f"params={pattern!r} matches no trainable parameter; they are {listed(trainable)}"
                )
            chosen.update(found)
    if not chosen:
        raise GraphError("there is no parameter to train: use build_inference_session to run the graph alone")
    trained = tuple(name for name in parameter_info.reached(graph, loss) if name in chosen)
    untrainable = provenance_of(graph).untrainable
    if reasons := {untrainable[name]: None for name in trained if name in untrainable}:
        raise GraphError("the model would not train as its source does:\n  " + "\n  ".join(reasons))
    if not trained:
        raise GraphError(
            f"the loss has no gradient for any of the parameters to train: {listed(sorted(chosen))}"
        )
    return trained, frozenset(chosen.difference(trained))
