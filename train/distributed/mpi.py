"""Ranks that mpiexec or srun started."""

import fcntl
import functools
import itertools
import os
import stat
import sys
import termios
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from ...ir.support.errors import GradkilnError
from . import terminal
from .exchange import Wire
from .meetings import MeetingRanks

_ENDING = "at the end of its program"

# A waiting rank offers its core to others at first, and later sleeps for a share of the time it has waited.
_BUSY_SECONDS = 0.02
_SLEEP_SHARE = 0.02
_LONGEST_SLEEP = 0.02
# How long a rank that has failed gives the others to fail too, and to say why.
_GRACE_SECONDS = 2.0
# How long a rank waits for the leader to do something that the leader may never have been asked to do.
_BEHIND_SECONDS = 600.0


class MpiRanks(MeetingRanks):
    def __init__(self) -> None:
        self._world = world = MPI.COMM_WORLD.Dup()
        self._notes: list[Any] = []
        self._may_call_from_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        machine, first = world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank), np.array([world.rank])
        machine.Bcast(first)
        machine.Free()
        total = functools.partial(world.Allreduce, MPI.IN_PLACE)
        wire = Wire(
            "MPI", world.rank, world.size, total, world.Reduce_scatter_block, world.Allgather, world.Bcast
        )
        super().__init__(wire, int(first[0]))
        if self.leads:
            terminal.take_terminal()

    def _swap_purposes(self, sent: np.ndarray, received: np.ndarray, patience: float) -> bool:
        return _wait(self._world.Iallgather(sent, received).Test, patience)

    def _keep_moving(self) -> None:
        """An MPI library may hold back this rank's part of a meeting until it is called again."""
        if self._may_call_from_threads and not MPI.Is_finalized():
            self._world.Iprobe()

    def _send_note(self, note: np.ndarray) -> None:
        self._notes += [self._world.Isend(note, rank) for rank in range(1, self.size)]
        self._notes = [request for request in self._notes if not request.Test()]

    def _await_note(self, meetings: int) -> bool | None:
        outcomes: list[bool] = []

        def has_come() -> bool:
            own = (done for count, done in self._read_notes() if count == meetings)
            outcomes.extend(itertools.islice(own, 1))
            return bool(outcomes)

        return outcomes[0] if _wait(has_come, _BEHIND_SECONDS) else None

    def _read_notes(self) -> Iterator[tuple[int, bool]]:
        note = np.empty(2, "<i8")
        while self._world.Iprobe(0):
            self._world.Recv(note, 0)
            yield int(note[0]), bool(note[1])

    def _leave(self) -> None:
        """MPI's own ending would wait for ranks that are waiting for this one."""
        if os.getpid() != self._process or MPI.Is_finalized():
            return
        failed = getattr(sys, "last_value", None) is not None
        if self._apart:
            self._abort(self._unfinished and f"rank {self.rank} has failed {self._unfinished}")
        try:
            self._finish_devices()
            self._attend(_ENDING, patience=_GRACE_SECONDS if failed else float("inf"))
        except (GradkilnError, KeyboardInterrupt) as error:
            self._abort(str(error) or "interrupted")
        self._tidy()
        # MPI complains of messages that are left over.
        list(self._read_notes())

    def _end_job(self) -> NoReturn:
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
