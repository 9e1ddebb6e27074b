"""Worker processes. One that crashes, or is killed for taking too long, starts again with its next job."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import IO, Any, NamedTuple

from ...ir.device import DeviceSpec

WORKER_MODULE = f"{__package__}.worker"

_START_SECONDS = 300
_KILLED = 9  # SIGKILL, which Windows has no name for
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Failure(Exception):
    """A job raised an error, crashed its worker, or hung."""


class OutOfTime(Exception):
    pass


class _Job(NamedTuple):
    future: Future[Any]
    request: list[Any]
    needs: Mapping[str, Any]
    patience: float


def send(pipe: IO[bytes], message: Any) -> None:
    """Pickles pass only between the tuner and the processes that it started."""
    pipe.write(pickle.dumps(message))
    pipe.flush()


def result(future: Future[Any], until: float) -> Any:
    """`until` is on the clock of `time.monotonic`."""
    if not wait([future], until):
        raise OutOfTime
    return future.result()


def wait(pending: Iterable[Future[Any]], until: float, when: str = futures.ALL_COMPLETED) -> bool:
    """Whether all are done."""
    return not futures.wait(pending, max(until - time.monotonic(), 0), when).not_done


class Pool:
    """`role` is "compiler" or "measurer", and `device` is the name that a measurer opens."""

    def __init__(self, role: str, count: int, spec: DeviceSpec, device: str | None = None) -> None:
        self.count = count
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._pending: list[Future[Any]] = []
        greeting = [role, spec, device]
        self._workers = [_Worker(greeting, self._jobs) for _ in range(count)]

    def submit(
        self, method: str, *args: Any, patience: float, needs: Mapping[str, Any] | None = None
    ) -> Future[Any]:
        """`needs` has values that a process is sent once, and keeps by name. `patience` is in seconds."""
        job = _Job(Future(), [method, *args], needs or {}, patience)
        self._pending = [future for future in (*self._pending, job.future) if not future.done()]
        self._jobs.put(job)
        return job.future

    def settle(self, until: float) -> None:
        """Waits for every job, and for processes that are still starting."""
        starting = [worker.started for worker in self._workers]
        if not wait([future for future in (*self._pending, *starting) if not future.done()], until):
            raise OutOfTime

    def withdraw(self, jobs: Iterable[Future[Any]] | None = None) -> None:
        """Cancels those of these jobs, or of all, that have not begun."""
        for future in self._pending if jobs is None else jobs:
            future.cancel()

    def close(self) -> None:
        self.withdraw()
        for worker in self._workers:
            worker.closed = True
            worker.kill()
            self._jobs.put(None)
        for worker in self._workers:
            worker.join(timeout=2)


class _Worker(threading.Thread):
    """The only thread that talks to its process, so that Ctrl-C never cuts a message in two."""

    def __init__(self, greeting: list[Any], jobs: "queue.SimpleQueue[_Job | None]") -> None:
        super().__init__(daemon=True)
        self.closed = False
        self.started: Future[None] = Future()
        self._greeting, self._jobs = greeting, jobs
        self._process: subprocess.Popen[bytes] | None = None
        self._known: set[str] = set()
        self.start()

    def run(self) -> None:
        with tempfile.TemporaryFile() as self._errors:
            # The first job meets the same failure again, and reports it.
            with contextlib.suppress(Failure):
                self._launch()
            self.started.set_result(None)
            while job := self._jobs.get():
                if job.future.set_running_or_notify_cancel():
                    try:
                        job.future.set_result(self._do(job))
                    except Exception as error:
                        job.future.set_exception(error)
            self._discard()

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def _do(self, job: _Job) -> Any:
        if self._process is None:
            self._launch()
        for name, value in job.needs.items():
            if name not in self._known:
                self._exchange(["keep", (name, value)], _START_SECONDS)
                self._known.add(name)
        return self._exchange(job.request, job.patience)

    def _launch(self) -> None:
        environment = os.environ | _ONE_THREAD
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment.pop("GRADKILN_TRACE", None)
        try:
            # In a session or group of its own, it is spared the Ctrl-C that is meant for the tuner.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", WORKER_MODULE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise Failure(f"a worker could not be started: {error}") from None
        if self.closed:
            self.kill()
        self._known.clear()
        self._exchange(self._greeting, _START_SECONDS, fatal=True)

    def _exchange(self, request: list[Any], patience: float, fatal: bool = False) -> Any:
        process, hung = self._process, threading.Event()
        assert process and process.stdin and process.stdout

        def give_up() -> None:
            hung.set()
            process.kill()

        timer = threading.Timer(min(patience, threading.TIMEOUT_MAX), give_up)
        timer.daemon = True
        timer.start()
        try:
            send(process.stdin, request)
            reply = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            cause = _cause(self._discard(), self._errors)
            raise Failure(f"hung for {patience:.3g} s" if hung.is_set() else f"crashed ({cause})") from None
        finally:
            timer.cancel()
        if hung.is_set() or ("failure" in reply and (fatal or reply["spoilt"])):
            self._discard()
        if "failure" in reply:
            raise Failure(reply["failure"])
        return reply["result"]

    def _discard(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        with contextlib.suppress(OSError), process:
            pass
        return process.wait()


def _cause(status: int, errors: Any) -> str:
    """A signal's name, or else the last line that the process wrote."""
    errors.seek(0)
    lines = errors.read().decode(errors="replace").strip().splitlines()
    errors.seek(0)
    errors.truncate()
    if status < 0 and (-status != _KILLED or not lines):
        return signal.strsignal(-status) or f"signal {-status}"
    return lines[-1][:200] if lines else f"exit status {status}"
