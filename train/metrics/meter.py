"""Running metrics beside the steps, with no wait and, for the built-in ones, no host work in a step.

    engine.meter = training = Meter(engine, metrics)    # every STEP prepared from now on feeds it
    validation = Meter(engine, metrics)
    bound = engine.prepare(RUN, engine.all_outputs, types, engine.evaluation, validation)
    engine.launch(bound)                                # its inputs: engine.needed(RUN, outputs, validation)

    later = training.snapshot()     # takes what was launched since the last one, and does not wait
    totals += later()               # waits for those steps alone; start from Totals()
    training.values(totals)         # {"loss": 0.31, "accuracy": 0.9}

Engine.launch does the rest, a user's own metrics included.
"""

import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...frontend.analysis import graph_info, size_info
from ...frontend.bounded.layouts import varies
from ...frontend.bounded.survey import NeedsExactSizes, Survey
from ...frontend.sizes import name_of
from ...frontend.tensor import Tensor
from ...ir.state import slots
from ...ir.support.checks import check_name
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from ..build.options import output_index
from ..distributed.ranks import Ranks
from ..engine.arrays import from_bytes
from ..engine.named_memory import DeviceArray
from .classification import Classification
from .metric import (
    AnyMetric,
    Batches,
    BuiltIn,
    Context,
    LearningRateMetric,
    Metric,
    ThroughputMetric,
    check_metrics,
    statistics_of,
    terms_of,
)

if TYPE_CHECKING:
    from ..build.compiler import Entry
    from ..engine.binding import BoundPlan
    from ..engine.engine import Engine

# Batches that may be on their way to a user's metric while more steps are queued.
_BATCHES_IN_FLIGHT = 2


