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
from types import ModuleType
from typing import Any

from .forks import loading
from .threads import Workers

_hiding = threading.RLock()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect on the way out. A package whose import is cut short stays broken until exit."""
    with loading(), interrupt_put_off():
        yield


@contextlib.contextmanager
def interrupt_put_off() -> Iterator[None]:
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


class _Deferred(ModuleType):
    """Stands for a module that is imported at once and seldom used, and imports it when it is."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        with _hiding:
            if sys.modules.get(self.__name__) is self:
                del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def _import_without(module: str, *extras: str, deferred: str | None = None) -> None:
    with uninterrupted(), _hiding:
        stand_ins = dict.fromkeys(extras) | ({deferred: _Deferred(deferred)} if deferred else {})
        hidden = [name for name in stand_ins if name not in sys.modules and module not in sys.modules]
        sys.modules.update({name: stand_ins[name] for name in hidden})  # type: ignore[misc]
        try:
            importlib.import_module(module)
        finally:
            for name in hidden:
                if sys.modules.get(name, sys) is stand_ins[name]:
                    del sys.modules[name]


def import_ffi() -> None:
    _import_without("tvm_ffi", "torch", "ml_dtypes", "cuda")


def import_compiler() -> None:
    import_ffi()
    _import_without("tvm.relax", "torch", deferred="ml_dtypes")


def import_egglog() -> None:
    """On a thread, because it keeps the frames that import it, and so every local of their callers."""
    # It logs thousands of lines for a build at INFO, the level that shows gradkiln's own progress.
    if (logger := logging.getLogger("egglog")).level == logging.NOTSET:
        logger.setLevel(logging.WARNING)
    with uninterrupted(), Workers(1) as pool:
        pool.submit(importlib.import_module, "egglog").result()
