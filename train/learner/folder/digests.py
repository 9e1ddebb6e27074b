"""Telling one fit's data from another's. A digest has parts, and only those in common are compared."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ....ir.types import ceil_div
from ...data.loader import DataLoader, DatasetLoader, arrays_of, sampler_of
from ...data.probing import probing

Digest = dict[str, str]

TRAINING, VALIDATION = "training", "validation"

# Stored digests depend on these three, and on everything that `_hashed` does.
_WHOLE_ELEMENTS = 1 << 22
_FEWEST_ROWS = 8
_ITEMS = 32
# Random augmentation shows as draws that differ. It may take many, if it acts rarely or on whole batches.
_DRAWS, _DRAWS_IN_DOUBT = 3, 24
_DEEPEST = 4


def digest_of(loader: DataLoader, split: str, data_input: str, label_input: str, expected: Digest) -> Digest:
    """Of all that the loader stores, whatever its order, its validation split and its arrays' types.

    A part that is not as `expected` is looked at harder, in case it is random.
    """
    if isinstance(loader, DatasetLoader):
        with probing():
            parts = _of_dataset(loader, {part.removeprefix(f"{split} "): x for part, x in expected.items()})
    else:
        arrays = arrays_of(loader, data_input, label_input)
        parts = {repr(name): _of_array(array) for name, array in arrays.items()}
    return {
        f"{split} {part}": value
        for part, value in ({"sample count": str(sampler_of(loader).stored)} | parts).items()
    }


def differing(then: Digest, now: Digest) -> list[str]:
    return [part for part, value in now.items() if then.get(part, value) != value]


def _spread(count: int, picks: int) -> list[int]:
    return [n * (count - 1) // max(picks - 1, 1) for n in range(picks)]


def _hashed(arrays: Iterable[np.ndarray]) -> str:
    running = hashlib.sha256()
    with np.errstate(over="ignore", invalid="ignore"):
        for array in arrays:
            running.update(np.ascontiguousarray(array.reshape(-1), "<f4").data)
    return running.hexdigest()[:16]


def _of_array(array: np.ndarray) -> str:
    if array.size <= _WHOLE_ELEMENTS:
        return _hashed([array])
    width = array.size // len(array)
    # Few enough rows that a mapped file is not read from end to end.
    picks = min(len(array), max(_FEWEST_ROWS, min(_WHOLE_ELEMENTS // width, 1 << 12)))
    return _hashed(np.asarray(array[row]) for row in _spread(len(array), picks))


def _of_dataset(loader: DatasetLoader, expected: Digest) -> Digest:
    """Items show what a random batcher hides, and batches what items that are names or numbers stand for."""
    count, batch = sampler_of(loader).stored, min(loader.batch_size, sampler_of(loader).stored)
    items = _spread(count, min(count, _ITEMS))
    rows = _spread(count, batch * min(ceil_div(_ITEMS, batch), count // batch))
    groups = [rows[start : start + batch] for start in range(0, len(rows), batch)]

    def batches() -> Iterator[Any]:
        return (loader.batcher(list(map(loader.get, group))) for group in groups)

    of_items = _steady(lambda: _of_fields(map(loader.get, items), "items"), expected)
    return of_items | _steady(lambda: _of_fields(batches(), f"batches of {batch}"), expected)


def _steady(draw: Callable[[], Digest], expected: Digest) -> Digest:
    """The parts that are the same in every draw."""
    parts = draw()
    for count in range(1, _DRAWS_IN_DOUBT):
        if count >= _DRAWS and not differing(expected, parts):
            break
        again = draw()
        parts = {part: value for part, value in parts.items() if again.get(part) == value}
    return parts


def _of_fields(values: Iterable[Any], name: str) -> Digest:
    fields: Digest = {}
    for value in values:
        for path, array in _numbers(value, name, _DEEPEST):
            chained = fields.get(path, "") + _hashed([array])
            fields[path] = hashlib.sha256(chained.encode()).hexdigest()[:16]
    return fields


def _numbers(value: Any, path: str, depth: int) -> Iterator[tuple[str, np.ndarray]]:
    """Text is left out, since it may be the path of a file that has moved."""
    if isinstance(value, Mapping | tuple):
        for key, part in (value.items() if isinstance(value, Mapping) else enumerate(value)) if depth else ():
            yield from _numbers(part, f"{path}[{key!r}]", depth - 1)
    elif isinstance(value, list):
        # A list is as long as its data, so its entries make one field, and count or not together.
        if all(isinstance(part, int | float) for part in value):
            yield path, np.array(value, "float64")
        else:
            for part in value if depth else ():
                yield from _numbers(part, path, depth - 1)
    elif (
        isinstance(value, int | float) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    ):
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            # Such as a tensor on a GPU, which is for the batcher to convert.
            return
        if array.dtype.kind in "biuf":
            yield path, array
