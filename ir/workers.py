"""Threads that share a caller's work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Workers(ThreadPoolExecutor):
    """Python's pools refuse work once the main thread has ended, though other threads may go on for long.

    The caller then does each job itself.
    """

    def submit(self, job: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        try:
            return super().submit(job, *args, **keywords)
        except RuntimeError as error:
            if "futures after interpreter shutdown" not in str(error):
                raise
        done: Future[T] = Future()
        done.set_result(job(*args, **keywords))
        return done
