"""Copies on the host of a Learner's optimizer and schedule, which fit a Learner on any device."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ...ir.support.checks import listed
from ...ir.support.errors import DataError, InputError
from ...ir.support.files import as_path
from ..checkpoint import contents
from ..checkpoint.contents import Checkpoint
from ..checkpoint.header import Header
from ..checkpoint.saving import read_for
from ..engine.arrays import as_array
from ..engine.engine import Engine
from ..optim.optimizer import Optimizer


class SchedulerRecord(NamedTuple):
    """The number that the schedule is asked about for the next update."""

    step: int


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerRecord:
    """`state` has the moments and moving averages, by the names that they have in a checkpoint."""

    optimizer: Optimizer
    steps: int
    state: dict[str, np.ndarray] = dataclasses.field(repr=False)
    _header: Header = dataclasses.field(repr=False)


def optimizer_record(engine: Engine) -> OptimizerRecord:
    saved = contents.view(engine.state)
    assert saved.header and saved.header.optimizer
    return OptimizerRecord(saved.header.optimizer, saved.header.steps, saved.training_state(), saved.header)


def load_optimizer(engine: Engine, record: Any) -> None:
    """The weights, the schedule's step and the random state stay."""
    if not isinstance(record, OptimizerRecord):
        raise InputError(f"load_optim takes what optim_record returns, but got {type(record).__name__}")
    now = contents.view(engine.state)
    assert now.header
    if others := set(record._header.trained) ^ set(now.header.trained):
        raise DataError(
            f"the optimizer record does not fit: only one of the two trains {listed(sorted(others))}"
        )
    resumes = engine.state.counters.position_loaded
    header = dataclasses.replace(
        record._header,
        seed=now.header.seed,
        draws=now.header.draws,
        evaluation_draws=now.header.evaluation_draws,
        pace=record._header.pace | {"position": engine.state.counters.position},
    )
    contents.restore(
        engine.state, Checkpoint({**now.weights(), **record.state}, header), "the optimizer record"
    )
    engine.state.averages_loaded, engine.state.counters.position_loaded = (
        engine.state.averages_started,
        resumes,
    )
    engine.unbind_stale_steps()


def load_weights(engine: Engine, model: Any) -> None:
    if hasattr(model, "items"):
        saved = Checkpoint(
            {str(name): as_array(array, f"parameter {name!r}") for name, array in model.items()}
        )
    else:
        saved = read_for(engine, as_path(model))
    state = engine.state
    if problems := contents.misfits(state, saved):
        raise DataError("the weights do not fit this model:\n  " + "\n  ".join(problems))
    state.check_not_averaged(state.parameters, "load")
    for name in contents.weights_wanted(state, saved):
        state.assign(name, saved.tensors[name], state.averages_loaded)
