"""Trying settings kernel by kernel, with the time shared out as the step spends its own."""

import functools
import json
import logging
import math
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

from ...backends import settings_space
from ...backends.settings import as_text, distance
from ...ir.kernel import Kernel
from ...ir.types import show
from ...passes.plan.ordering import busy_us
from ...train.build.tuning_records import Records
from .jobs import UNHURRIED, JobPool, Plan
from .samples import reference_seconds
from .workers import Failure, result, wait

log = logging.getLogger("gradkiln")

# After this many in the template's own order, two candidates in three are neighbours of the best.
_OPENING = 6
_BATCH = 16
_ROUNDS, _FINAL_ROUNDS = 3, 9
_COMPILE_SECONDS = 0.25
_LARGEST_REFERENCE_BYTES = 64 * 2**20


class Timing(NamedTuple):
    us: float
    default_us: float

    @property
    def ratio(self) -> float:
        return self.us / self.default_us


def label(kernel: Kernel) -> str:
    if not kernel.anchors:
        return f"{kernel.name} {show(kernel.domain.shape)}"
    anchor = kernel.nodes[kernel.anchors[0]]
    shapes = " ".join(show(kernel.nodes[arg].type.shape) for arg in anchor.args[:2])
    return f"{kernel.name} {shapes}" + (f" to {show(anchor.type.shape)}" if len(anchor.args) == 1 else "")


class Subject:
    """What is known of one kernel. Settings are named by their text.

    timings    in isolation, from this run or an earlier one
    finalists  those that this run has timed at length, and has checked
    problem    why the kernel cannot be tuned at all
    """

    def __init__(self, kernel: Kernel, count: int, job_pool: JobPool) -> None:
        self.kernel, self.count, self._job_pool = kernel, count, job_pool
        self.default_us = job_pool.spec.launch_us + busy_us(kernel, job_pool.spec)
        self.surveyed, self.problem = False, ""
        self.timings: dict[str, Timing] = {}
        self.failures: dict[str, str] = {}
        self.finalists: set[str] = set()
        self.issued: set[str] = set()
        self.reference: Future[Any] | None = None
        self.seconds, self.measured = 0.0, 0

    @functools.cached_property
    def candidates(self) -> dict[str, Any]:
        return settings_space(self.kernel, self._job_pool.spec)

    @property
    def default(self) -> str:
        return next(iter(self.candidates))

    @property
    def share(self) -> float:
        return self.count * self.default_us

    def faster(self) -> list[str]:
        """Than the default, and the fastest first."""
        found = [
            text for text, timing in self.timings.items() if timing.ratio < 1 and text in self.candidates
        ]
        return sorted(found, key=lambda text: self.timings[text].ratio)

    def fast_finalists(self) -> list[str]:
        return [text for text in self.faster() if text in self.finalists]

    def urgency(self) -> float:
        each = self.seconds / max(self.measured, 1) + _COMPILE_SECONDS / self._job_pool.compilers.count
        return self.share / (each * (len(self.issued) + 1))

    def next_candidate(self) -> str | None:
        untried = [text for text in list(self.candidates)[1:] if text not in self.issued]
        if self.problem or not untried:
            return None
        if len(self.issued) < _OPENING or len(self.issued) % 3 == 0:
            return untried[0]
        best = self.candidates[(self.faster() or [self.default])[0]]
        return min(untried, key=lambda text: distance(best, self.candidates[text]))


