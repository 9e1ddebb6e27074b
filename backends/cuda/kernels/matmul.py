"""Choosing between the two templates for a matmul on Hopper, and among their settings."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....ir.device import DeviceSpec
from ....ir.kernel import Kernel
from ....ir.ops import OPS, Kind
from ....ir.types import ceil_div
from . import contraction
from .boxes import STRIP, Boxes, boxes_of
from .persistent import PersistentMatmul
from .slabs import run_length, slab_columns, streamed_inputs

Settings = PersistentMatmul | contraction.TensorContraction

_ROWS = 64, 128, 192, 256
_COLUMNS = 32, 48, 64, 96, 128, 144, 160, 192, 256
_HELPERS = 1, 4, 5, 8, 9
_MOST_STAGES = 8
# Four warps share 512 registers a lane. A wgmma needs 26 beside its sums, and an epilogue about 96.
_REGISTERS, _BESIDE_SUMS, _FOR_EPILOGUE = 512, 26, 96


class _Costs(NamedTuple):
    """In microseconds, fitted to timings on an H200."""

    start: float = 1.46
    product: float = 1.97e-05  # of a tile's element, for one trip
    stage_byte: float = 8.29e-06
    trip: float = 0.0622
    fetch: float = 1.06  # from asking for a stage to having it
    handover: float = 0.0383  # for each slab of a warp that multiplies
    slab: float = 0.169
    waiting: float = 0.608  # for each input of the epilogue that is not queued
    lone_flop: float = 0.0183  # of each of a slab's 1024 elements, in a warp that runs alone
    shared_flop: float = 0.0133  # ... and for each warp that shares a scheduler
    overlap: float = 0.671  # the part of the shorter of product and epilogue that the longer does not hide
    epilogue_byte: float = 8.35e-06  # on one multiprocessor
    traffic: float = 0.794  # against the device's rate
    other_start: float = 0.37
    other_cycle: float = 0.000655


_COSTS = _Costs()


class _Work(NamedTuple):
    """Of the epilogue, for each element of the product."""

    flops: int
    nbytes: float

    @staticmethod
    def of(kernel: Kernel) -> "_Work":
        size = kernel.domain.size
        full = [n for n in kernel.nodes if n.type.size == size and n.kind is Kind.POINTWISE]
        moved = (*(kernel.operands[n] for n in streamed_inputs(kernel)), *kernel.operands[kernel.inputs :])
        return _Work(sum(OPS[node.op].flops for node in full), sum(type.nbytes for type in moved) / size)


def accepts(kernel: Kernel, spec: DeviceSpec) -> bool:
    suits = kernel.name == "matmul" and spec.tensor_cores == "wgmma" and not kernel.reductions
    return suits and boxes_of(kernel) is not None


def _candidates(kernel: Kernel, boxes: Boxes, spec: DeviceSpec) -> Iterator[PersistentMatmul]:
    can_queue = streamed_inputs(kernel) and boxes.across[1].length % run_length(kernel) == 0
    heights = [size for size in _ROWS if size < boxes.across[0].padded + STRIP]
    widths = [size for size in _COLUMNS if size < boxes.across[1].padded + STRIP]
    tiles = itertools.product(heights, (size for size in widths if size % STRIP == 0 or boxes.even[1]))
    for tile, helpers, queued in itertools.product(tiles, _HELPERS, (False, True)[: 2 if can_queue else 1]):
        settings = PersistentMatmul(tile, 1, helpers, spec.cores, queued)
        registers = _REGISTERS // ceil_div(settings.threads, 128) // 8 * 8
        if registers < max(tile[1] // 2 + _BESIDE_SUMS, _FOR_EPILOGUE):
            continue
        turns = ceil_div(math.prod(settings.grid(boxes)), spec.cores)
        room = (spec.dynamic_shared_bytes - settings.shared_bytes(kernel)) // settings.stage_bytes(boxes) + 1
        stages = min(room, _MOST_STAGES, max(turns * boxes.trips, 2))
        if stages >= 2 and settings.finishers <= settings.slabs(kernel):
            yield dataclasses.replace(settings, stages=stages)


def _microseconds(
    settings: PersistentMatmul, kernel: Kernel, boxes: Boxes, work: _Work, spec: DeviceSpec
) -> float:
    """The time of the busiest multiprocessor."""
    area, tiles = math.prod(settings.tile), math.prod(settings.grid(boxes))
    turns, blocks = ceil_div(tiles, spec.cores), min(tiles, spec.cores)
    busy = _softly_max(_COSTS.product * area, _COSTS.stage_byte * settings.stage_bytes(boxes), _COSTS.trip)
    products = boxes.trips * _softly_max(busy, _COSTS.fetch / (settings.stages - 1))
    per_warp = ceil_div(settings.tile[1], slab_columns(kernel))
    products += _COSTS.handover * per_warp
    flops = work.flops * slab_columns(kernel) / STRIP
    waits = 0 if settings.queued else len(streamed_inputs(kernel))
    slab = _softly_max(
        _COSTS.slab + _COSTS.waiting * waits + _COSTS.lone_flop * flops,
        _COSTS.shared_flop * flops * ceil_div(settings.finishers, 4),
    )
    byte = max(_COSTS.epilogue_byte, _COSTS.traffic * blocks / spec.bytes_per_us)
    slabs = ceil_div(per_warp * settings.multipliers, settings.finishers)
    epilogue = _softly_max(slab * slabs, byte * area * work.nbytes)
    overlap = _COSTS.overlap if settings.helpers > 1 else 1
    later = max(products, epilogue) + overlap * min(products, epilogue)
    return _COSTS.start + products + (turns - 1) * later + epilogue


def _softly_max(*times: float) -> float:
    """Limits that are nearly equal each cost something."""
    return sum(time**6 for time in times) ** (1 / 6)


@functools.lru_cache(maxsize=256)
def ranked(kernel: Kernel, spec: DeviceSpec) -> list[Settings]:
    boxes, work = boxes_of(kernel), _Work.of(kernel)
    assert boxes
    times: dict[Settings, float] = {
        settings: _COSTS.other_start + _COSTS.other_cycle * cycles
        for settings, cycles in contraction.estimates(kernel, spec).items()
    }
    for settings in _candidates(kernel, boxes, spec):
        times[settings] = _microseconds(settings, kernel, boxes, work, spec)
    return sorted(times, key=times.__getitem__)


def default(kernel: Kernel, spec: DeviceSpec) -> Settings:
    return ranked(kernel, spec)[0]
