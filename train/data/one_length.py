"""Telling the batches of a data set that has one length, which need not pay for a bound."""

import itertools
from collections.abc import Iterator

from ...frontend.sizes import name_of
from ...ir.types import Shape
from ..engine.engine import Engine
from .loader import Batch, DatasetLoader

_FIRST_BATCHES = 4


def marked_exact(
    engine: Engine, loader: DatasetLoader, batches: Iterator[Batch], rest: Iterator[Batch] | None = None
) -> Iterator[tuple[Batch, bool]]:
    """An epoch's batches, or the `rest` of them, each with whether it gets an exact plan.

    If the first few have one shape of sample, all those of that shape do. So the answer is the
    same wherever the epoch is resumed.
    """
    bounds = engine.compiler.bounds
    if loader.padding or not bounds or any(bounds.stated.values()):
        yield from ((batch, bool(loader.padding)) for batch in rest or batches)
        return
    # A batcher may fill the same arrays again.
    first = [{name: x.copy() for name, x in b.items()} for b in itertools.islice(batches, _FIRST_BATCHES)]
    shapes = [_samples(engine, batch) for batch in first]
    usual = shapes[0] if shapes[1:] and all(each == shapes[0] for each in shapes) else None
    for batch in rest or itertools.chain(first, batches):
        yield batch, _samples(engine, batch) == usual


def _samples(engine: Engine, batch: Batch) -> dict[str, Shape]:
    """Without the first axes, unless their size has a bound too."""
    bounded = engine.compiler.bounds.stated
    whole = {name for name, x in engine.graph.inputs.items() if x.shape and name_of(x.shape[0]) in bounded}
    return {name: array.shape if name in whole else array.shape[1:] for name, array in batch.items()}
