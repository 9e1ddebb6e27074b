"""Convolutions of stride 1 on wgmma, which bring each pixel to shared memory once and not once for each tap.

The images are seen as one long row of cells, with cells of zeros between their rows. Whatever the pixel, a
tap then lies a fixed number of cells ahead of it. So a block keeps its own cells and a halo of those after
them, and each tap's product starts at another row of that one tile.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.dtypes import is_half
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...gpu.block import THREADS, Block
from ...tir.contraction import Contraction, Reader
from ...tir.evaluator import Evaluator
from ...tir.index import Guard, Index, below, flatten, unflatten, within
from ...tir.views import contraction_of
from ...tir.writer import Expr
from .contraction import TensorContraction, TensorEmitter
from .panels import ROW_BYTES, Tile, result_bytes

DEPTH = 64


class Cells(Contraction):
    """m runs over cells. `a` takes a cell and a channel, and `b` is that of the plain convolution."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.plain, attr = contraction_of(kernel), self.node.attr
        self.batch, self.n, self.k = 1, self.plain.n, self.plain.k
        self.window, self.dilation, self.channels = self.shapes[1][1:3], attr["dilation"], self.shapes[0][3]
        self.spans = [(size - 1) * step for size, step in zip(self.window, self.dilation, strict=True)]
        # The input gradient is a convolution with the window reversed.
        self.reversed = kernel.name == "conv2d_input_grad"
        pads = zip(self.spans, attr["padding"], strict=True)
        self.padding = [span - pad if self.reversed else pad for span, pad in pads]
        # The zeros after one row are those before the next.
        sizes = zip(self.shapes[0][1:3], self.padding, self.node.type.shape[1:3], strict=True)
        self.cells = (self.shapes[0][0], *(max(size + pad, made) for size, pad, made in sizes))
        self.m, self.taps = math.prod(self.cells), math.prod(self.window)
        self.halo = self.spans[0] * self.cells[2] + self.spans[1]

    def ahead(self, tap: Index) -> Index:
        row, column = unflatten(tap, self.window)
        cells = row * self.dilation[0] * self.cells[2] + column * self.dilation[1]
        return self.halo - cells if self.reversed else cells

    def runs_along_k(self, read: Reader, extent: int) -> bool:
        return read == self.a or not self.reversed

    def a(self, e: Evaluator, batch: Index, m: Index, k: Index, guard: Guard) -> Expr:
        image, *at = unflatten(m, self.cells)
        for axis in (0, 1):
            at[axis], guard = within(at[axis] - self.padding[axis], self.shapes[0][1 + axis], guard)
        return e.at(self.left, (image, *at, k), guard)

    def b(self, e: Evaluator, batch: Index, n: Index, k: Index, guard: Guard) -> Expr:
        return self.plain.b(e, batch, n, k, guard)

    def place(self, batch: Index, m: Index, n: Index, guard: Guard) -> tuple[Index, Guard]:
        (image, *at), shape = unflatten(m, self.cells), self.node.type.shape
        for axis in (0, 1):
            at[axis], guard = within(at[axis], shape[1 + axis], guard)
        return flatten((image, *at, n), shape), guard


@dataclass(frozen=True)
class HaloConvolution(TensorContraction):
    """`stages` is for the weights. The image has `buffers` tiles of `cells` rows, for 64 channels each."""

    cells: int
    buffers: int

    @property
    def weight_bytes(self) -> int:
        return ceil_div(self.tile[1], 64) * 64 * ROW_BYTES

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * self.weight_bytes + self.buffers * self.cells * ROW_BYTES
        return max(operands, result_bytes(*self.tile))

    @property
    def resident(self) -> int:
        few = math.prod(self.tile) // THREADS <= 32 and self.shared_bytes <= 73 * 1024
        return 3 if few else super().resident

    def blocks(self, kernel: Kernel) -> int:
        return math.prod(Cells(kernel).grid(self.tile))

    def emit(self, kernel: Kernel, block: Block) -> None:
        _Emitter(self, Cells(kernel), block).emit()


class _Emitter(TensorEmitter):
    """Trips run over the channels, and within 64 of them over the taps."""

    settings: HaloConvolution
    view: Cells

    def __init__(self, settings: HaloConvolution, view: Cells, block: Block) -> None:
        super().__init__(settings, view, block)
        self.trips = Index.of(ceil_div(view.channels, DEPTH) * view.taps)
        self.steps = min(self.steps, ceil_div(view.channels, 16))
        self.image = Tile(settings.cells, DEPTH, self.format)

    def _image_offset(self, trip: Index) -> Index:
        settings = self.settings
        return (
            trip // self.view.taps % settings.buffers * self.image.nbytes
            + settings.stages * settings.weight_bytes
        )

    def _offsets(self, trip: Index) -> tuple[Index, Index]:
        # The swizzle follows the address, so a product may start at any row.
        start = self._image_offset(trip) + self.view.ahead(trip % self.view.taps) * ROW_BYTES
        return start, trip % self.settings.stages * self.settings.weight_bytes

    def _fill(self, trip: Index) -> None:
        view, (image, weights) = self.view, self.sides
        run, tap = divmod(trip, view.taps)

        def pixel(e: Evaluator, row: Index, column: Index, guard: Guard) -> Expr:
            cell, guard = within(image.start + row, view.m, guard)
            channel, guard = within(run * DEPTH + column, view.channels, guard)
            return view.a(e, self.batch, cell, channel, guard)

        def weight(e: Evaluator, row: Index, column: Index, guard: Guard) -> Expr:
            n, k = (column, row) if weights.turned else (row, column)
            n, guard = within(weights.start + n, view.n, guard)
            channel, guard = within(run * DEPTH + k, view.channels, guard)
            return view.b(e, self.batch, n, tap * view.channels + channel, guard)

        with self.writer.when(below(tap, 1)):
            self.panels.fill(self.image, self._image_offset(trip), pixel, image.copied)
        self.panels.fill(weights.tile, self._offsets(trip)[1], weight, weights.copied)


def fitted(kernel: Kernel, tile: tuple[int, int], stages: int) -> HaloConvolution:
    view = Cells(kernel)
    return HaloConvolution(
        tile, stages, True, 8 * ceil_div(tile[0] + view.halo, 8), 1 + (view.channels > DEPTH)
    )


def candidates(kernel: Kernel, spec: DeviceSpec) -> Iterator[HaloConvolution]:
    node = kernel.nodes[kernel.anchors[0]]
    if (
        spec.tensor_cores != "wgmma"
        or kernel.name == "conv2d_weight_grad"
        or kernel.reductions
        or (node.attr["stride"], node.attr["groups"]) != ((1, 1), 1)
        or not is_half(kernel.nodes[node.args[0]].type.dtype)
    ):
        return
    taps = Cells(kernel).taps
    for rows, columns, stages in itertools.product((128, 256), (32, 64, 128, 256), (3, 4, 6)):
        settings = fitted(kernel, (rows, columns), stages)
        fits = (
            settings.shared_bytes + 28 * 1024 <= spec.dynamic_shared_bytes and rows * columns <= 128 * THREADS
        )
        # A buffer is filled again only once the products that read it have ended.
        if fits and stages <= taps + 1:
            yield settings
