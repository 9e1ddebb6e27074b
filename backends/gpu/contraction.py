"""Choosing the tiles of a matmul or a convolution."""

import itertools
import math
from collections.abc import Iterator

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel
from ...ir.support.errors import DeviceError
from ...ir.types import ceil_div
from ..tir.contraction import Contraction
from ..tir.views import contraction_of
from .tiles import TiledContraction


def candidates(view: Contraction, spec: DeviceSpec) -> Iterator[TiledContraction]:
    """Every setting that fits the device and is not plainly too large for the product."""
    sizes = (4, 8, 16, 32, 64, 128, 256)
    patches = ((4, 4), (8, 4), (4, 8), (8, 8))
    for tile, patch, staged in itertools.product(itertools.product(sizes, sizes), patches, (False, True)):
        for steps in (1, 2, 3, 4, 7, 8):
            settings = TiledContraction(tile, patch, steps, staged)
            fits = tile[0] >= patch[0] and tile[1] >= patch[1] and 1 <= settings.groups <= 64
            if (
                not fits
                or settings.shared_quads * 16 > spec.shared_bytes
                or not settings.can_finish(view.kernel)
            ):
                continue
            wasteful = steps > 1 and settings.depth - 4 * settings.groups >= view.k
            if settings.registers <= 150 and not wasteful and (staged or settings.groups > 1):
                yield settings


def default(kernel: Kernel, spec: DeviceSpec) -> TiledContraction:
    view = contraction_of(kernel)
    fitting = list(candidates(view, spec))
    if not fitting:
        raise DeviceError(f"no tile of {kernel.name} fits in {spec.shared_bytes:,} bytes of shared memory")
    if spec.arch == "software":
        # Such a driver takes seconds to compile what a GPU runs best.
        quick = [each for each in fitting if each.patch == (4, 4) and each.steps == 1 < each.groups]
        fitting = quick or fitting
    along_k = view.runs_along_k(view.a, view.m), view.runs_along_k(view.b, view.n)
    return min(fitting, key=lambda settings: _microseconds(settings, view, along_k, spec))


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[TiledContraction]:
    view = contraction_of(kernel)
    along_k = view.runs_along_k(view.a, view.m), view.runs_along_k(view.b, view.n)
    return sorted(candidates(view, spec), key=lambda settings: _microseconds(settings, view, along_k, spec))


def _microseconds(
    settings: TiledContraction, view: Contraction, along_k: tuple[bool, bool], spec: DeviceSpec
) -> float:
    """The time of the busiest multiprocessor. The weights are fitted to timings on an H100 and an H200."""
    share, trips = math.prod(view.grid(settings.tile)) / spec.cores, ceil_div(view.k, settings.depth)
    blocks, sums = math.ceil(share), settings.patch[0] * settings.patch[1]
    waves = ceil_div(
        blocks, max(1, 256 // (settings.registers + 24 + settings.staged * 4 * sum(settings.patch)))
    )
    sides = list(zip(settings.tile, along_k, strict=True))
    lines = sum(size / min(32, settings.depth) if along else ceil_div(size, 32) for size, along in sides)
    floats = sum(size if along else max(size, 8) for size, along in sides)
    per_trip = settings.steps * sums * (0.000357 * blocks + 0.00251 * waves)
    fragments = blocks * settings.steps * sum(settings.patch)
    if settings.staged:
        per_trip += 0.0109 * fragments + 0.02 * blocks
    else:
        # In all but the smallest tiles, many threads fetch the same elements.
        per_trip += 0.261 * waves + 0.02 * fragments * (math.prod(settings.tile) > 128)
    loads = view.k * (2e-5 * share * floats + 0.00116 * blocks * lines)
    combining = 0.00947 * blocks * sums * (settings.groups > 1)
    return trips * per_trip + loads + combining + waves * (0.996 + 0.00418 * settings.groups)
