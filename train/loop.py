"""The training loop: it keeps the device's queue full, and collects the losses behind it."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..ir.state import update_rule
from ..ir.support.errors import InputError
from .callbacks import EpochStats, MetricCallback, StepMetrics
from .data.loader import sampler_of
from .data.sources import LONGEST_RUN, RUN_DISPATCHES, Source
from .engine import trace
from .engine.throttle import Throttle
from .session import Session, engine_of, runner_of

# How many reports may be on their way while more steps are queued.
_REPORTS_IN_FLIGHT = 8


class Steps(NamedTuple):
    """Finished steps of an epoch, from the one numbered `first`, with the samples that each had."""

    epoch: int
    first: int
    losses: np.ndarray
    batches: list[int]

    def first_not_finite(self) -> int | None:
        finite = np.isfinite(self.losses)
        return None if finite.all() else int(finite.argmin())


@dataclass
class Tally:
    """The steps of the current epoch that have been reported, and the sum of their samples' losses.

    `unlabelled` counts the samples of the steps that had no labels, which the mean leaves out.
    """

    steps: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    unlabelled: int = 0

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / max(self.samples - self.unlabelled, 1)

    def add(self, steps: Steps, unlabelled: int = 0) -> None:
        self.steps += len(steps.batches)
        self.samples += sum(steps.batches)
        self.unlabelled += unlabelled
        # One by one, so that the sum is the same wherever a run was cut.
        with np.errstate(invalid="ignore"):
            terms = np.concatenate([[self.loss_sum], steps.losses * np.array(steps.batches, "float64")])
            self.loss_sum = float(terms.cumsum()[-1])


def listeners(callbacks: Iterable[Any], method: str) -> list[Callable[[Any], None]]:
    """The callbacks' methods of this name, less those that are MetricCallback's empty ones."""
    found = (getattr(callback, method, None) for callback in callbacks)
    return [
        each
        for each in found
        if each and getattr(each, "__func__", None) is not getattr(MetricCallback, method)
    ]


def check_callbacks(callbacks: Any) -> tuple[Any, ...]:
    every = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    for callback in every:
        if isinstance(callback, type) or not (hasattr(callback, "on_step") or hasattr(callback, "on_epoch")):
            raise InputError(f"a callback is an object with on_step or on_epoch, but got {callback!r}")
    return every


class Watcher:
    """What a Loop tells of its work. This one passes it on to the user's callbacks.

    The `queued` methods are called as work is handed to the device, and the `done` ones when its results
    have arrived, which may be hundreds of steps later.
    """

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._on_step, self._on_epoch = listeners(callbacks, "on_step"), listeners(callbacks, "on_epoch")

    def steps_until_due(self) -> int:
        """`steps_queued` is called after no more than so many."""
        return LONGEST_RUN

    def steps_queued(self, loop: "Loop", steps: int) -> None:
        pass

    def steps_done(self, steps: Steps) -> None:
        if self._on_step:
            for step, loss in enumerate(steps.losses.tolist(), steps.first):
                metrics = StepMetrics(steps.epoch, step, loss)
                for listener in self._on_step:
                    listener(metrics)

    def epoch_queued(self, loop: "Loop") -> bool:
        """Returns whether `epoch_done` must come before the next epoch starts."""
        return bool(self._on_epoch)

    def epoch_done(self, stats: EpochStats) -> None:
        for listener in self._on_epoch:
            listener(stats)


class Loop:
    """One run over some epochs, the first of which goes on from `tally`. Only its watcher makes it wait.

    With a `throttle`, the steps that are queued and not yet reported take a bounded time.
    """

    def __init__(
        self,
        session: Session,
        source: Source,
        watcher: Watcher,
        tally: Tally | None = None,
        throttle: Throttle | None = None,
    ) -> None:
        self._runner, self._source, self._watcher = runner_of(session), source, watcher
        self.tally, self._throttle = tally or Tally(), throttle
        engine = engine_of(session)
        self._in_flight = (
            _REPORTS_IN_FLIGHT if engine.device.burst > 1 and engine.state.ranks.size == 1 else 0
        )
        self._coming: deque[Callable[[], None]] = deque()
        self._stopped, self._earlier_fault = False, engine.state.faults.last
        # Of the steps queued since the last snapshot: their epoch, the first one's number, and their sizes.
        self._epoch = self._first = self._dispatches = 0
        self._batches: list[int] = []

    def run(self, epochs: Iterable[int]) -> None:
        start, done = self.tally.steps, self.tally.samples
        for epoch in epochs:
            with trace.span(f"epoch {epoch}"):
                self._queue_epoch(epoch, start, done)
            start = done = 0
            if self._stopped:
                break
        self.catch_up()

    def stop(self) -> None:
        """No further epoch starts."""
        self._stopped = True

    def later(self, report: Callable[[], None]) -> None:
        """Calls it when the steps queued so far are done."""
        self._take_snapshot()
        self._coming.append(report)

    def catch_up(self) -> None:
        """Waits for every queued step, and reports it."""
        self._take_snapshot()
        self._deliver(0)

    def _queue_epoch(self, epoch: int, start: int, done: int) -> None:
        self._epoch, self._first = epoch, start
        if left := sampler_of(self._source.loader).steps_after(done):
            self._runner.engine().state.counters.end_group_after(left)
        throttle = self._throttle
        if throttle:
            throttle.begin()
        with contextlib.closing(self._source.epoch(epoch, done, self._longest_run)) as runs:
            for run in runs:
                self._batches += [run.batch] * run.steps
                self._dispatches += run.dispatches * run.steps
                self._watcher.steps_queued(self, run.steps)
                longest = min(throttle.run, LONGEST_RUN) if throttle else LONGEST_RUN
                if 2 * self._dispatches >= RUN_DISPATCHES or len(self._batches) >= longest:
                    self._take_snapshot()
                if not self._batches:
                    self._deliver(self._in_flight)
                    if throttle:
                        throttle.begin()
        self._take_snapshot()
        wait = self._watcher.epoch_queued(self)
        self._coming.append(functools.partial(self._finish, epoch))
        self._deliver(0 if wait else self._in_flight)

    def _longest_run(self) -> int:
        due = self._watcher.steps_until_due()
        return min(due, self._throttle.run) if self._throttle else due

    def _take_snapshot(self) -> None:
        epoch, first, batches = self._epoch, self._first, self._batches
        if not batches:
            return
        self._first, self._batches, self._dispatches = first + len(batches), [], 0
        with self._runner.lock:
            engine = self._runner.engine()
            cursor = engine.state.counters.losses_stored - len(batches)
            read = engine.device.read_later(engine.state.memory[update_rule.LOSSES])
            check_faults = engine.faults_later()
        if self._throttle:
            self._throttle.queued(len(batches))

        def report() -> None:
            ring = read().view("<f4")[: update_rule.RING]
            if self._throttle:
                self._throttle.done()
            with self._runner.lock:
                check_faults()
                # A callback or another thread may have met it first, and so cleared it.
                if (fault := engine.state.faults.last) is not self._earlier_fault:
                    raise InputError(str(fault))
            losses = ring[(cursor + np.arange(len(batches))) % update_rule.RING]
            empty = np.flatnonzero(losses == update_rule.NO_LABELS)
            losses[empty] = 0
            steps = Steps(epoch, first, losses, batches)
            self.tally.add(steps, sum(batches[n] for n in empty))
            with trace.span("report steps"):
                self._watcher.steps_done(steps)

        self._coming.append(report)

    def _deliver(self, leaving: int) -> None:
        while len(self._coming) > leaving or (self._throttle and self._throttle.is_full):
            self._coming.popleft()()

    def _finish(self, epoch: int) -> None:
        tally = self.tally
        with trace.span("report the epoch"):
            self._watcher.epoch_done(EpochStats(epoch, tally.mean_loss, tally.steps))
        self.tally = Tally()
