"""gk.tune, and the checking of its arguments. The tuner itself is imported only when it runs."""

import logging
import math
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Unpack

import numpy as np

from ...frontend.graph import Graph
from ...ir.support.errors import InputError
from ...ir.support.imports import import_compiler
from ...train.build.sessions import TrainingOptions
from ...train.build.tuning_records import records_path
from .report import TuneReport

if TYPE_CHECKING:
    from ...train.pytorch.step import CompiledStep

log = logging.getLogger("gradkiln")

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_SECONDS = 7 * 24 * 3600


def tune(
    graph: "Graph | CompiledStep",
    *,
    budget: float | str = 60,
    inference: bool = False,
    sizes: Mapping[str, int] | None = None,
    **keywords: Unpack[TrainingOptions],
) -> TuneReport:
    """Measures other settings for the step's kernels, and records those that make the step faster.

    `budget` is in seconds, or text such as "90s" or "2m". `sizes` gives the graph's named sizes. The other
    keywords are those of the build that is to be tuned; `tuning` names the file to write.

    A step of `gk.compile` is tuned as it was last called, and takes only `budget` and `tuning`.
    """
    started, seconds = time.monotonic(), parse_budget(budget)
    if isinstance(graph, Graph):
        report = run_tuner(graph, seconds, started, not inference, sizes, keywords, log.info)
    else:
        others = [*["inference"] * inference, *["sizes"] * (sizes is not None), *keywords.keys() - {"tuning"}]
        with _step_being_tuned(graph, others, keywords) as (traced, sizes, keywords):
            report = run_tuner(traced, seconds, started, True, sizes, keywords, log.info, even_batches=True)
    log.info("%s", report)
    if report.interrupted:
        raise KeyboardInterrupt
    return report


def _step_being_tuned(
    step: object, others: list[str], keywords: TrainingOptions
) -> AbstractContextManager[tuple[Graph, dict[str, int], TrainingOptions]]:
    if "torch" in sys.modules:
        from ...train.pytorch.step import CompiledStep, being_tuned

        if isinstance(step, CompiledStep):
            if others:
                raise InputError(f"a step is tuned as it was last called, so tune takes no {others[0]}=")
            return being_tuned(step, keywords)
    raise InputError(f"tune takes a Graph or a step of gk.compile, but got {type(step).__name__}")


def run_tuner(
    graph: Graph,
    budget: float,
    started: float,
    training: bool,
    sizes: Mapping[str, int] | None,
    keywords: TrainingOptions,
    say: Callable[[str], None],
    even_batches: bool = False,
) -> TuneReport:
    import_compiler()
    from .driver import Tuner

    if keywords.get("share") is not None:
        raise InputError("tune takes no share=: it measures on memory of its own")
    path = records_path(keywords.get("tuning"))
    if path is None:
        raise InputError("tuning records are switched off, so there is nowhere to write: name a file")
    return Tuner(path, budget, started, say).run(graph, training, sizes, keywords, even_batches)


def parse_budget(budget: object) -> float:
    """In seconds."""
    seconds = math.nan
    if isinstance(budget, str):
        if parsed := re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(s|m|min|h|)\s*", budget):
            seconds = float(parsed[1]) * _UNITS[parsed[2]]
    elif isinstance(budget, int | float | np.integer | np.floating) and not isinstance(budget, bool):
        seconds = float(budget) if -_LONGEST_SECONDS <= budget <= _LONGEST_SECONDS else math.nan
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise InputError(f"a budget is a time such as 60s, 2m or 1h, up to a week, but got {budget!r}")
    return seconds
