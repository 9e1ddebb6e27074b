"""A kernel's node as strided memory, where it only rearranges the kernel's inputs."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....ir.kernel import Kernel
from ....ir.types import Shape, ceil_div, with_rank


class NotStrided(Exception):
    pass


class Digit(NamedTuple):
    size: int
    stride: int


# An index along an axis is a number with these digits, the most significant first. None has a size of 1.
Axis = tuple[Digit, ...]


def _merged(digits: Iterable[Digit]) -> Axis:
    found: list[Digit] = []
    for size, stride in digits:
        if found and found[-1].stride == size * stride:
            found[-1] = Digit(found[-1].size * size, stride)
        elif size > 1:
            found.append(Digit(size, stride))
    return tuple(found)


def regrouped(digits: Iterable[Digit], shape: Sequence[int]) -> tuple[Axis, ...]:
    """The same elements in the same order, as axes of these sizes."""
    rest, axes = list(_merged(digits)), []
    for wanted in reversed(shape):
        axis: Axis = ()
        while wanted > 1:
            size, stride = rest.pop()
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                raise NotStrided
            if size > taken:
                rest.append(Digit(size // taken, stride * taken))
            axis, wanted = (Digit(taken, stride), *axis), wanted // taken
        axes.append(axis)
    return tuple(reversed(axes))


class Piece(NamedTuple):
    """The part of a node that has its corner at `starts`, and lies `offset` elements into an operand."""

    operand: int
    offset: int
    starts: Shape
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(digit.size for digit in axis) for axis in self.axes)

    def along(self, axis: int, start: int, digits: Axis) -> "Piece":
        return self._replace(
            starts=(*self.starts[:axis], start, *self.starts[axis + 1 :]),
            axes=(*self.axes[:axis], digits, *self.axes[axis + 1 :]),
        )


def pieces_of(kernel: Kernel, n: int) -> list[Piece]:
    """They cover the node and do not overlap. Only a concatenation has several."""
    node = kernel.nodes[n]
    shape, attr = node.type.shape, node.attr
    if node.op == "slot":
        return [Piece(n, 0, (0,) * len(shape), regrouped([Digit(node.type.size, 1)], shape))]
    if node.op == "concat":
        axis = attr["axis"]
        starts = itertools.accumulate((kernel.nodes[arg].type.shape[axis] for arg in node.args), initial=0)
        return [
            piece.along(axis, start + piece.starts[axis], piece.axes[axis])
            for arg, start in zip(node.args, starts, strict=False)
            for piece in pieces_of(kernel, arg)
        ]
    if node.op not in ("reshape", "transpose", "broadcast_to", "slice"):
        raise NotStrided
    pieces, before = pieces_of(kernel, node.args[0]), kernel.nodes[node.args[0]].type.shape
    if node.op == "reshape":
        return reshaped(pieces, before, shape)
    if node.op == "transpose":
        return transposed(pieces, attr["axes"])
    if node.op == "slice":
        for axis, (start, step, size) in enumerate(zip(attr["starts"], attr["steps"], shape, strict=True)):
            pieces = sliced(pieces, axis, start, size, step)
        return pieces
    padded = with_rank(before, len(shape))
    pieces = reshaped(pieces, before, padded)
    for axis, size in enumerate(shape):
        if size > padded[axis]:
            pieces = [piece.along(axis, 0, (Digit(size, 0),)) for piece in pieces]
    return pieces


def transposed(pieces: Sequence[Piece], order: Shape) -> list[Piece]:
    return [
        piece._replace(starts=tuple(piece.starts[i] for i in order), axes=tuple(piece.axes[i] for i in order))
        for piece in pieces
    ]


def reshaped(pieces: Sequence[Piece], before: Shape, after: Shape) -> list[Piece]:
    """An axis that is cut into pieces must begin where one of the new axes does, and cut that evenly."""
    beginnings = {math.prod(after[:axis]): axis for axis in range(len(after)) if after[axis] > 1}
    found = []
    for piece in pieces:
        starts, shape = [0] * len(after), list(after)
        for old, (start, size, whole) in enumerate(zip(piece.starts, piece.shape, before, strict=True)):
            if size < whole:
                new = beginnings.get(math.prod(before[:old]))
                if new is None or math.gcd(start, size) * after[new] % whole:
                    raise NotStrided
                starts[new], shape[new] = start * after[new] // whole, size * after[new] // whole
        if math.prod(shape) != math.prod(piece.shape):
            raise NotStrided
        axes = regrouped(itertools.chain(*piece.axes), shape)
        found.append(piece._replace(starts=tuple(starts), axes=axes))
    return found


def sliced(pieces: Sequence[Piece], axis: int, start: int, size: int, step: int = 1) -> list[Piece]:
    """Of an axis with several digits, only whole runs of the first can be taken."""
    if step < 1:
        raise NotStrided
    found = []
    for piece in pieces:
        ahead, length = piece.starts[axis] - start, piece.shape[axis]
        first, stop = max(ceil_div(ahead, step), 0), min(ceil_div(ahead + length, step), size)
        if first >= stop:
            continue
        top, *rest = piece.axes[axis] or [Digit(1, 0)]
        skipped, unit = first * step - ahead, length // top.size
        if rest and (step > 1 or skipped % unit or (stop - first) % unit):
            raise NotStrided
        digits = _merged([Digit((stop - first) // unit, top.stride * step), *rest])
        moved = piece._replace(offset=piece.offset + skipped // unit * top.stride)
        found.append(moved.along(axis, first, digits))
    return found
