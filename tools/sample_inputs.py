"""Seeded random values that a graph accepts, for running a model that comes with no data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..frontend.analysis import fault_info, size_info
from ..frontend.graph import Graph
from ..ir.dtypes import DTYPES, is_integer
from ..ir.support.checks import check_name, listed, whole_number
from ..ir.support.errors import InputError
from ..ir.types import TensorType
from ..train.build.compiler import Entry
from ..train.engine.engine import Engine
from ..train.session import Session, engine_of

_LARGEST_ID = 2**30


def fill_randomly(session: Session, sizes: Mapping[str, int] | None = None) -> dict[str, np.ndarray]:
    """Sets every parameter that has no value, and returns inputs for `step` or `run`.

    A training Session is also given those inputs. `sizes` must hold each of the graph's named sizes.
    """
    engine, random = engine_of(session), np.random.default_rng(0)
    inputs = random_inputs(engine, engine.main_kind, {}, all_sizes(engine, sizes), random)
    set_missing_parameters(session, random)
    if engine.loss is not None:
        for name, array in inputs.items():
            session.set_input(name, array.astype(engine.graph.inputs[name].dtype, copy=False))
    return inputs


def all_sizes(engine: Engine, chosen: Mapping[str, int] | None, default: int | None = None) -> dict[str, int]:
    """`chosen`, checked. A named size that it leaves out takes `default`, or else is an error."""
    names, sizes = list(engine.checker.size_names), {}
    if not isinstance(chosen, Mapping | None):
        raise InputError(f"sizes= takes a dict such as {{'batch': 32}}, but got {chosen!r}")
    for name, size in (chosen or {}).items():
        check_name(name, names, "size")
        sizes[name] = whole_number(size, f"the size {name!r}", 1)
    missing = [name for name in names if name not in sizes]
    if default is not None:
        return sizes | dict.fromkeys(missing, default)
    if missing:
        raise InputError(f"the named sizes {listed(missing)} need values: give sizes=, or --size NAME=N")
    return sizes


def random_inputs(
    engine: Engine, kind: str, given: Mapping[str, Any], sizes: Mapping[str, int], random: np.random.Generator
) -> dict[str, np.ndarray]:
    """`given`, and a random array for every other input that the entry point needs."""
    graph, checked = engine.graph, engine.checker.check(given)
    sizes = {**sizes, **engine.checker.sizes({name: each.type for name, each in checked.items()})}
    arrays = {name: each.words for name, each in checked.items()}
    for name in engine.needed(kind, engine.all_outputs):
        if name not in arrays:
            type = size_info.tensor_type(graph.inputs[name], sizes)
            if type.dtype == "float32":
                # Inside (0, 1), where logarithms and probabilities are at home.
                arrays[name] = np.asarray(random.uniform(0.02, 0.98, type.shape), "float32")
            else:
                count = 2
                if is_integer(type.dtype):
                    count = min(_id_count(graph, name, sizes), np.iinfo(type.dtype).max + 1)
                arrays[name] = random.integers(count, size=type.shape, dtype=DTYPES[type.dtype].storage)
    return arrays


def entry_for(engine: Engine, kind: str, inputs: Mapping[str, np.ndarray]) -> Entry:
    return engine.entry(kind, engine.all_outputs, {name: TensorType(a.shape) for name, a in inputs.items()})


def set_missing_parameters(session: Session, random: np.random.Generator) -> None:
    for name, parameter in engine_of(session).state.parameters.items():
        if not parameter.is_set:
            session.set_parameter(name, _random_parameter(parameter.type, random))


def _id_count(graph: Graph, name: str, sizes: Mapping[str, int]) -> int:
    """How many ids an input accepts, found by bisection; 2 where the graph states no limit."""
    accepted, refused = 0, _LARGEST_ID
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        try:
            fault_info.check_ids(graph, name, np.array([middle], "int32"), sizes)
            accepted = middle
        except InputError:
            refused = middle
    return 2 if refused == _LARGEST_ID else refused


def _random_parameter(type: TensorType, random: np.random.Generator) -> np.ndarray:
    if type.dtype != "float32":
        return np.zeros(type.shape, "int32")
    fan_in = type.size // type.shape[0 if len(type.shape) > 2 else -1] if len(type.shape) > 1 else 1
    return np.asarray(random.standard_normal(type.shape) / np.sqrt(fan_in))
