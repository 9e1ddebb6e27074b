"""Where a step's time goes, from the device's own stamps."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ...ir.plan import ExecutionPlan
from ...ir.support.errors import InputError
from ...train.engine.binding import BoundPlan
from ...train.session import Session, engine_of, runner_of
from ..sample_inputs import fill_randomly
from .timeline import covered

T = TypeVar("T")

# A round is long enough to hide the wait at its end, and short enough that few are disturbed.
_ROUND_SECONDS = 0.01
_ROUND_SECONDS_WITHOUT_QUEUE = 0.0005
_FEWEST_ROUNDS = 3
_MOST_STAMPS = 2_000_000


@dataclass(frozen=True)
class StepProfile:
    """Times are microseconds for one step. `kernels_us - overlap_us + idle_us` is `span_us`.

    measured_us  on the host's clock, over many steps without stamps
    span_us      on the device's clock, from a submission's first start to its last end
    overlap_us   by how much the kernels' sum exceeds the time in which any ran
    idle_us      within the span, with no kernel running
    dispatch_us  for each dispatch of the plan
    typical      the start and end of each dispatch in one step, from that step's start
    steps        how many steps these are the means of, submitted `together` at a time
    """

    plan: ExecutionPlan
    measured_us: float
    span_us: float
    overlap_us: float
    idle_us: float
    dispatch_us: np.ndarray
    typical: np.ndarray
    steps: int
    together: int

    @property
    def kernels_us(self) -> float:
        return float(self.dispatch_us.sum())


def profile_step(session: Session, bound: BoundPlan, seconds: float) -> StepProfile:
    """Repeats what `first_step` did for about `seconds`, with and without stamps by turns."""
    engine, together = engine_of(session), bound.replay.most
    if not bound.plan.dispatches:
        raise InputError("the step has no kernels, so there is nothing to profile")
    timed = engine.device.record_timed(bound.replay.calls * together)

    def untimed(submissions: int) -> float:
        started = time.perf_counter()
        engine.launch(bound, submissions * together)
        engine.device.wait()
        return (time.perf_counter() - started) / submissions

    first = untimed(1)
    rows = len(timed()())
    deadline = time.perf_counter() + seconds
    wanted = _ROUND_SECONDS if engine.device.burst > 1 else _ROUND_SECONDS_WITHOUT_QUEUE
    count = 1 if first > seconds else math.ceil(wanted / min(untimed(1), untimed(1)))
    measured: list[float] = []
    runs: list[np.ndarray] = []
    while len(measured) < _FEWEST_ROUNDS or (
        time.perf_counter() < deadline and len(runs) * rows < _MOST_STAMPS
    ):
        measured.append(untimed(count))
        queued = [timed() for _ in range(count)]
        runs += [read() for read in queued]
    session.wait()
    return account(bound.plan, runs, float(np.mean(_middle_half(sorted(measured)))) * 1e6 / together)


def first_step(session: Session, sizes: Mapping[str, int]) -> BoundPlan:
    """Takes a step on random data. The Session's inputs are replaced, and its learning rate becomes zero."""
    engine, inputs = engine_of(session), fill_randomly(session, sizes)
    if engine.loss is not None:
        # The same kernels run, but the weights cannot blow up on random data.
        session.set_learning_rate(0.0)
    bound = runner_of(session).launch(engine, engine.main_kind, inputs)
    session.wait()
    return bound


def _middle_half(ordered: list[T]) -> list[T]:
    quarter = (len(ordered) + 1) // 4
    return ordered[quarter : len(ordered) - quarter]


def account(plan: ExecutionPlan, runs: list[np.ndarray], measured_us: float) -> StepProfile:
    """Means over the middle half of the submissions by length, which leaves out those that were disturbed."""
    ordered = sorted(runs, key=lambda stamps: int(np.ptp(stamps)))
    kept = np.array([stamps - stamps.min() for stamps in _middle_half(ordered)])
    by_step = kept.reshape(len(kept), -1, len(plan.dispatches), 2)
    together = by_step.shape[1]
    per_step = 1e-3 / (len(kept) * together)
    totals = (by_step[..., 1] - by_step[..., 0]).sum(axis=(0, 1))
    span, busy = int(kept.max(axis=(1, 2)).sum()), sum(map(covered, kept))
    typical = by_step[len(kept) // 2, together // 2]
    return StepProfile(
        plan,
        measured_us,
        span_us=span * per_step,
        overlap_us=(int(totals.sum()) - busy) * per_step,
        idle_us=(span - busy) * per_step,
        dispatch_us=totals * per_step,
        typical=(typical - typical.min()) / 1e3,
        steps=len(kept) * together,
        together=together,
    )
