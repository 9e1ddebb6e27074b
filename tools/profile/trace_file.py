"""A trace in the Trace Event Format, the JSON that Perfetto and Chrome open."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...backends.runtime import Device
from ...ir.plan import Dispatch, counted
from ...ir.support.files import replacing
from ...ir.support.origins import place
from ...ir.support.version import __version__
from ...train.engine.trace import KERNEL, Submission, Trace
from .timeline import lanes

VERSION = 1

Event = dict[str, Any]

_HOST = 1

# Readers take a thread's number to be unique across processes.
_TRACKS_PER_PROCESS = 10_000


def write_trace(path: Path, trace: Trace) -> None:
    """There is no `displayTimeUnit`: some versions of Perfetto take it for the unit of the times."""
    about = {
        "format": "gradkiln-trace",
        "version": VERSION,
        "gradkiln": __version__,
        "notes": list(trace.notes),
    }
    encode = json.JSONEncoder(separators=(",", ":")).encode
    with replacing(path) as file:
        file.write(b'{"traceEvents":[\n')
        file.write(",\n".join(map(encode, _events(trace))).encode())
        file.write(f'\n],"otherData":{encode(about)}}}\n'.encode())


def _events(trace: Trace) -> Iterator[Event]:
    # A span's thread is known before the span is added, so this order is safe while others add more.
    spans, threads = list(trace.spans), dict(trace.threads)
    tracks = {thread: _HOST * _TRACKS_PER_PROCESS + n for n, thread in enumerate(threads)}
    yield _name("process_name", _HOST * _TRACKS_PER_PROCESS, "host")
    for thread, name in threads.items():
        yield _name("thread_name", tracks[thread], name)
    for category, name, thread, start, end in sorted(spans, key=lambda span: (span.start, -span.end)):
        yield _slice(category, name, tracks[thread], start - trace.started, end - trace.started)
    for text, when in list(trace.notes.items()):
        where = _where(_HOST * _TRACKS_PER_PROCESS)
        yield {"ph": "i", "s": "g", "cat": "note", "name": text, "ts": (when - trace.started) / 1e3, **where}
    for process, (device, submissions) in enumerate(list(trace.submissions.items()), _HOST + 1):
        if submissions:
            yield from _device_events(device, list(submissions), process * _TRACKS_PER_PROCESS, trace.started)


def _device_events(
    device: Device, submissions: Sequence[Submission], first: int, zero: int
) -> Iterator[Event]:
    """Track `first` has the submissions, and those after it have the kernels."""
    # The earliest that the device's clock can be placed with no kernel starting before it was asked for.
    shift = 0 if device.host_clock else max(each.asked - int(each.stamps.min()) for each in submissions)
    stamps = np.concatenate([each.stamps for each in submissions]) + (shift - zero)
    kernel_lanes = lanes(stamps)
    yield _name("process_name", first, f"{device.spec.backend}: {device.spec.name}")
    yield _name("thread_name", first, "submissions")
    for lane in range(max(kernel_lanes) + 1):
        yield _name("thread_name", first + 1 + lane, f"kernels {lane}")
    for each in submissions:
        start, end = (int(time) + shift - zero for time in (each.stamps.min(), each.stamps.max()))
        yield _slice("submission", each.name, first, start, end)
    describe = functools.cache(_describe)
    dispatches = (dispatch for each in submissions for dispatch in each.dispatches)
    for dispatch, lane, (start, end) in zip(dispatches, kernel_lanes, stamps.tolist(), strict=True):
        event = _slice(KERNEL, dispatch.label if dispatch else KERNEL, first + 1 + lane, start, end)
        yield event | {"args": describe(dispatch)} if dispatch else event


def _describe(dispatch: Dispatch) -> dict[str, Any]:
    return {
        "operators": " | ".join(map(counted, dispatch.operators)),
        "lines": ", ".join(map(place, dispatch.origins)),
        "bytes": dispatch.nbytes,
        "flops": dispatch.flops,
    }


def _slice(category: str, name: str, track: int, start: int, end: int) -> Event:
    # A nanosecond short, or a reader's rounding could make it overlap the one that starts at its end.
    duration = max(end - start - 1, 0)
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start / 1e3,
        "dur": duration / 1e3,
        **_where(track),
    }


def _name(what: str, track: int, name: str) -> Event:
    return {"ph": "M", "name": what, "args": {"name": name}, **_where(track)}


def _where(track: int) -> Event:
    return {"pid": track // _TRACKS_PER_PROCESS, "tid": track}
