"""Importing the compilers without the seconds that their unused parts take.

TVM imports its extras wherever they are installed, only to convert objects that never pass through it here.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .forks import loading

_hiding = threading.RLock()
# Private names of the release of TVM that is pinned. test_quick_imports.py holds what is assumed of them.
_AUTOLOAD, _PRINTER_NAMES = "tvm.backend._autoload_backends", "_register_script_namespace_printer_names"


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


@contextlib.contextmanager
def _hidden(*extras: str, deferred: str | None = None) -> Iterator[None]:
    stand_ins = dict.fromkeys(extras) | ({deferred: _Deferred(deferred)} if deferred else {})
    hidden = [name for name in stand_ins if name not in sys.modules]
    sys.modules.update({name: stand_ins[name] for name in hidden})  # type: ignore[misc]
    try:
        yield
    finally:
        for name in hidden:
            if sys.modules.get(name, sys) is stand_ins[name]:
                del sys.modules[name]


def import_ffi() -> None:
    with uninterrupted(), _hiding:
        if "tvm_ffi" not in sys.modules:
            with _hidden("torch", "ml_dtypes", "cuda"):
                importlib.import_module("tvm_ffi")


def import_compiler() -> None:
    """The first error in TVM's C++ reads the symbols of every loaded library, which takes as long as all
    the rest. Its import raises two kinds only to catch them, and both are avoided.
    """
    import_ffi()
    with uninterrupted(), _hiding:
        if "tvm" in sys.modules:
            importlib.import_module("tvm.relax")
            return
        sys.modules[_AUTOLOAD] = stand_in = ModuleType(_AUTOLOAD)
        vars(stand_in)["_autoload_backends"] = lambda: None
        # The wheel lacks what `disco` registers.
        with _hidden("torch", "tvm.runtime.disco", deferred="ml_dtypes"):
            try:
                importlib.import_module("tvm.relax")
            finally:
                del sys.modules[_AUTOLOAD]
            _load_backends()


def _load_backends() -> None:
    """Without TVMScript's short names for their intrinsics, which TVM registers by trial and error."""
    builder = vars(importlib.import_module("tvm.tirx.script.builder.ir"))
    register, builder[_PRINTER_NAMES] = builder[_PRINTER_NAMES], lambda *_: None
    try:
        importlib.import_module(_AUTOLOAD)._autoload_backends()
    finally:
        builder[_PRINTER_NAMES] = register


def _import_extension(name: str) -> Any:
    """A compiled module, without the Python of the packages around it.

    If they are imported later, `from package import module` finds it, but it is no attribute of theirs.
    """
    with uninterrupted(), _hiding:
        if name not in sys.modules:
            top, *inner, _ = name.split(".")
            package = importlib.util.find_spec(top)
            roots = (package and package.submodule_search_locations) or ()
            spec = importlib.machinery.PathFinder.find_spec(name, [os.path.join(x, *inner) for x in roots])
            if not (spec and spec.loader):
                return importlib.import_module(name)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        return sys.modules[name]


def import_egglog() -> Any:
    """Its bindings."""
    # It logs thousands of lines for a build at INFO, the level that shows gradkiln's own progress.
    if (logger := logging.getLogger("egglog")).level == logging.NOTSET:
        logger.setLevel(logging.WARNING)
    return _import_extension("egglog.bindings")
