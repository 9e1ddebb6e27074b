"""A fit's folder of checkpoints, and the place in the fit that each records."""

import contextlib
import dataclasses
import math
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....ir.support.checks import real_number, whole_number
from ....ir.support.errors import DataError, InputError
from ....ir.support.files import file_errors, replacing
from ...checkpoint import contents
from ...checkpoint.contents import Checkpoint
from ...loop import Tally
from ...metrics.meter import Totals
from ..history import EpochRecord

FOLDER, BEST_FILE = "checkpoints", "best.safetensors"

_NUMBERED = re.compile(r"step-(\d+)\.safetensors")


@dataclass
class Place:
    """How far a fit has come: its finished epochs, and the sums over the steps of the next.

    Early stopping needs nothing but the history. `setup` describes the loader and the settings.
    `data` is the digest of the data, which the fit has had since `first_epoch`.
    """

    setup: dict[str, str]
    history: list[EpochRecord] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    totals: Totals = field(default_factory=Totals)
    seconds: float = 0.0
    data: dict[str, str] = field(default_factory=dict)
    first_epoch: int = 0

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def step(self) -> int:
        return (self.history[-1].step if self.history else 0) + self.tally.steps

    def cut_epoch_short(self) -> None:
        train = {"loss": self.tally.mean_loss}
        self.history.append(EpochRecord(self.epoch, self.step, self.seconds, train))
        self.tally, self.totals, self.seconds = Tally(), Totals(), 0.0

    def record(self) -> dict[str, Any]:
        return {
            "setup": self.setup,
            "history": [dataclasses.asdict(each) for each in self.history],
            "tally": dataclasses.asdict(self.tally),
            "totals": self.totals.record(),
            "seconds": self.seconds,
            "data": self.data,
            "first_epoch": self.first_epoch,
        }

    @staticmethod
    def of(saved: Checkpoint, path: Path) -> "Place":
        record = saved.header and saved.header.fit
        if not record:
            raise DataError(
                f"the checkpoint {path} was not written by a fit, so it has no place to resume at"
            )
        try:
            history = [EpochRecord(**each) for each in record["history"]]
            totals = Totals.from_record(record["totals"])
            place = Place(dict(record["setup"]), history, Tally(**record["tally"]), totals, record["seconds"])
            place.data, place.first_epoch = dict(record.get("data", {})), record.get("first_epoch", 0)
            place._check()
        except (InputError, AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise DataError(f"the checkpoint {path} has a damaged record of its fit: {error}") from None
        return place

    def _check(self) -> None:
        counts = [
            self.tally.steps,
            self.tally.samples,
            self.tally.unlabelled,
            self.totals.steps,
            self.totals.samples,
            self.first_epoch,
        ]
        times, values = [self.seconds, self.totals.seconds], [self.tally.loss_sum, self.totals.rate]
        for each in self.history:
            counts += each.epoch, each.step
            times.append(each.seconds)
            values += each.columns().values()
        for seconds in times:
            real_number(seconds, "a time")
        if any(whole_number(count, "a count") >= 2**63 for count in counts):
            raise ValueError("a count does not fit in int64")
        # Of anything but a number that a float can hold, it raises.
        for value in values:
            math.isnan(value)


def _access(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mode, status.st_gid


class CheckpointFolder:
    """A new file is whole before an old one goes, so a kill at any moment leaves one to resume from."""

    def __init__(self, artifacts: Path, keep: int) -> None:
        self.path, self._keep = artifacts / FOLDER, keep
        self.best = self.path / BEST_FILE

    def _numbered(self) -> list[Path]:
        matches = (_NUMBERED.fullmatch(path.name) for path in self.path.glob("step-*"))
        return [self.path / name for _, name in sorted((int(m[1]), m[0]) for m in matches if m)]

    def latest(self) -> Path | None:
        return next(reversed(self._numbered()), None)

    def save(self, saved: Checkpoint, step: int, is_best: bool) -> None:
        path = self.path / f"step-{step:09}.safetensors"
        contents.write(saved, path, like=self.latest())
        self.settle(path, is_best)

    def settle(self, latest: Path, is_best: bool) -> None:
        """What follows the writing of a checkpoint. A resumed fit repeats it, in case it was cut short."""
        with self._worded():
            for partial in self.path.glob(".*.partial"):
                partial.unlink()
            if is_best:
                self._publish(latest)
            self._sync()
            for old in self._numbered()[: -self._keep]:
                old.unlink()

    def _publish(self, path: Path) -> None:
        """As a second name for the file, unless the file system has none or the permissions would change."""
        link = self.path / f".{BEST_FILE}.partial"
        with contextlib.suppress(OSError):
            if not self.best.exists() or _access(self.best) == _access(path):
                os.link(path, link)
        if link.exists():
            os.replace(link, self.best)
            link.unlink(missing_ok=True)
        else:
            with open(path, "rb") as source, replacing(self.best, like=path) as target:
                shutil.copyfileobj(source, target)

    def _sync(self) -> None:
        """So that a power cut cannot keep the removals and lose the new name. Not every system can."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _worded(self) -> contextlib.AbstractContextManager[None]:
        return file_errors(f"cannot update the checkpoints in {self.path}")
