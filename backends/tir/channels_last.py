"""The three convolutions on NHWC images and OHWI weights, as products whose operands run along channels."""

import math
from collections.abc import Callable

from tvm import tirx

from ...ir.kernel import Kernel
from ...ir.ops.contraction import part_length
from ...ir.types import ceil_div
from .contraction import Contraction, Convolution, Reader
from .evaluator import Evaluator
from .index import Guard, Index, exact_quotient, flatten, unflatten, within
from .writer import Expr, Writer, integer


class _ChannelsLast(Convolution):
    """`taps` is the shape of the axis, k or n, that runs over a window and then a group's channels."""

    along_k: tuple[bool, bool]
    taps: tuple[int, ...]

    def runs_along_k(self, read: Reader, extent: int) -> bool:
        return self.along_k[read == self.b]

    def _pixel(self, e: Evaluator, group: Index, at: list[Index], tap: Index, guard: Guard) -> Expr:
        """What a tap meets in the left operand, at one (image, row, column) of the convolution's result."""
        (image, *pixel), (*offsets, channel) = at, unflatten(tap, self.taps)
        for axis in (0, 1):
            i = pixel[axis] * self.stride[axis] + offsets[axis] * self.dilation[axis] - self.padding[axis]
            pixel[axis], guard = within(i, self.shapes[0][1 + axis], guard)
        return e.at(self.left, (image, *pixel, group * self.taps[2] + channel), guard)


class _Forward(_ChannelsLast):
    """Groups are the batch, m runs over pixels, and n over a group's filters."""

    along_k = True, True

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        *self.pixels, channels = self.node.type.shape
        self.taps = self.shapes[1][1:]
        self.batch, self.m, self.n = self.groups, math.prod(self.pixels), channels // self.groups
        self.k = math.prod(self.taps)

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        return self._pixel(e, batch, unflatten(m, self.pixels), k, guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        return e.masked(self.right, flatten((batch, n, k), (self.batch, self.n, self.k)), guard)

    def position(self, batch: Index, m: Index, n: Index) -> Index:
        return flatten((m, batch, n), (self.m, self.batch, self.n))


class _InputGradient(_ChannelsLast):
    """A pixel meets only the taps in step with it, so each phase of the stride is a product of its own.

    The batch runs over groups and phases, m over a phase's pixels, and k over its taps and the filters.
    """

    along_k = True, False

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        images, *self.size, channels = self.node.type.shape
        filters, *self.window, _ = self.shapes[1]
        self.common = [math.gcd(*pair) for pair in zip(self.stride, self.dilation, strict=True)]
        # From one of a phase's taps to the next.
        self.gaps = [stride // common for stride, common in zip(self.stride, self.common, strict=True)]
        self.pixels = (images, *map(ceil_div, self.size, self.stride))
        self.taps = (*map(ceil_div, self.window, self.gaps), filters // self.groups)
        self.batch, self.n = self.groups * math.prod(self.stride), channels // self.groups
        self.m, self.k = math.prod(self.pixels), math.prod(self.taps)

    def _first_tap(self, phase: Index, axis: int, guard: Guard) -> tuple[Index, Index, Guard]:
        """With how far ahead of a pixel it reads the gradient. The guard fails if the phase has no taps."""
        gap, spread = self.gaps[axis], self.dilation[axis] // self.common[axis]
        offset, guard = exact_quotient(phase + self.padding[axis], self.common[axis], guard)
        first = offset * pow(spread, -1, gap) % gap
        return first, offset // gap - first * spread // gap, guard

    def _term(self, batch: Index, k: Index, guard: Guard) -> tuple[Index, list[Index], list[Index], Guard]:
        """Its filter, its tap, and how far from a pixel the gradient that it reads lies."""
        (group, phase), (*counts, filter) = self._phase(batch), unflatten(k, self.taps)
        taps, shifts = [], []
        for axis in (0, 1):
            first, ahead, guard = self._first_tap(phase[axis], axis, guard)
            tap, guard = within(first + counts[axis] * self.gaps[axis], self.window[axis], guard)
            taps.append(tap)
            shifts.append(ahead - counts[axis] * (self.dilation[axis] // self.common[axis]))
        return group * self.taps[2] + filter, taps, shifts, guard

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        filter, _, shifts, guard = self._term(batch, k, guard)
        image, *at = unflatten(m, self.pixels)
        for axis in (0, 1):
            at[axis], guard = within(at[axis] + shifts[axis], self.shapes[0][1 + axis], guard)
        return e.at(self.left, (image, *at, filter), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        filter, taps, _, guard = self._term(batch, k, guard)
        return e.at(self.right, (filter, *taps, n), guard)

    def place(self, batch: Index, m: Index, n: Index, guard: Guard) -> tuple[Index, Guard]:
        (group, phase), (image, *at) = self._phase(batch), unflatten(m, self.pixels)
        for axis in (0, 1):
            at[axis], guard = within(at[axis] * self.stride[axis] + phase[axis], self.size[axis], guard)
        return flatten((image, *at, group * self.n + n), self.node.type.shape), guard

    def trips(self, writer: Writer, batch: Index, depth: int) -> tuple[Index, Callable[[Index], Index]]:
        """Where the gaps do not divide the window, some phases have a row or a column of taps fewer."""
        per_tap, rest = divmod(self.taps[2], depth)
        firsts = (
            self._first_tap(phase, axis, frozenset())[0] for axis, phase in enumerate(self._phase(batch)[1])
        )
        spans = zip(firsts, self.window, self.gaps, strict=True)
        rows, columns = ((window + gap - 1 - first) // gap for first, window, gap in spans)
        if rest or not (rows.terms or columns.terms):
            return super().trips(writer, batch, depth)
        across, most = writer.let(writer.index(columns)), self.taps[1]
        count = Index.variable(writer.let(writer.index(rows) * across), self.taps[0] * most + 1)

        def start(trip: Index) -> Index:
            tap, part = divmod(trip, per_tap)
            if columns.terms and most > 1:
                # Each whole row before this tap has left one out.
                rows_before = tirx.Select(across < most, writer.index(tap // (most - 1)), integer(0))
                tap = Index.variable(writer.let(writer.index(tap) + rows_before), 2 * tap.hi + 1)
            return (tap * per_tap + part) * depth

        return count * per_tap, start


class _WeightGradient(_ChannelsLast):
    """The batch runs over parts and groups, m over filters, n over their weights, and k over pixels."""

    along_k = False, False

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.operands = self.right, self.left
        *self.pixels, filters = self.shapes[1]
        self.parts, self.taps = self.node.attr["parts"], self.node.type.shape[1:]
        self.batch, self.m, self.n = self.parts * self.groups, filters // self.groups, math.prod(self.taps)
        self.k = part_length(math.prod(self.pixels), self.parts)

    def _locate(self, batch: Index, k: Index, guard: Guard) -> tuple[Index, Index, Guard]:
        part, group = unflatten(batch, (self.parts, self.groups))
        return group, *within(part * self.k + k, math.prod(self.pixels), guard)

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        group, pixel, guard = self._locate(batch, k, guard)
        return e.masked(self.right, (pixel * self.groups + group) * self.m + m, guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        group, pixel, guard = self._locate(batch, k, guard)
        return self._pixel(e, group, unflatten(pixel, self.pixels), n, guard)


CONVOLUTIONS: dict[str, type[Contraction]] = {
    "conv2d": _Forward,
    "conv2d_input_grad": _InputGradient,
    "conv2d_weight_grad": _WeightGradient,
}
