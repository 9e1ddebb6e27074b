"""Judging choices on the whole step, where kernels share launches, overlap and find their caches cold."""

import datetime
import json
import logging
import math
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ...ir.kernel import Launch
from ...train.build.tuning_records import Record, Records
from ...train.build.variants import DEFAULT
from .jobs import UNHURRIED, JobPool, Plan, Setup, code_name
from .search import Search, label
from .workers import Failure, result, wait

log = logging.getLogger("gradkiln")

_FINALISTS = 3
_ROUNDS, _FINAL_ROUNDS = 11, 31
_LEAST_GAIN, _LEAST_VARIANT_GAIN = 0.002, 0.01
# In isolation. A smaller gain is tried on the step only by itself.
_CLEAR_GAIN = 0.02
_SHORTEST_SAMPLE_SECONDS = 0.006


def ratio(new: Sequence[float], old: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(new, old, strict=True))


def is_faster(new: Sequence[float], old: Sequence[float], least: float = _LEAST_GAIN) -> bool:
    """By a sign test on samples that were taken in pairs, which a drifting clock does not fool."""
    wins = sum(a < b for a, b in zip(new, old, strict=True))
    return wins >= len(new) / 2 + 0.8 * math.sqrt(len(new)) and ratio(new, old) < 1 - least


