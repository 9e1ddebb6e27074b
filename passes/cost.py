"""The cost model, in microseconds: launches, bytes and arithmetic at the device's rates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.device import DeviceSpec
from ..ir.dtypes import is_half
from ..ir.ops import OPS, Kind
from ..ir.types import TensorType, ceil_div

CACHE_SPEEDUP = 6  # bytes read again within a kernel, against the first time
PROLOGUE_SLOWDOWN = 4  # arithmetic in a GPU tile's loader, against the device's peak
TENSOR_SPEEDUP = 16  # products of halves on tensor cores, against f32
COPY_SPEEDUP = 64  # finding an operand that tensor cores copy eight at a time, beside their own work
TENSOR_PROLOGUE_SLOWDOWN = 16  # there, any arithmetic in the loader also ends its asynchronous copies
THIN_PART = 16  # of a concatenation: the whole is at least so many times as large
ATTENTION_TILE = 64
SCATTER_SCANS = 32  # times that a scatter reads each index
MAX_IDLE = 16  # the most that a reduction of few rows is charged for leaving a GPU idle


class Access(NamedTuple):
    """How often a kernel evaluates each element of a value, and how often it fetches one from memory."""

    evaluations: float = 1.0
    fetches: float = 1.0

    def through(self, inner: "Access") -> "Access":
        return Access(self.evaluations * inner.evaluations, self.fetches * inner.fetches)


def on_tensor_cores(spec: DeviceSpec, operand: TensorType) -> bool:
    if spec.matrices:
        return spec.matrix_for(operand.dtype) is not None
    return bool(spec.tensor_cores) and is_half(operand.dtype)


def traffic(spec: DeviceSpec, type: TensorType) -> float:
    return type.nbytes / spec.bytes_per_us


def load(spec: DeviceSpec, type: TensorType, access: Access) -> float:
    fetches = min(access.fetches, 1) + max(access.fetches - 1, 0) / CACHE_SPEEDUP
    instructions = access.evaluations * type.size / (COPY_SPEEDUP if on_tensor_cores(spec, type) else 1)
    return fetches * traffic(spec, type) + instructions / spec.flops_per_us


def arithmetic(spec: DeviceSpec, op: str, operands: Sequence[TensorType], result: TensorType) -> float:
    """Computing each element of the result once, from operands that are at hand."""
    kind, flops = OPS[op].kind, OPS[op].cost(result, operands).flops
    if op == "concat" and on_tensor_cores(spec, result):
        # The copy engine takes a thin part as one more box, and a copy of the whole would not be repaid.
        thin = any(THIN_PART * each.size <= result.size for each in operands)
        flops = 0 if thin and spec.tensor_cores == "wgmma" else flops // COPY_SPEEDUP
    if kind in (Kind.CONTRACTION, Kind.ATTENTION) and on_tensor_cores(spec, operands[0]):
        flops //= TENSOR_SPEEDUP
    return flops / spec.flops_per_us


def operand_access(
    spec: DeviceSpec, op: str, operands: Sequence[TensorType], result: TensorType, position: int
) -> Access:
    """How one evaluation of the whole result reads operand number `position`."""
    kind, cost = OPS[op].kind, OPS[op].cost(result, operands)
    uses = cost.reads[position] / operands[position].size
    if kind is Kind.SCATTER and position == 1:
        return Access(SCATTER_SCANS, SCATTER_SCANS)
    if kind not in (Kind.CONTRACTION, Kind.ATTENTION):
        return Access(uses, 1.0 if position in cost.reused else uses)
    if kind is Kind.ATTENTION:
        tiles = _attention_tiles(op, operands, position)
    else:
        tiles = _contraction_tiles(spec, op, result, uses)
    # Attention's bias is made among the scores, where the tensor cores wait for it.
    is_bias = kind is Kind.ATTENTION and _is_extra(op, position) and operands[position].dtype == "float32"
    waiting = operands[0 if is_bias else position]
    slowdown = TENSOR_PROLOGUE_SLOWDOWN if on_tensor_cores(spec, waiting) else PROLOGUE_SLOWDOWN
    return Access(tiles * slowdown if spec.has_blocks else tiles, tiles)


def reduction_slowdown(spec: DeviceSpec, result: TensorType) -> float:
    """A row is summed by one block, so everything in a kernel of few rows runs on part of a GPU."""
    return min(max(spec.cores / result.size, 1.0), MAX_IDLE) if spec.has_blocks else 1.0


def _contraction_tiles(spec: DeviceSpec, op: str, result: TensorType, uses: float) -> float:
    if not spec.has_blocks:
        # Operands are packed once, but an image is unfolded as it is packed.
        return 1.0 if op == "matmul" else max(1.0, uses / 64)
    tile = next((side for side in (128, 64) if result.size >= spec.cores * side * side), 32)
    return ceil_div(math.ceil(uses), tile)


def _is_extra(op: str, position: int) -> bool:
    return position >= (3 if op == "attention" else 6)


def _attention_tiles(op: str, operands: Sequence[TensorType], position: int) -> float:
    q, k = operands[:2]
    is_key, over_keys = position in (1, 2), op == "attention_dkv"
    if _is_extra(op, position) and operands[position].dtype != "int32":
        return math.prod(q.shape[:3]) * k.shape[2] / operands[position].size
    if is_key == over_keys:
        return 1.0
    if is_key:
        return ceil_div(q.shape[2], ATTENTION_TILE) * q.shape[1] / k.shape[1]
    return ceil_div(k.shape[2], ATTENTION_TILE)
