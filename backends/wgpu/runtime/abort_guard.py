"""Survives the calls in which wgpu aborts the process.

wgpu-native has no way to return a failure from submitting or polling, which is just where a driver reports a
lost device: it panics, and the panic ends in abort(). So those calls run on a thread of their own, and while
one does, SIGABRT on that thread parks it for good and tells the caller. Any other abort goes on as before.
"""

import ctypes
import functools
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

Job = Callable[[], None]

# Room for any system's struct sigaction, which is only saved and put back.
_previous_action = ctypes.create_string_buffer(512)
_calling: dict[int, "AbortGuard"] = {}
_lock = threading.Lock()


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Its calls keep the interpreter lock, which a thread can wait milliseconds to get back."""
    return ctypes.PyDLL(None)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(number: int) -> None:
    guard = _calling.get(threading.get_ident())
    if guard is None:
        _libc().sigaction(number, _previous_action, None)
        signal.raise_signal(number)
        return
    guard._give_up()


class AbortGuard:
    """Runs jobs in order. Once `aborted` is set, they end at once without having run."""

    def __init__(self) -> None:
        self.aborted = False
        self._jobs: queue.SimpleQueue[tuple[Job, Future[None]]] = queue.SimpleQueue()
        self._running: Future[None] = Future()
        threading.Thread(target=self._serve, name="gradkiln-submit", daemon=True).start()

    def start(self, job: Job) -> Future[None]:
        done: Future[None] = Future()
        if sys.platform == "win32":
            job()
            done.set_result(None)
        else:
            self._jobs.put((job, done))
        return done

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, job: Job, done: Future[None]) -> None:
        self._running = done
        with _lock:
            if not _calling:
                _libc().sigaction(signal.SIGABRT, None, _previous_action)
                _libc().signal(signal.SIGABRT, _on_abort)
            _calling[threading.get_ident()] = self
        try:
            job()
        except Exception as error:
            _leave()
            done.set_exception(error)
        else:
            _leave()
            done.set_result(None)

    def _give_up(self) -> None:
        """Never returns, since abort() would then end the process."""
        self.aborted = True
        _leave()
        self._running.set_result(None)
        while True:
            self._jobs.get()[1].set_result(None)


def _leave() -> None:
    with _lock:
        del _calling[threading.get_ident()]
        if not _calling:
            _libc().sigaction(signal.SIGABRT, _previous_action, None)
