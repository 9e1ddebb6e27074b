"""Jobs that build at the same time, each in a process of its own, and then have the device one by one."""

import contextlib
import fcntl
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)
Fields = dict[str, Any]
# Its first yield ends its build. What follows runs in its turn.
Job = Callable[[], Iterator[Fields]]

_TURN_SECONDS = 300


def _serve(job: Job, parent: Connection) -> None:
    try:
        results = job()
        parent.send(next(results))
        parent.recv()
        for fields in results:
            parent.send(fields)
        parent.send({})
    except Exception as error:
        traceback.print_exc()
        parent.send({"error": f"{type(error).__name__}: {error}"})


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, other_end))
        self.process.start()
        other_end.close()
        self.fields: Fields = {}

    def listen(self, seconds: float) -> bool:
        """Takes its next message, and says whether more may follow."""
        try:
            fields = self.pipe.recv() if self.pipe.poll(seconds) else {"error": "it ran out of time"}
        except (EOFError, ConnectionError):
            self.process.join()
            fields = {"error": f"its process ended with status {self.process.exitcode}"}
        self.fields |= fields
        if fields and "error" not in fields:
            return True
        self.stop()
        return False

    def take_turn(self) -> Fields:
        if self.process.is_alive():
            self.pipe.send(None)
        while "error" not in self.fields and self.listen(_TURN_SECONDS):
            pass
        return self.fields

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def share_the_cores(device: str) -> None:
    """Each process would start a thread, and a compiler, for every core. A step on the CPU needs them."""
    if device != "cpu":
        os.environ.update(OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="3")


@contextlib.contextmanager
def _machine(lock: int) -> Iterator[None]:
    """Benchmarks that are started together share it while they build, and have it alone while they time."""
    with open(os.path.join(tempfile.gettempdir(), f"gradkiln-benchmarks-{os.getuid()}.lock"), "w") as file:
        fcntl.flock(file, lock)
        yield


def side_by_side(jobs: Mapping[K, Job], seconds: float) -> Iterator[tuple[K, Fields]]:
    """All that each job yielded, in order, with an "error" if it failed or was not built within `seconds`."""
    workers = dict[K, _Worker]()
    try:
        with _machine(fcntl.LOCK_SH):
            deadline = time.monotonic() + seconds
            for key, job in jobs.items():
                workers[key] = _Worker(job)
            building: dict[Any, _Worker] = {worker.pipe: worker for worker in workers.values()}
            while building:
                for pipe in wait(list(building), max(deadline - time.monotonic(), 0)) or list(building):
                    building.pop(pipe).listen(0)
        with _machine(fcntl.LOCK_EX):
            for key, worker in workers.items():
                yield key, worker.take_turn()
    finally:
        for worker in workers.values():
            worker.stop()
