"""Resampling along one axis: each result is a weighted sum of a few inputs at fixed positions."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....ir.ops.base import with_size
from ...graph import Graph
from ...sizes import Dim, names_in
from ...tensor import Tensor
from .refusals import UnsupportedError, refuse_unless

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Crop(NamedTuple):
    """The part of an axis that is resampled, in fractions of it, and the value of what lies outside."""

    start: float
    stop: float
    beyond: float


class Resampling(NamedTuple):
    """In the terms of ONNX's Resize. PyTorch's nearest is asymmetric, with float32's rounding errors."""

    mode: str
    coordinates: str
    rounding: str = "floor"
    cubic_slope: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    crop: Crop | None = None


def _sources(how: Resampling, size: int, count: int, scale: float) -> np.ndarray:
    """Where in the input each result lies."""
    at = np.arange(count, dtype="float64")
    if how.crop is not None:
        share = at / (count - 1) if count > 1 else at + 0.5
        return (how.crop.start + share * (how.crop.stop - how.crop.start)) * (size - 1)
    match how.coordinates:
        case "asymmetric":
            return at / scale
        case "pytorch_nearest":
            return (at.astype("float32") * np.float32(1 / scale)).astype("float64")
        case "align_corners":
            return at * (size - 1) / (count - 1) if count > 1 else at
        case "pytorch_half_pixel" if count == 1:
            return at
        case "half_pixel" | "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / (scale * size)) + (at + 0.5) / scale - 0.5
    raise UnsupportedError(f"the coordinate mode {how.coordinates!r} is not supported")


def _weights(distance: np.ndarray, how: Resampling) -> np.ndarray:
    if how.mode == "linear":
        return np.maximum(1 - distance, 0)
    near = ((how.cubic_slope + 2) * distance - (how.cubic_slope + 3)) * distance**2 + 1
    far = how.cubic_slope * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [near, far])


def _repeats(how: Resampling, scale: float) -> bool:
    """Whether each input is just repeated."""
    centred = "half_pixel" in how.coordinates and how.rounding.startswith("round")
    floored = how.coordinates in ("asymmetric", "pytorch_nearest") and how.rounding == "floor"
    return how.mode == "nearest" and scale == int(scale) and (centred or floored)


def resized(g: Graph, x: Tensor, axis: int, count: Dim, scale: float | None, how: Resampling) -> Tensor:
    """To `count` elements along the axis. `scale` is `count / size` if the model gives none."""
    size = x.shape[axis]
    refuse_unless(how.mode in ("nearest", "linear", "cubic"), f"the mode {how.mode!r} is not supported")
    if scale is None and not names_in((size, count)):
        scale = count / size
    elif scale is None and not names_in(count // size):
        scale = count // size
    if count == size and scale == 1 and (how.crop is None or how.crop[:2] == (0, 1)):
        return x
    if scale is not None and _repeats(how, scale):
        column = g.reshape(x, with_size(x.shape, axis, size, 1))
        repeated = g.broadcast_to(column, with_size(x.shape, axis, size, int(scale)))
        return g.reshape(repeated, with_size(x.shape, axis, count))
    if scale is None or names_in((size, count)):
        raise UnsupportedError(
            "a named size can only be resized to its nearest neighbours, a whole number of times"
        )
    sources = _sources(how, size, count, scale)
    x = _sampled(g, x, axis, sources, scale, how)
    if how.crop is None:
        return x
    outside = ((sources < 0) | (sources > size - 1)).reshape(-1, *(1,) * (len(x.shape) - axis - 1))
    return g.where(outside, how.crop.beyond, x)


def _sampled(g: Graph, x: Tensor, axis: int, sources: np.ndarray, scale: float, how: Resampling) -> Tensor:
    size = x.shape[axis]
    if how.mode == "nearest":
        # Rounding first keeps a source that should be whole from falling just short.
        return g.take(x, np.clip(_ROUNDINGS[how.rounding](sources.round(9)), 0, size - 1).astype(int), axis)
    sharpness = min(scale, 1) if how.antialias else 1
    reach = math.ceil((1 if how.mode == "linear" else 2) / sharpness)
    taps = np.floor(sources).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    weights = _weights(np.abs(taps - sources) * sharpness, how)
    if how.excludes_outside:
        weights *= (taps >= 0) & (taps < size)
    weights = (weights / weights.sum(0)).reshape(*taps.shape, *(1,) * (len(x.shape) - axis - 1))
    terms = [g.take(x, at, axis) * w for at, w in zip(np.clip(taps, 0, size - 1), weights, strict=True)]
    return functools.reduce(g.add, terms)
