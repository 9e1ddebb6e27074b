"""Threads that share a caller's work."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def core_count() -> int:
    """How many cores this process can keep busy: a container or a batch job may get few of a machine's."""
    cores = len(usable_cores())
    with contextlib.suppress(OSError):
        quota, _, period = _QUOTA.read_text().partition(" ")
        if quota.isdecimal():
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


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
