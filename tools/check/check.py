"""gk.check: the compiled step beside the float64 reference."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...frontend.analysis import graph_info, parameter_info
from ...frontend.graph import Graph
from ...ir.state import slots
from ...ir.state.precision import PRECISIONS
from ...ir.support.checks import real_number
from ...ir.support.imports import import_compiler
from ...ir.support.origins import describe
from ...ir.types import Origin, in_words
from ...train.build import options
from ...train.build.bounds import EXACT
from ...train.build.compiler import BACKWARD, RUN
from ...train.build.sessions import TrainingOptions, build_engine
from ...train.optim.optimizer import Optimizer
from ...train.session import Session
from ..sample_inputs import all_sizes, entry_for, random_inputs, set_missing_parameters

log = logging.getLogger("gradkiln")

_DEFAULT_SIZE = 5


@dataclass(frozen=True)
class CheckReport:
    """True if all is well. Otherwise `problem` names the first bad value, and `origin` is its line.

    `errors` has the relative error of each output, gradient and updated parameter.
    """

    device: str
    errors: dict[str, float]
    problem: str | None = None
    origin: Origin | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.problem is None:
            worst = max(self.errors.values())
            return (
                f"{self.device} agrees with the reference on {len(self.errors)} values, to within {worst:.1e}"
            )
        if self.origin is None:
            return self.problem
        return f"{self.problem}\n  {describe(self.origin)}"


def check(
    graph: Graph,
    device: str | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    loss: int | str | None = None,
    seed: int = 0,
    precision: str = "fp32",
    tolerance: float | None = None,
) -> CheckReport:
    """Compares outputs, gradients and one SGD step with the reference, and logs the result.

    A graph with no loss or nothing to train is compared in its forward pass. Inputs that are not given, and
    parameters that have no value, are drawn from `seed`. `tolerance` bounds each error in relative norm;
    its default suits the precision. The reference rounds where that precision does.
    """
    import_compiler()
    from .comparison import Comparison

    precision = options.check_precision(precision)
    tolerance = PRECISIONS[precision].tolerance if tolerance is None else real_number(tolerance, "tolerance")
    graph = options.check_graph(graph)
    has_loss = options.is_loss(graph_info.output_tensors(graph)[0])
    learns = has_loss and not set(parameter_info.trainable(graph)).isdisjoint(
        parameter_info.reached(graph, 0)
    )
    training = learns or loss is not None
    keywords = TrainingOptions(device=device, seed=seed, precision=precision, bounds=EXACT)
    if training:
        keywords |= TrainingOptions(loss=loss, optimizer=Optimizer.sgd(1.0))
    engine = build_engine(graph, keywords, training)
    random = np.random.default_rng(seed)
    with Session(engine) as session:
        kind = BACKWARD if training else RUN
        given = random_inputs(engine, kind, inputs or {}, all_sizes(engine, sizes, _DEFAULT_SIZE), random)
        for name, value in (parameters or {}).items():
            session.set_parameter(name, value)
        set_missing_parameters(session, random)
        entry = entry_for(engine, kind, given)
        engine.half_copies.refresh()
        start = {slots.input(name): in_words(x) if x.dtype == "int64" else x for name, x in given.items()}
        start |= {slot: engine.state.read(slot) for slot in engine.state.memory}
        start |= {
            slots.parameter(name): session.read_param(name) for name, _ in engine.compiler.precision.stored
        }
        comparison = Comparison(engine, entry, start, tolerance)
        report = CheckReport(engine.compiler.report.device, *comparison.run())
    log.log(logging.INFO if report else logging.WARNING, "%s", report)
    return report
