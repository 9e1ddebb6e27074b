"""The ranks on a machine compile each plan once, and pass it on through a folder."""

import contextlib
import fcntl
import hashlib
import logging
import time
from collections.abc import Callable

from ...ir.plan import ExecutionPlan
from ...ir.support.errors import DataError
from ..build.plan_file import read_plans, write_plans
from .ranks import Ranks

log = logging.getLogger("gradkiln")

# How long a rank waits for the machine's first to want a plan. One for a short batch may be its alone.
_PATIENCE_SECONDS = 1.0


def compiled_once(ranks: Ranks, identity: object, compile: Callable[[], ExecutionPlan]) -> ExecutionPlan:
    """`identity` has all that shapes the plan. The ranks do not meet, so any one of them may call this."""
    assert ranks.folder
    path = ranks.folder / hashlib.sha256(repr(identity).encode()).hexdigest()
    lock = path.with_suffix(".lock")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while ranks.local_rank and not lock.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, DataError):
            fcntl.flock(stack.enter_context(open(lock, "a")), fcntl.LOCK_EX)
            return read_plans(path)[1][()]
        plan = compile()
        try:
            write_plans(path, (), {(): plan})
        except OSError as error:
            log.warning("cannot pass a plan to the other ranks, so each compiles it: %s", error)
        return plan
