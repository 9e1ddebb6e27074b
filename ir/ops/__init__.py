"""The operator table: every primitive that may appear in the IR."""

from . import (
    attention,
    collectives,
    contraction,
    gather,
    grouped,
    leaves,
    loops,
    movement,
    ordering,
    pair_dropout,
    pointwise,
    recomputation,
    reduce,
    running,
    sweeps,
    unpack,
    widths,
    words,
)
from .base import ANCHORS, Kind, Op

_GROUPS = (
    leaves,
    pointwise,
    words,
    widths,
    movement,
    gather,
    unpack,
    reduce,
    running,
    sweeps,
    ordering,
    pair_dropout,
    contraction,
    grouped,
    attention,
    loops,
    recomputation,
    collectives,
)

OPS: dict[str, Op] = {op.name: op for group in _GROUPS for op in group.OPS}

__all__ = ["ANCHORS", "OPS", "Kind", "Op"]
