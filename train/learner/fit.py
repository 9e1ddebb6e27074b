"""One call of `fit`: what happens around the loop's steps and between its epochs."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Mapping

from ...ir.support.checks import check_name
from ...ir.support.errors import InputError, TrainingError
from ...ir.support.progress import Bar, progress_bar
from ..callbacks import EpochStats
from ..data.loader import DataLoader, sampler_of
from ..data.sources import ArraySource, BatchSource, Source
from ..distributed.saving import read_together
from ..engine.throttle import Throttle
from ..loop import Loop, Steps, Tally, Watcher
from ..metrics.meter import Meter, Totals
from ..session import Session, engine_of
from .folder import artifacts
from .folder.artifacts import NEW_DATA
from .folder.checkpoints import Place
from .folder.kept_work import KeptWork
from .folder.resume import read_latest, resume
from .history import TRAIN, VALID, EpochRecord, Goal
from .interrupts import Interrupted, Interrupts
from .reports.curves import draw_curves
from .reports.logs import Logs
from .reports.summary import closing_summary, epoch_lines, number
from .reports.view import View
from .settings import Settings
from .validation import Validation

log = logging.getLogger("gradkiln")

# The device sums metrics in float32, so its sums move into the host's float64 this often.
_STEPS_BETWEEN_SNAPSHOTS = 2048
_SECONDS_BETWEEN_LIVE_METRICS = 0.5

_CHECKING = "checking the folder"


def settled_goal(goal: Goal, train: Meter, valid: Meter | None) -> Goal:
    """With its split decided: validation, if there is any."""
    split = goal.split or (VALID if valid else TRAIN)
    meter = valid if split == VALID else train
    if meter is None:
        raise InputError(
            "early stopping is to watch the validation split, but the fit has no validation data"
        )
    modes = {"loss": "min"} | {each.name: getattr(each, "mode", "min") for each in meter.metrics}
    check_name(goal.metric, modes, f"{split} metric")
    return dataclasses.replace(goal, split=split, mode=goal.mode or modes[goal.metric])


class Fit(Watcher):
    """It makes the loop wait only for validation, early stopping, checkpoints and `on_epoch` callbacks.

    Every rank has one, and all take the same decisions. The leader's alone shows anything or writes files.
    """

    def __init__(
        self,
        session: Session,
        settings: Settings,
        meter: Meter,
        validation: Validation | None,
        setup: dict[str, str],
    ) -> None:
        super().__init__(settings.callbacks)
        self._session, self._settings, self._meter, self._validation = session, settings, meter, validation
        self._goal, self.place = settings.goal, Place(setup)
        self._ranks = engine_of(session).state.ranks
        self._log_interval = settings.log_interval if self._ranks.leads else 0
        self._notes: list[str] = []
        self.kept = KeptWork(session, settings, self.place)
        self._folder = self.kept.folder
        self._interrupts = Interrupts(
            self._folder is not None, self._ranks, BatchSource.epoch, Validation.run
        )
        self._logs: Logs | None = None
        self._view = View(Bar(), True)
        self._unmetered = self._unsaved = 0
        self._metered_at = self._epoch_started = 0.0

    def resume(self, loaders: Mapping[str, DataLoader]) -> None:
        """From the latest checkpoint, if there is one. A folder with another fit's work changes nothing."""
        folder, ranks = self._folder, self._ranks
        if home := self._settings.folder:
            engine = engine_of(self._session)
            data = ranks.led(
                _CHECKING, lambda: artifacts.checked_digest(home, self._settings, engine, loaders)
            )
            self.place.data = ranks.collect(_CHECKING, data)[0]
        if folder is None:
            return
        # Only the leader need see the folder, so the others name no file in their errors.
        found = folder.latest() if ranks.leads else None
        if saved := read_together(ranks, lambda: read_latest(found) if found else None):
            latest = found or folder.path
            self.place = self.kept.place = resume(
                self._session, saved, latest, self.place, self._settings, bool(self._validation)
            )
            self._goal = dataclasses.replace(self._goal, first_epoch=self.place.first_epoch)
            self._pool_totals(self.place.totals)
            ranks.led("resuming", lambda: folder.settle(latest, self._at_best()))

    def run(self, source: Source) -> None:
        place, settings = self.place, self._settings
        self._loader = source.loader
        epochs = range(place.epoch, 0 if self._goal.says_stop(place.history) else settings.epochs)
        if self._folder and place.step and not epochs:
            log.warning("the fit in %s had already finished, so nothing is trained", settings.folder)
        if self._validation and self._validation.left_out:
            log.warning("%s", self._validation.note)
            self._notes.append(self._validation.note)
        first = sampler_of(self._loader).steps_after(place.tally.samples)
        total = place.step + (first + (len(epochs) - 1) * len(self._loader) if epochs else 0)
        if self._folder and epochs and isinstance(source, ArraySource):
            # A signal that came during a compilation would have to wait for it.
            source.compile()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._interrupts)
            if settings.folder and self._ranks.leads:
                self._logs = Logs(settings.folder, place.history, place.step)
                stack.callback(self._close_logs)
            self._loop = Loop(self._session, source, self, place.tally, Throttle() if self._folder else None)
            self._metered_at = time.perf_counter()
            self._epoch_started = self._metered_at - place.seconds
            try:
                with progress_bar("Training", total, self._log_interval > 0, place.step) as bar:
                    self._view = View(bar, not self._log_interval)
                    if place.step and epochs:
                        self._view.say(f"resuming in epoch {place.epoch}, after {place.step:,} steps")
                    self._run_loop(epochs)
            except Interrupted:
                log.warning("interrupted, and saved after %d steps", place.step)
        self._finish()

    def _run_loop(self, epochs: range) -> None:
        try:
            self._loop.run(epochs)
        except BaseException as error:
            # The compiler's libraries may have made another exception of the one that abandoned it.
            if not self._interrupts.abandoned or isinstance(error, Interrupted):
                raise
            self._collect_metrics()
            self._loop.catch_up()
            self._save_within_epoch()

    def _close_logs(self) -> None:
        assert self._logs and self._settings.folder
        self._logs.close()
        if not (self._interrupts.caught or self._interrupts.agreed):
            draw_curves(self._settings.folder, self.place.history, self._goal.best(self.place.history))

    def steps_until_due(self) -> int:
        until_metered, every = _STEPS_BETWEEN_SNAPSHOTS - self._unmetered, self._settings.every
        return min(until_metered, every - self._unsaved) if every else until_metered

    def steps_queued(self, loop: Loop, steps: int) -> None:
        self._unmetered += steps
        self._unsaved += steps
        due = self._settings.every is not None and self._unsaved >= self._settings.every
        interrupted = self._interrupts.poll()
        if due or interrupted:
            self._collect_metrics()
            loop.catch_up()
            if sampler_of(self._loader).steps_after(loop.tally.samples) or interrupted:
                self._save_within_epoch()
        elif self._unmetered >= _STEPS_BETWEEN_SNAPSHOTS or (
            self._view.live and time.perf_counter() - self._metered_at >= _SECONDS_BETWEEN_LIVE_METRICS
        ):
            self._collect_metrics()

    def _collect_metrics(self) -> None:
        self._unmetered, self._metered_at = 0, time.perf_counter()
        engine_of(self._session)
        totals = self._meter.snapshot()

        def add() -> None:
            self.place.totals += totals()
            if self._view.live:
                self._view.metrics(self._meter.values(self.place.totals))

        self._loop.later(add)

    def _pool_totals(self, totals: Totals) -> None:
        """The leader keeps the sums of all the ranks, and each goes on adding its own."""
        self.place.totals = totals if self._ranks.leads else Totals()

    def steps_done(self, steps: Steps) -> None:
        place, interval = self.place, self._log_interval
        place.tally = self._loop.tally
        before, bad = place.step - len(steps.losses), steps.first_not_finite()
        if interval:
            first = -(before + 1) % interval
            losses = steps.losses[:bad][first::interval].tolist()
            numbers = range(before + first + 1, place.step + 1, interval)[: len(losses)]
            self._view.logged_steps(steps.epoch, numbers, losses)
            self._view.advance(steps.epoch, len(steps.losses), place.tally.mean_loss)
            if self._logs:
                self._logs.steps(steps.epoch, numbers, losses)
        if bad is not None:
            raise self.kept.diverged(
                f"the loss is {steps.losses[bad]} at epoch {steps.epoch}, step {steps.first + bad} "
                f"(after {before + bad} good steps in all)"
            )
        super().steps_done(steps)

    def epoch_queued(self, loop: Loop) -> bool:
        self._collect_metrics()
        return bool(super().epoch_queued(loop) or self._validation or self._folder or self._goal.patience)

    def epoch_done(self, stats: EpochStats) -> None:
        place, valid = self.place, None
        if self._validation:
            self._view.validating()
            valid = self._validation.run(lambda: self._interrupts.caught is not None)
            if valid is None:
                self._save_within_epoch()
                raise Interrupted
            if not math.isfinite(valid["loss"]):
                raise TrainingError(
                    f"the validation loss is {valid['loss']} after epoch {stats.epoch}: check the validation "
                    f"data, or lower the learning rate. {self._keep_work()}"
                )
        totals = place.totals.among(self._ranks)
        train, now = {"loss": stats.avg_loss, **self._meter.values(totals)}, time.perf_counter()
        record = EpochRecord(stats.epoch, place.step, now - self._epoch_started, train, valid or {})
        place.history.append(record)
        place.tally, place.totals, place.seconds, self._epoch_started = Tally(), Totals(), 0.0, now
        for line in epoch_lines(record):
            self._view.say(line)
        if self._logs:
            self._logs.epoch(record)
        super().epoch_done(stats)
        if self._folder:
            self._save()
        elif self._goal.patience and self._at_best():
            self.kept.remember_best()
        if self._goal.says_stop(place.history):
            self._loop.stop()

    def _keep_work(self) -> str:
        if self._folder:
            self._save_within_epoch()
            return f"The fit is saved in {self._folder.path}; with mended data, {NEW_DATA} goes on from there"
        return self.kept.rescue()

    def _at_best(self) -> bool:
        best = self._goal.best(self.place.history)
        return best is not None and best.step == self.place.step

    def _save_within_epoch(self) -> None:
        self.place.seconds = time.perf_counter() - self._epoch_started
        self._pool_totals(self.place.totals.among(self._ranks))
        self._save()

    def _save(self) -> None:
        if self._logs:
            self._logs.flush()
        self.kept.save(self._at_best())
        self._unsaved = 0
        if self._interrupts.poll():
            raise Interrupted

    def _finish(self) -> None:
        history, goal, folder = self.place.history, self._goal, self._settings.folder
        watched = f"{goal.split} {goal.metric}"
        if goal.says_stop(history):
            self._notes.append(f"Stopped early: the {watched} did not improve for {goal.patience} epochs.")
        if best := goal.best(history):
            restored = "; its weights are restored" if goal.patience and self.kept.restore(best) else ""
            self._notes.append(
                f"Best epoch: {best.epoch}, with {watched} {number(goal.value(best))}{restored}."
            )
        if folder:
            self._notes.append(f"The model, logs and curves are in {folder}")
            self.kept.finish(folder, self.summary())

    def summary(self) -> str:
        return closing_summary(self.place.history, self._notes)
