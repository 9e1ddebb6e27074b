"""Splits a long sum with few results into partial sums and a sum of those.

A block of threads makes a row of a reduction or a tile of a contraction alone. So with few rows or tiles most
of a large device is idle, and a very long sum can run past a driver's limit on loops.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from ...ir.copier import Copier
from ...ir.device import BLOCK_THREADS, DeviceSpec
from ...ir.ops import Kind
from ...ir.ops.base import with_size
from ...ir.ops.reduce import CUMULATIVE
from ...ir.ops.running import identity
from ...ir.program import Builder, IRModule, Value, read
from ...ir.types import Shape, TensorType, ceil_div
from ..context import PassContext
from ..cost import on_tensor_cores
from .split_scans import SCANS, compact_operands, fills, scanned_in_parts

MANY_CORES = 8
COLUMNS = 8  # neighbouring results that share a block when the last axis is not reduced
TILES = (16, 32, 64)
TENSOR_TILE = 128
HOPPER_SIDES = (64, 128, 192)  # of a tile
HOPPER_PRODUCT_US = 3e-7  # on one multiprocessor
HOPPER_FETCH_US = 2e-5  # of one element of an operand
DEPTH = 8  # of a contraction's sum, for each iteration of a thread
LOOPS = 8  # that may share a thread's allowance of iterations in one fused kernel
BLOCK_BYTES_PER_US = 5e4
BLOCK_FLOPS_PER_US = 2e5
COLUMN_ROWS_PER_US = 200
SHORTEST_COLUMN = 64
LEAST_GAIN_US = 8.0  # a split costs a launch, and often a fusion too
SHORTEST_PART = 256
LONG_PRODUCT = 2048  # a shorter one is shared out among the threads of a small tile instead

PAIRWISE = {"sum": "add", "max": "maximum", "min": "minimum"}


def split_reductions(ir_module: IRModule, context: PassContext) -> IRModule:
    spec = context.spec
    if spec.cores < MANY_CORES and not spec.max_iterations:
        return ir_module
    program = read(ir_module)
    wanted = {value: parts for value in program.values if (parts := _parts(value, spec)) > 1}
    if not wanted:
        return ir_module
    b = Copier(program)
    return b.finish(b.run(lambda x: _split(b, b.again(x), wanted[x], spec) if x in wanted else None))


def _parts(value: Value, spec: DeviceSpec) -> int:
    if value.kind is Kind.REDUCE:
        return _reduction_parts(value.args[0].shape, value.attrs["axes"], spec)
    if value.op in (*CUMULATIVE, *SCANS):
        return _reduction_parts(value.shape, (value.attrs["axis"],), spec)
    if value.op == "matmul":
        *batch, rows, columns = value.shape
        length = value.args[0].shape[-1]
        if spec.tensor_cores == "wgmma" and on_tensor_cores(spec, value.args[0].type):
            merged = frozenset(size for operand in value.args for size in _merged_sizes(operand))
            return _persistent_parts(value.type, length, merged, spec)
        return _contraction_parts(math.prod(batch), rows, columns, length, value, spec)
    if value.op == "conv2d_weight_grad" and value.attrs["parts"] == 1 and "channels_last" not in value.attrs:
        (images, channels, height, width), groups = value.args[1].shape, value.attrs["groups"]
        columns, length = math.prod(value.shape[1:]), images * height * width
        parts = _contraction_parts(groups, channels // groups, columns, length, value, spec)
        return next((n for n in range(parts, images) if images % n == 0), images)
    if value.op == "attention_dkv" and spec.has_blocks and spec.cores >= MANY_CORES:
        (images, heads, _, _), (_, key_heads, keys, _) = value.args[0].shape, value.shape
        blocks = images * key_heads * ceil_div(keys, TENSOR_TILE)
        return heads // key_heads if blocks < spec.cores else 1
    return 1


def _block_us(nbytes: float, flops: float, spec: DeviceSpec) -> float:
    if not spec.has_blocks:
        return spec.cores * (nbytes / spec.bytes_per_us + flops / spec.flops_per_us)
    return nbytes / BLOCK_BYTES_PER_US + flops / BLOCK_FLOPS_PER_US


def _pays(whole_us: float, spread_us: float, spec: DeviceSpec) -> bool:
    gain = whole_us - spread_us
    return spec.cores >= MANY_CORES and gain > max(LEAST_GAIN_US, 4 * spec.launch_us, whole_us / 4)


def parts_within_limit(length: int, per_iteration: int, spec: DeviceSpec) -> int:
    if not spec.max_iterations:
        return 1
    return ceil_div(length, per_iteration * max(spec.max_iterations // LOOPS, 2))


def _reduction_parts(shape: Shape, axes: Shape, spec: DeviceSpec) -> int:
    long_axes = [axis for axis in axes if shape[axis] > 1]
    if not long_axes:
        return 1
    length = math.prod(shape[axis] for axis in axes)
    columns = min(math.prod(shape[long_axes[-1] + 1 :]), COLUMNS)
    blocks = ceil_div(math.prod(shape) // length, columns)
    parts = parts_within_limit(length, BLOCK_THREADS // columns, spec)
    if columns > 1 and spec.has_blocks:
        # Down columns a thread waits for memory on every trip, so only many more threads make it faster.
        enough = min(spec.cores * BLOCK_THREADS * length // math.prod(shape), length // SHORTEST_COLUMN)
        return max(parts, enough) if _pays(length / COLUMN_ROWS_PER_US, 0, spec) else parts
    whole_us = _block_us(4 * length * columns, 0, spec)
    if _pays(whole_us, whole_us * blocks / spec.cores, spec):
        enough = ceil_div(4 * spec.cores, blocks)
        parts = max(parts, min(enough, length * columns // (16 * BLOCK_THREADS)))
    return parts


@functools.lru_cache(maxsize=256)
def _persistent_parts(product: TensorType, length: int, merged: frozenset[int], spec: DeviceSpec) -> int:
    """On Hopper one block fills a multiprocessor, so the count that is best leaves few of them idle."""
    *batch, rows, columns = product.shape

    def microseconds(parts: int) -> float:
        waves = {
            (m, n): ceil_div(parts * math.prod(batch) * ceil_div(rows, m) * ceil_div(columns, n), spec.cores)
            for m, n in itertools.product(HOPPER_SIDES, repeat=2)
        }
        each = min(
            count * max(m * n * HOPPER_PRODUCT_US, (m + n) * HOPPER_FETCH_US)
            for (m, n), count in waves.items()
        )
        partial_sums = 2 * spec.launch_us + 2 * parts * product.nbytes / spec.bytes_per_us
        return each * length / parts + (parts > 1) * partial_sums

    counts = range(1, min(length // SHORTEST_PART, spec.cores) + 1)
    # The copy engine follows an operand only if no part straddles two of its sequences.
    outer = [size for size in merged if length % size == 0]
    even = [n for n in counts if length % (8 * n) == 0 and all(n % k == 0 or k % n == 0 for k in outer)]
    return min(even if len(even) > 1 else counts, key=microseconds, default=1)


def _merged_sizes(x: Value) -> Iterator[int]:
    """The first axis of each transposed tensor that `x` is a reshape of."""
    while x.op in ("reshape", "transpose"):
        if x.op == "reshape" and x.args[0].op == "transpose":
            yield x.args[0].shape[0]
        x = x.args[0]


def _contraction_parts(
    batch: int, rows: int, columns: int, length: int, value: Value, spec: DeviceSpec
) -> int:
    if on_tensor_cores(spec, value.args[0].type):
        # Two large tiles keep a multiprocessor's tensor cores busy, where many small ones wait for memory.
        tiles = batch * ceil_div(rows, TENSOR_TILE) * ceil_div(columns, TENSOR_TILE)
        most = min(2 * spec.cores // tiles, 2 * length // LONG_PRODUCT)
        pays = 3 * tiles < 2 * spec.cores and length >= 2 * LONG_PRODUCT
        return 1 << max(most, 1).bit_length() - 1 if pays else 1

    def tiled(tile: int) -> tuple[int, float]:
        m, n = min(rows, tile), min(columns, tile)
        blocks = batch * ceil_div(rows, tile) * ceil_div(columns, tile)
        return blocks, _block_us(4 * (m + n) * length, 2 * m * n * length, spec)

    parts = parts_within_limit(length, DEPTH, spec)
    whole_us = min(ceil_div(blocks, spec.cores) * us for blocks, us in map(tiled, TILES))
    blocks, us = tiled(TILES[-1])
    if length >= LONG_PRODUCT and _pays(whole_us, us * blocks / spec.cores, spec):
        parts = max(parts, min(ceil_div(2 * spec.cores, blocks), length // SHORTEST_PART))
    return parts


def _split(b: Builder, value: Value, parts: int, spec: DeviceSpec) -> Value:
    if value.op in CUMULATIVE:
        return _cumulative_in_parts(b, value, parts)
    if value.op in SCANS:
        operands = zip(compact_operands(value), fills(value), strict=True)
        cut = [_cut(b, x, value.attrs["axis"], parts, fill) for x, fill in operands]
        return _uncut(b, scanned_in_parts(b, value, cut), value)
    if value.kind is Kind.REDUCE:
        op, (partial, axes) = value.op, _partial_reduction(b, value, parts)
    elif value.op == "matmul":
        op, axes = "sum", (len(value.shape) - 2,)
        partial = _partial_matmul(b, value, parts)
    elif value.kind is Kind.ATTENTION:
        op, axes, partial = "sum", (2,), _per_query_head(b, value, parts)
    else:
        op, axes = "sum", (0,)
        stacked = b.emit(value.op, *value.args, **{**value.attrs, "parts": parts})
        partial = b.reshape(stacked, (parts, *value.shape))
    total = b.emit(op, partial, axes=axes)
    again = _parts(total, spec)
    return b.reshape(_split(b, total, again, spec) if again > 1 else total, value.shape)


def _cut(b: Builder, x: Value, axis: int, parts: int, fill: float) -> Value:
    """`x` with one axis cut into at least `parts` equal runs: padded, if no count near that divides it."""
    size = x.shape[axis]
    parts = next((n for n in range(parts, 2 * parts) if size % n == 0), parts)
    run = ceil_div(size, parts)
    parts = ceil_div(size, run)
    if parts * run > size:
        x = b.pad(x, with_size(x.shape, axis, parts * run), fill)
    return b.reshape(x, with_size(x.shape, axis, parts, run))


def _partial_reduction(b: Builder, value: Value, parts: int) -> tuple[Value, Shape]:
    """Partial results, and the axes of them that remain to be reduced. Outer axes supply the parts."""
    x, inner, outer = value.args[0], list(value.attrs["axes"]), []
    while parts > 1:
        axis = inner.pop(0)
        outer.append(axis)
        if x.shape[axis] > parts:
            x = _cut(b, x, axis, parts, identity(value.op, x.dtype))
            inner = [each + 1 for each in (axis, *inner)]
            break
        parts = ceil_div(parts, x.shape[axis])
    return b.emit(value.op, x, axes=tuple(inner)), tuple(outer)


def _cumulative_in_parts(b: Builder, value: Value, parts: int) -> Value:
    """Each part starts from the total of those before it."""
    reduction, axis = CUMULATIVE[value.op], value.attrs["axis"]
    x = _cut(b, value.args[0], axis, parts, identity(reduction, value.dtype))
    starts = b.emit(value.op, b.emit(reduction, x, axes=(axis + 1,)), **{**value.attrs, "exclusive": True})
    result = b.emit(PAIRWISE[reduction], starts, b.emit(value.op, x, **{**value.attrs, "axis": axis + 1}))
    return _uncut(b, result, value)


def _uncut(b: Builder, x: Value, value: Value) -> Value:
    axis = value.attrs["axis"]
    padded = b.reshape(x, with_size(value.shape, axis, x.shape[axis] * x.shape[axis + 1]))
    return padded if padded.shape == value.shape else b.crop(padded, value.shape)


def _per_query_head(b: Builder, value: Value, group: int) -> Value:
    """The gradient of a shared key or value, with an axis for the query heads that share it."""

    def repeated(x: Value) -> Value:
        spread = b.broadcast_to(
            b.reshape(x, (*x.shape[:2], 1, *x.shape[2:])), (*x.shape[:2], group, *x.shape[2:])
        )
        return b.reshape(spread, with_size(x.shape, 1, x.shape[1] * group))

    q, k, v, *rest = value.args
    apart = b.emit(value.op, q, repeated(k), repeated(v), *rest, **value.attrs)
    return b.reshape(apart, with_size(value.shape, 1, value.shape[1], group))


def _partial_matmul(b: Builder, value: Value, parts: int) -> Value:
    left, right = value.args
    rows = len(left.shape) - 2
    left, right = _cut(b, left, rows + 1, parts, 0.0), _cut(b, right, rows, parts, 0.0)
    left = b.emit("transpose", left, axes=(*range(rows), rows + 1, rows, rows + 2))
    return b.emit("matmul", left, right, **value.attrs)
