"""Checkpoints of an ONNX model from before its import parted merged weights and trained folded ones."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from ...frontend.analysis import graph_info
from ...ir.state import update_rule
from ...ir.support.errors import DataError
from ..engine.engine import Engine
from .contents import STATE, Checkpoint
from .tensor_file import Outline, Tensors


def upgraded(engine: Engine, saved: Checkpoint) -> Checkpoint:
    """A parted weight takes all that the merged one had. One that did not train starts with no moments."""
    graph, stored, header = engine.graph, Tensors.of(saved.tensors), saved.header
    outlines, added = dict(stored.outlines), dict[str, Callable[[], np.ndarray]]()

    def read(name: str) -> np.ndarray:
        return added[name]() if name in added else stored[name]

    def copy(name: str, source: str) -> None:
        if source in outlines and name not in outlines:
            outlines[name], added[name] = outlines[source], partial(read, source)

    copies = {name: first for name, first in graph._tied_copies.items() if name in stored and first in stored}
    if apart := [name for name, first in copies.items() if not np.array_equal(stored[name], stored[first])]:
        raise DataError(
            "the checkpoint trained weights apart that this import ties: to go on with them apart, "
            f"give load_onnx tied={dict.fromkeys(apart, False)}"
        )
    for name in copies:
        del outlines[name]
    for name in sorted(graph._once_constant - outlines.keys()):
        value = np.asarray(graph_info.initial_value(graph, name, 0))
        outlines[name], added[name] = Outline(value.shape, value.dtype.name), value.copy
    parted = {name: source for name, source in graph._parted.items() if name not in stored}
    for name, source in parted.items():
        copy(name, source)

    if header and header.optimizer:
        newer = [name for name in engine.state.layout.trained if name not in header.trained]
        newer = [name for name in newer if name in outlines and (name in parted or name in graph._once_fixed)]
        multipliers = dict(header.multipliers)
        averaged = any(STATE + update_rule.average(name) in stored for name in header.trained)
        for name in newer:
            source = parted.get(name, name)
            for role in header.optimizer._rule(ema=False).roles:
                moment = STATE + update_rule.state(role, name)
                copy(moment, STATE + update_rule.state(role, source))
                if source not in header.trained:
                    outlines[moment] = outlines[name]
                    added[moment] = partial(np.zeros, outlines[name].shape, "float32")
            if averaged:
                before = STATE + update_rule.average(source) if source in header.trained else name
                copy(STATE + update_rule.average(name), before)
            if source in multipliers:
                multipliers[name] = multipliers[source]
        trained = [name for name in header.trained if name not in copies] + newer
        header = dataclasses.replace(header, trained=trained, multipliers=multipliers)
    return saved._replace(tensors=Tensors(outlines, read), header=header)
