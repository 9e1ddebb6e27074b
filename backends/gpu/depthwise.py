"""The template for depthwise convolutions with the channels last, and for their two gradients.

No channel meets another, so there is no product of matrices. A thread takes four neighbouring channels of a
strip of pixels, and one row of the window at a time: each pixel that it loads serves all that row's taps.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.ops.contraction import part_length, suits_strips
from ...ir.support.errors import DeviceError
from ...ir.types import ceil_div
from ..tir.index import ALWAYS, NEVER, Guard, Index, below, exact_quotient, flatten, unflatten, within
from ..tir.writer import Array, Expr
from .block import THREADS, Block, pack, unpack
from .columns import LANES

_QUAD_BYTES = 4 * LANES
_LONGEST_STRIP = 16
# Pixels in a thread's registers, loaded or summed, beyond which too few threads fit a multiprocessor.
_ROOMY = 22


class _Geometry:
    """The strips cover `pixels`: those of the kernel's result, or those that a weight gradient sums over."""

    def __init__(self, kernel: Kernel) -> None:
        self.anchor = kernel.anchors[0]
        node = kernel.nodes[self.anchor]
        self.left, self.right = node.args
        self.stride, self.padding, self.dilation = (node.attr[x] for x in ("stride", "padding", "dilation"))
        self.sums_pixels, self.spreads = node.op == "conv2d_weight_grad", node.op == "conv2d_input_grad"
        made, self.source, other = (kernel.nodes[n].type.shape for n in (self.anchor, *node.args))
        weights, covered = (made, other) if self.sums_pixels else (other, made)
        self.pixels, self.channels, self.window = covered[:3], covered[3], weights[1:3]
        self.taps, self.parts = math.prod(self.window), node.attr.get("parts", 1)

    def meetings(self, strip: int) -> list[tuple[int, int, int]]:
        """(pixel of a strip, tap of a row, column of the left operand) for the first strip's products."""
        stride, padding, dilation = self.stride[1], self.padding[1], self.dilation[1]
        pairs = itertools.product(range(strip), range(self.window[1]))
        if not self.spreads:
            return [(pixel, tap, pixel * stride + tap * dilation - padding) for pixel, tap in pairs]
        spread = ((pixel, tap, pixel + padding - tap * dilation) for pixel, tap in pairs)
        return [(pixel, tap, column // stride) for pixel, tap, column in spread if column % stride == 0]

    def shift(self, strip: int) -> int:
        """How many columns of the left operand lie between one strip and the next."""
        return strip // self.stride[1] if self.spreads else strip * self.stride[1]


@dataclass(frozen=True)
class Depthwise:
    """A block takes `quads` runs of four channels, and a thread `strip` pixels of a row at a time."""

    quads: int
    strip: int

    @property
    def instruction(self) -> str:
        """For the build's report."""
        return "depthwise, so no product of matrices"

    def blocks(self, kernel: Kernel) -> int:
        view = _Geometry(kernel)
        images, rows, columns = view.pixels
        strips = images * rows * ceil_div(columns, self.strip)
        each = view.parts if view.sums_pixels else ceil_div(strips, THREADS // self.quads)
        return each * ceil_div(view.channels, self.quads * LANES)

    def emit(self, kernel: Kernel, block: Block) -> None:
        (_WeightGradient if _Geometry(kernel).sums_pixels else _Image)(self, kernel, block).emit()

    def teams(self, view: _Geometry) -> int:
        """Of a weight gradient's block. A team has a thread for each quad and each row of the window."""
        return min(THREADS // (self.quads * view.window[0]), 8)

    def shared_quads(self, view: _Geometry) -> int:
        return self.quads * (self.teams(view) * view.taps if view.sums_pixels else view.taps | 1)


class _Emitter:
    def __init__(self, settings: Depthwise, kernel: Kernel, block: Block) -> None:
        self.settings, self.block, self.view = settings, block, _Geometry(kernel)
        self.writer, self.math, self.evaluator = block.writer, block.math, block.evaluator
        self.outputs, self.width = range(len(kernel.outputs)), settings.quads * LANES
        self.across = ceil_div(self.view.pixels[2], settings.strip)
        self.share, chunk = divmod(block.number, ceil_div(self.view.channels, self.width))
        self.first_channel = chunk * self.width
        self.seat, self.quad = divmod(block.thread, settings.quads)

    def _named(self, index: Index) -> Index:
        """The same number as one variable, from which the addresses of a strip are constant distances."""
        return Index.variable(self.writer.let(self.writer.index(index)), index.hi - index.lo + 1, index.lo)

    def _zeros(self, quads: int) -> Array:
        totals = self.writer.array(quads * LANES)
        for n in range(quads * LANES):
            totals[n] = self.math.real(0)
        return totals

    def _quad(self, n: int, position: Index, guard: Guard = ALWAYS) -> list[Expr]:
        return [self.evaluator.masked(n, position + lane, guard) for lane in range(LANES)]

    def _met(
        self, image: Index, row: Index, strip: Index, channel: Index
    ) -> dict[tuple[int, int], list[Expr]]:
        """For each (pixel, tap), what it meets in this row of the left operand, unless always padding."""
        view, length = self.view, self.settings.strip
        first, found = strip * view.shift(length), {}
        start = self._named(
            flatten((image, row, 0, channel), view.source) // LANES + first * (view.channels // LANES)
        )
        for pixel, tap, column in view.meetings(length):
            _, guard = within(first + column, view.source[2])
            if not guard >= NEVER:
                place, _ = within(start + column * view.channels // LANES, math.prod(view.source) // LANES)
                found[pixel, tap] = self._quad(view.left, place * LANES, guard)
        return found

    def _accumulate(self, totals: Array, quad: int, pairs: Iterable[tuple[list[Expr], list[Expr]]]) -> None:
        sums = [totals[quad * LANES + lane] for lane in range(LANES)]
        for xs, ys in pairs:
            sums = list(map(self.math.fma, xs, ys, sums))
        for lane, total in enumerate(sums):
            totals[quad * LANES + lane] = total


class _Image(_Emitter):
    """The convolution, or its input's gradient. A block's strips lie above each other, to share rows."""

    def emit(self) -> None:
        view, length, seats = self.view, self.settings.strip, THREADS // self.settings.quads
        weights, shape = self._staged_weights(), (view.pixels[0], self.across, view.pixels[1])
        work, guard = within(self.share * seats + self.seat, math.prod(shape), below(self.seat, seats))
        channel, guard = within(self.first_channel + self.quad * LANES, view.channels, guard)
        with self.writer.when(guard):
            image, strip, row = map(self._named, unflatten(work, shape))
            totals = self._zeros(length)
            # With a stride, a row of an input's gradient meets only the window's rows in step with it.
            gap = view.stride[0] if view.spreads and view.dilation[0] == 1 else 1
            with self.writer.loop(ceil_div(view.window[0], gap), kind="rolled") as trip:
                down, inside = within((row + view.padding[0]) % gap + trip * gap, view.window[0])
                source, inside = self._source_row(row, down, inside)
                with self.writer.when(inside):
                    met = self._met(image, source, strip, channel)
                    first = self.quad * (view.taps | 1) + down * view.window[1]
                    taps = [unpack(self.writer.let(weights[first + tap])) for tap in range(view.window[1])]
                    for pixel in range(length):
                        pairs = ((x, taps[tap]) for (own, tap), x in met.items() if own == pixel)
                        self._accumulate(totals, pixel, pairs)
            for pixel in range(length):
                column, inside = within(strip * length + pixel, view.pixels[2])
                position = flatten((image, row, column, channel), (*view.pixels, view.channels))
                for lane in range(LANES):
                    self.evaluator.hold({view.anchor: totals[pixel * LANES + lane]})
                    self.evaluator.queue(self.outputs, position + lane, inside)
            self.evaluator.flush()

    def _source_row(self, row: Index, down: Index, guard: Guard) -> tuple[Index, Guard]:
        view = self.view
        offset = down * view.dilation[0] - view.padding[0]
        if view.spreads:
            source, guard = exact_quotient(row - offset, view.stride[0], guard)
        else:
            source = row * view.stride[0] + offset
        return within(source, view.source[1], guard)

    def _staged_weights(self) -> Array:
        """By quad and tap. An odd count of cells for a quad keeps neighbouring threads in different banks."""
        view, quads = self.view, self.settings.quads
        cells = self.block.shared(self.settings.shared_quads(view), "float32x4")
        for first in range(0, quads * view.taps, THREADS):
            cell, guard = within(self.block.thread + first, quads * view.taps)
            quad, tap = divmod(cell, view.taps)
            channel, guard = within(self.first_channel + quad * LANES, view.channels, guard)
            places = ((channel + lane) * view.taps + tap for lane in range(LANES))
            weights = pack([self.evaluator.value(view.right, place, guard) for place in places])
            with self.writer.when(guard):
                cells[quad * (view.taps | 1) + tap] = weights
        self.block.barrier()
        return cells


class _WeightGradient(_Emitter):
    """A block sums one part of the pixels. Its teams take the strips in turn, and are added in order."""

    def emit(self) -> None:
        view, teams = self.view, self.settings.teams(self.view)
        team, down = divmod(self.seat, view.window[0])
        team, guard = within(team, teams)
        channel, guard = within(self.first_channel + self.quad * LANES, view.channels, guard)
        cells, size = (
            self.block.shared(self.settings.shared_quads(view) * LANES, "float32"),
            self.width * view.taps,
        )
        with self.writer.when(guard):
            totals = self._sums(team, down, channel)
            for tap, lane in itertools.product(range(view.window[1]), range(LANES)):
                at = team, self.quad * LANES + lane, down, tap
                cells[flatten(at, (teams, self.width, *view.window))] = totals[tap * LANES + lane]
        self.block.barrier()
        with self.writer.loop(ceil_div(size, THREADS)) as trip:
            cell, guard = within(trip * THREADS + self.block.thread, size)
            weight, guard = within(self.first_channel * view.taps + cell, view.channels * view.taps, guard)
            with self.writer.when(guard):
                total = self.math.combine_all("sum", [cells[cell + n * size] for n in range(teams)])
                self.evaluator.hold({view.anchor: total})
                self.evaluator.queue(self.outputs, self.share * view.channels * view.taps + weight)
                self.evaluator.flush()

    def _sums(self, team: Index, down: Index, channel: Index) -> Array:
        view, length, teams = self.view, self.settings.strip, self.settings.teams(self.view)
        (images, rows, columns), count = view.pixels, math.prod(view.pixels)
        part = part_length(count, view.parts)

        def strip_of(pixel: Index) -> Index:
            return pixel // columns * self.across + pixel % columns // length

        starts = (Index.of(start) for start in range(0, count, part))
        most = max((strip_of(start + part - 1) - strip_of(start)).const + 1 for start in starts)
        totals, begin = self._zeros(view.window[1]), self.share * part
        first = self._named(strip_of(begin) + team)
        with self.writer.loop(ceil_div(most, teams), kind="rolled") as trip:
            work, guard = within(first + trip * teams, images * rows * self.across)
            image, row, strip = map(self._named, unflatten(work, (images, rows, self.across)))
            above = row * view.stride[0] + down * view.dilation[0] - view.padding[0]
            source, guard = within(above, view.source[1], guard)
            start = flatten((image, row, strip * length), view.pixels)
            offset = self._named(start - begin)
            with self.writer.when(guard | below(offset, part)):
                met, gradients = self._met(image, source, strip, channel), []
                for pixel in range(length):
                    # A part may begin and end within a strip.
                    _, inside = within(offset + pixel, part, below(strip * length + pixel, columns))
                    place, _ = within(start + pixel, count)
                    gradients.append(self._quad(view.right, place * view.channels + channel, inside))
                for tap in range(view.window[1]):
                    pairs = ((x, gradients[pixel]) for (pixel, own), x in met.items() if own == tap)
                    self._accumulate(totals, tap, pairs)
        return totals


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    attr = kernel.nodes[kernel.anchors[0]].attr
    if "channels_last" not in attr:
        return False
    view = _Geometry(kernel)
    return suits_strips(attr["groups"], view.source[3], view.channels, view.window)


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Depthwise]:
    view = _Geometry(kernel)
    step = view.stride[1] if view.spreads else 1
    strips = range(step, min(max(_LONGEST_STRIP, step), view.pixels[2] + step - 1) + 1, step)
    costs = {strip: _strip_cost(view, strip) for strip in strips}
    runs = [quads for quads in (1, 2, 4, 6, 8, 12, 16, 20, 24, 32) if quads * LANES <= view.channels]
    fitting = (
        each
        for each in itertools.starmap(Depthwise, itertools.product(runs, strips))
        if 0 < each.shared_quads(view) * _QUAD_BYTES <= spec.shared_bytes
    )
    return sorted(fitting, key=lambda each: costs[each.strip] * _waste(view, each))


def default(kernel: Kernel, spec: DeviceSpec) -> Depthwise:
    if not (fitting := ranked(kernel, spec)):
        raise DeviceError(f"no window of {kernel.name} fits in {spec.shared_bytes:,} bytes of shared memory")
    return fitting[0]


def _strip_cost(view: _Geometry, strip: int) -> float:
    """Roughly the instructions for a row of pixels and one of the window, and more if registers run short."""
    meetings = view.meetings(strip)
    loads = len({column for _, _, column in meetings})
    instructions = LANES * len(meetings) + 7 * (loads + (strip if view.sums_pixels else view.window[1])) + 30
    return ceil_div(view.pixels[2], strip) * instructions * max((loads + strip) / _ROOMY, 1) ** 2


def _waste(view: _Geometry, settings: Depthwise) -> float:
    """For idle threads, and for runs of channels that are no whole cache lines of halves."""
    quads, width = settings.quads, settings.quads * LANES
    seats = settings.teams(view) * view.window[0] if view.sums_pixels else THREADS // quads
    idle = THREADS / (seats * quads) * ceil_div(view.channels, width) * width / view.channels
    return idle * (1 + 0.8 / math.gcd(quads, 16) ** 2 + 1.5 / min(quads, 16) + quads / 1000)
