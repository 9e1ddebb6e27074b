"""Resampling along one axis: each result is a weighted sum of a few inputs, its taps, at fixed positions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .sizes import Dim, names_in

ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}

# How far each filter reaches to either side, in inputs.
SUPPORTS = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3}


def _corner_step(size: int, count: int) -> float:
    return (size - 1) / (count - 1) if count > 1 else 0


# Where in the input the results `at` lie.
COORDINATES: dict[str, Callable[[np.ndarray, int, int, float], np.ndarray]] = {
    "asymmetric": lambda at, size, count, scale: at / scale,
    "align_corners": lambda at, size, count, scale: at * (size - 1) / max(count - 1, 1),
    "half_pixel": lambda at, size, count, scale: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, size, count, scale: (at + 0.5) / scale - 0.5 if count > 1 else at,
    "half_pixel_symmetric": lambda at, size, count, scale: size / 2 + (at + 0.5 - count / 2) / scale - 0.5,
    # These two have float32's rounding errors, which decide what is nearest.
    "pytorch_nearest": lambda at, size, count, scale: at.astype("float32") * np.float32(1 / scale),
    "pytorch_nearest_exact": lambda at, size, count, scale: (
        (at + 0.5).astype("float32") * np.float32(1 / scale)
    ),
    "pytorch_antialiased_corners": lambda at, size, count, scale: (
        (at + 0.5) * _corner_step(size, count) - 0.5
    ),
}


class Crop(NamedTuple):
    """The part of an axis that is resampled, in fractions of it, and the value of what lies outside."""

    start: float
    stop: float
    beyond: float


class Resampling(NamedTuple):
    """In the terms of ONNX's Resize, with additions for PyTorch."""

    mode: str
    coordinates: str
    rounding: str = "floor"
    cubic_slope: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    crop: Crop | None = None
    # PyTorch ignores a factor that leaves the size as it is, except in plain bicubic mode.
    keeps_equal_size: bool = False

    def repeats(self, scale: float) -> bool:
        """Whether each input is just repeated."""
        centred = "half_pixel" in self.coordinates and self.rounding.startswith("round")
        floored = self.coordinates.startswith(("asymmetric", "pytorch_nearest")) and self.rounding == "floor"
        return self.mode == "nearest" and scale == int(scale) and (centred or floored)

    def taps(self, size: Dim, count: Dim, scale: float | None) -> Dim:
        """How many are enough for each result."""
        support = SUPPORTS[self.mode]
        if not (self.antialias and support):
            return 2 * support or 1
        if not names_in((size, count)):
            return 2 * math.ceil(support * _widening(self, size, count, scale or count / size))
        if scale is not None and self.coordinates != "pytorch_antialiased_corners":
            return 2 * math.ceil(support / min(scale, 1))
        return 2 * support * ((size - 1) // (count - 1 + 1 // count) + 1)


def cubic_near(distance: Any, slope: float) -> Any:
    return ((slope + 2) * distance - (slope + 3)) * distance**2 + 1


def cubic_far(distance: Any, slope: float) -> Any:
    return slope * (distance - 1) * (distance - 2) ** 2


def _widening(how: Resampling, size: int, count: int, scale: float) -> float:
    step = _corner_step(size, count) if how.coordinates == "pytorch_antialiased_corners" else 1 / scale
    return max(step, 1) if how.antialias else 1


def _sources(how: Resampling, size: int, count: int, scale: float) -> np.ndarray:
    at = np.arange(count, dtype="float64")
    if how.crop is None:
        return COORDINATES[how.coordinates](at, size, count, scale).astype("float64")
    start, stop, _ = how.crop
    return (start + (at / (count - 1) if count > 1 else at + 0.5) * (stop - start)) * (size - 1)


def _filter(distance: np.ndarray, how: Resampling) -> np.ndarray:
    if how.mode == "linear":
        return np.maximum(1 - distance, 0)
    if how.mode == "lanczos":
        return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)
    near, far = cubic_near(distance, how.cubic_slope), cubic_far(distance, how.cubic_slope)
    return np.select([distance <= 1, distance < 2], [near, far])


def resampling_table(
    part: str, fields: tuple[Any, ...], size: int, count: int, scale: float | None, taps: int
) -> np.ndarray:
    """The "positions" or the "weights", as [taps, count], or which results lie "outside" a crop."""
    how = Resampling(*fields)
    scale = count / size if scale is None or (how.keeps_equal_size and count == size) else scale
    sources = _sources(how, size, count, scale)
    if part == "outside":
        return ((sources < 0) | (sources > size - 1))[None]
    if how.mode == "nearest":
        # Rounding first keeps a source that should be whole from falling just short.
        positions = ROUNDINGS[how.rounding](sources.round(9))[None]
    else:
        positions = np.floor(sources) + np.arange(1 - taps // 2, taps // 2 + 1)[:, None]
    if part == "positions":
        return np.clip(positions, 0, size - 1).astype("int32")
    weights = _filter(np.abs(positions - sources) / _widening(how, size, count, scale), how)
    if how.excludes_outside:
        weights *= (positions >= 0) & (positions < size)
    return (weights / weights.sum(0)).astype("float32")