class Confirmation:
    """default  the step with no records
    saved    the step as builds get it
    current  the best that is known, which becomes `saved` once a fresh measurement bears it out
    """

    def __init__(self, job_pool: JobPool, records: Records, step: str, default: Setup, saved: Setup) -> None:
        self._job_pool, self._records, self._step = job_pool, records, step
        self.default, self.saved, self.current = default, saved, saved
        runs = records.runs_of(step)
        self.compared = {DEFAULT, *(str(name) for run in runs for name in run["compared"])}
        self._written = set(self.compared) if runs else set()
        self._tried: set[tuple[str, str]] = set()
        self._verified: set[str] = set()
        self._variant_failures: dict[str, Failure | None] = {DEFAULT: None}
        self._comparing_seconds = 0.0
        for setup in (default, saved):
            job_pool.codes(setup)
        (samples,) = job_pool.compare([default], 5, 0, UNHURRIED)
        self.default_us = self.saved_us = statistics.median(samples)

    def seconds_to_settle(self) -> float:
        sample = max(self.default_us / 1e6, _SHORTEST_SAMPLE_SECONDS)
        full = 3 * _FINAL_ROUNDS * sample
        return 0.1 + self._comparing_seconds + max(min(full, self._job_pool.budget / 12), 3 * 8 * sample)

    def _compare(self, setups: Sequence[Setup], rounds: int, seconds: float) -> list[list[float]]:
        patience = 5 * self._job_pool.patience + self.default_us * 1e-5 * rounds * len(setups)
        started = time.monotonic()
        for setup in setups:
            self._verify(setup)
        samples = self._job_pool.compare(setups, rounds, seconds, patience)
        self._comparing_seconds = min(time.monotonic() - started, self._job_pool.budget / 30)
        return samples

    def _verify(self, setup: Setup) -> None:
        self._job_pool.codes(setup)
        for launch in setup.plan.launches:
            self._verify_launch(launch, setup)
        self._verify_variant(setup)

    def _verify_variant(self, setup: Setup) -> None:
        """Its kernels have no counterparts in the default step, so the two are compared as wholes."""
        variant, job_pool = setup.plan.variant, self._job_pool
        if variant not in self._variant_failures:
            try:
                job_pool.check_variant(self.default, setup, 10 * job_pool.patience + self.default_us * 1e-4)
                self._variant_failures[variant] = None
            except Failure as error:
                log.warning("the step is not built with %r: %s", variant, error)
                self._variant_failures[variant] = error
        if failure := self._variant_failures[variant]:
            raise failure

    def _verify_launch(self, launch: Launch, setup: Setup) -> None:
        """Kernels that share a launch are compiled together, so that code is checked too."""
        name, job_pool = code_name(launch, setup.settings), self._job_pool
        if name not in self._verified and any(kernel.key in setup.settings for kernel in launch):
            code = result(job_pool.code(launch, setup.settings), job_pool.deadline)
            job_pool.on_bench("verify", launch, None, code, extra=self.default_us * 1e-4)
            self._verified.add(name)

    def _usable(self, setup: Setup) -> Setup:
        """With the defaults back in any launch that fails."""
        self._job_pool.preload(self._job_pool.codes(setup))
        for launch in setup.plan.launches:
            try:
                self._verify_launch(launch, setup)
            except Failure as failure:
                log.info("dropping the settings of a launch of %s: %s", label(launch[0]), failure)
                return self._usable(setup.changed({kernel.key: "" for kernel in launch}))
        return setup

    def try_variant(self, plan: Plan) -> float | None:
        """Its time over that of the best so far, or None if it fails."""
        found = None
        with suppress(Failure):
            setup = self._usable(Setup(plan, {}).changed(self.current.settings))
            old, new = self._compare([self.current, setup], 2 * _ROUNDS, self._job_pool.budget / 60)
            found = ratio(new, old)
            if is_faster(new, old, _LEAST_VARIANT_GAIN):
                self.current = setup
        self.compared.add(plan.variant)
        return found

    def review_records(self) -> None:
        """What builds get today may have been confirmed on another step, or by other templates."""
        if self.saved != self.default:
            try:
                self.current = self._usable(self.saved)
                self._verify_variant(self.current)
            except Failure:
                self.current = self.default
            self.settle()

    def adopt_finalists(self, search: Search, until: float) -> bool:
        """Times each kernel's best candidates again, and tries the winners at once. False if none is new."""
        subjects = [subject for subject in search.by_share() if not subject.problem]
        leaders = [(subject, subject.faster()[:_FINALISTS]) for subject in subjects]
        queue = [(s, texts[n]) for n in range(_FINALISTS) for s, texts in leaders if n < len(texts)]
        queue = [(subject, text) for subject, text in queue if text not in subject.finalists]
        batch = 2 * self._job_pool.compilers.count
        for number, (subject, text) in enumerate(queue):
            if time.monotonic() > until:
                break
            for each in queue[number : number + batch]:
                search.prepare(*each)
            search.measure(subject, text, final=True)
        winners = {}
        for subject in subjects:
            key, checked = subject.kernel.key, subject.fast_finalists()
            held = subject.timings.get(self.current.settings.get(key, ""))
            bar = (held.ratio if held else 1) - _CLEAR_GAIN
            if checked and subject.timings[checked[0]].ratio < bar and (key, checked[0]) not in self._tried:
                winners[key] = checked[0]
        if winners:
            with suppress(Failure):
                setup = self._usable(self.current.changed(winners))
                old, new = self._compare([self.current, setup], _ROUNDS, self._job_pool.budget / 60)
                if ratio(new, old) < 1:
                    self.current = setup
                    self._tried.update(winners.items())
        return bool(queue)

    def _moves(self, search: Search) -> Iterator[tuple[str, str]]:
        """Each kernel's other finalists, and its default. The best of every kernel come first."""
        options = []
        for subject in search.by_share():
            key, checked = subject.kernel.key, subject.fast_finalists()
            texts = [*checked[:1], "", *checked[1:_FINALISTS]]
            now = self.current.settings.get(key, "")
            moves = [(key, text) for text in texts if text != now and (key, text) not in self._tried]
            options += [(subject.share / 2**n, move) for n, move in enumerate(moves)]
        return (move for _, move in sorted(options, reverse=True))

    def refine(self, search: Search, until: float) -> bool:
        """Changes one kernel at a time, and keeps what the step gains from. False if none is left to try."""
        job_pool, moves = self._job_pool, list(self._moves(search))
        batch = job_pool.compilers.count
        for number, (key, text) in enumerate(moves):
            if time.monotonic() + self._comparing_seconds > until:
                break
            setup = self.current.changed({key: text})
            jobs = job_pool.codes(setup)
            for ahead in moves[number : number + batch] if number % batch == 0 else ():
                jobs += job_pool.codes(self.current.changed(dict([ahead])))
            if not wait(jobs, until):
                job_pool.compilers.withdraw(jobs)
                break
            with suppress(Failure):
                old, new = self._compare([self.current, setup], _ROUNDS, job_pool.budget / 120)
                if is_faster(new, old):
                    self.current = setup
            self._tried.add((key, text))
        return bool(moves)

    def settle(self) -> bool:
        """Measures afresh, and records `current` if it beats what builds get. True if that has changed."""
        before, setups = self.saved, [self.default]
        for setup in (self.saved, self.current):
            with suppress(Failure):
                self._verify(setup)
                setups += [setup] if setup not in setups else []
        if len(setups) > 1:
            seconds = min(self._job_pool.budget / 12, self._job_pool.left() * 0.6)
            try:
                samples = self._compare(setups, _FINAL_ROUNDS, seconds)
            except Failure as failure:
                log.warning("the tuned step failed, so its new settings are dropped: %s", failure)
                self.current = self.saved
                return False
            best = setups.index(self.saved) if self.saved in setups else 0
            if ratio(samples[best], samples[0]) > 1:
                best = 0
            if is_faster(samples[-1], samples[best]) and ratio(samples[-1], samples[0]) < 1:
                best = len(setups) - 1
            self.saved, self.default_us = setups[best], statistics.median(samples[0])
            self.saved_us = self.default_us * ratio(samples[best], samples[0])
        else:
            self.saved, self.saved_us = self.default, self.default_us
        if self.current.plan is not self.saved.plan:
            # A way of fusing that was not borne out must not take the rest of the budget.
            self.current = self.saved
        if self.saved != before or self.compared != self._written:
            self._write()
        return self.saved != before

    def _write(self) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
        # A record from a machine whose clock is ahead must not outrank this one.
        latest = max((run["run"] for run in self._records.runs_of(self._step)), default="")
        mark = {"step": self._step, "run": f"{now if now > latest else f'{latest} then {now}'} {os.getpid()}"}
        lines: list[tuple[str, Record]] = [
            ("choice", {"kernel": k.key, "label": label(k), "settings": json.loads(text), **mark})
            for k in self.saved.plan.counts
            if (text := self.saved.settings.get(k.key))
        ]
        times = {"us": round(self.saved_us, 3), "default_us": round(self.default_us, 3)}
        step = {"variant": self.saved.plan.variant, "compared": sorted(self.compared), **times, **mark}
        self._records.append([*lines, ("step", step)])
        self._written = set(self.compared)
