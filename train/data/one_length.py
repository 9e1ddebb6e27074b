"""Telling the batches of a data set that has one length, which need not pay for a bound."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ...frontend.sizes import name_of
from ...ir.types import Shape
from ..engine.engine import Engine
from .loader import Batch, DatasetLoader
from .probing import probing

_FIRST_BATCHES = 4


def marked_exact(
    engine: Engine,
    loader: DatasetLoader,
    rows: Iterable[np.ndarray],
    rest: Iterable[np.ndarray] | None = None,
) -> Iterator[tuple[Batch, bool]]:
    """The batches of an epoch's `rows`, or of the `rest` of them, each with whether it gets an exact plan.

    If the first few have one shape of sample, all those of that shape do. So the answer is the
    same wherever the epoch is resumed.
    """
    bounds = engine.compiler.bounds
    if loader.padding or not bounds or any(bounds.stated.values()):
        yield from ((batch, bool(loader.padding)) for batch in loader.batches(rows if rest is None else rest))
        return
    if rest is None:
        batches = loader.batches(rows)
        # A batcher may fill the same arrays again.
        first = [{name: x.copy() for name, x in b.items()} for b in itertools.islice(batches, _FIRST_BATCHES)]
        usual, batches = _usual(engine, first), itertools.chain(first, batches)
    else:
        # The threads that make the first batches must end before others start on the same data set.
        with probing():
            usual = _usual(engine, loader.batches(itertools.islice(rows, _FIRST_BATCHES)))
        batches = loader.batches(rest)
    for batch in batches:
        yield batch, _samples(engine, batch) == usual


def _usual(engine: Engine, first: Iterable[Batch]) -> dict[str, Shape] | None:
    shapes = [_samples(engine, batch) for batch in first]
    return shapes[0] if shapes[1:] and all(each == shapes[0] for each in shapes) else None


def _samples(engine: Engine, batch: Batch) -> dict[str, Shape]:
    """Without the first axes, unless their size has a bound too."""
    bounded = engine.compiler.bounds.stated
    whole = {name for name, x in engine.graph.inputs.items() if x.shape and name_of(x.shape[0]) in bounded}
    return {name: array.shape if name in whole else array.shape[1:] for name, array in batch.items()}
