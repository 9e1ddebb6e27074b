"""Choosing the tensor-core settings of a channels-last convolution."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.types import ceil_div
from ...gpu.block import THREADS
from ...tir.contraction import Contraction
from ...tir.views import contraction_of
from . import contraction, halo
from .contraction import TensorContraction


@dataclass(frozen=True)
class TensorConvolution(TensorContraction):
    """`reuse` has each operand pass through the multiprocessor's cache, where neighbouring taps find it."""

    reuse: tuple[bool, bool]

    @property
    def cached(self) -> tuple[bool, bool]:
        return self.reuse

    @property
    def resident(self) -> int:
        few = self.wgmma and math.prod(self.tile) // THREADS <= 32 and self.shared_bytes <= 73 * 1024
        return 3 if few else super().resident


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    return "channels_last" in kernel.nodes[kernel.anchors[0]].attr and contraction.accepts(kernel, spec)


def _candidates(kernel: Kernel, spec: DeviceSpec) -> Iterator[TensorConvolution]:
    tiles = [(tile, False) for tile in itertools.product((32, 64, 128), (32, 64, 128))]
    if spec.tensor_cores == "wgmma":
        widths = {64: (128, 256), 128: (32, 64, 128, 192, 256), 256: (32, 64, 128)}
        tiles += [((rows, width), True) for rows in widths for width in widths[rows]]
    image = (False, True) if kernel.name == "conv2d_weight_grad" else (True, False)
    for (tile, wgmma), stages, reuse in itertools.product(tiles, (2, 3, 4, 6), ((False, False), image)):
        settings = TensorConvolution(tile, stages, wgmma, reuse)
        # What is left over is for the kernels that may share the launch.
        if settings.shared_bytes + 28 * 1024 <= spec.dynamic_shared_bytes and settings.can_finish(kernel):
            yield settings


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[TensorContraction]:
    view = contraction_of(kernel)
    useful = (each for each in _candidates(kernel, spec) if each.stages <= ceil_div(view.k, 64) + 1)
    return [
        *sorted(useful, key=lambda settings: _cycles(settings, view, spec)),
        *halo.candidates(kernel, spec),
    ]


def default(kernel: Kernel, spec: DeviceSpec) -> TensorContraction:
    return ranked(kernel, spec)[0]


def _cycles(settings: TensorConvolution, view: Contraction, spec: DeviceSpec) -> float:
    return contraction.cycles_of(settings, view, ceil_div(view.k, 64), 0.15, spec)
