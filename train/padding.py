"""Lengthening a batch to a multiple, with values that leave the graph's loss as it is."""

import itertools
import math
import numbers
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..frontend import graph_info
from ..frontend.core import known_values
from ..frontend.sizes import name_of
from ..frontend.stand_in import StandIn
from ..frontend.tensor import Tensor
from ..frontend.traversal import reachable
from ..ir.errors import DataError, GraphError, InputError, ShapeError
from .arrays import as_array, check_name, from_bytes, listed, whole_number
from .classification import Classification
from .options import is_loss

if TYPE_CHECKING:
    from .engine import Engine
    from .meter import Meter

Arrays = dict[str, np.ndarray]

_IGNORED_LABEL = -100
# Each passes on the values of its operands.
_CARRYING = (
    *("alias", "by_mode", "checked", "required", "stop_gradient", "cast"),
    *("reshape", "transpose", "broadcast_to", "slice", "place", "concat"),
)
_MOST_TRIALS = 32
_MOST_ELEMENTS, _FEWEST_POSITIONS = 2**22, 16
# The first passes every dropout, and the second every mask that picks a few.
_DRAWS = 0.99, 0.01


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
                value = self.given.get(name, _IGNORED_LABEL if is_label else 0)
                padded[name] = _lengthened(name, array, {1: extra}, value)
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
            values = _Search(self, engine, axes, training, meter).values(batch)
            if values is None:
                return batch
            chosen[key] = values
        return batch | {name: _lengthened(name, batch[name], extra[name], chosen[key][name]) for name in axes}


# Not kept in the Padding, which would keep a closed Session's memory alive and could not be pickled.
_chosen: "weakref.WeakKeyDictionary[Engine, weakref.WeakKeyDictionary[Padding, dict[Any, dict[str, Any]]]]"
_chosen = weakref.WeakKeyDictionary()


def repadded(engine: "Engine", batch: Any, training: bool) -> Any:
    """What a Session makes of a batch that it is handed."""
    if not isinstance(batch, Padded):
        return batch
    return batch.padding.for_graph(engine, batch.unpadded(), training, engine.meter)


def _lengthened(name: str, array: np.ndarray, extra: Mapping[int, int], value: Any) -> np.ndarray:
    if array.dtype.kind in "biu":
        if not (math.isfinite(value) and value == int(value)):
            raise InputError(f"{name!r} holds whole numbers, so it cannot be padded with {value!r}")
        if value not in (0, 1):
            array = array.astype("int64")
    return np.pad(array, [(0, extra.get(n, 0)) for n in range(array.ndim)], constant_values=value)


