"""Keeping weights that training has broken from taking the place of good ones."""

import logging
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np

from ...frontend.analysis import parameter_info
from ...frontend.graph import Graph
from ...ir.state import slots, update_rule
from ...ir.state.packed import Streamed
from ...ir.support.checks import listed
from ...ir.support.errors import TrainingError
from ..engine.engine import Engine

log = logging.getLogger("gradkiln")


def broken_among(
    graph: Graph, trained: Collection[str], names: Iterable[str], read: Callable[[str], np.ndarray]
) -> list[str]:
    """A trained weight must be finite. One that runs write to may hold -inf, and any other also inf.

    What an element was declared with is meant, whatever it is. If nothing is `trained`, any trainable
    weight may have been, by another Session.
    """
    trained = set(trained or parameter_info.trainable(graph))
    written = set(parameter_info.written(graph))

    def is_broken(name: str, array: np.ndarray) -> bool:
        if np.isfinite([array.min(), array.max()]).all():
            return False
        wrong = np.isnan(array)
        if name in trained or name in written:
            wrong |= np.isinf(array) if name in trained else np.isposinf(array)
        declared = parameter_info.declared_initial(graph, name)
        if isinstance(declared, Streamed):
            declared = declared(None, array.shape)
        if declared is None or callable(declared):
            return bool(wrong.any())
        return not np.array_equal(array[wrong], np.broadcast_to(declared, array.shape)[wrong], equal_nan=True)

    return [name for name in names if is_broken(name, read(name))]


def broken_weights(engine: Engine) -> list[str]:
    """No step can break one that is in a storage."""
    state = engine.state
    names = [name for name, parameter in state.parameters.items() if not parameter.storage]
    return broken_among(
        engine.graph, state.schema.trained, names, lambda name: state.read(slots.parameter(name))
    )


def broken_sums(engine: Engine) -> list[str]:
    """The weights that the gradients accumulated so far will break. A loss scale that adapts skips those."""
    state = engine.state
    if not state.counters.pending or state.schema.precision.adapts or state.schema.update is None:
        return []
    return [
        name
        for name in state.schema.trained
        for role in state.schema.update.roles(name)
        if np.isnan(state.read(update_rule.state(role, name)).max())
    ]


def check_replaceable(path: Path, broken: Collection[str]) -> None:
    """Under a new name they harm nothing, and may be wanted for a look at what went wrong."""
    if not broken:
        return
    problem = f"{listed(dict.fromkeys(broken))} holds values that are not finite"
    if os.path.exists(path):
        raise TrainingError(f"{problem}, so {path} is left as it was; to keep them, save under a new name")
    log.warning("writing %s, although %s", path, problem)
