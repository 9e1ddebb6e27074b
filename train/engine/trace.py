"""Collects what a trace shows: spans of the host's work, and the device's stamps of each kernel.

While `current` is None, all that is left of it is one test of that name for each submission.
"""

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...backends.runtime import Call, Device, Stamps
from ...ir.plan import Dispatch
from ...ir.support.errors import DeviceError

log = logging.getLogger("gradkiln")

T = TypeVar("T")

COMPILE, HOST, KERNEL = "compile", "host", "kernel"

# Events of each category. A trace keeps the first ones, and the device then runs untimed again.
LIMITS = {COMPILE: 10_000, HOST: 50_000, KERNEL: 100_000}

# Submissions whose stamps may be unread. Reading the oldest leaves the device the others to work on.
_UNREAD = 16

_DEVICE_SPANS = {
    "allocate": "allocate",
    "write": "upload",
    "copy": "copy",
    "load": "load code",
    "record": "record",
    "record_timed": "record",
    "read": "read",
    "read_later": "queue a read",
    "wait": "wait",
}


class Span(NamedTuple):
    """Times are those of `time.perf_counter_ns`."""

    category: str
    name: str
    thread: int
    start: int
    end: int


class Submission(NamedTuple):
    """`asked` is on the host's clock, and `stamps` on the device's."""

    name: str
    asked: int
    dispatches: Sequence[Dispatch | None]
    stamps: np.ndarray


class _Timed(NamedTuple):
    run: Callable[[], Stamps]
    dispatches: list[Dispatch | None]


class Trace:
    """`notes` says what is missing from the trace, and since when."""

    def __init__(self) -> None:
        self.started = time.perf_counter_ns()
        self.spans: list[Span] = []
        self.threads: dict[int, str] = {}
        self.submissions: defaultdict[Device, list[Submission]] = defaultdict(list)
        self.notes: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._untimed: set[Device] = set()
        self._recordings: weakref.WeakKeyDictionary[Any, dict[int, _Timed]] = weakref.WeakKeyDictionary()
        self._unread: deque[tuple[Device, str, int, list[Dispatch | None], Stamps]] = deque()
        self._lock = threading.RLock()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes[text] = time.perf_counter_ns()
            log.warning("the trace: %s", text)

    def _has_room(self, category: str, count: int = 1) -> bool:
        if self._counts[category] >= LIMITS[category]:
            self.note(
                f"the limit of {LIMITS[category]:,} {category} events is reached; later ones are left out"
            )
            return False
        self._counts[category] += count
        return True

    def add(self, category: str, name: str, start: int, end: int) -> None:
        if self._has_room(category):
            thread = threading.get_ident()
            if thread not in self.threads:
                self.threads[thread] = threading.current_thread().name
            self.spans.append(Span(category, name, thread, max(start, self.started), end))

    @contextlib.contextmanager
    def span(self, name: str, category: str = HOST) -> Iterator[None]:
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.add(category, name, start, time.perf_counter_ns())

    def submit_timed(
        self, device: Device, name: str, owner: object, steps: int, calls: Callable[[int], Sequence[Call]]
    ) -> bool:
        """Queues `calls(steps)` with stamps, by a recording that is kept for `owner`; or returns False."""
        with self._lock:
            if device in self._untimed or not self._has_room(KERNEL, 0):
                return False
            recordings = self._recordings.setdefault(owner, {})
            if steps not in recordings:
                made = calls(steps)
                if not made:
                    return False
                try:
                    recordings[steps] = _Timed(device.record_timed(made), [call.dispatch for call in made])
                except DeviceError as error:
                    self._untimed.add(device)
                    self.note(f"kernels are left out: {error}")
                    return False
            run, dispatches = recordings[steps]
            self.collect(_UNREAD - 1)
            self._counts[KERNEL] += len(dispatches)
            asked = time.perf_counter_ns()
            self._unread.append((device, name, asked, dispatches, run()))
            return True

    def collect(self, leaving: int = 0) -> None:
        with self._lock:
            while len(self._unread) > leaving:
                device, name, asked, dispatches, read = self._unread.popleft()
                self.submissions[device].append(Submission(name, asked, dispatches, read()))


current: Trace | None = None

_devices: set[Device] = set()
_NOTHING = contextlib.nullcontext()


def switch(trace: Trace | None) -> None:
    global current
    current = trace
    for device in list(_devices):
        watch(device)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For measurements that a trace's own stamps would disturb."""
    recording = current
    switch(None)
    try:
        yield
    finally:
        switch(recording)


def watch(device: Device) -> None:
    """While there is a trace, the device's methods are shadowed by ones that add spans to it."""
    _devices.add(device)
    for method, name in _DEVICE_SPANS.items():
        if getattr(vars(device).get(method), "func", None) is _spanned:
            delattr(device, method)
        if current:
            setattr(device, method, functools.partial(_spanned, name, getattr(device, method)))


def _spanned(name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with span(name):
        result = function(*arguments, **keywords)
    return functools.partial(_spanned, "read", result) if name == _DEVICE_SPANS["read_later"] else result


def span(name: str, category: str = HOST) -> contextlib.AbstractContextManager[None]:
    return current.span(name, category) if current else _NOTHING


def each(name: str, items: Iterable[T]) -> Iterable[T]:
    """`items`, with a span for the making of each."""
    return _each(name, iter(items)) if current else items


def _each(name: str, items: Iterator[T]) -> Iterator[T]:
    while True:
        with span(name):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


class Laps:
    """Spans that follow one another, each named as it ends."""

    def __init__(self, category: str) -> None:
        self._category, self._last = category, time.perf_counter_ns()

    def end(self, name: str, ago: float = 0.0) -> None:
        """`ago` is in seconds."""
        start, self._last = self._last, max(self._last, time.perf_counter_ns() - round(ago * 1e9))
        if current:
            current.add(self._category, name, start, self._last)
