"""Convolutions in the user's layout, and their two gradients, as matrix products."""

import math

from ...ir.kernel import Kernel
from .contraction import Contraction, Convolution
from .evaluator import Evaluator
from .index import Guard, Index, exact_quotient, flatten, unflatten, within
from .writer import Expr


class _ChannelsFirst(Convolution):
    """Groups are the batch, m runs over a group's channels, and the image is never unfolded in memory."""

    has_runs_across = False

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.operands, self.batch = (self.right, self.left), self.groups

    def _pixel(
        self, e: Evaluator, image: Index, channel: Index, at: list[Index], tap: list[Index], guard: Guard
    ) -> Expr:
        """The pixel of the left operand that a tap meets at one place of the convolution's result."""
        pixel = []
        for axis in (0, 1):
            i = at[axis] * self.stride[axis] + tap[axis] * self.dilation[axis] - self.padding[axis]
            i, guard = within(i, self.shapes[0][2 + axis], guard)
            pixel.append(i)
        return e.at(self.left, (image, channel, *pixel), guard)


class _ImageConvolution(_ChannelsFirst):
    """n runs over the pixels of every image of the result."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.images, channels, *self.size = self.node.type.shape
        self.m, self.n = channels // self.groups, self.images * math.prod(self.size)
        self.taps = (self.shapes[0][1] // self.groups, *self.shapes[1][2:])
        self.k = math.prod(self.taps)

    def position(self, batch: Index, m: Index, n: Index) -> Index:
        pixels = math.prod(self.size)
        image, pixel = unflatten(n, (self.images, pixels))
        return flatten((image, batch, m, pixel), (self.images, self.groups, self.m, pixels))


class _Forward(_ImageConvolution):
    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.right, flatten((batch, m, k), (self.batch, self.m, self.k)), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        (image, *at), (channel, *tap) = unflatten(n, (self.images, *self.size)), unflatten(k, self.taps)
        return self._pixel(e, image, batch * self.taps[0] + channel, at, tap, guard)


class _InputGradient(_ImageConvolution):
    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        channel, *tap = unflatten(k, self.taps)
        return e.at(self.right, (batch * self.taps[0] + channel, m, *tap), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        (image, *at), (channel, *tap) = unflatten(n, (self.images, *self.size)), unflatten(k, self.taps)
        source = []
        for axis in (0, 1):
            i = at[axis] + self.padding[axis] - tap[axis] * self.dilation[axis]
            i, guard = exact_quotient(i, self.stride[axis], guard)
            i, guard = within(i, self.shapes[0][2 + axis], guard)
            source.append(i)
        return e.at(self.left, (image, batch * self.taps[0] + channel, *source), guard)


class _WeightGradient(_ChannelsFirst):
    """The batch runs over parts and groups, n over a filter's weights, and k over a part's pixels."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        images, channels, *size = self.shapes[1]
        self.parts = self.node.attr["parts"]
        self.pixels, self.taps = (images // self.parts, *size), self.node.type.shape[1:]
        self.batch, self.m = self.parts * self.groups, channels // self.groups
        self.n, self.k = math.prod(self.taps), math.prod(self.pixels)

    def _locate(self, batch: Index, k: Index) -> tuple[Index, Index, list[Index]]:
        (part, group), (image, *at) = unflatten(batch, (self.parts, self.groups)), unflatten(k, self.pixels)
        return part * self.pixels[0] + image, group, at

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        image, group, at = self._locate(batch, k)
        return e.at(self.right, (image, group * self.m + m, *at), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        (image, group, at), (channel, *tap) = self._locate(batch, k), unflatten(n, self.taps)
        return self._pixel(e, image, group * self.taps[0] + channel, at, tap, guard)


CONVOLUTIONS: dict[str, type[Contraction]] = {
    "conv2d": _Forward,
    "conv2d_input_grad": _InputGradient,
    "conv2d_weight_grad": _WeightGradient,
}
