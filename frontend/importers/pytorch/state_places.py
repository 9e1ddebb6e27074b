"""Where a forward pass can keep Python state: attributes, and what the user's own code reaches from them.

That is globals, closures, defaults, classes' attributes, and what lies in containers and plain objects there.
"""

import argparse
import contextlib
import copy
import functools
import io
import itertools
import multiprocessing.queues
import numbers
import operator
import queue
import random
import sys
import sysconfig
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ....ir.support.source_tree import ROOT

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *(str(ROOT / "frontend"), torch.__path__[0], "<frozen"),
)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# A longer container is data, and counts as a whole.
MOST_ENTRIES = 256


class Place(NamedTuple):
    """`outer` is false for a module's attributes and what they hold, which `torch.export` puts back."""

    value: Any
    write: Callable[[Any], None] | None
    outer: bool


def is_own_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES)


def is_own(x: Any) -> bool:
    """Of a function, a class or a Python module. A notebook's have no file."""
    if isinstance(x, types.FunctionType):
        return is_own_file(x.__code__.co_filename)
    home = x if isinstance(x, types.ModuleType) else sys.modules.get(x.__module__)
    if home is None:
        return True
    file = vars(home).get("__file__")
    return is_own_file(file) if file else home.__name__ == "__main__"


def is_feed(x: Any) -> bool:
    """An iterator or a queue. A file is mostly a log, and a count or an own object can be seen to change."""
    kind = type(x)
    is_other = issubclass(kind, io.IOBase | itertools.count | torch.nn.Module)
    return issubclass(kind, _QUEUES) or (issubclass(kind, Iterator) and not is_other and not is_own(kind))


def shown(name: str) -> str:
    """A place's name, without the attribute through which a live call reaches its loss and arguments."""
    return name.removeprefix("reaches.")


def names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_used(inner) if isinstance(inner, types.CodeType) else ()


def _entries(path: str, store: Any, keys: Any, form: str = "{}.{}") -> Iterator[tuple[str, Any, Any]]:
    for key in keys:
        yield form.format(path, key), store[key], functools.partial(operator.setitem, store, key)


def _of_function(path: str, function: Any) -> Iterator[tuple[str, Any, Any]]:
    yield from _entries(path, vars(function), list(vars(function)))
    names = dict.fromkeys(names_used(function.__code__)) if is_own(function) else {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            if is_own(function) or isinstance(cell.cell_contents, types.FunctionType):
                yield f"{path}.{name}", cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    if is_own(function):
        for name in ("__defaults__", "__kwdefaults__"):
            yield f"{path}.{name}", getattr(function, name), functools.partial(setattr, function, name)
    homes = [function.__globals__]
    homes += [vars(x) for x in map(homes[0].get, names) if isinstance(x, types.ModuleType) and is_own(x)]
    for home in homes:
        yield from _entries(home.get("__name__", ""), home, [name for name in names if name in home])


def _of_partial(path: str, x: Any) -> Iterator[tuple[str, Any, Any]]:
    yield path + ".func", x.func, None
    yield path + ".args", x.args, lambda args: x.__setstate__((x.func, args, x.keywords, vars(x)))
    yield from _entries(path, x.keywords, list(x.keywords))


def _of_library_object(path: str, x: Any) -> Iterator[tuple[str, Any, Any]]:
    """Only its counters and sources. A counter is not put back, since a thread may be what changes it."""
    fields = getattr(x, "__dict__", {})
    for name, value in list(fields.items()):
        if is_feed(value):
            yield from _entries(path, fields, [name])
        elif issubclass(type(value), (numbers.Number, *GENERATORS)):
            yield f"{path}.{name}", value, None


def _inside(path: str, x: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, value and writer of each place in `x`."""
    if isinstance(x, types.FunctionType):
        yield from _of_function(path, x)
    elif isinstance(x, (*METHODS, staticmethod, classmethod)):
        yield f"{path}.__func__", getattr(x, "__func__", None), None
        yield f"{path}.self", getattr(x, "__self__", None), None
    elif isinstance(x, functools.partial):
        yield from _of_partial(path, x)
    elif isinstance(x, type):
        for each in filter(is_own, x.__mro__):
            for name, value in list(vars(each).items()):
                if not name.startswith("__") or name in ("__call__", "__next__", "__getitem__"):
                    yield f"{each.__qualname__}.{name}", value, functools.partial(setattr, each, name)
    elif isinstance(x, dict | list | tuple) and len(x) <= MOST_ENTRIES:
        keys = list(x) if isinstance(x, dict) else range(len(x))
        for name, value, write in _entries(path, x, keys, "{}[{!r}]"):
            yield name, value, None if isinstance(x, tuple) else write
    elif isinstance(x, torch.nn.Module | torch.Tensor):
        return
    elif type(x) in _NAMESPACES or is_own(type(x)):
        fields = getattr(x, "__dict__", {})
        yield from _entries(path, fields, list(fields))
        members = (each for kind in filter(is_own, type(x).__mro__) for each in vars(kind).items())
        for name, slot in (each for each in members if isinstance(each[1], types.MemberDescriptorType)):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                yield f"{path}.{name}", slot.__get__(x), functools.partial(slot.__set__, x)
        yield f"{path}.__class__", type(x), None
    elif type(x).__module__.partition(".")[0] not in sys.stdlib_module_names:
        yield from _of_library_object(path, x)


def places(module: Any) -> dict[str, Place]:
    """By name, with what each holds now."""
    found: dict[str, Place] = {}
    for path, each in module.named_modules():
        for name, value, write in _entries(path, vars(each), vars(each).keys() - _OF_EVERY_MODULE):
            found[name.removeprefix(".")] = Place(value, write, False)
    waiting = deque((name, found[name].value, False) for name in sorted(found))
    for path, each in module.named_modules():
        hooks = (*each._forward_pre_hooks.values(), *each._forward_hooks.values())
        waiting += [(f"{path}.hook {n}", hook, True) for n, hook in enumerate(hooks)]
        waiting.append((path, type(each), True))
    seen: set[int] = set()
    while waiting:
        path, x, outer = waiting.popleft()
        if id(x) not in seen:
            seen.add(id(x))
            outer = outer or not isinstance(x, dict | list | tuple)
            for name, value, write in _inside(path, x):
                found[name] = Place(value, write, outer)
                waiting.append((name, value, outer))
    return found


@contextlib.contextmanager
def restoring(module: Any) -> Iterator[None]:
    """A trace would leave its own tensors, which have no values, in the user's globals and objects.

    And `torch.export` would leave copies in place of a module's lists and dicts.
    """
    before = places(module)
    filled = [(x, copy.copy(x)) for x, _, _ in before.values() if type(x) in _CONTAINERS]
    try:
        yield
    finally:
        after = places(module)
        for name, (value, write, outer) in before.items():
            if write and (not outer or (name in after and after[name].value is not value)):
                with contextlib.suppress(IndexError):
                    write(value)
        for container, contents in filled:
            if set(map(id, container)) != set(map(id, contents)) or len(container) != len(contents):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(contents)
