"""Knows a process that was forked after this file was imported, as a driver was loaded."""

import os

from ...ir.support.errors import DeviceError

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    return _forked


def require_owner() -> None:
    """A driver's threads do not survive a fork, so a call from the child would hang or crash."""
    if _forked:
        raise DeviceError(
            "this process was forked after the GPU driver was loaded and cannot use it: "
            "start workers with multiprocessing's spawn method"
        )