class Search:
    def __init__(self, plan: Plan, step_us: float, job_pool: JobPool, records: Records) -> None:
        self._job_pool, self._records = job_pool, records
        self._step_us, self._met, self.trials, self.resumed = step_us, dict[str, Subject](), 0, 0
        self._flights: list[tuple[Subject, str]] = []
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Turns to this plan's kernels, and keeps what is known of those that it has met before."""
        job_pool = self._job_pool
        fresh = {k.key: Subject(k, count, job_pool) for k, count in plan.counts.items()}
        # Until a kernel has been timed, the cost model says what part of the step is its own.
        scale = self._step_us / sum(subject.share for subject in fresh.values())
        new = {key: subject for key, subject in fresh.items() if key not in self._met}
        for subject in new.values():
            subject.default_us *= scale
        for record in self._records.of_kind["trial"]:
            if record["kernel"] in new:
                self._recall(new[record["kernel"]], record)
        self.resumed += sum(len(subject.issued) for subject in new.values())
        self._met |= new
        self.plan, self.subjects = plan, {key: self._met[key] for key in fresh}
        for key, subject in self.subjects.items():
            subject.count = fresh[key].count
        self._reference_seconds = min(job_pool.budget * job_pool.compilers.count / (8 * len(plan.counts)), 2)
        self._flights = [flight for flight in self._flights if flight[0].kernel.key in fresh]
        self._open = list(self.subjects.values())

    @staticmethod
    def _recall(subject: Subject, record: dict[str, Any]) -> None:
        """Of two records of one setting, the less hopeful stands."""
        text = as_text(record["settings"])
        subject.issued.add(text)
        if isinstance(record.get("failure"), str):
            subject.failures[text] = record["failure"]
            subject.timings.pop(text, None)
        elif text not in subject.failures:
            timing = Timing(record["us"], record["default_us"])
            subject.timings[text] = max(timing, subject.timings.get(text, timing), key=lambda t: t.ratio)
            subject.default_us = timing.default_us

    def by_share(self) -> list[Subject]:
        return sorted(self.subjects.values(), key=lambda subject: -subject.share)

    def run(self, until: float, tick: Callable[[], None]) -> bool:
        """False once there is nothing left to try."""
        job_pool = self._job_pool
        while time.monotonic() < until:
            self._issue()
            if not self._flights:
                return False
            if job_pool.exclusive or not self._ready():
                pending = [job for flight in self._flights for job in self.prepare(*flight) if not job.done()]
                wait(pending, until, futures.ALL_COMPLETED if job_pool.exclusive else futures.FIRST_COMPLETED)
            ready = self._ready()[:_BATCH]
            if time.monotonic() < until:
                job_pool.preload([job for flight in ready for job in self.prepare(*flight)[:2]])
            for flight in ready:
                if time.monotonic() < until:
                    self.measure(*flight)
                    self._flights.remove(flight)
                    tick()
        return True

    def _issue(self) -> None:
        while (
            self._open
            and len(self._flights) < (3 if self._job_pool.exclusive else 2) * self._job_pool.compilers.count
        ):
            subject = max(self._open, key=Subject.urgency)
            text = subject.next_candidate()
            if text is None:
                self._open.remove(subject)
            else:
                subject.issued.add(text)
                self._flights.append((subject, text))
                self.prepare(subject, text)

    def prepare(self, subject: Subject, text: str) -> list[Future[Any]]:
        """Starts all that measuring a candidate needs. First come its code and the default's."""
        kernel, job_pool = subject.kernel, self._job_pool
        jobs = [job_pool.code((kernel,), {kernel.key: text}), job_pool.code((kernel,), {})]
        small = sum(type.nbytes for type in kernel.operands[kernel.inputs :]) <= _LARGEST_REFERENCE_BYTES
        missing = subject.reference is None or subject.reference.cancelled()
        if missing and small and reference_seconds(kernel) <= self._reference_seconds:
            subject.reference = job_pool.compilers.submit("reference", kernel, patience=UNHURRIED)
        return [*jobs, subject.reference] if subject.reference else jobs

    def _ready(self) -> list[tuple[Subject, str]]:
        return [flight for flight in self._flights if all(job.done() for job in self.prepare(*flight))]

    def measure(self, subject: Subject, text: str, final: bool = False) -> None:
        """Times one candidate and records the outcome. A `final` one is timed longer, and always checked."""
        job_pool, launch, started = self._job_pool, (subject.kernel,), time.monotonic()
        job = self.prepare(subject, text)[0]
        wanted = self._survey(subject)
        if subject.problem:
            return
        outcome: dict[str, Any]
        try:
            rounds, checked_below = (_FINAL_ROUNDS, math.inf) if final else (_ROUNDS, 1.0)
            arguments = result(job, job_pool.deadline), rounds, checked_below
            timing = Timing(
                *job_pool.on_bench("trial", launch, wanted, *arguments, extra=subject.default_us * 2e-4)
            )
        except Failure as failure:
            subject.failures[text] = str(failure)
            subject.timings.pop(text, None)
            outcome = {"failure": str(failure)}
            log.info("skipping %s for %s: %s", text, label(subject.kernel), failure)
        else:
            subject.timings[text] = timing
            outcome = {"us": round(timing.us, 3), "default_us": round(timing.default_us, 3)}
            if final:
                subject.finalists.add(text)
        self._records.append(
            [("trial", {"kernel": subject.kernel.key, "settings": json.loads(text), **outcome})]
        )
        if text not in subject.faster()[:8]:
            job_pool.forget(subject.kernel, text)
        self.trials += not final
        # One hang must not cost a kernel its turn.
        if text in subject.timings:
            subject.seconds += min(time.monotonic() - started, 0.1 + subject.default_us * 2e-5)
            subject.measured += 1

    def _survey(self, subject: Subject) -> Any:
        """Checks and times the default, once. The result is the float64 reference's outputs, if any."""
        job_pool = self._job_pool
        try:
            wanted = result(subject.reference, job_pool.deadline) if subject.reference else None
            if not subject.surveyed and not subject.problem:
                subject.default_us = job_pool.on_bench("baseline", (subject.kernel,), wanted, extra=UNHURRIED)
                subject.surveyed = True
            return wanted
        except Failure as failure:
            if not subject.problem:
                log.warning("not tuning %s, since its default failed: %s", label(subject.kernel), failure)
            subject.problem = str(failure)
            return None
