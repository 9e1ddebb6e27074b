"""One of several ranks. Each exchange starts with a meeting, at which the ranks say what they came for.

So ranks that have come apart, or one that has ended, cause an error and never a wait without end.
"""

import atexit
import contextlib
import json
import logging
import os
import shutil
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from ...ir.support import errors
from ...ir.support.errors import GradkilnError, TrainingError
from ...ir.support.threads import usable_cores
from . import placement
from .exchange import Exchanges, Wire
from .ranks import Ranks

T = TypeVar("T")

_PURPOSE = np.dtype([("what", "S56"), ("number", "<i8")])
_WATCH_SECONDS = 0.1


class MeetingRanks(Ranks, ABC):
    """What does not depend on the library that carries the bytes. `machine` is equal on one machine."""

    def __init__(self, wire: Wire, machine: object) -> None:
        self._wire, self._process = wire, os.getpid()
        self.rank, self.size, self.carrier = wire.rank, wire.size, wire.name
        self._sent, self._received = np.zeros(1, _PURPOSE), np.zeros(self.size, _PURPOSE)
        self._apart, self._unfinished, self._meetings = False, "", 0
        self._finishers: list[Callable[[], None]] = []
        self._watchers: list[threading.Thread] = []
        self._leaving = threading.Event()
        self.exchanger = Exchanges(wire, self.meet)
        atexit.register(self._leave)

        everyone = self._gather_json({"machine": machine, "cores": usable_cores()})
        neighbours = [rank for rank, each in enumerate(everyone) if each["machine"] == machine]
        self.local_rank, self.local_size = neighbours.index(self.rank), len(neighbours)
        hosts = self.local_rank == 0 and self.local_size > 1
        folder = self._gather_json(tempfile.mkdtemp(prefix="gradkiln-ranks-") if hosts else None)[
            neighbours[0]
        ]
        self.folder = folder and Path(folder)
        placement.share_cores([everyone[rank]["cores"] for rank in neighbours])
        if not self.leads:
            for name in ("gradkiln", "gradkiln.fit"):
                logging.getLogger(name).addFilter(lambda _: False)

    @abstractmethod
    def _swap_purposes(self, sent: np.ndarray, received: np.ndarray, patience: float) -> bool:
        """Gathers bytes. False if the others have not come within so many seconds."""

    @abstractmethod
    def _send_note(self, note: np.ndarray) -> None:
        """To every other rank, without waiting."""

    @abstractmethod
    def _await_note(self, meetings: int) -> bool | None:
        """The outcome in the leader's note with this count, or None if none comes."""

    @abstractmethod
    def _leave(self) -> None:
        """At the end of the program."""

    @abstractmethod
    def _end_job(self) -> NoReturn: ...

    def _keep_moving(self) -> None:
        """Called now and then from another thread, while a device is watched."""

    def meet(self, what: str, number: int = 0) -> list[int]:
        self._attend(what, number)
        return self._received["number"].tolist()

    def _attend(self, what: str, number: int = 0, patience: float = float("inf")) -> None:
        if self._apart or os.getpid() != self._process:
            why = "the ranks have come apart" if self._apart else "a forked process is no rank"
            raise TrainingError(f"this process cannot join the others {what}: {why}")
        # It stays set if the wait is interrupted, since the meeting is then half over.
        self._apart = True
        self._sent[0] = what, number
        if not self._swap_purposes(self._sent.view("u1"), self._received.view("u1"), patience):
            raise TrainingError(f"rank {self.rank} has failed")
        purposes = self._received["what"].tolist()
        if len(set(purposes)) > 1:
            other = next(rank for rank, each in enumerate(purposes) if each != purposes[0])
            raise TrainingError(
                f"rank 0 is {purposes[0].decode()}, but rank {other} is {purposes[other].decode()}: "
                "every rank must make the same calls"
            )
        self._apart, self._meetings = False, self._meetings + 1

    @contextlib.contextmanager
    def committed(self, what: str) -> Iterator[None]:
        self._apart, self._unfinished = True, what
        yield
        self._apart, self._unfinished = False, ""

    def watch(self, check: Callable[[], None], finish: Callable[[], None]) -> None:
        self._finishers.append(finish)
        self._watchers.append(threading.Thread(target=self._watch, args=[check], daemon=True))
        self._watchers[-1].start()

    def _watch(self, check: Callable[[], None]) -> None:
        """The main thread may be waiting for a device that will never finish."""
        while not self._leaving.wait(_WATCH_SECONDS):
            try:
                check()
            except GradkilnError as error:
                self._abort(f"rank {self.rank}: {error}")
            self._keep_moving()

    def collect(self, what: str, value: Any) -> list[Any]:
        self.meet(what)
        return self._gather_json(value)

    def _gather_json(self, value: Any) -> list[Any]:
        """The libraries' own ways to gather objects would unpickle what they receive."""
        text, lengths = json.dumps(value).encode(), np.empty(self.size, "<i8")
        self._wire.gather(np.array([len(text)], "<i8"), lengths)
        texts = np.empty((self.size, lengths.max()), "u1")
        self._wire.gather(np.frombuffer(bytearray(text.ljust(texts.shape[1])), "u1"), texts)
        return [json.loads(each.tobytes()) for each in texts]

    def led(self, what: str, action: Callable[[], T]) -> T | None:
        try:
            result = action() if self.leads else None
        except GradkilnError as error:
            self.collect(what, [type(error).__name__, str(error)])
            raise
        if failure := self.collect(what, None)[0]:
            raise getattr(errors, failure[0], GradkilnError)(failure[1])
        return result

    def behind(self, what: str, action: Callable[[], object]) -> None:
        """The leader's note holds its count of meetings, which tells it from those of calls made alone."""
        if self.leads:
            note = np.array([self._meetings, False], "<i8")
            try:
                action()
                note[1] = True
            finally:
                self._send_note(note)
            return
        done = self._await_note(self._meetings)
        if done is None:
            raise TrainingError(f"rank {self.rank} has waited in vain for rank 0 to finish {what}")
        if not done:
            raise errors.DataError(f"rank 0 has failed in {what}")

    def broadcast(self, what: str, array: np.ndarray) -> None:
        self.meet(what)
        self._wire.broadcast(array.reshape(-1).view("u1"))

    def joined(self, what: str, shard: np.ndarray) -> np.ndarray:
        self.meet(what)
        whole = np.empty(self.size * shard.size, shard.dtype)
        self._wire.gather(shard, whole)
        return whole

    def _finish_devices(self) -> None:
        for finish in self._finishers:
            finish()

    def _tidy(self) -> None:
        self._leaving.set()
        for watcher in self._watchers:
            watcher.join()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _abort(self, reason: str = "") -> NoReturn:
        if reason:
            print(f"gradkiln: ending the job: {reason}", file=sys.stderr)
        self._remove_folder()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self._end_job()
