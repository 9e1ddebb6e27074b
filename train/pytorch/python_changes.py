"""Seeing, before each call, whether the Python state that a trace read is as it was."""

import copy
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from ...frontend.importers.pytorch.live.call import is_plain
from ...frontend.importers.pytorch.live.surroundings import Spot, Surroundings
from ...frontend.importers.pytorch.live.varying_numbers import can_vary


class Changed(NamedTuple):
    """What keeps a trace from serving a call. `varying` are the spots or arguments that may become inputs."""

    label: str
    varying: tuple[Spot | str, ...] = ()


def are_equal(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and is_plain(old) and is_plain(new) and bool(old == new))


def kind_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device


def _is_same_whole(now: Any, before: Any) -> bool:
    if isinstance(now, np.ndarray):
        return now.shape == before.shape and now.tobytes() == before.tobytes()
    try:
        return bool(now == before)
    except (RuntimeError, ValueError):  # It has other tensors or arrays.
        return False


def _is_same_tensor(now: torch.Tensor, before: torch.Tensor) -> bool:
    """On a card it waits, unless they are empty."""
    if kind_of(now) != kind_of(before):
        return False
    return not now.numel() or torch.allclose(now, before, 0, 0, equal_nan=True)


class Watch:
    """`ignored` has the keys of the spots that the trace does not depend on."""

    def __init__(self, surroundings: Surroundings, ignored: Collection[Any], compiled_in: list[Any]) -> None:
        self._spots = [spot for key, spot in surroundings.spots.items() if key not in ignored]
        self._readers = [spot.read for spot in self._spots]
        self._values = list(map(operator.call, self._readers))
        self._sized = [x for x, _ in surroundings.sized]
        self._lengths, self._labels = list(map(len, self._sized)), [label for _, label in surroundings.sized]
        self._whole = [(x, copy.copy(x), label) for x, label in surroundings.whole]
        self._constants = [(x, x.detach().clone()) for x in compiled_in]
        self._unplaced = surroundings.unplaced

    def look(self) -> Changed | dict[int, torch.Tensor]:
        """If the trace holds, the tensors that have taken others' places, by the ids of those."""
        lengths = list(map(len, self._sized))
        if lengths != self._lengths:
            return Changed(next(self._labels[n] for n, x in enumerate(lengths) if x != self._lengths[n]))
        for now, before, label in self._whole:
            if not _is_same_whole(now, before):
                return Changed(label)
        for now, before in self._constants:
            if not _is_same_tensor(now, before):
                return Changed("a tensor that is compiled in, such as one of float64,")
        if all(map(operator.is_, map(operator.call, self._readers), self._values)):
            return {}
        return self._compare(list(map(operator.call, self._readers)))

    def _compare(self, values: list[Any]) -> Changed | dict[int, torch.Tensor]:
        replaced: dict[int, torch.Tensor] = {}
        changed = []
        for n in (n for n, same in enumerate(map(operator.is_, values, self._values)) if not same):
            old, new = self._values[n], values[n]
            if self._may_replace(old, new):
                replaced[id(old)] = new
            elif not are_equal(old, new):
                changed.append(n)
        if replaced:
            # A tensor that was in two places is one input, so the two must still agree.
            changed += [
                n for n, old in enumerate(self._values) if replaced.get(id(old), values[n]) is not values[n]
            ]
        if changed:
            alike = (n for n in changed if type(values[n]) is type(self._values[n]) and can_vary(values[n]))
            spots = [self._spots[n] for n in alike]
            return Changed(self._spots[changed[0]].label, tuple(spot for spot in spots if spot.write))
        self._values = values
        return replaced

    def _may_replace(self, old: Any, new: Any) -> bool:
        return (
            isinstance(old, torch.Tensor)
            and not isinstance(old, torch.nn.Parameter)
            and isinstance(new, torch.Tensor)
            and kind_of(old) == kind_of(new)
            and not (old.requires_grad or new.requires_grad)
            and id(old) not in self._unplaced
            and not any(old is x for x, _ in self._constants)
        )
