"""A matmul's operands as the boxes that Hopper's copy engine (TMA) brings to shared memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....ir.dtypes import is_half
from ....ir.kernel import Kernel
from ....ir.plan import TensorMap
from ....ir.types import ceil_div, round_up
from ...tir.index import Guard, Index, unflatten, within
from ...tir.views import contraction_of
from .strided import Axis, Digit, NotStrided, Piece, pieces_of, regrouped, reshaped, sliced, transposed

# Halves in a row of swizzled shared memory, and so the length of a box along memory.
STRIP = 64
_BATCH, _ACROSS, _K = range(3)
_MOST_AXES, _MOST_MAPS = 5, 16


class Runs(NamedTuple):
    """An axis of `number` runs, which no box may straddle. Tiles count with each padded to strips."""

    number: int
    length: int

    @staticmethod
    def of(extent: int, pieces: Sequence[Piece], axis: int) -> "Runs":
        breaks = [piece.axes[axis][-1].size for piece in pieces if len(piece.axes[axis]) > 1]
        if all(each % STRIP == 0 for each in breaks):
            return Runs(1, extent)
        length = math.gcd(*breaks)
        return Runs(extent // length, length)

    @property
    def pitch(self) -> int:
        return round_up(self.length, STRIP)

    @property
    def padded(self) -> int:
        return self.number * self.pitch if self.number > 1 else self.length

    def place(self, at: Index, guard: Guard) -> tuple[Index, Guard]:
        """Which element a padded index stands for, if any."""
        at, guard = within(at, self.padded, guard)
        if self.number == 1:
            return at, guard
        run, at = divmod(at, self.pitch)
        at, guard = within(at, self.length, guard)
        return run * self.length + at, guard


class Source:
    """A piece of an operand, by batch, across k and along k. If it is `turned`, memory runs across k."""

    def __init__(self, piece: Piece, runs: tuple[Runs, Runs]) -> None:
        self.piece, self.start, self._runs = piece, piece.starts[_ACROSS], runs
        self._axes = [piece.axes[_BATCH], *map(_in_runs, piece.axes[1:], runs)]
        self.turned = self._axes[_K][-1].stride != 1
        inner = [(axis, len(self._axes[axis]) - 1) for axis in (_K, _ACROSS)[:: -1 if self.turned else 1]]
        moving = [(a, i) for a, axis in enumerate(self._axes) for i, digit in enumerate(axis) if digit.stride]
        self._order = inner + [place for place in moving if place not in inner]
        first, *others = self._digits = [self._axes[axis][i] for axis, i in self._order]
        aligned = piece.offset % 8 == 0 and all(digit.stride and digit.stride % 8 == 0 for digit in others)
        if first.stride != 1 or not aligned or len(self._digits) > _MOST_AXES:
            raise NotStrided

    @property
    def is_even(self) -> bool:
        """Whether one stride leads all the way across k."""
        return len(self._axes[_ACROSS]) == 1

    def map(self, rows: int) -> TensorMap:
        """For boxes of this many rows of shared memory."""
        shape, strides = zip(*((digit.size, 2 * digit.stride) for digit in self._digits), strict=True)
        box = STRIP, rows, *(1 for _ in shape[2:])
        return TensorMap(self.piece.operand, 2 * self.piece.offset, shape, strides[1:], box)

    def corner(self, batch: Index, across: Index, k: Index) -> list[Index]:
        """A box's coordinates in the map, from padded indices."""
        sizes = [[digit.size for digit in axis] for axis in self._axes]
        for each, runs in zip(sizes[1:], self._runs, strict=True):
            if runs.number > 1:
                each[-1] = runs.pitch
        digits = list(map(unflatten, (batch, across - self.start, k), sizes))
        return [digits[axis][i] for axis, i in self._order]


def _in_runs(axis: Axis, runs: Runs) -> Axis:
    """With a run as its last digit, so that the engine pads each with zeros."""
    if runs.number == 1:
        return axis or (Digit(1, 8),)
    outer, inner = regrouped(axis, runs)
    return outer + inner


class Stretch(NamedTuple):
    """A part of k in which no concatenation has a seam, and the sources of both operands, in order."""

    trips: int
    sources: tuple[list[Source], list[Source]]


class Boxes:
    """across   the rows and the columns of the result
    turned   for each operand, whether its memory runs across k
    even     ... and whether its boxes may start anywhere across k, and not only at strips
    has_plain_k  whether k has no seam and no padding, so that a trip's number says where it starts
    """

    def __init__(self, kernel: Kernel) -> None:
        view = contraction_of(kernel)
        shapes = (view.batch, view.m, view.k), (view.batch, view.k, view.n)
        left, right = map(reshaped, (pieces_of(kernel, n) for n in view.node.args), view.shapes, shapes)
        sides = left, transposed(right, (0, 2, 1))
        self.batch = view.batch
        self.across = Runs.of(view.m, sides[0], _ACROSS), Runs.of(view.n, sides[1], _ACROSS)
        for side, runs in zip(sides, self.across, strict=True):
            seams = {piece.starts[_ACROSS] for piece in side} - {0}
            if any(piece.starts[_BATCH] for piece in side) or any(
                x % STRIP or runs.number > 1 for x in seams
            ):
                raise NotStrided
        cuts = sorted({view.k, *(piece.starts[_K] for side in sides for piece in side)})
        self.stretches = [self._stretch(sides, *each) for each in itertools.pairwise(cuts)]
        self.trips = sum(stretch.trips for stretch in self.stretches)
        self.has_plain_k = len(cuts) == 2 and Runs.of(view.k, [*sides[0], *sides[1]], _K).number == 1
        sources = [[each for stretch in self.stretches for each in stretch.sources[i]] for i in (0, 1)]
        self.turned = [side[0].turned for side in sources]
        self.even = [all(s.is_even and not s.start for s in side) for side in sources]
        mixed = any(each.turned != side[0].turned for side in sources for each in side)
        if mixed or sum(map(len, sources)) > _MOST_MAPS:
            raise NotStrided

    def _stretch(self, sides: Sequence[list[Piece]], start: int, stop: int) -> Stretch:
        parts = [sorted(sliced(side, _K, start, stop - start), key=lambda p: p.starts) for side in sides]
        runs = Runs.of(stop - start, [*parts[0], *parts[1]], _K)
        left, right = ([Source(piece, (self.across[i], runs)) for piece in parts[i]] for i in (0, 1))
        return Stretch(ceil_div(runs.padded, STRIP), (left, right))


@functools.lru_cache(maxsize=1024)
def boxes_of(kernel: Kernel) -> Boxes | None:
    """None unless both operands are halves that lie in memory in a way that the engine can follow."""
    dtypes = {kernel.nodes[arg].type.dtype for arg in kernel.nodes[kernel.anchors[0]].args}
    if kernel.name != "matmul" or len(dtypes) > 1 or not any(map(is_half, dtypes)):
        return None
    try:
        return Boxes(kernel)
    except NotStrided:
        return None
