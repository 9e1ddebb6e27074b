"""Tensors as PyTorch lays them out in memory. Memory is a tensor of one axis here."""

import math
from typing import NamedTuple

import numpy as np

from ....graph import Graph
from ....sizes import Dim, Dims, least, names_in, resolve
from ....tensor import Tensor
from ...common.refusals import refuse_unless

# Stands for a named size when strides are put in order.
_LONG = 10_007


def _guess(size: Dim) -> int:
    return resolve(size, dict.fromkeys(names_in(size), _LONG))


class Layout(NamedTuple):
    shape: Dims
    strides: Dims
    offset: Dim

    @property
    def axes(self) -> list[int]:
        """Those along which it moves in memory, from the longest stride to the shortest."""
        moving = (n for n, size in enumerate(self.shape) if size != 1 and self.strides[n] != 0)
        return sorted(moving, key=lambda n: (-_guess(self.strides[n]), -_guess(self.shape[n])))

    def span(self, axes: list[int] | None = None) -> Dim:
        """From its first element to its last, along these axes."""
        return 1 + sum((self.shape[n] - 1) * self.strides[n] for n in (self.axes if axes is None else axes))

    @property
    def is_dense(self) -> bool:
        axes = self.axes
        return all(self.strides[n] == self.span(axes[at + 1 :]) for at, n in enumerate(axes))

    def read_from(self, g: Graph, memory: Tensor, start: Dim) -> Tensor:
        """`start` is the offset of the memory's first element."""
        x, axes = memory[self.offset - start : self.offset - start + self.span()], self.axes
        if self.is_dense:
            x = g._reshape(x, tuple(self.shape[n] for n in axes))
        else:
            for at, n in enumerate(axes):
                x = g._unfolded(x, at, self.span(axes[at + 1 :]), self.strides[n])
                # Named sizes may write the count of windows in another way.
                x = g._reshape(x, (*x.shape[:at], self.shape[n], x.shape[-1]))
            x = x[..., 0]
        x = g.transpose(x, [axes.index(n) for n in sorted(axes)])
        x = g._reshape(x, tuple(size if n in axes else 1 for n, size in enumerate(self.shape)))
        return g._broadcast(x, self.shape)

    def laid_out(self, g: Graph, x: Tensor) -> Tensor:
        """The memory from its first element to its last, with zeros in any gaps."""
        axes = self.axes
        x = x[tuple(slice(None) if n in axes else 0 for n in range(len(self.shape)))]
        x = g.transpose(x, [sorted(axes).index(n) for n in axes])
        if self.is_dense:
            return g._reshape(x, (self.span(),))
        x = x[..., None]
        for at, n in reversed(list(enumerate(axes))):
            gap = self.strides[n] - x.shape[-1]
            refuse_unless(_guess(gap) >= 0, "a tensor whose axes overlap in memory is not supported")
            x = g.pad(x, [*((0, 0) for _ in x.shape[1:]), (0, gap)])
            x = g._reshape(x, (*x.shape[:at], self.shape[n] * self.strides[n]))[..., : self.span(axes[at:])]
        return x

    def holds(self, other: "Layout") -> bool:
        """Whether it has each element of `other`. With named sizes, the build checks the two ends."""
        start = other.offset - self.offset
        margins = start, self.span() - start - other.span()
        if names_in((tuple(self), tuple(other))):
            return self.is_dense and all(least(-margin) <= 0 for margin in margins)
        if min(margins) < 0 or self.is_dense:
            return min(margins) >= 0
        own = np.zeros(self.span(), bool)
        np.lib.stride_tricks.as_strided(own, self.shape, self.strides)[...] = True
        return bool(np.lib.stride_tricks.as_strided(own[start:], other.shape, other.strides).all())

    @property
    def repeats(self) -> bool:
        return math.prod(self.shape[n] for n in self.axes) != math.prod(self.shape)
