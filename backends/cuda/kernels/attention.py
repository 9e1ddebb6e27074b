"""Flash attention on tensor cores: wgmma on Hopper, and mma.sync from sm_80 on."""

import itertools
from dataclasses import dataclass, replace

from ....ir.device import DeviceSpec
from ....ir.dtypes import is_half
from ....ir.kernel import Kernel
from ....ir.support.errors import CompileError
from ...gpu.block import Block
from ...tir.views import Attention
from .attention_feeds import boxes_of
from .attention_softmax import backward, forward
from .attention_sweep import Sweep
from .attention_tiling import Geometry, Streaming

_REGISTERS = 65536  # of a multiprocessor
_OTHER_REGISTERS = 32  # that a thread needs besides its sums
_MOST_SUMS = 192
# For each block: to align its tiles, and for the driver.
_SPARE_BYTES = 2048


@dataclass(frozen=True)
class WarpAttention(Streaming):
    instruction = "mma.sync"

    @property
    def threads(self) -> int:
        return 2 * self.rows

    def blocks(self, kernel: Kernel) -> int:
        return Geometry(self, kernel).blocks

    def emit(self, kernel: Kernel, block: Block) -> None:
        sweep = Sweep(Geometry(self, kernel), block)
        (forward if sweep.view.forward else backward)(sweep)


@dataclass(frozen=True)
class GroupAttention(WarpAttention):
    rows: int = 128
    tma: bool = False

    instruction = "wgmma"
    wgmma = True


def _fitting_blocks(geometry: Geometry, spec: DeviceSpec) -> int:
    """A multiprocessor has 1024 bytes more than one block may ask for."""
    return (spec.dynamic_shared_bytes + 1024) // (geometry.shared_bytes + _SPARE_BYTES)


def _by_warps(kernel: Kernel, spec: DeviceSpec) -> list[WarpAttention]:
    every = [WarpAttention(*each) for each in itertools.product((128, 64, 32), (2, 3), (2, 1))]
    fitting = (
        each
        for each in every
        if (geometry := Geometry(each, kernel)).sums * each.resident <= _MOST_SUMS
        and each.resident <= _fitting_blocks(geometry, spec)
    )
    # Over a long stream wide tiles pay best, and over a short one a second block that hides the ends.
    view = Attention(kernel)
    long = min(view.queries, view.keys) > 512
    resident = 2 if every[0].blocks(kernel) > spec.cores and not long else 1
    widest = 128 if long and not view.forward else 64
    return sorted(fitting, key=lambda each: (each.resident != resident, each.width > widest))


def _by_groups(kernel: Kernel, spec: DeviceSpec) -> list[WarpAttention]:
    """Each tiling that fits, with as many blocks on a multiprocessor as its registers and memory allow."""
    view, found = Attention(kernel), list[WarpAttention]()
    operands = view.q, view.k, view.v, *([] if view.forward else [view.gradient])
    tma = all(boxes_of(kernel, n, 64) for n in operands)
    for rows, width, stages in itertools.product((128, 64), (128, 64, 32), (4, 3, 2)):
        settings = GroupAttention(width, stages, 1, rows, tma)
        geometry = Geometry(settings, kernel)
        by_registers = _REGISTERS // (settings.threads * (geometry.sums + _OTHER_REGISTERS))
        resident = min(by_registers, _fitting_blocks(geometry, spec), 256 // rows)
        if resident and geometry.sums <= _MOST_SUMS:
            found.append(replace(settings, resident=resident))
    return sorted(found, key=lambda each: (each.rows != 128, each.width == 32, -each.resident, -each.width))


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    view = Attention(kernel)
    narrow = is_half(kernel.nodes[view.q].type.dtype) and max(view.dim, view.value_dim) <= 256
    fits = bool(spec.tensor_cores) and narrow and bool(ranked(kernel, spec))
    if view.words is not None and not fits:
        raise CompileError(
            f"{kernel.name} has a packed mask, but does not fit the tensor cores of {spec.name}"
        )
    return fits


def ranked(kernel: Kernel, spec: DeviceSpec) -> list[WarpAttention]:
    return [*(_by_groups(kernel, spec) if spec.tensor_cores == "wgmma" else ()), *_by_warps(kernel, spec)]


def default(kernel: Kernel, spec: DeviceSpec) -> WarpAttention:
    return ranked(kernel, spec)[0]
