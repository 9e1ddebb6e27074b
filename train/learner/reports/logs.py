"""The CSV files and the TensorBoard events in an artifact folder."""

import contextlib
import csv
import io
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from ....ir.support.files import replacing
from ..history import EpochRecord

log = logging.getLogger("gradkiln")

STEPS_FILE, EPOCHS_FILE, CURVES_FILE, EVENTS_FOLDER = "steps.csv", "epochs.csv", "curves.png", "tensorboard"

_STEPS_HEADER = "step,epoch,loss\n"
# An event costs as much as ten of a small model's steps, so TensorBoard gets a step's loss only this often.
_SECONDS_BETWEEN_EVENTS = 0.05
_SECONDS_BETWEEN_FLUSHES = 1.0


class Logs:
    """They go on from `step`, after the epochs in `history`: what a killed run wrote beyond is dropped.

    A log that cannot be written costs a warning, never the run.
    """

    def __init__(self, folder: Path, history: Sequence[EpochRecord], step: int) -> None:
        self._folder, self._history = folder, list(history)
        self._files: dict[str, TextIO] = {}
        self._events: Any = None
        self._columns: list[tuple[str, str]] | None = None
        self._last_event = self._last_flush = 0.0
        self._failed = False
        with self._guarded():
            kept = [f"{row[0]},{row[1]},{row[2]:.9g}\n" for row in read_steps(folder) if row[0] <= step]
            self._start(STEPS_FILE, _STEPS_HEADER + "".join(kept))
            self._start_epochs()
            self._events = _event_writer(folder / EVENTS_FOLDER, step)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failed:
                log.warning("cannot write the logs in %s, so they stop: %s", self._folder, error)
            self._failed = True

    def _start(self, name: str, text: str) -> None:
        if name in self._files:
            self._files[name].close()
        with replacing(self._folder / name) as file:
            file.write(text.encode())
        self._files[name] = open(self._folder / name, "a", encoding="utf-8", newline="")  # noqa: SIM115

    def _start_epochs(self) -> None:
        self._columns = list(dict.fromkeys(key for record in self._history for key in record.columns()))
        header = ["epoch", "step", "seconds", *(f"{split}_{name}" for split, name in self._columns)]
        self._start(EPOCHS_FILE, "".join(map(_line, [header, *map(self._row, self._history)])))

    def _row(self, record: EpochRecord) -> list[Any]:
        values = record.columns()
        cells = (f"{values[key]:.9g}" if key in values else "" for key in self._columns or ())
        return [record.epoch, record.step, f"{record.seconds:.4g}", *cells]

    def steps(self, epoch: int, steps: Sequence[int], losses: Sequence[float]) -> None:
        if self._failed or not steps:
            return
        with self._guarded():
            rows = (f"{step},{epoch},{loss:.9g}\n" for step, loss in zip(steps, losses, strict=True))
            self._files[STEPS_FILE].write("".join(rows))
            now = time.monotonic()
            if now - self._last_event >= _SECONDS_BETWEEN_EVENTS:
                self._last_event = now
                self._event(steps[-1], {"loss/step": losses[-1]})
            if now - self._last_flush >= _SECONDS_BETWEEN_FLUSHES:
                self.flush()

    def epoch(self, record: EpochRecord) -> None:
        self._history.append(record)
        if self._failed:
            return
        with self._guarded():
            if set(record.columns()) <= set(self._columns or ()):
                self._files[EPOCHS_FILE].write(_line(self._row(record)))
            else:
                self._start_epochs()
            self._files[EPOCHS_FILE].flush()
            self._event(record.step, {f"{name}/{split}": v for (split, name), v in record.columns().items()})

    def _event(self, step: int, values: dict[str, float]) -> None:
        if self._events:
            from tensorboardX.proto.summary_pb2 import Summary

            scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
            _write_event(self._events, step=step, summary=Summary(value=scalars))

    def flush(self) -> None:
        self._last_flush = time.monotonic()
        with self._guarded():
            for file in filter(None, (*self._files.values(), self._events)):
                file.flush()

    def close(self) -> None:
        for file in filter(None, (*self._files.values(), self._events)):
            with self._guarded():
                file.close()


def _line(cells: Sequence[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def read_steps(folder: Path) -> Iterator[tuple[int, int, float]]:
    """The step, epoch and loss of each whole row."""
    path = folder / STEPS_FILE
    if path.is_file():
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    step, epoch, loss = line.split(",")
                    if line.endswith("\n"):
                        yield int(step), int(epoch), float(loss)


def _event_writer(folder: Path, step: int) -> Any:
    """Not a SummaryWriter, whose thread would compete with the loop and hang it on a full disk."""
    from tensorboardX.proto.event_pb2 import SessionLog
    from tensorboardX.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    seconds, fraction = divmod(time.time_ns(), 10**9)
    writer = RecordWriter(str(folder.absolute() / f"events.out.tfevents.{seconds}.{fraction:09}.gradkiln"))
    _write_event(writer, file_version="brain.Event:2")
    # Makes TensorBoard forget what earlier files hold from this step on.
    _write_event(writer, step=step + 1, session_log=SessionLog(status=SessionLog.START))
    return writer


def _write_event(writer: Any, **fields: Any) -> None:
    from tensorboardX.proto.event_pb2 import Event

    writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
