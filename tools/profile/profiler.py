"""Traces for Perfetto, with compile passes, host work and device kernels on one timeline."""

import atexit
import logging
import os
from pathlib import Path

from ...ir.support.errors import DeviceError, GradkilnError, InputError
from ...ir.support.files import PathLike, as_path, file_errors
from ...train.engine import trace
from ...train.engine.replay import flush_backlogs
from .trace_file import write_trace

__all__ = ["init", "save"]

_log = logging.getLogger("gradkiln")


def init() -> None:
    """Starts a new trace, of every Session in the process, in place of any that is being recorded."""
    flush_backlogs()
    trace.switch(trace.Trace())


def save(path: PathLike, *, stop: bool = False) -> None:
    """Waits for the queued steps and writes the trace so far. Recording goes on, unless `stop` is set."""
    target, recording = as_path(path), trace.current
    if recording is None:
        raise InputError("no trace is being recorded: call gk.profiler.init() first, or set GRADKILN_TRACE")
    try:
        flush_backlogs()
        recording.collect()
    except DeviceError as error:
        recording.note(f"the last kernels are left out: {error}")
    with file_errors(f"cannot write the trace {str(target)!r}", ValueError):
        write_trace(target, recording)
    if stop:
        trace.switch(None)


def _save_or_warn(path: Path, process: int) -> None:
    if trace.current and process == os.getpid():
        try:
            save(path)
        except GradkilnError as error:
            _log.warning("GRADKILN_TRACE: %s", error)


def _follow_environment() -> None:
    text = os.environ.get("GRADKILN_TRACE")
    if not text:
        return
    if "{pid}" not in text:
        # Child processes would write over this one's trace.
        del os.environ["GRADKILN_TRACE"]
    path = as_path(text.replace("{pid}", str(os.getpid()))).absolute()
    init()
    if not os.path.isfile(path):
        # A path that cannot be written is better known now than after the run.
        _save_or_warn(path, os.getpid())
    atexit.register(_save_or_warn, path, os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: trace.switch(None))
_follow_environment()
