"""Handing a device many short steps at once."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ...backends.runtime import HOST_STEP, Call, Device, QueuedStep
from ...ir.support.forks import refusal
from . import trace

# A recording takes longer to make the more steps it holds, and gains little beyond this many.
_MOST_STEPS = 64


class Replay:
    """Repeats one step. Its recordings hold a power of two of steps, and are made when first needed.

    `several(n)` gives the calls of n steps, where that can be done with less than n times `calls`.
    """

    def __init__(
        self, device: Device, calls: Sequence[Call], several: Callable[[int], list[Call]] | None = None
    ) -> None:
        self._device, self.calls = device, list(calls)
        self._several = several or self.calls.__mul__
        self._recordings: dict[int, Callable[[], None]] = {}
        self.most = steps_per_submission(device, len(calls))

    def run(self, steps: int = 1, name: str = "step") -> None:
        size = self.most
        while steps:
            while size > steps:
                size //= 2
            if trace.current:
                self._run_traced(trace.current, size, name + f" x{size}" * (size > 1))
            else:
                (self._recordings.get(size) or self._record(size))()
            steps -= size

    def _run_traced(self, tracing: trace.Trace, steps: int, name: str) -> None:
        with tracing.span(name):
            if not tracing.submit_timed(self._device, name, self, steps, self._several):
                (self._recordings.get(steps) or self._record(steps))()

    def _record(self, steps: int) -> Callable[[], None]:
        self._recordings[steps] = self._device.record(self._several(steps))
        return self._recordings[steps]


class HostedReplay(Replay):
    """A step that has host steps. The calls between two of those are a recording of their own."""

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        super().__init__(device, calls)
        self.most = 1
        self._parts: list[Replay | Call] = []
        for on_host, group in itertools.groupby(calls, _is_host_step):
            run = list(group)
            self._parts += run if on_host else [Replay(device, run)]

    def run(self, steps: int = 1, name: str = "step") -> None:
        for part in self._parts * steps:
            if isinstance(part, Replay):
                part.run(1, name)
            else:
                with trace.span(part.dispatch.label if part.dispatch else name):
                    part.function()


class JointReplay(HostedReplay):
    """A step whose host steps can be recorded with the rest, but only by all the ranks together."""

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        super().__init__(device, calls)
        steps = list(filter(_is_host_step, calls))
        self._seat = steps[0].function.turns.seat(steps)

    def run(self, steps: int = 1, name: str = "step") -> None:
        in_parts = functools.partial(super().run, 1, name)
        for _ in range(steps):
            self._seat.run(in_parts, None if trace.current else lambda: self._device.record(self.calls))


def _is_host_step(call: Call) -> bool:
    return call.code is HOST_STEP


def replay_of(device: Device, calls: Sequence[Call]) -> Replay:
    if any(isinstance(call.function, QueuedStep) for call in calls):
        return JointReplay(device, calls)
    return (HostedReplay if any(map(_is_host_step, calls)) else Replay)(device, calls)


def steps_per_submission(device: Device, dispatches: int) -> int:
    fitting = min(max(device.burst // max(dispatches, 1), 1), _MOST_STEPS)
    return 1 << fitting.bit_length() - 1


class Backlog:
    """Steps that were asked for and not yet submitted. Sessions that share memory share one Backlog.

    While `owner` is set, its Session may repeat its last step by adding one to `steps`. Whoever does
    anything else with the memory holds `lock`, and calls `flush` first. Repeating needs no lock, because
    Python switches threads only at a call or a loop, and there is none between the test and the addition.
    """

    __slots__ = ("__weakref__", "_submit", "limit", "lock", "owner", "steps", "thread")

    def __init__(self) -> None:
        self.owner: object = None
        self.lock: Any = threading.RLock()
        self.steps = self.limit = self.thread = 0
        self._submit: Callable[[int], None] | None = None
        _backlogs.add(self)

    def open(self, owner: object, submit: Callable[[int], None], limit: int) -> None:
        self.owner, self._submit, self.limit = owner, submit, limit
        self.thread = threading.get_ident()

    def submit(self) -> None:
        with self.lock:
            steps, self.steps = self.steps, 0
            if steps and self._submit:
                self._submit(steps)

    def flush(self) -> None:
        if self.owner is not None:
            with self.lock:
                self.owner = None
                self.submit()
                self._submit = None


class _Abandoned(AbstractContextManager[None]):
    """Stands for a lock whose holder a fork left behind, half-way through its work."""

    def __enter__(self) -> None:
        raise refusal("while another thread was using the Session, and cannot use it")

    def __exit__(self, *_: object) -> None:
        pass


_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()


def _abandon_busy_backlogs() -> None:
    for backlog in list(_backlogs):
        if isinstance(backlog.lock, _Abandoned) or not backlog.lock.acquire(blocking=False):
            backlog.owner, backlog.lock = None, _Abandoned()
        else:
            backlog.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_busy_backlogs)


def flush_backlogs() -> None:
    """Those of the Sessions that this thread stepped last."""
    for backlog in list(_backlogs):
        if backlog.thread == threading.get_ident():
            backlog.flush()
