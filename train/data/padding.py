"""Lengthening a batch to a multiple, with values that leave the graph's loss as it is."""

import numbers
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...frontend.sizes import name_of
from ...ir.support.checks import check_name, whole_number
from ...ir.support.errors import InputError
from ..engine.arrays import as_array
from .pad_values import IGNORED_LABEL, Arrays, Search, lengthened

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..metrics.meter import Meter


class Padded(Arrays):
    """A batch that was padded before any graph was known. A Session pads it again, for its own."""

    padding: "Padding"
    # Of each array that was lengthened: its length before and after.
    lengths: dict[str, tuple[int, int]]

    def unpadded(self) -> Arrays:
        arrays = {name: as_array(array, f"input {name!r}") for name, array in self.items()}
        for name, (before, after) in self.lengths.items():
            if name in arrays and arrays[name].shape[1:2] == (after,):
                arrays[name] = arrays[name][:, :before]
        return arrays


class Padding:
    def __init__(self, multiple: int, values: Mapping[str, Any] | None) -> None:
        self.multiple = whole_number(multiple, "pad_to_multiple", 1)
        values = {} if values is None else values
        if not isinstance(values, Mapping) or not all(
            isinstance(value, numbers.Real | np.bool_) for value in values.values()
        ):
            raise InputError(f"pad_values is a dict of a number for each input's name, but got {values!r}")
        self.given = dict(values)

    def blindly(self, batch: Arrays) -> Padded:
        padded = Padded(batch)
        padded.padding, padded.lengths = self, {}
        for name, array in batch.items():
            if array.ndim > 1 and (extra := -array.shape[1] % self.multiple):
                is_label = name == "labels" and array.dtype.kind in "iu"
                value = self.given.get(name, IGNORED_LABEL if is_label else 0)
                padded[name] = lengthened(name, array, {1: extra}, value)
                padded.lengths[name] = array.shape[1], array.shape[1] + extra
        return padded

    def for_graph(self, engine: "Engine", batch: Arrays, training: bool, meter: "Meter | None") -> Arrays:
        """The values are chosen, and checked, at the first batch that needs any."""
        inputs = engine.graph.inputs
        for name in self.given:
            check_name(name, inputs, "input (in pad_values)")
        widths = {
            name_of(inputs[name].shape[1]) for name in batch if name in inputs and inputs[name].shape[1:]
        }
        axes = {
            name: [n for n, size in enumerate(inputs[name].shape) if name_of(size) in widths - {None}]
            for name, array in batch.items()
            if name in inputs and array.ndim == len(inputs[name].shape)
        }
        axes = {name: found for name, found in axes.items() if found}
        extra = {name: {n: -batch[name].shape[n] % self.multiple for n in axes[name]} for name in axes}
        if not any(any(each.values()) for each in extra.values()):
            return batch
        chosen = _chosen.setdefault(engine, weakref.WeakKeyDictionary()).setdefault(self, {})
        key = training, meter.key if meter else "", tuple(axes)
        if key not in chosen:
            values = Search(self.multiple, self.given, engine, axes, training, meter).values(batch)
            if values is None:
                return batch
            chosen[key] = values
        return batch | {name: lengthened(name, batch[name], extra[name], chosen[key][name]) for name in axes}


# Not kept in the Padding, which would keep a closed Session's memory alive and could not be pickled.
_chosen: "weakref.WeakKeyDictionary[Engine, weakref.WeakKeyDictionary[Padding, dict[Any, dict[str, Any]]]]"
_chosen = weakref.WeakKeyDictionary()


def repadded(engine: "Engine", batch: Any, training: bool) -> Any:
    """What a Session makes of a batch that it is handed."""
    if not isinstance(batch, Padded):
        return batch
    return batch.padding.for_graph(engine, batch.unpadded(), training, engine.meter)
