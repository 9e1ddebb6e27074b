"""Sorting and searching, along the last axis. They compare int32 keys, which `sort_key` makes of floats.

A sort is stable, carries a payload with each key, and gives only the first `count` of each.
"""

from typing import Any

import numpy as np

from ..types import TensorType
from .axes import Fate, Fates, Role, along, kept
from .base import Cost, Kind, Op, require

LAST_KEY = 2**31 - 1
_RESULTS = "keys", "payload"


def _infer_key(x: TensorType) -> TensorType:
    require(x.dtype == "float32", "sort_key", "float32", x)
    return TensorType(x.shape, "int32")


def _key(x: np.ndarray) -> np.ndarray:
    size = np.asarray(np.abs(x), "float32").view("int32")
    return np.where(np.isnan(x), LAST_KEY, np.where(x < 0, -size, size))


def _key_code(m: Any, x: Any) -> Any:
    bits = m.let(m.to_bits(x, "int32"))
    last = m.literal(LAST_KEY, "int32")
    size = m.let(bits & last)
    return m.select(m.is_nan(x), last, m.select(m.less(bits, m.literal(0, "int32")), -size, size))


def _sorting(name: str, joined: int, steps: int) -> Op:
    """It sorts the last `joined` axes as one, in about `steps` operations an element."""

    def infer(keys: TensorType, payload: TensorType, count: int, result: int = 0) -> TensorType:
        require(keys == payload and keys.dtype == "int32", name, "int32 of one shape", keys, payload)
        return TensorType((*keys.shape[:-joined], count), "int32")

    def reference(keys: np.ndarray, payload: np.ndarray, count: int, result: int = 0) -> np.ndarray:
        rows = [each.reshape(*keys.shape[:-joined], -1) for each in (keys, payload)]
        return np.take_along_axis(rows[result], np.argsort(rows[0], -1, "stable")[..., :count], -1)

    def axes(y: TensorType, *_: TensorType, **__: Any) -> Fates:
        last = len(y.shape) - 1
        return [(*kept(*range(last)), *[Fate(Role.MIXED)] * (joined - 1), Fate(Role.MIXED, last))] * 2

    def work(y: TensorType, keys: TensorType, payload: TensorType) -> Cost:
        return Cost(steps * keys.size, [joined * keys.size, y.size])

    results = tuple(f"{name}_{each}" for each in _RESULTS)
    return Op(name, Kind.OTHER, infer, reference, axes=axes, work=work, results=results)


def _infer_search(rows: TensorType, keys: TensorType, right: bool) -> TensorType:
    fits = rows.dtype == keys.dtype == "int32" and bool(rows.shape)
    fits = fits and (len(rows.shape) == 1 or (rows.shape[:-1], 1) == (keys.shape[:-1], bool(keys.shape)))
    require(fits, "search", "one sorted row, or one for each row of values", rows, keys)
    return keys


def _search(rows: np.ndarray, keys: np.ndarray, right: bool) -> np.ndarray:
    rows = rows.reshape(-1, rows.shape[-1])
    pairs = zip(rows, keys.reshape(len(rows), -1), strict=True)
    found = [np.searchsorted(np.sort(row), own, "right" if right else "left") for row, own in pairs]
    return np.reshape(found, keys.shape)


def _search_work(y: TensorType, rows: TensorType, keys: TensorType) -> Cost:
    probes = y.size * rows.shape[-1].bit_length()
    return Cost(4 * probes, [probes, y.size])


OPS = [
    # Zeros of either sign are equal, and so are all NaNs, which come last.
    Op("sort_key", Kind.POINTWISE, _infer_key, _key, code=_key_code, flops=6),
    _sorting("sort", 1, 100),
    # Of [..., 2, length], where each of the two runs is in order already.
    _sorting("merge", 2, 20),
    # How many of a sorted row's keys are less than each key, or with `right` not greater.
    Op(
        "search",
        Kind.OTHER,
        _infer_search,
        _search,
        axes=lambda y, rows, keys, right: [
            (*kept(*range(len(rows.shape) - 1)), Fate(Role.MIXED)),
            along(Role.KEPT, keys),
        ],
        work=_search_work,
    ),
]
