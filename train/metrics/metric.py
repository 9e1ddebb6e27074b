"""Metrics. Each turns a batch into statistics that add up over an epoch, and their totals into its value.

The built-in ones do the first half on the device, inside the step. train/metrics/meter.py runs them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ...ir.support.checks import one_or_several
from ...ir.support.errors import InputError


@runtime_checkable
class Metric(Protocol):
    """A user's own metric. Every step's outputs and batch are copied to the host for it, which is slow.

    It keeps no state, so one object can serve in training and validation, and a resumed run agrees.
    """

    @property
    def name(self) -> str: ...

    def statistics(self, outputs: Sequence[np.ndarray], batch: Mapping[str, np.ndarray]) -> Any:
        """A number or a vector of numbers for one batch, such as (sum of errors, count)."""

    def value(self, totals: np.ndarray) -> float:
        """The metric, from the float64 vector that holds the sums of the statistics."""


class Batches(NamedTuple):
    """Some steps of equal sizes. `sums` holds each of a metric's terms, added over those steps."""

    steps: int
    samples: int
    sums: list[np.ndarray]


class Context(NamedTuple):
    """What a metric's terms are made from. The tensors are values of the Builder `b`."""

    b: Any
    # Zero for a batch with no labels. None where the loss counts none.
    labelled: Any
    # By index or name; None is the loss.
    output: Callable[[int | str | None], Any]
    input: Callable[[str], Any]
    # The samples in the batch, where only the device knows them. Batches then has one for a step.
    samples: Any
    # How many of an output's elements are true, which come first; None where all are.
    elements: Callable[[int | str], Any]


@dataclass(frozen=True)
class BuiltIn:
    """`name` is its key in results and logs. `mode` says whether "min" or "max" is better."""

    mode: ClassVar[str] = "max"

    @property
    def name(self) -> str:
        raise NotImplementedError

    def _terms(self, context: Context) -> list[Any]:
        """Tensors that each step adds into accumulators of their own shapes."""
        return []

    def _statistics(self, batches: Batches) -> np.ndarray:
        return np.array([each.sum() for each in batches.sums], "float64")

    def value(self, totals: np.ndarray) -> float:
        return ratio(totals[0], totals[1])


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


@dataclass(frozen=True)
class LossMetric(BuiltIn):
    """The mean of the batches' losses, weighted by their samples. One with no labels is left out."""

    mode = "min"
    name = "loss"

    def _terms(self, context: Context) -> list[Any]:
        loss, b = context.output(None), context.b
        terms = [loss * context.samples, context.samples] if context.samples else [loss, b.full(1.0)]
        if context.labelled is None:
            return terms if context.samples else [loss]
        return [b.emit("where", b.emit("equal", context.labelled, 0.0), 0.0, term) for term in terms]

    def _statistics(self, batches: Batches) -> np.ndarray:
        steps = batches.sums[1].sum() if batches.sums[1:] else batches.steps
        return np.array([batches.sums[0].sum(), steps], "float64") * batches.samples


@dataclass(frozen=True)
class LearningRateMetric(BuiltIn):
    """The rate of the latest step, with its schedule's factor."""

    name = "learning_rate"


@dataclass(frozen=True)
class ThroughputMetric(BuiltIn):
    """Samples a second."""

    name = "throughput"


AnyMetric = Metric | BuiltIn


def check_metrics(metrics: Any) -> tuple[AnyMetric, ...]:
    """One metric or several. An equal one that is listed again is dropped."""
    found: dict[str, AnyMetric] = {}
    for metric in one_or_several(metrics):
        if isinstance(metric, type) or not isinstance(metric, AnyMetric) or not isinstance(metric.name, str):
            raise InputError(
                "a metric is an object such as gk.AccuracyMetric(), or one with a name, "
                f"statistics(outputs, batch) and value(totals), but got {metric!r}"
            )
        if found.setdefault(metric.name, metric) != metric:
            raise InputError(f"two metrics are named {metric.name!r}: give one a subclass with another name")
    return tuple(found.values())


def terms_of(metric: BuiltIn, context: Context) -> list[Any]:
    return metric._terms(context)


def statistics_of(metric: BuiltIn, batches: Batches) -> np.ndarray:
    return metric._statistics(batches)