class _Search:
    """Tries the values that the graph itself treats specially, until the loss is that of the plain batch."""

    def __init__(
        self,
        padding: Padding,
        engine: "Engine",
        axes: Mapping[str, list[int]],
        training: bool,
        meter: "Meter | None",
    ) -> None:
        self._padding, self._engine, self._axes = padding, engine, axes
        self._model = StandIn(engine.graph, engine.output_tensors[engine.loss or 0], training, self._frozen)
        self._has_loss = is_loss(self._model.loss)
        self._inputs = {x._attrs["name"]: x for x in self._model.nodes if x._op == "input"}
        metrics = [each for each in meter.metrics if isinstance(each, Classification)] if meter else []
        self._targets = {each.target: each.ignore_index for each in metrics if each.ignore_index is not None}
        # By input: the classes that a loss ignores, and the other numbers that it is compared with.
        self._ignored: dict[str, list[Any]] = {name: [] for name in axes}
        self._compared: dict[str, list[Any]] = {name: [] for name in axes}
        for node in self._model.nodes:
            self._note(node)

    def _frozen(self, name: str) -> np.ndarray | None:
        state = self._engine.state
        parameter = state.parameters[name]
        if name in state.layout.trained or not parameter.is_set:
            return None
        return from_bytes(self._engine.device.read(parameter.memory), parameter.type)

    def _carried(self, x: Tensor) -> Iterator[str]:
        sources = reachable([x], lambda y: self._model.args(y) if y._op in _CARRYING else ())
        return (y._attrs["name"] for y in sources if y._op == "input" and y._attrs["name"] in self._axes)

    def _note(self, node: Tensor) -> None:
        args = self._model.args(node)
        if node._op == "checked" and node._attrs["ignore"] is not None:
            for name in self._carried(args[0]):
                self._ignored[name].append(node._attrs["ignore"])
        for x, other in itertools.permutations(args) if node._op == "equal" else ():
            if (known := known_values(other)) is not None and known.size == 1:
                for name in self._carried(x):
                    self._compared[name].append(known.item())

    def _candidates(self, name: str, array: np.ndarray) -> list[Any]:
        if name in self._padding.given:
            return [self._padding.given[name]]
        if name not in self._inputs or not self._has_loss:
            usual = _IGNORED_LABEL if name == "labels" and array.dtype.kind in "iu" else 0
            return [self._targets.get(name, usual)]
        usual_ones = {"bool": [0, 1], "int32": [0, _IGNORED_LABEL]}.get(self._inputs[name].dtype, [0])
        metered = [self._targets[name]] if name in self._targets and array.dtype.kind in "iu" else []
        if name == "labels" and array.dtype.kind in "iu":
            metered.append(_IGNORED_LABEL)
        return list(dict.fromkeys([*self._ignored[name], *self._compared[name], *metered, *usual_ones]))

    def values(self, batch: Arrays) -> dict[str, Any] | None:
        """None if this batch cannot tell, as one that the step is about to refuse."""
        engine = self._engine
        choices = itertools.product(*(self._candidates(name, batch[name]) for name in self._axes))
        trials = [
            dict(zip(self._axes, each, strict=True)) for each in itertools.islice(choices, _MOST_TRIALS)
        ]
        if not self._has_loss or self._inputs.keys().isdisjoint(self._axes):
            return trials[0]
        held = {name: engine.read(engine.training.inputs[name]) for name in engine.set_by_name - batch.keys()}
        if self._inputs.keys() - batch.keys() - held.keys():
            return None
        try:
            plain = self._witness({name: (held | batch)[name] for name in self._inputs})
        except (InputError, ShapeError):
            return None
        for draw in _DRAWS:
            try:
                wanted = self._loss(plain, draw)
            except InputError:
                return None
            except ShapeError:
                # The graph takes padded lengths only, so there is no other loss to keep.
                return trials[0]
            except GraphError as error:
                raise DataError(
                    f"pad_to_multiple cannot check this graph: {error}. Pad in the batcher"
                ) from None
            if math.isfinite(wanted) and wanted:
                return self._first_that_gives(wanted, plain, draw, trials)
        return None

    def _first_that_gives(
        self, wanted: float, plain: Arrays, draw: float, trials: list[dict[str, Any]]
    ) -> dict[str, Any] | None:
        multiple, padded = self._padding.multiple, [name for name in self._axes if name in plain]
        for values in trials:
            # Every axis grows, since a later batch may need what this one does not.
            longer = dict(plain)
            for name in padded:
                extra = {n: multiple - plain[name].shape[n] % multiple for n in self._axes[name]}
                longer[name] = _lengthened(name, plain[name], extra, values[name])
            try:
                if math.isclose(self._loss(longer, draw), wanted, rel_tol=1e-10):
                    return values
            except InputError:
                continue
            except ShapeError:
                return None
        raise DataError(
            f"pad_to_multiple would change the loss: no known values for {listed(padded)} leave it as it is "
            f"(the first tried were {trials[0]}). Give pad_values= the values that the model ignores. "
            "If there are none, as where a mean, a convolution or attention reads every position, "
            "give the model a mask or leave out pad_to_multiple"
        )

    def _sizes(self, batch: Arrays) -> dict[str, int]:
        return graph_info.match_sizes(self._engine.graph, {name: each.shape for name, each in batch.items()})

    def _loss(self, batch: Arrays, draw: float) -> float:
        return self._model.loss_of(batch, self._sizes(batch), draw)

    def _witness(self, batch: Arrays) -> Arrays:
        """The batch with a class at every position, so that none hides a change. A large one is cut."""
        batch = dict(batch)
        for name in self._axes.keys() & batch.keys():
            for ignored in {*self._ignored[name], *(n for n in self._compared[name] if n < 0)}:
                batch[name] = np.where(batch[name] == ignored, int(ignored == 0), batch[name])
        shapes = {name: self._inputs[name].shape for name in batch}
        # Whole numbers that are not padded may be lengths or positions, which a cut would make wrong.
        has_places = any(self._inputs[name].dtype == "int32" for name in batch.keys() - self._axes.keys())
        firsts = {name_of(shape[0]) for shape in shapes.values() if shape}
        sizes = self._sizes(batch)
        for size in sorted(sizes, key=lambda each: each not in firsts):
            fewest = 2 if size in firsts else sizes[size] if has_places else _FEWEST_POSITIONS
            while sizes[size] >= 2 * fewest and self._model.largest(sizes) > _MOST_ELEMENTS:
                sizes[size] //= 2
        return {
            name: array[tuple(slice(sizes.get(name_of(size) or "")) for size in shapes[name])]
            for name, array in batch.items()
        }
