"""The Python state that a traced function read, so that a later call can see whether the trace still holds.

Attributes count once they are read. The globals and closures of the user's own functions count if their
code names them.
"""

import argparse
import contextlib
import functools
import inspect
import operator
import sys
import threading
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensor

from ..state_places import MOST_ENTRIES, is_own, is_own_file, names_used
from .varying_numbers import Varying

ABSENT = object()

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_STORES = ("_parameters", "_buffers", "_modules")
_MACHINERY = frozenset((*vars(torch.nn.Module()), *vars(torch.nn.Module))) - {"training", "forward"}
_IMMUTABLE_TYPE = 1 << 8


class Spot(NamedTuple):
    """A place that holds one value. `key` is the same for it in every trace."""

    key: tuple[int, Any]
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class Surroundings:
    """spots  whose values matter
    sized  the containers whose lengths do, with their labels
    whole  those that are compared with a copy: sets, arrays and long ones

    `unplaced` has the ids of the tensors that are reached by no spot, as in a tuple.
    `on_module` hears of each module that is reached.
    """

    def __init__(self, on_module: Callable[[Any], None]) -> None:
        self.spots: dict[tuple[int, Any], Spot] = {}
        self.sized: list[tuple[Any, str]] = []
        self.whole: list[tuple[Any, str]] = []
        self.unplaced: set[int] = set()
        self._on_module = on_module
        self._seen: dict[int, Any] = {}
        # By the id of an object's attributes, which the stand-ins that a trace makes for modules share.
        self._labels: dict[int, str] = {}
        self._classes: set[type] = set()
        self._patches: contextlib.ExitStack | None = None
        self._thread: int | None = None
        for name in _HOOKS:
            self.see(getattr(torch.nn.modules.module, f"_global{name}"), "the hooks of all modules")

    def see(self, x: Any, label: str) -> None:
        if isinstance(x, torch.Tensor):
            self.unplaced.add(id(x))
        if type(x) is Varying or isinstance(x, torch.Tensor | str | int | float) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, types.FunctionType):
            self._see_function(x)
        elif isinstance(x, types.MethodType | staticmethod | classmethod):
            self._see_all((x.__func__, getattr(x, "__self__", None)), label)
        elif isinstance(x, property | functools.cached_property):
            self.see(x.fget if isinstance(x, property) else x.func, label)
        elif isinstance(x, functools.partial):
            self._see_all((x.func, x.args, x.keywords), label)
        elif isinstance(x, np.ndarray | set | deque):
            self.whole.append((x, label))
        elif isinstance(x, dict | list | tuple):
            self._see_container(x, label)
        elif isinstance(x, type):
            for kind in filter(is_own, x.__mro__):
                self._see_names(vars(kind), [n for n in vars(kind) if not n.startswith("__")], kind.__name__)
        elif type(x) is types.SimpleNamespace:
            self._see_container(vars(x), label)
        elif _may_hold_settings(type(x)):
            self._see_object(x, label)

    def _see_all(self, values: Iterable[Any], label: str) -> None:
        for x in values:
            self.see(x, label)

    def _add(self, holder: Any, key: Any, label: str, read: Callable[[], Any], write: Any = None) -> None:
        if (id(holder), key) not in self.spots:
            self.spots[id(holder), key] = Spot((id(holder), key), label, read, write)
            if not isinstance(read(), torch.Tensor):
                self.see(read(), label)

    def _entry(self, store: Any, key: Any, label: str) -> None:
        write = functools.partial(operator.setitem, store, key) if isinstance(store, dict | list) else None
        if isinstance(store, list):
            self._add(store, key, label, functools.partial(store.__getitem__, key), write)
        else:
            self._add(store, key, label, functools.partial(store.get, key, ABSENT), write)

    def _see_names(self, store: Any, names: Iterable[str], label: str) -> None:
        """Of a class, whose functions are looked into only once they are used."""
        for name in names:
            if not (callable(store[name]) or hasattr(store[name], "__get__")):
                self._entry(store, name, f"{label}.{name}")

    def _see_container(self, x: Any, label: str) -> None:
        if isinstance(x, tuple):
            self._see_all(x, label)
        elif len(x) > MOST_ENTRIES and not isinstance(next(iter(_values(x))), torch.nn.Module | torch.Tensor):
            self.whole.append((x, label))
        else:
            self.sized.append((x, label))
            for key in list(x) if isinstance(x, dict) else range(len(x)):
                self._entry(x, key, f"{label}[{key!r}]")

    def _see_function(self, function: Any) -> None:
        own, code, values = is_own(function), function.__code__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if own:
                write = functools.partial(setattr, cell, "cell_contents")
                self._add(cell, None, name, functools.partial(_contents, cell), write)
                values.append(_contents(cell))
            elif callable(_contents(cell)) and not isinstance(_contents(cell), type):
                self.see(_contents(cell), name)
        if not own:
            return
        self._see_all((function.__defaults__, function.__kwdefaults__), function.__name__)
        names = dict.fromkeys(names_used(code))
        for name in names.keys() & function.__globals__.keys():
            self._entry(function.__globals__, name, name)
            values.append(function.__globals__[name])
        homes: list[Any] = [kind for x in values if isinstance(x, type) for kind in x.__mro__]
        homes += [x for x in values if isinstance(x, types.ModuleType)]
        # The function may make an object of such a class, or apply it as an `autograd.Function`.
        for kind in (x for x in homes if isinstance(x, type) and is_own(x)):
            methods = ["forward"] if issubclass(kind, torch.nn.Module) else list(vars(kind))
            self._see_all((x for x in map(vars(kind).get, methods) if hasattr(x, "__get__")), kind.__name__)
        for home in filter(is_own, homes):
            for name in names.keys() & vars(home).keys():
                self._entry(vars(home), name, f"{home.__name__}.{name}")

    def _see_object(self, x: Any, label: str) -> None:
        kind = type(x)
        self._labels[id(getattr(x, "__dict__", x))] = label
        if kind not in self._classes:
            self._classes.add(kind)
            self._patch(kind)
            # Python finds these without asking the object.
            for each in filter(is_own, kind.__mro__):
                special = (name for name in vars(each) if name.startswith("__") and name != "__init__")
                self._see_all(filter(inspect.isfunction, map(vars(each).get, special)), label)
        if isinstance(x, torch.nn.Module):
            self._on_module(x)
            self._entry(vars(x), "_modules", label)
            for name in _HOOKS:
                self.see(vars(x)[name], f"the hooks of {label}")
            for store in map(vars(x).__getitem__, _STORES):
                self._seen[id(store)] = store
                self.sized.append((store, f"the parts of {label}"))
                for name in list(store):
                    self._entry(store, name, f"{label}.{name}")

    def _note(self, x: Any, name: str, reader: str) -> None:
        """`reader` is the file that reads the attribute."""
        fields = getattr(x, "__dict__", x)
        if (label := self._labels.get(id(fields))) is None:
            return
        if name == "__dict__" and (is_own_file(reader) or not isinstance(x, torch.nn.Module)):
            self.see(fields, label)
        if name.startswith("__") or (name in _MACHINERY and isinstance(x, torch.nn.Module)):
            return
        label = f"{label}.{name}"
        # A traced tensor was put there by this very call, as the older weight norms do.
        if fields is not x and not isinstance(fields.get(name), FakeTensor):
            self._entry(fields, name, label)
        for kind in (kind for kind in type(x).__mro__ if name in vars(kind)):
            found = vars(kind)[name]
            if isinstance(found, types.MemberDescriptorType):
                write = functools.partial(object.__setattr__, x, name)
                self._add(x, name, label, functools.partial(getattr, x, name, ABSENT), write)
            elif is_own(kind) or not hasattr(found, "__get__"):
                self._add(kind, name, label, functools.partial(vars(kind).get, name, ABSENT))
            else:
                self.see(found, label)

    def _patch(self, kind: Any) -> None:
        if self._patches is None:
            return
        own, inherited = vars(kind).get("__getattribute__"), kind.__getattribute__

        def noting(x: Any, name: str) -> Any:
            if self._thread == threading.get_ident():
                thread, self._thread = self._thread, None
                try:
                    self._note(x, name, sys._getframe(1).f_code.co_filename)
                finally:
                    self._thread = thread
            return inherited(x, name)

        type.__setattr__(kind, "__getattribute__", noting)
        if own is None:
            self._patches.callback(type.__delattr__, kind, "__getattribute__")
        else:
            self._patches.callback(type.__setattr__, kind, "__getattribute__", own)

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._patches:
            try:
                for kind in self._classes:
                    self._patch(kind)
                self._thread = threading.get_ident()
                yield
            finally:
                self._thread = self._patches = None


def _values(x: Any) -> Any:
    return x.values() if isinstance(x, dict) else x


def _may_hold_settings(kind: type) -> bool:
    """Not Python's own objects, such as loggers and files, which change by themselves."""
    is_pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names and not is_own(kind)
    return not kind.__flags__ & _IMMUTABLE_TYPE and (
        kind in (argparse.Namespace, ChainMap, UserDict, UserList) or not is_pythons
    )
