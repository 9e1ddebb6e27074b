"""What a fit keeps of its work: checkpoints, the best epoch's weights, and the final model."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ....frontend.analysis import parameter_info
from ....ir.support.checks import listed
from ....ir.support.errors import TrainingError
from ...checkpoint import contents, finite
from ...checkpoint.contents import Checkpoint
from ...checkpoint.upgrading import upgraded
from ...distributed.saving import read_together, write_together
from ...session import Session, runner_of
from ..history import EpochRecord
from ..settings import Settings
from . import artifacts
from .artifacts import MODEL_FILE, SUMMARY_FILE, UNFINISHED_FILE
from .checkpoints import CheckpointFolder, Place

log = logging.getLogger("gradkiln")


class KeptWork:
    """With no `folder` of checkpoints, the best epoch is kept on the host."""

    def __init__(self, session: Session, settings: Settings, place: Place) -> None:
        self._runner, self._settings, self.place = runner_of(session), settings, place
        self._ranks = self._runner.engine().state.ranks
        home = settings.folder
        self.folder = CheckpointFolder(home, settings.keep) if home and settings.keep else None
        self._best: Checkpoint | None = None
        self._data_recorded = False

    def save(self, at_best: bool) -> None:
        saved, folder = self._checked_view(self._settings.saves_frozen), self.folder
        assert folder and saved.header
        saved.header.fit = self.place.record()
        state = self._runner.engine().state
        write_together(state, saved, lambda saved: folder.save(saved, self.place.step, at_best))
        self._record_data()

    def remember_best(self) -> None:
        saved = self._checked_view()
        # So that there are never two copies.
        self._best = None
        self._best = saved._replace(tensors=dict(saved.tensors))

    def finish(self, folder: Path, summary: str) -> None:
        model = Checkpoint(self._checked_view().weights())
        if not self.folder:
            self._record_data()
        self._ranks.led("saving the model", lambda: self._write_results(model, folder, summary))

    @contextlib.contextmanager
    def holding_folder(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if folder := self._settings.folder:
                self._ranks.led("starting a fit", lambda: stack.enter_context(artifacts.holding(folder)))
            yield

    def diverged(self, what: str) -> TrainingError:
        latest = self.folder and self.folder.latest()
        kept = f"; the last good checkpoint is {latest}" if latest else ""
        kept = f". {self.rescue()}" if self._best else kept
        return TrainingError(f"{what}: check the data, or lower the learning rate{kept}")

    def rescue(self) -> str:
        """For a fit that cannot go on, though its weights may be good. Says where they are."""
        whose = "best epoch so far" if self._best else "last epoch"
        if self._best:
            self._return_to(self._best)
        model = Checkpoint((self._best or self._checked_view()).weights())
        if not self._settings.folder:
            return f"The Session has the weights of the {whose}"
        path = self._settings.folder / UNFINISHED_FILE
        self._ranks.led("saving the model", lambda: contents.write(model, path))
        return f"The weights of the {whose} are in {path}"

    def _checked_view(self, frozen: bool = True) -> Checkpoint:
        """A loss is from before its update, so the last update may have gone wrong unseen."""
        engine = self._runner.engine()
        saved = contents.view(engine.state, () if frozen else parameter_info.unchanging(engine.graph))
        if broken := finite.broken_weights(engine):
            raise self.diverged(f"{listed(broken[:3])} is no longer finite after step {self.place.step}")
        return saved

    def _record_data(self) -> None:
        """Only once there is work on this data to keep."""
        if (folder := self._settings.folder) and not self._data_recorded:
            self._ranks.led(
                "saving the data's digest", lambda: artifacts.record_data(folder, self.place.data)
            )
            self._data_recorded = True

    def _write_results(self, model: Checkpoint, folder: Path, summary: str) -> None:
        contents.write(model, folder / MODEL_FILE)
        with contextlib.suppress(OSError):
            (folder / SUMMARY_FILE).write_text(summary + "\n", encoding="utf-8")

    def restore(self, best: EpochRecord) -> bool:
        if best.step == self.place.step:
            return True
        saved = self._best
        if self.folder:
            path = self.folder.best
            saved = read_together(self._ranks, lambda: contents.read(path) if path.is_file() else None)
            saved = saved if saved and Place.of(saved, path).step == best.step else None
        if saved is None:
            log.warning(
                "the weights of the best epoch, %d, are no longer kept, so the last ones stay", best.epoch
            )
            return False
        self._return_to(saved)
        return True

    def _return_to(self, saved: Checkpoint) -> None:
        engine = self._runner.engine()
        contents.restore(engine.state, upgraded(engine, saved), "the best checkpoint")
        engine.unbind_stale_steps()
