"""Importing TVM without the seconds that its optional extras take.

It imports them wherever they are installed, only to convert their objects, which never pass through it here.
"""

import contextlib
import importlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator

from .workers import Workers

_hiding = threading.RLock()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect on the way out. A package whose import is cut short stays broken until exit."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    caught = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


def _import_without(module: str, *extras: str) -> None:
    with _hiding, uninterrupted():
        hidden = [name for name in extras if name not in sys.modules and module not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            importlib.import_module(module)
        finally:
            for name in hidden:
                del sys.modules[name]


def import_ffi() -> None:
    _import_without("tvm_ffi", "torch", "ml_dtypes", "cuda")


def import_compiler() -> None:
    import_ffi()
    _import_without("tvm.relax", "torch")


def import_egglog() -> None:
    """On a thread, because it keeps the frames that import it, and so every local of their callers."""
    # It logs thousands of lines for a build at INFO, the level that shows gradkiln's own progress.
    if (logger := logging.getLogger("egglog")).level == logging.NOTSET:
        logger.setLevel(logging.WARNING)
    with uninterrupted(), Workers(1) as pool:
        pool.submit(importlib.import_module, "egglog").result()
