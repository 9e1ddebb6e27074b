"""DataLoader: batches from arrays, or from a data set and a batcher."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from ...ir.support.checks import type_name, whole_number
from ...ir.support.errors import DataError, InputError
from ...ir.support.threads import Workers
from ...ir.types import show
from ..engine.arrays import as_array
from .packing import packed_rows
from .padding import Padding
from .sampler import Sampler

Batch = dict[str, np.ndarray]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Filler(Batch):
    """What a rank gets when an epoch's last step has no batch for it. A step gives it no weight."""


class DataLoader:
    """Batches of arrays whose first axis counts samples.

    `data` is an array, or a dict of arrays by input name. `sample_size` and `label_size` cut flat arrays
    into samples. An epoch's order depends on `seed` and the epoch's number alone. By default a short last
    batch is dropped only when training a graph whose batch size is fixed.

    Among ranks, the batches are dealt in turn, and each rank's loader gives and counts its own.
    """

    def __init__(
        self,
        data: Any,
        labels: Any = None,
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool | None = None,
        sample_size: int | None = None,
        label_size: int | None = None,
    ) -> None:
        self._named: Batch = {}
        self._data = None
        if isinstance(data, Mapping):
            if sample_size is not None:
                raise DataError("sample_size is for one flat array, but the data is a dict")
            self._named = {name: _samples(array, None, f"data[{name!r}]") for name, array in data.items()}
        else:
            self._data = _samples(data, sample_size, "the data")
        if labels is None and label_size is not None:
            raise DataError("label_size was given, but there are no labels")
        self._labels = None if labels is None else _samples(labels, label_size, "the labels")
        every = [*self._named.items(), ("the data", self._data), ("the labels", self._labels)]
        counts = [(name, len(array)) for name, array in every if array is not None]
        if len({count for _, count in counts}) > 1:
            raise DataError(
                "the arrays differ in their number of samples: "
                + ", ".join(f"{count} in {name}" for name, count in counts)
                + " (flat arrays need sample_size= and label_size=)"
            )
        self._sampler = Sampler(counts[0][1] if counts else 0, batch_size, shuffle, seed, drop_last)

    @staticmethod
    def from_dataset(
        dataset: Any,
        batcher: Callable[[list[Any]], Mapping[str, Any]],
        *,
        batch_size: int,
        workers: int = 0,
        pad_to_multiple: int | None = None,
        pad_values: Mapping[str, float] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool | None = None,
    ) -> "DataLoader":
        """Batches made by `batcher` from lists of the data set's items, ahead of time on `workers` threads.

        `pad_to_multiple` lengthens the second axis, so that sequences come in few lengths. Each input gets
        its entry of `pad_values`, or else a value that the graph ignores. A change of the loss is refused.
        """
        if pad_to_multiple is None and pad_values is not None:
            raise InputError("pad_values is for pad_to_multiple, which was not given")
        padding = None if pad_to_multiple is None else Padding(pad_to_multiple, pad_values)
        loader = DatasetLoader(dataset, batcher, workers, padding)
        loader._sampler = Sampler(len(dataset), batch_size, shuffle, seed, drop_last)
        return loader

    @staticmethod
    def packed(
        texts: Iterable[Any],
        length: int,
        *,
        batch_size: int,
        too_long: str = "refuse",
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool | None = None,
    ) -> "DataLoader":
        """Rows of `length` that hold whole texts, as `input_ids`, `position_ids` and shifted `labels`.

        A text is a list of ids, or a dict of `input_ids` and of `labels` that are -100 where a token is not
        to be learnt. One that no row can hold is refused, unless `too_long` is "cut" or "skip".
        """
        rows = packed_rows(texts, length, too_long)
        return DataLoader(rows, batch_size=batch_size, shuffle=shuffle, seed=seed, drop_last=drop_last)

    @property
    def batch_size(self) -> int:
        return self._sampler.batch_size

    @property
    def num_samples(self) -> int:
        return self._sampler.count

    def num_batches(self) -> int:
        """A short last batch counts unless `drop_last`, or the graph last trained on, drops it."""
        return self._sampler.steps_after(0)

    def __len__(self) -> int:
        return self.num_batches()

    def __iter__(self) -> Iterator[Batch]:
        """The batches of epoch 0. Arrays that were given no name are "x" and "labels"."""
        arrays = arrays_of(self, "x", "labels")
        return self._marked(
            {name: array[rows] for name, array in arrays.items()} for rows in self._sampler.batch_rows(0)
        )

    def _marked(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for step, batch in enumerate(batches):
            yield Filler(batch) if self._sampler.is_idle(step * self._sampler.span) else batch


class DatasetLoader(DataLoader):
    """What `DataLoader.from_dataset` returns."""

    def __init__(
        self, dataset: Any, batcher: Callable[[list[Any]], Any], workers: int, padding: Padding | None
    ) -> None:
        get = getattr(dataset, "__getitem__", None) or getattr(dataset, "get", None)
        if get is None or not hasattr(dataset, "__len__"):
            raise DataError(
                f"a data set needs __len__ and __getitem__ (or get), but got {type(dataset).__name__}"
            )
        if not callable(batcher):
            raise DataError(f"a batcher is a function of a list of items, but got {type(batcher).__name__}")
        self.get, self.batcher = get, batcher
        self._workers = whole_number(workers, "workers")
        self.padding = padding

    def __iter__(self) -> Iterator[Batch]:
        batches = self.batches(self._sampler.batch_rows(0))
        return self._marked(map(self.padding.blindly, batches) if self.padding else batches)

    def batches(self, batch_rows: Iterable[np.ndarray]) -> Iterator[Batch]:
        """As the batcher makes them, with no padding."""

        def make(rows: np.ndarray) -> Batch:
            made = self.batcher([self.get(row) for row in rows.tolist()])
            if not isinstance(made, Mapping):
                raise DataError(f"a batcher must return {{input name: array}}, but got {type(made).__name__}")
            return {name: as_array(array, f"the batcher's {name!r}") for name, array in made.items()}

        return made_ahead(make, batch_rows, self._workers) if self._workers else map(make, batch_rows)


def sampler_of(loader: DataLoader) -> Sampler:
    return loader._sampler


def with_sampler(loader: DataLoader, sampler: Sampler) -> DataLoader:
    """Another loader of the same samples."""
    other = copy.copy(loader)
    other._sampler = sampler
    return other


def arrays_of(loader: DataLoader, data_input: str, label_input: str) -> Batch:
    arrays = dict(loader._named)
    for name, array in ((data_input, loader._data), (label_input, loader._labels)):
        if array is not None:
            if name in arrays:
                raise DataError(f"the loader has two arrays for the input {name!r}")
            arrays[name] = array
    return arrays


def made_ahead(
    make: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map(make, items)`, with each thread one item ahead of the caller, who gets any exception."""
    pool = Workers(threads, "gradkiln-data")
    coming: deque[Future[Result]] = deque()
    try:
        for item in items:
            coming.append(pool.submit(make, item))
            if len(coming) > threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _samples(value: Any, size: int | None, what: str) -> np.ndarray:
    try:
        array = as_array(value, what)
    except InputError as error:
        if isinstance(value, Sequence) or hasattr(value, "shape") or not hasattr(value, "__getitem__"):
            raise
        advice = "DataLoader.from_dataset takes a data set"
        raise InputError(f"{what} must be an array, but got {type_name(value)}; {advice}") from error
    if array.ndim == 0:
        raise DataError(f"{what} needs an axis of samples, but is one number")
    if size is None:
        return array
    size = whole_number(size, f"the size of a sample of {what}", 1)
    if array.ndim == 1 and array.size % size == 0:
        return array.reshape(-1, size)
    if array.ndim > 1 and array.size == len(array) * size:
        return array
    raise DataError(f"{what} has shape {show(array.shape)}, which does not divide into samples of {size}")
