"""Python's own state in a forward pass: counters, memories and random numbers. A trace holds them still.

Most attributes that change are harmless, such as a cache or a result kept for plots. So where one changes,
several calls in a row are traced, and their results must be the same function of the inputs.
"""

import contextlib
import itertools
import math
import numbers
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ..common.refusals import UnsupportedError, refuse_unless
from .iterators import feeds_closed
from .repeats import same_each_time
from .state_places import GENERATORS, MOST_ENTRIES, places, restoring, shown
from .tensor_state import on_copies

# A count past any warm-up, at which most things that happen every so many calls do.
_LATE = math.lcm(*range(1, 17), 2**10, 10**6)


def _attributes(module: Any) -> dict[str, Any]:
    return {name: place.value for name, place in places(module).items()}


def _contents(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray) and value.size <= MOST_ENTRIES:
        return [value.tobytes()]
    if isinstance(value, set) or (isinstance(value, dict | list | tuple) and len(value) > MOST_ENTRIES):
        return list(map(id, value.values() if isinstance(value, dict) else value))
    legible = numbers.Number | str | itertools.count
    return [repr(x) if isinstance(x, legible) else id(x) for x in pytree.tree_leaves(value)]


def _random_states(attributes: dict[str, Any]) -> bytes:
    own = [value for value in attributes.values() if type(value) in GENERATORS]
    return pickle.dumps([random.getstate(), np.random.get_state(legacy=False), own])


@contextlib.contextmanager
def noting_changes(module: Any, changed: list[str]) -> Iterator[None]:
    """Adds the names of the attributes that the block changes, and refuses it if Python draws a number."""
    found = places(module)
    attributes = {name: place.value for name, place in found.items()}
    before, states = {name: _contents(x) for name, x in attributes.items()}, _random_states(attributes)
    with feeds_closed(found):
        yield
    changed += [shown(name) for name, x in _attributes(module).items() if _contents(x) != before.get(name)]
    refuse_unless(
        _random_states(attributes) == states,
        "it draws from `random` or NumPy, which a trace would do only once: draw with torch.rand",
    )


class _Repeated(torch.nn.Module):
    """Calls on copies of the inputs, then on the inputs, and then with every counter far ahead."""

    def __init__(self, flat: Any) -> None:
        super().__init__()
        self.flat, self.written = flat, tuple(flat.found()["written"])

    def _call(self, *tensors: Any) -> list[Any]:
        """A Graph keeps buffers as state, so each call starts from the same and gives them as results."""
        with on_copies(self.flat.module, self.written) as copies:
            return self.flat(*tensors) + copies

    def forward(self, *tensors: Any) -> list[Any]:
        module, results = self.flat.module, self._call(*(x.clone() for x in tensors))
        before = _attributes(module)
        results += self._call(*tensors)
        steps = {
            name: now - before[name]
            for name, now in _attributes(module).items()
            if type(now) in (int, float) and type(before.get(name)) is type(now) and now != before[name]
        }
        for name, place in places(module).items():
            if name in steps and place.write:
                place.write(steps[name] * (_LATE - 1))
        for _ in range(2 if steps else 0):
            results += self._call(*tensors)
        return results


def refuse_if_remembered(flat: Any, examples: tuple[Any, ...], changed: list[str], count: int) -> None:
    problem = f"it changes {', '.join(map(repr, changed[:3]))}, and a later call gives other results"
    repeated = _Repeated(flat)
    try:
        with restoring(flat.module):
            program = torch.export.export(repeated, examples, strict=False)
    except Exception as error:
        raise UnsupportedError(f"{problem} or cannot be traced: make that state an input") from error
    refuse_unless(
        same_each_time(program, count + len(repeated.written)), f"{problem}: make that state an input"
    )
