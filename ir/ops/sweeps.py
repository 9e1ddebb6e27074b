"""Recurrences whose states are summed where they are made. passes/shaping/chunk_recurrences.py emits these.

sweep   runs a `body` whose results all have one shape, and gives a summary of each, as its entry of
        `summaries` says. `axes` name the time, an axis to loop over, and one whose neighbours are worked on
        together. A sum over the time is one for each `chunk` steps, and over neighbours one for each `width`.
resume  lies only in such a body. It is a recurrence that begins each chunk from its third operand, which has
        the shape of a LAST summary. With `exclusive`, each step gives the state that it was handed.
"""

from collections.abc import Mapping
from enum import IntFlag
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..support.errors import CompileError
from ..types import Shape, TensorType, ceil_div
from .axes import mixed
from .base import Cost, Kind, Op, one_sweep, require, with_size

# A rough count, since `work` sees no attributes: elements of the body for each of a summary, and their flops.
_SPREAD, _FLOPS = 16, 16


class Summary(IntFlag):
    """The axes that are summed, or else which step of each chunk is kept."""

    TIME = 1
    LOOPED = 2
    NEIGHBOURS = 4
    FIRST = 8
    LAST = 16


class Cutting(NamedTuple):
    """A summary has the other axes first, and then the three that are named, in this order."""

    shape: Shape
    axes: Shape
    chunk: int
    width: int

    @staticmethod
    def of(shape: Shape, attrs: Mapping[str, Any]) -> "Cutting":
        return Cutting(shape, attrs["axes"], attrs["chunk"], attrs["width"])

    @property
    def attrs(self) -> dict[str, Any]:
        return {"axes": self.axes, "chunk": self.chunk, "width": self.width}

    @property
    def order(self) -> Shape:
        return *(axis for axis in range(len(self.shape)) if axis not in self.axes), *self.axes

    def runs(self, summary: int) -> tuple[int, int, int]:
        """Along each named axis, the elements that one of the summary stands for."""
        return (
            self.chunk if summary & (Summary.TIME | Summary.FIRST | Summary.LAST) else 1,
            self.shape[self.axes[1]] if summary & Summary.LOOPED else 1,
            self.width if summary & Summary.NEIGHBOURS else 1,
        )

    def shape_of(self, summary: int) -> Shape:
        sizes = [self.shape[axis] for axis in self.order]
        return *sizes[:-3], *map(ceil_div, sizes[-3:], self.runs(summary))

    def summarised(self, x: np.ndarray, summary: int) -> np.ndarray:
        """A short last chunk goes on with zeros."""
        x = x.transpose(self.order)
        for axis, run in enumerate(self.runs(summary), x.ndim - 3):
            padding = [(0, -size % run * (n == axis)) for n, size in enumerate(x.shape)]
            x = np.pad(x, padding).reshape(with_size(x.shape, axis, -1, run))
            keeps_one = summary & (Summary.FIRST | Summary.LAST)
            x = x.take(-bool(summary & Summary.LAST), axis + 1) if keeps_one else x.sum(axis + 1)
        return x


def _infer_sweep(*_: TensorType, body: Any, summaries: Shape, result: int = 0, **attrs: Any) -> TensorType:
    return TensorType(Cutting.of(body.types[result].shape, attrs).shape_of(summaries[result]))


def _needs_its_body(*_: Any, **__: Any) -> NoReturn:
    raise CompileError("only ir/reference.py can run a sweep's body")


def _work(y: TensorType, *operands: TensorType) -> Cost:
    elements = _SPREAD * max(x.size for x in (y, *operands))
    return Cost(_FLOPS * elements, [_SPREAD * x.size for x in operands], range(len(operands)))


def _infer_resume(a: TensorType, b: TensorType, starts: TensorType, **attrs: Any) -> TensorType:
    fits = a == b and starts.shape == Cutting.of(b.shape, attrs).shape_of(Summary.LAST)
    require(fits, "resume", "two operands of one type, and a start for each chunk", a, b, starts)
    return b


def _resume(
    a: np.ndarray, b: np.ndarray, starts: np.ndarray, reverse: int, exclusive: int, **attrs: Any
) -> np.ndarray:
    cutting = Cutting.of(b.shape, attrs)
    a, b, result = a.transpose(cutting.order), b.transpose(cutting.order), np.empty(b.shape)
    made, length = result.transpose(cutting.order), b.shape[-3]
    for number, first in enumerate(range(0, length, cutting.chunk)):
        state, steps = starts[..., number, :, :], range(first, min(first + cutting.chunk, length))
        if reverse and len(steps) < cutting.chunk:
            # The steps beyond the end have a factor of zero.
            state = np.zeros_like(state)
        for t in steps[:: -1 if reverse else 1]:
            factor, before = a[..., t, :, :], state
            state = np.where((factor == 0) | (before == 0), 0, factor * before) + b[..., t, :, :]
            made[..., t, :, :] = before if exclusive else state
    return result


OPS = [
    Op(
        "sweep",
        Kind.OTHER,
        _infer_sweep,
        _needs_its_body,
        axes=mixed,
        work=_work,
        results=("sweep",),
        count=lambda summaries, **_: len(summaries),
    ),
    Op("resume", Kind.OTHER, _infer_resume, _resume, axes=mixed, work=one_sweep),
]
