"""Resizing along one axis, with options that come from a file."""

from ...graph import Graph
from ...resampling import COORDINATES, ROUNDINGS, SUPPORTS, Crop, Resampling
from ...sizes import Dim
from ...tensor import Tensor
from .refusals import refuse_unless

__all__ = ["Crop", "Resampling", "resized"]


def resized(g: Graph, x: Tensor, axis: int, count: Dim, scale: float | None, how: Resampling) -> Tensor:
    """To `count` elements along the axis. `scale` is `count / size` if the model gives none."""
    refuse_unless(how.mode in SUPPORTS, f"the mode {how.mode!r} is not supported")
    refuse_unless(how.rounding in ROUNDINGS, f"the rounding {how.rounding!r} is not supported")
    known = how.crop is not None or how.coordinates in COORDINATES
    refuse_unless(known, f"the coordinate mode {how.coordinates!r} is not supported")
    return g._resized(x, axis, count, scale, how)
