"""One run of the tuner, from a graph to its report."""

import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.graph import Graph
from ...ir.support.errors import CompileError
from ...ir.support.progress import Bar, progress_bar
from ...train.build.sessions import TrainingOptions, build_engine
from ...train.build.tuning_records import Records, append_lines
from ...train.build.variants import DEFAULT, variants_for
from ...train.session import Session, engine_of
from ..sample_inputs import all_sizes, entry_for, random_inputs, set_missing_parameters
from .confirmation import Confirmation
from .jobs import JobPool, Plan, Setup
from .report import FailedCandidate, KernelResult, TuneReport, duration
from .search import Search, Subject, label
from .step_memory import describe_memory
from .workers import Failure, OutOfTime, result, wait

log = logging.getLogger("gradkiln")

# The parts of the budget that may go to other variants, and that the search leaves for confirming.
_VARIANTS_SHARE, _CONFIRMING_SHARE = 0.2, 0.3
# Variants are timed if the cost model puts them within this factor of the default.
_CLOSE = 1.3
_SECONDS_AFTER_INTERRUPT = 10


class Tuner:
    """`started` is when the budget began, on the clock of `time.monotonic`. `say` is told of progress."""

    def __init__(self, path: Path, budget: float, started: float, say: Callable[[str], None]) -> None:
        self._path, self._budget, self._started, self._say = path, budget, started, say
        self._confirmation: Confirmation | None = None
        self._search: Search | None = None
        self._variants: dict[str, float] = {}
        self._bar, self._shown = Bar(), 0

    def run(
        self,
        graph: Graph,
        training: bool,
        sizes: Mapping[str, int] | None,
        keywords: TrainingOptions,
        even_batches: bool,
    ) -> TuneReport:
        engine, interrupted = build_engine(graph, keywords | {"tuning": False}, training), False
        engine.compiler.even_batches = even_batches
        spec, device = engine.device.spec, engine.compiler.report.device
        with Session(engine) as session:
            sizes = all_sizes(engine, sizes)
            append_lines(self._path, b"")
            # What is held back covers the report, and the interpreter's own start and exit.
            deadline = self._started + self._budget - min(0.04 * self._budget, 1.0)
            self._job_pool = JobPool(spec, keywords.get("device"), self._budget, deadline)
            try:
                with progress_bar("Tuning", math.ceil(10 * self._budget)) as self._bar:
                    self._tell(f"tuning on {device} with {self._job_pool.compilers.count} compilers")
                    self._records = Records(spec, self._path, trials=True)
                    step = self._describe(session, sizes)
                    del engine
                    session.close()
                    interrupted = self._tune_until_stopped(step)
            except Failure as failure:
                raise CompileError(f"the step could not be built and timed: {failure}") from None
            finally:
                self._job_pool.close()
        return self._report(device, interrupted)

    def _describe(self, session: Session, sizes: Mapping[str, int]) -> str:
        """Gives the job pool the lowered step and the values to run it on. The result is the step's key."""
        import tvm

        engine, random = engine_of(session), np.random.default_rng(0)
        kind, state = engine.main_kind, engine.state
        inputs = random_inputs(engine, kind, {}, sizes, random)
        entry = entry_for(engine, kind, inputs)
        parts, context = engine.compiler.describe(entry, state.schema)
        module = tvm.ir.save_json(engine.compiler.lower(entry, state.schema))
        self._job_pool.step = {"step": (module, context)}
        self._default_plan = self._job_pool.plan(DEFAULT)
        set_missing_parameters(session, random)
        if engine.loss is not None:
            # The work is the same, and thousands of steps on one batch then change nothing.
            session.set_learning_rate(0)
        self._job_pool.state = {"state": describe_memory(engine, entry, inputs)}
        return engine.compiler.step_key(parts)

    def _tune_until_stopped(self, step: str) -> bool:
        """Whether it was interrupted."""
        try:
            with suppress(OutOfTime):
                self._tune(step)
            return False
        except KeyboardInterrupt:
            if self._search and self._confirmation:
                self._tell("interrupted: confirming what was found; Ctrl-C again leaves that to the next run")
                job_pool = self._job_pool
                job_pool.compilers.withdraw()
                job_pool.deadline = min(job_pool.deadline, time.monotonic() + _SECONDS_AFTER_INTERRUPT)
                with suppress(OutOfTime, KeyboardInterrupt):
                    self._confirmation.adopt_finalists(self._search, time.monotonic() + job_pool.left() / 4)
                    self._confirmation.settle()
            return True

    def _tune(self, step: str) -> None:
        job_pool, (variant, settings) = self._job_pool, self._records.tuned(lambda: step)
        self._tick("planning the step")
        other = job_pool.plan(variant) if variant != DEFAULT else None
        plan = Plan(DEFAULT, result(self._default_plan, job_pool.deadline))
        saved = Setup(Plan(variant, result(other, job_pool.deadline)) if other else plan, {}).changed(
            settings
        )
        self._tick("compiling the step")
        began = time.monotonic()
        confirmation = Confirmation(job_pool, self._records, step, Setup(plan, {}), saved)
        self._confirmation, assembling = confirmation, time.monotonic() - began
        self._tell(f"the default step takes {duration(confirmation.default_us)}")
        confirmation.review_records()
        self._try_variants(confirmation)
        self._search = search = Search(
            confirmation.current.plan, confirmation.default_us, job_pool, self._records
        )
        if search.resumed:
            self._tell(f"resuming after {search.resumed} earlier trials")
        needed, first = assembling + 2 * confirmation.seconds_to_settle(), True
        while first or job_pool.left() > 1.3 * needed:
            left, first = job_pool.left(), False
            reserve = min(max(_CONFIRMING_SHARE * left, 1.3 * needed), 0.7 * left)
            more = search.run(job_pool.deadline - reserve, self._tick)
            self._tick("confirming on the whole step")
            began = time.monotonic()
            more |= confirmation.adopt_finalists(search, began + 0.25 * job_pool.left())
            adopting = time.monotonic() - began
            # Refining may run into the deadline, and must not take the first gains with it.
            if (
                confirmation.current != confirmation.saved
                and job_pool.left() > 4 * confirmation.seconds_to_settle()
            ):
                more |= self._settle(confirmation, search)
            more |= confirmation.refine(search, job_pool.deadline - 1.3 * confirmation.seconds_to_settle())
            more |= self._settle(confirmation, search)
            if not more:
                return
            needed = min(adopting, assembling) + 2 * confirmation.seconds_to_settle()
        # Too little is left to confirm anything, but the next run starts from these trials.
        search.run(job_pool.deadline, self._tick)

    def _settle(self, confirmation: Confirmation, search: Search) -> bool:
        """True if the step has gone back to another way of fusing, whose kernels are yet to be searched."""
        if confirmation.settle():
            times = duration(confirmation.saved_us), duration(confirmation.default_us)
            self._tell(f"after {search.trials} trials the step takes {times[0]}, against {times[1]} untuned")
        if search.plan is confirmation.current.plan:
            return False
        search.follow(confirmation.current.plan)
        return True

    def _try_variants(self, confirmation: Confirmation) -> None:
        job_pool, default = self._job_pool, confirmation.default.plan
        until = time.monotonic() + min(_VARIANTS_SHARE * self._budget, job_pool.left() / 3)
        names = [name for name in variants_for(job_pool.spec) if name not in confirmation.compared]
        waves = int((until - time.monotonic()) / 2 / max(default.seconds, 0.01))
        jobs = {name: job_pool.plan(name) for name in names[: waves * job_pool.compilers.count]}
        self._tick("comparing fusions")
        wait(jobs.values(), until)
        plans, cost = [default, confirmation.current.plan], default.modelled_us(job_pool.spec)
        for name, job in jobs.items():
            if job.done():
                plan = None if job.exception() else Plan(name, job.result())
                if (
                    plan
                    and not any(map(plan.same_as, plans))
                    and plan.modelled_us(job_pool.spec) < _CLOSE * cost
                ):
                    plans.append(plan)
                else:
                    confirmation.compared.add(name)
        setups = [Setup(plan, {}).changed(confirmation.current.settings) for plan in plans[2:]]
        for setup in () if job_pool.exclusive else setups:
            job_pool.codes(setup)
        for setup in setups:
            if time.monotonic() > until or not wait(job_pool.codes(setup), until):
                break
            if (ratio := confirmation.try_variant(setup.plan)) is not None:
                self._variants[setup.plan.variant] = ratio
                self._tell(f"with {setup.plan.variant!r} the step takes {ratio:.1%} of the best time so far")
        job_pool.compilers.withdraw()

    def _tell(self, line: str) -> None:
        (self._bar.print if self._bar.visible else self._say)(line)

    def _tick(self, note: str = "") -> None:
        done = int(10 * (time.monotonic() - self._started))
        self._bar.show(
            done - self._shown, note=note or f"{self._search.trials if self._search else 0} trials"
        )
        self._shown = done

    def _report(self, device: str, interrupted: bool) -> TuneReport:
        confirmation, search = self._confirmation, self._search
        if confirmation is None and not interrupted:
            log.warning("the budget ran out during start-up, so nothing was tuned: give it a longer one")
        saved = confirmation.saved if confirmation else None
        if search and saved:
            # The run may have ended before the way of fusing that it searched was confirmed.
            search.follow(saved.plan)
        subjects = search.by_share() if search else []
        return TuneReport(
            device=device,
            records=str(self._path),
            seconds=time.monotonic() - self._started,
            interrupted=interrupted,
            default_us=confirmation.default_us if confirmation else None,
            tuned_us=confirmation.saved_us if confirmation else None,
            variant=saved.plan.variant if saved else DEFAULT,
            variants=self._variants,
            trials=search.trials if search else 0,
            resumed=search.resumed if search else 0,
            kernels=[_kernel_result(each, saved.settings if saved else {}) for each in subjects],
            failures=[
                FailedCandidate(subject.kernel.key, json.loads(text), failure)
                for subject in subjects
                for text, failure in subject.failures.items()
            ],
        )


def _kernel_result(subject: Subject, settings: Mapping[str, str]) -> KernelResult:
    kernel, text = subject.kernel, settings.get(subject.kernel.key)
    timed, timing = subject.surveyed or bool(subject.timings), subject.timings.get(text or "")
    ratio: Any = timing.ratio if timing else None if text else 1
    return KernelResult(
        key=kernel.key,
        label=label(kernel),
        operators=[node.name for node in kernel.nodes[kernel.inputs :]],
        count=subject.count,
        default_us=subject.default_us if timed else None,
        tuned_us=subject.default_us * ratio if timed and ratio else None,
        default_settings=json.loads(subject.default),
        settings=json.loads(text) if text else None,
        tried=len(subject.timings) + len(subject.failures),
        candidates=len(subject.candidates) - 1,
    )
