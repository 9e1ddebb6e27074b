"""Checkpoints of an imported model from before its import parted, tied and trained its weights as now."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from ...frontend.analysis import parameter_info
from ...frontend.importers.torch_names import shared_weights
from ...frontend.provenance import provenance_of
from ...ir.state import update_rule
from ...ir.support.checks import listed
from ...ir.support.errors import DataError
from ..engine.engine import Engine
from ..optim.traced import rule_of
from .contents import STATE, Checkpoint
from .stored_optimizer import with_functions
from .tensor_file import Outline, Tensors


def _views(engine: Engine, stored: Tensors) -> dict[str, str]:
    """The owner of each stored tensor that the model holds as a view of it, and that it must agree with."""
    shapes = {name: x.shape for name, x in engine.graph.parameters.items()}
    views = {
        name: view
        for name, view in shared_weights(engine.graph).items()
        if name in stored and view.owner in stored and stored.outlines[view.owner].shape == shapes[view.owner]
    }
    if apart := [
        name
        for name, view in views.items()
        if not np.array_equal(stored[name], view.within(np.asarray(stored[view.owner])), equal_nan=True)
    ]:
        raise DataError(
            f"the file has {listed(apart)} apart from {listed([views[name].owner for name in apart])}, but "
            "they share memory in the module: to keep them apart, give each a clone() and import it again"
        )
    return {name: view.owner for name, view in views.items()}


def upgraded(engine: Engine, saved: Checkpoint) -> Checkpoint:
    """A parted weight takes all that the merged one had. One that did not train starts with no moments."""
    graph, stored, header = engine.graph, Tensors.of(saved.tensors), saved.header
    known = provenance_of(graph)
    outlines, added = dict(stored.outlines), dict[str, Callable[[], np.ndarray]]()

    def read(name: str) -> np.ndarray:
        return added[name]() if name in added else stored[name]

    def copy(name: str, source: str) -> None:
        if source in outlines and name not in outlines:
            outlines[name], added[name] = outlines[source], partial(read, source)

    copies = {name: first for name, first in known.tied_copies.items() if name in stored and first in stored}
    if apart := [name for name, first in copies.items() if not np.array_equal(stored[name], stored[first])]:
        raise DataError(
            "the checkpoint trained weights apart that this import ties: to go on with them apart, "
            f"give load_onnx tied={dict.fromkeys(apart, False)}"
        )
    copies |= _views(engine, stored)
    for name in copies:
        del outlines[name]
    for name in sorted(known.once_constant - outlines.keys()):
        value = np.asarray(parameter_info.initial_value(graph, name, 0))
        outlines[name], added[name] = Outline(value.shape, value.dtype.name), value.copy
    parted = {name: source for name, source in known.parted.items() if name not in stored}
    for name, source in parted.items():
        copy(name, source)

    if header and header.optimizer:
        newer = [name for name in engine.state.schema.trained if name not in header.trained]
        newer = [name for name in newer if name in outlines and (name in parted or name in known.once_fixed)]
        multipliers = dict(header.multipliers)
        averaged = any(STATE + update_rule.average(name) in stored for name in header.trained)
        for name in newer:
            source = parted.get(name, name)
            optimizer = with_functions(header.optimizer, engine.state.optimizer, "the checkpoint")
            for role, type in (
                rule_of(optimizer, {name: engine.state.schema.parameters[name]}).roles(name).items()
            ):
                moment = STATE + update_rule.state(role, name)
                copy(moment, STATE + update_rule.state(role, source))
                if source not in header.trained:
                    outlines[moment] = Outline(type.shape, type.dtype)
                    added[moment] = partial(np.zeros, type.shape, type.dtype)
            if averaged:
                before = STATE + update_rule.average(source) if source in header.trained else name
                copy(STATE + update_rule.average(name), before)
            if source in multipliers:
                multipliers[name] = multipliers[source]
        trained = [name for name in header.trained if name not in copies] + newer
        header = dataclasses.replace(header, trained=trained, multipliers=multipliers)
    return saved._replace(tensors=Tensors(outlines, read), header=header)
