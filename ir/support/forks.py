"""What the child of a fork cannot do, because it has the parent's locks but none of its other threads."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from .errors import DeviceError

_loaders: list[int] = []
_half_loaded = _compiler_lost = False


def refusal(when: str) -> DeviceError:
    return DeviceError(f"this process was forked {when}: start workers with multiprocessing's spawn method")


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around the loading of a library or a driver, whose locks a child would wait for in vain."""
    if _half_loaded:
        raise refusal("while another thread was loading the compiler or a device, and cannot load either")
    _loaders.append(threading.get_ident())
    try:
        yield
    finally:
        _loaders.remove(threading.get_ident())


def check_compiler() -> None:
    """egglog starts its threads once for a process, and would wait for them for ever."""
    if _compiler_lost:
        raise refusal("after its parent had compiled, so it can run the plans that exist but compile none")


def _note_fork() -> None:
    global _half_loaded, _compiler_lost
    _half_loaded |= any(thread != threading.get_ident() for thread in _loaders)
    _compiler_lost = "egglog.bindings" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
