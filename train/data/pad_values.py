"""Finding the values to pad a graph's inputs with, such that its loss stays as it is."""

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...frontend.analysis import size_info
from ...frontend.analysis.losses.special_values import inputs_of, special_values
from ...frontend.analysis.losses.stand_in import StandIn
from ...frontend.sizes import name_of
from ...ir.dtypes import is_integer
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, GraphError, InputError, ShapeError
from ..build.options import is_loss
from ..metrics.classification import Classification

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..metrics.meter import Meter

Arrays = dict[str, np.ndarray]

IGNORED_LABEL = -100
_MOST_TRIALS = 32
_MOST_ELEMENTS, _FEWEST_POSITIONS = 2**22, 16
# The first passes every dropout, and the second every mask that picks a few.
_DRAWS = 0.99, 0.01


def lengthened(name: str, array: np.ndarray, extra: Mapping[int, int], value: Any) -> np.ndarray:
    if array.dtype.kind in "biu":
        if not (math.isfinite(value) and value == int(value)):
            raise InputError(f"{name!r} holds whole numbers, so it cannot be padded with {value!r}")
        if value not in (0, 1):
            array = array.astype("int64")
    return np.pad(array, [(0, extra.get(n, 0)) for n in range(array.ndim)], constant_values=value)


class Search:
    """Tries the values that the graph itself treats specially, until the loss is that of the plain batch."""

    def __init__(
        self,
        multiple: int,
        given: Mapping[str, Any],
        engine: "Engine",
        axes: Mapping[str, list[int]],
        training: bool,
        meter: "Meter | None",
    ) -> None:
        self._multiple, self._given, self._engine, self._axes = multiple, given, engine, axes
        self._wanted: dict[float, float | None] = {}
        self._model = StandIn(engine.graph, engine.output_tensors[engine.loss or 0], training, self._frozen)
        self._has_loss = is_loss(self._model.loss)
        self._inputs = inputs_of(self._model)
        metrics = [each for each in meter.metrics if isinstance(each, Classification)] if meter else []
        self._targets = {each.target: each.ignore_index for each in metrics if each.ignore_index is not None}
        self._ignored, self._compared = special_values(self._model)

    def _frozen(self, name: str) -> np.ndarray | None:
        state = self._engine.state
        parameter = state.parameters[name]
        if name in state.schema.trained or not parameter.is_set:
            return None
        return np.asarray(parameter.read(self._engine.device))

    def _candidates(self, name: str, array: np.ndarray) -> list[Any]:
        if name in self._given:
            return [self._given[name]]
        if name not in self._inputs or not self._has_loss:
            usual = IGNORED_LABEL if name == "labels" and array.dtype.kind in "iu" else 0
            return [self._targets.get(name, usual)]
        signed = {dtype: [0, IGNORED_LABEL] for dtype in ("int8", "int16", "int32", "int64")}
        usual_ones = {"bool": [0, 1], **signed}.get(self._inputs[name].dtype, [0])
        metered = [self._targets[name]] if name in self._targets and array.dtype.kind in "iu" else []
        if name == "labels" and array.dtype.kind in "iu":
            metered.append(IGNORED_LABEL)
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
                verdicts = []
                for values in trials:
                    verdicts.append(self._keeps_loss(plain, values, draw))
                    if verdicts[-1]:
                        return values
            except ShapeError:
                return None
            except GraphError as error:
                problem = f"pad_to_multiple cannot check this graph: {error}. Pad in the batcher"
                raise DataError(problem) from None
            if None not in verdicts:
                raise DataError(
                    "pad_to_multiple would change the loss: no known values for "
                    f"{listed([name for name in self._axes if name in plain])} leave it as it is "
                    f"(the first tried were {trials[0]}). Give pad_values= those that the model ignores. "
                    "If there are none, as where a mean, a convolution or attention reads every position, "
                    "give the model a mask or leave out pad_to_multiple"
                )
        return None

    def _keeps_loss(self, plain: Arrays, values: Mapping[str, Any], draw: float) -> bool | None:
        """None where the batch has no loss to keep."""
        if draw not in self._wanted:
            try:
                self._wanted[draw] = self._loss(plain, draw)
            except InputError:
                return None
            except ShapeError:
                # The graph takes padded lengths only, so less padding stands in for none.
                self._wanted[draw] = None
        wanted = self._wanted[draw]
        try:
            longer = self._longer(plain, values)
            if wanted is None:
                wanted, longer = self._loss(longer, draw), self._longer(longer, values)
            if not (math.isfinite(wanted) and wanted):
                return None
            return math.isclose(self._loss(longer, draw), wanted, rel_tol=1e-10)
        except InputError:
            return False

    def _longer(self, batch: Arrays, values: Mapping[str, Any]) -> Arrays:
        """Every axis grows, since a later batch may need what this one does not."""
        multiple, longer = self._multiple, dict(batch)
        for name in self._axes.keys() & batch.keys():
            extra = {n: multiple - batch[name].shape[n] % multiple for n in self._axes[name]}
            longer[name] = lengthened(name, batch[name], extra, values[name])
        return longer

    def _sizes(self, batch: Arrays) -> dict[str, int]:
        return size_info.match_sizes(self._engine.graph, {name: each.shape for name, each in batch.items()})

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
        has_places = any(is_integer(self._inputs[name].dtype) for name in batch.keys() - self._axes.keys())
        firsts = {name_of(shape[0]) for shape in shapes.values() if shape}
        sizes = self._sizes(batch)
        for size in sorted(sizes, key=lambda each: each not in firsts):
            fewest = 2 if size in firsts else sizes[size] if has_places else _FEWEST_POSITIONS
            while sizes[size] >= 2 * fewest and self._model.largest(sizes) > _MOST_ELEMENTS:
                sizes[size] //= 2
        for name, shape in shapes.items():
            for axis, named in enumerate(map(name_of, shape) if batch[name].ndim == len(shape) else ()):
                if named:
                    spread = np.linspace(0, batch[name].shape[axis] - 1, sizes[named])
                    batch[name] = batch[name].take(spread.round().astype(int), axis)
        return batch