@dataclass(frozen=True)
class Totals:
    """What some steps add up to. `rate` is the last one's learning rate, and `sums` is by metric name."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    rate: float = math.nan
    sums: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __add__(self, later: "Totals") -> "Totals":
        sums = dict(self.sums)
        for name, more in later.sums.items():
            _add(sums, name, more)
        rate = later.rate if later.steps else self.rate
        return Totals(
            self.steps + later.steps, self.samples + later.samples, self.seconds + later.seconds, rate, sums
        )

    def among(self, ranks: Ranks) -> "Totals":
        """Of all the ranks, each of which had other batches in the same time."""
        if ranks.size == 1:
            return self
        every = [Totals.from_record(each) for each in ranks.collect("summing metrics", self.record())]
        return replace(sum(every, Totals()), seconds=every[0].seconds, rate=every[0].rate)

    def record(self) -> dict[str, Any]:
        """Plain data for a checkpoint."""
        return vars(self) | {"sums": {name: each.tolist() for name, each in self.sums.items()}}

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Totals":
        sums = {name: np.array(each, "float64") for name, each in record["sums"].items()}
        return Totals(**{**record, "sums": sums})


def _add(sums: dict[str, np.ndarray], name: str, more: np.ndarray) -> None:
    if name in sums and sums[name].shape != more.shape:
        raise InputError(
            f"the metric {name!r} gave {sums[name].size} statistics for one batch, "
            f"but {more.size} for another"
        )
    with np.errstate(invalid="ignore"):
        sums[name] = sums[name] + more if name in sums else more


@dataclass(eq=False)
class Accumulators:
    """What one plan adds its steps to, by slot. They outlive the plan until they have been read.

    `weigh_batches` says that the plan takes batches of several sizes, and weights each by its own.
    """

    slots: dict[str, DeviceArray]
    weigh_batches: bool


class Meter:
    """key     names all that shapes the operators which it adds to a plan; it is empty if there are none
    kinds   the classes behind that key, which shows only a subclass's own name
    inputs  those that it reads
    """

    def __init__(self, engine: "Engine", metrics: Iterable[AnyMetric]) -> None:
        self.metrics = check_metrics(metrics)
        self._graph, self._names, self._loss = engine.graph, engine.output_names, engine.loss or 0
        self._device, self._state = engine.device, engine.state
        self._own = [metric for metric in self.metrics if not isinstance(metric, BuiltIn)]
        self._compiled = [
            metric
            for metric in self.metrics
            if isinstance(metric, BuiltIn) and not isinstance(metric, LearningRateMetric | ThroughputMetric)
        ]
        self.key = ", ".join(map(repr, self._compiled))
        self.kinds = [[each.__qualname__ for each in type(metric).__mro__] for metric in self._compiled]
        self.inputs: list[str] = []
        for metric in self._compiled:
            if isinstance(metric, Classification):
                try:
                    output_index(self._names, metric.output)
                    check_name(metric.target, self._graph.inputs, "input")
                except InputError as error:
                    raise InputError(f"{metric!r} does not fit the graph: {error}") from None
                self.inputs.append(metric.target)
        self.on_host = bool(self._own)
        self._launched: Counter[tuple[Accumulators, int]] = Counter()
        self._batches: deque[tuple[Callable[[], None], dict[str, np.ndarray]]] = deque()
        self._own_sums: dict[str, np.ndarray] = {}
        self._started = self._delivered = 0.0

    def _output(self, chosen: int | str) -> Tensor:
        return graph_info.output_tensors(self._graph)[output_index(self._names, chosen)]

    def check_rows(self, survey: Survey) -> None:
        """Raises unless run-time sizes only change how many rows of scores and classes there are."""
        for metric in self._compiled:
            if isinstance(metric, Classification):
                scores, target = map(
                    survey.shape, (self._output(metric.output), self._graph.inputs[metric.target])
                )
                count, labels, last = math.prod(scores), math.prod(target), scores[-1:]
                if varies(last):
                    fits = len(scores) == 1 and count == labels
                else:
                    fits = labels * math.prod(last) == count or (labels == count and target[-1:] == last)
                if not fits or not all(name_of(size) for size in target if varies([size])):
                    raise NeedsExactSizes(f"the metric {metric.name!r} has no rows of a fixed width")

    def extend(
        self,
        entry: "Entry",
        b: Any,
        outputs: Callable[[int], Any],
        labelled: Any,
        true_size: Callable[[Any], Any],
    ) -> dict[str, Any]:
        """The results that add a batch's terms to the accumulators."""

        def output(chosen: int | str | None) -> Any:
            return outputs(self._loss if chosen is None else output_index(self._names, chosen))

        def input(name: str) -> Any:
            type = size_info.tensor_type(self._graph.inputs[name], entry.built)
            if type.dtype == "int64":
                raise InputError(f"a metric cannot read the input {name!r}, which has 64 bits")
            return b.slot(slots.input(name), type.in_words)

        def elements(chosen: int | str) -> Any:
            return true_size(math.prod(self._output(chosen).shape))

        samples = b.slot(slots.SAMPLES, TensorType(())) if entry.samples_vary else None
        context, results = Context(b, labelled, output, input, samples, elements), {}
        for number, metric in enumerate(self._compiled):
            for position, term in enumerate(terms_of(metric, context)):
                slot = slots.statistic(number, position)
                results[slot] = b.slot(slot, term.type) + term
        return results

    def count(self, bound: "BoundPlan", steps: int) -> None:
        """Notes steps that were just queued: with a user's metric, one at a time."""
        if not self._launched:
            self._started = time.perf_counter()
        self._launched[bound.accumulators, bound.entry.samples] += steps
        if self.on_host:
            self._send_batch(bound)

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """For steps whose batches count for nothing. The device leaves those out by itself."""
        launched, self.on_host = self._launched.copy(), False
        try:
            yield
        finally:
            self._launched, self.on_host = launched, bool(self._own)

    def _later(self, held: DeviceArray) -> Callable[[], np.ndarray]:
        read = self._device.read_later(held.memory)
        return lambda: from_bytes(read(), held.type)

    def _send_batch(self, bound: "BoundPlan") -> None:
        reads = [self._later(held) for held in bound.outputs.values()]
        named, sums = {name: self._later(held) for name, held in bound.inputs.items()}, self._own_sums

        def deliver() -> None:
            outputs, batch = [read() for read in reads], {name: read() for name, read in named.items()}
            for metric in self._own:
                _add(sums, metric.name, _own_statistics(metric, outputs, batch))

        self._batches.append((deliver, sums))
        while len(self._batches) > _BATCHES_IN_FLIGHT:
            self._batches.popleft()[0]()

    def snapshot(self) -> Callable[[], Totals]:
        """Empties the accumulators. Call it after Runner.engine(); call each result once, in order."""
        launched, self._launched = self._launched, Counter()
        sums, self._own_sums, started = self._own_sums, {}, self._started
        steps_of: Counter[tuple[Accumulators, int]] = Counter()
        for (accumulators, samples), steps in launched.items():
            steps_of[accumulators, 1 if accumulators.weigh_batches else samples] += steps
        reads = {}
        for accumulators, _ in steps_of:
            for slot, held in accumulators.slots.items():
                reads[accumulators, slot] = self._later(held)
                self._device.write(held.memory, np.zeros(held.type.size, "<i4"))
        rate = math.nan
        if launched and any(isinstance(metric, LearningRateMetric) for metric in self.metrics):
            rate = self._state.counters.latest_rate()

        def totals() -> Totals:
            while self._batches and self._batches[0][1] is sums:
                self._batches.popleft()[0]()
            for (accumulators, each), steps in steps_of.items():
                for number, metric in enumerate(self._compiled):
                    names = (slots.statistic(number, n) for n in range(len(accumulators.slots)))
                    terms = [
                        reads[accumulators, slot]().astype("float64")
                        for slot in names
                        if slot in accumulators.slots
                    ]
                    _add(sums, metric.name, statistics_of(metric, Batches(steps, each, terms)))
            since, self._delivered = max(started, self._delivered), time.perf_counter()
            samples = sum(each * steps for (_, each), steps in launched.items())
            return Totals(launched.total(), samples, self._delivered - since if launched else 0.0, rate, sums)

        return totals

    def values(self, totals: Totals) -> dict[str, float]:
        """By name, in the metrics' order. A metric of no steps is NaN."""
        return {metric.name: _value(metric, totals) for metric in self.metrics}


def _value(metric: AnyMetric, totals: Totals) -> float:
    if isinstance(metric, LearningRateMetric):
        return totals.rate
    if isinstance(metric, ThroughputMetric):
        return totals.samples / totals.seconds if totals.seconds else math.nan
    if metric.name not in totals.sums:
        return math.nan
    value = metric.value(totals.sums[metric.name].copy())
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "fiub":
        raise InputError(f"the value of the metric {metric.name!r} must be one number, but got {value!r}")
    return float(np.asarray(value).item())


def _own_statistics(metric: Metric, outputs: list[np.ndarray], batch: dict[str, np.ndarray]) -> np.ndarray:
    given = metric.statistics(outputs, batch)
    try:
        return np.asarray(given).astype("float64", casting="same_kind").reshape(-1)
    except (TypeError, ValueError):
        raise InputError(
            f"the statistics of the metric {metric.name!r} must be numbers, but got {given!r}"
        ) from None
