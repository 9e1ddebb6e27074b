"""The input gradient of a strided convolution, as one smaller product for each phase of the stride.

A pixel meets only the taps in step with it. Summing over all of them would mostly multiply zeros.
"""

import math

from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...tir.contraction import Convolution
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, flatten, unflatten, within
from ...tir.writer import Expr


class Phases(Convolution):
    """The batch runs over groups and phases, n over a phase's pixels, and k over channels and its taps."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        images, channels, *self.size = self.node.type.shape
        self.pixels = (images, *map(ceil_div, self.size, self.stride))
        self.taps = (self.shapes[0][1] // self.groups, *map(ceil_div, self.shapes[1][2:], self.stride))
        self.batch, self.m = self.groups * math.prod(self.stride), channels // self.groups
        self.n, self.k = math.prod(self.pixels), math.prod(self.taps)

    @staticmethod
    def suits(kernel: Kernel) -> bool:
        attr = kernel.nodes[kernel.anchors[0]].attr
        return kernel.name == "conv2d_input_grad" and max(attr["stride"]) > 1 and max(attr["dilation"]) == 1

    def _term(self, batch: Index, k: Index, guard: Guard) -> tuple[Index, list[Index], list[Index], Guard]:
        """Its channel, its tap, and how far from a pixel the gradient that it reads lies."""
        (group, phase), (channel, *counts) = self._phase(batch), unflatten(k, self.taps)
        taps, shifts = [], []
        for axis in (0, 1):
            ahead, first = divmod(phase[axis] + self.padding[axis], self.stride[axis])
            tap, guard = within(first + counts[axis] * self.stride[axis], self.shapes[1][2 + axis], guard)
            taps.append(tap)
            shifts.append(ahead - counts[axis])
        return group * self.taps[0] + channel, taps, shifts, guard

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        channel, taps, _, guard = self._term(batch, k, guard)
        return e.at(self.right, (channel, m, *taps), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        channel, _, shifts, guard = self._term(batch, k, guard)
        image, *at = unflatten(n, self.pixels)
        for axis in (0, 1):
            at[axis], guard = within(at[axis] + shifts[axis], self.shapes[0][2 + axis], guard)
        return e.at(self.left, (image, channel, *at), guard)

    def place(self, batch: Index, m: Index, n: Index, guard: Guard) -> tuple[Index, Guard]:
        """`position`, with a guard: where the stride does not divide the size, some phases end early."""
        (group, phase), (image, *at) = self._phase(batch), unflatten(n, self.pixels)
        for axis in (0, 1):
            at[axis], guard = within(at[axis] * self.stride[axis] + phase[axis], self.size[axis], guard)
        return flatten((image, group * self.m + m, *at), self.node.type.shape), guard
