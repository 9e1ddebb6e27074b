"""Threads that share a caller's work."""

import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from .cgroups import core_limit

T = TypeVar("T")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def core_count() -> int:
    """How many cores this process can keep busy: a container or a batch job may get few of a machine's."""
    cores = len(usable_cores())
    return min(cores, math.ceil(core_limit() or cores))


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
