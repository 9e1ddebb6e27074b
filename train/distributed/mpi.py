"""One of several ranks. Each exchange starts with a meeting, at which the ranks say what they came for.

So ranks that have come apart, or one that has ended, cause an error and never a wait without end.
"""

import atexit
import contextlib
import fcntl
import itertools
import json
import logging
import os
import shutil
import stat
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from mpi4py import MPI

from ...ir.support import errors
from ...ir.support.errors import GradkilnError, TrainingError
from ...ir.support.threads import usable_cores
from . import placement, terminal
from .exchange import Exchanges
from .ranks import Ranks

T = TypeVar("T")

_ENDING = "at the end of its program"
_PURPOSE = np.dtype([("what", "S56"), ("number", "<i8")])

# A waiting rank offers its core to others at first, and later sleeps for a share of the time it has waited.
_BUSY_SECONDS = 0.02
_SLEEP_SHARE = 0.02
_LONGEST_SLEEP = 0.02
# How long a rank that has failed gives the others to fail too, and to say why.
_GRACE_SECONDS = 2.0
# How long a rank waits for the leader to do something that the leader may never have been asked to do.
_BEHIND_SECONDS = 600.0
_WATCH_SECONDS = 0.1


class MpiRanks(Ranks):
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()
        self.rank, self.size, self._process = self._world.rank, self._world.size, os.getpid()
        self._sent, self._received = np.zeros(1, _PURPOSE), np.zeros(self.size, _PURPOSE)
        self._apart, self._unfinished, self._meetings = False, "", 0
        self._notes: list[Any] = []
        self._finishers: list[Callable[[], None]] = []
        self._watchers: list[threading.Thread] = []
        self._leaving = threading.Event()
        self.exchanger = Exchanges(self._world, self.meet)
        atexit.register(self._leave)

        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, self.local_size = machine.rank, machine.size
        made = tempfile.mkdtemp(prefix="gradkiln-ranks-") if machine.rank == 0 and machine.size > 1 else None
        neighbours = _gather_json(machine, {"folder": made, "cores": usable_cores()})
        machine.Free()
        self.folder = neighbours[0]["folder"] and Path(neighbours[0]["folder"])
        placement.share_cores([each["cores"] for each in neighbours])
        if self.leads:
            terminal.take_terminal()
        else:
            for name in ("gradkiln", "gradkiln.fit"):
                logging.getLogger(name).addFilter(lambda _: False)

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
        request = self._world.Iallgather(self._sent.view("u1"), self._received.view("u1"))
        if not _wait(request.Test, patience):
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
        may_call_mpi = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        while not self._leaving.wait(_WATCH_SECONDS):
            try:
                check()
            except GradkilnError as error:
                self._abort(f"rank {self.rank}: {error}")
            if may_call_mpi and not MPI.Is_finalized():
                # An MPI library may hold back this rank's part of a meeting until it is called again.
                self._world.Iprobe()

    def collect(self, what: str, value: Any) -> list[Any]:
        self.meet(what)
        return _gather_json(self._world, value)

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
                self._notes += [self._world.Isend(note, rank) for rank in range(1, self.size)]
                self._notes = [request for request in self._notes if not request.Test()]
            return
        outcomes: list[bool] = []

        def has_come() -> bool:
            own = (done for meetings, done in self._read_notes() if meetings == self._meetings)
            outcomes.extend(itertools.islice(own, 1))
            return bool(outcomes)

        if not _wait(has_come, _BEHIND_SECONDS):
            raise TrainingError(f"rank {self.rank} has waited in vain for rank 0 to finish {what}")
        if not outcomes[0]:
            raise errors.DataError(f"rank 0 has failed in {what}")

    def _read_notes(self) -> Iterator[tuple[int, bool]]:
        note = np.empty(2, "<i8")
        while self._world.Iprobe(0):
            self._world.Recv(note, 0)
            yield int(note[0]), bool(note[1])

    def broadcast(self, what: str, array: np.ndarray) -> None:
        self.meet(what)
        self._world.Bcast(array.reshape(-1).view("u1"))

    def joined(self, what: str, shard: np.ndarray) -> np.ndarray:
        self.meet(what)
        whole = np.empty(self.size * shard.size, shard.dtype)
        self._world.Allgather(shard, whole)
        return whole

    def _leave(self) -> None:
        """MPI's own ending would wait for ranks that are waiting for this one."""
        if os.getpid() != self._process or MPI.Is_finalized():
            return
        failed = getattr(sys, "last_value", None) is not None
        if self._apart:
            self._abort(self._unfinished and f"rank {self.rank} has failed {self._unfinished}")
        try:
            for finish in self._finishers:
                finish()
            self._attend(_ENDING, patience=_GRACE_SECONDS if failed else float("inf"))
        except (GradkilnError, KeyboardInterrupt) as error:
            self._abort(str(error) or "interrupted")
        self._leaving.set()
        for watcher in self._watchers:
            watcher.join()
        # MPI complains of messages that are left over.
        list(self._read_notes())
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
        # The launcher drops the output that it has not passed on yet, and on a busy machine it reads late.
        _wait(lambda: not (_is_unread(1) or _is_unread(2)), _GRACE_SECONDS)
        time.sleep(0.2)
        MPI.COMM_WORLD.Abort(1)
        os._exit(1)


def _wait(is_done: Callable[[], bool], patience: float) -> bool:
    """Whether it was done within so many seconds."""
    started = time.perf_counter()
    while not is_done():
        waited = time.perf_counter() - started
        if waited > patience:
            return False
        if waited < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP))
    return True


def _is_unread(descriptor: int) -> bool:
    """Whether it is a pipe that still holds some of what was written to it."""
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        return is_pipe and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _gather_json(group: Any, value: Any) -> list[Any]:
    """mpi4py's own `allgather` would unpickle what it receives."""
    text = np.frombuffer(json.dumps(value).encode(), "u1")
    lengths = np.empty(group.size, "<i8")
    group.Allgather(np.array([text.size], "<i8"), lengths)
    texts = np.empty(lengths.sum(), "u1")
    group.Allgatherv(text, [texts, lengths.tolist()])
    return [json.loads(each.tobytes()) for each in np.split(texts, lengths.cumsum()[:-1])]
