"""Splits the sums over the pixels of channels-last images: statistics of channels, and weight gradients."""

import math

from ...ir.copier import Copier
from ...ir.device import DeviceSpec
from ...ir.ops import ANCHORS, Kind
from ...ir.ops.contraction import in_runs, part_length, suits_strips
from ...ir.program import Builder, IRModule, Program, Value, read
from ...ir.types import ceil_div
from ..context import PassContext
from ..cost import on_tensor_cores
from .split_reductions import DEPTH, MANY_CORES, parts_within_limit

SHORTEST_PART = 512  # pixels of a weight gradient, below which its partial sums cost more than its products
SHORTEST_DEPTHWISE_PART = 128
BLOCK_ELEMENTS = 16384  # that one block of a reduction keeps in registers
BLOCK_CHANNELS = 64
MOST_PARTS = 1024


def split_images(ir_module: IRModule, context: PassContext) -> IRModule:
    spec = context.spec
    program = read(ir_module)
    wanted = {value: parts for value in program.values if (parts := _parts(value, spec)) > 1}
    if context.tile_sums:
        wanted |= _parts_in_tiles(program)
    if not wanted:
        return ir_module
    b, deviations = Copier(program), {value: pair for value in wanted if (pair := _deviation(value))}
    measured = {x for x, _ in deviations.values()} & {value.args[0] for value in wanted}

    def in_parts(value: Value) -> Value:
        copy = b.again(value)
        if value not in wanted:
            return copy
        parts, channels = wanted[value], value.type.size
        if value.op == "conv2d_weight_grad":
            partial = b.reshape(
                b.emit(value.op, *copy.args, **{**value.attrs, "parts": parts}), (parts, *value.shape)
            )
        elif value in deviations and deviations[value][0] in measured:
            x, centre = (b.copies[each] for each in deviations[value])
            cut = _cut(b, x, channels, parts)
            means, squares = _moments(b, cut)
            apart = means - b.reshape(centre, (1, 1, channels))
            partial = squares + apart * apart * cut.shape[1]
        else:
            cut = _cut(b, copy.args[0], channels, parts)
            partial = b.emit("sum", cut, axes=(1,))
            if value.args[0] in measured:
                # Before the total, whose kernel can then go on to the variance.
                _moments(b, cut)
        return b.reshape(b.emit("sum", partial, axes=(0,)), value.shape)

    return b.finish(b.run(in_parts))


def _is_over_many_pixels(value: Value) -> bool:
    if value.op != "sum" or len(value.shape) <= 3 or value.shape != (1, 1, 1, *value.args[0].shape[3:]):
        return False
    return value.type.size % 4 == 0 and value.args[0].type.size >= 8 * BLOCK_ELEMENTS


def _parts_in_tiles(program: Program) -> dict[Value, int]:
    """The sums that a product could begin in its epilogue, cut as its tiles are."""
    # For a value, the number of the last anchor that reaches it element by element.
    follows: dict[Value, int] = {}
    found = {}
    for number, value in enumerate(program.values):
        if value.kind in ANCHORS:
            follows[value] = number
        elif value.kind is Kind.POINTWISE or value.op == "reshape":
            whole = [follows[x] for x in value.args if x in follows and x.type.size == value.type.size]
            if whole:
                follows[value] = max(whole)
        if _is_over_many_pixels(value) and value.args[0] in follows:
            anchor = program.values[follows[value.args[0]]]
            runs = in_runs(anchor.op, anchor.attrs, anchor.shape)
            if runs and runs[2] == value.type.size:
                found[value] = runs[0]
    return found


def _parts(value: Value, spec: DeviceSpec) -> int:
    if value.op == "conv2d_weight_grad" and "channels_last" in value.attrs and value.attrs["parts"] == 1:
        return _gradient_parts(value, spec)
    if not _is_over_many_pixels(value) or spec.cores < MANY_CORES:
        return 1
    size, channels = value.args[0].type.size, value.type.size
    pixels, across = size // channels, ceil_div(channels, BLOCK_CHANNELS)
    least = min(
        max(ceil_div(size, across * BLOCK_ELEMENTS), ceil_div(spec.cores, across)), MOST_PARTS, pixels // 16
    )
    return next((parts for parts in range(max(least, 1), 2 * least) if pixels % parts == 0), 1)


def _gradient_parts(value: Value, spec: DeviceSpec) -> int:
    (*size, filters), groups = value.args[1].shape, value.attrs["groups"]
    pixels, rows, columns = math.prod(size), filters // groups, math.prod(value.shape[1:])
    parts, in_strips = 1, suits_strips(groups, value.args[0].shape[3], filters, value.shape[1:3])
    if spec.cores >= MANY_CORES and in_strips:
        # Whole waves, whether two or three blocks fit a multiprocessor.
        parts = min(6 * spec.cores // ceil_div(groups, BLOCK_CHANNELS), pixels // SHORTEST_DEPTHWISE_PART)
    elif spec.cores >= MANY_CORES:
        if on_tensor_cores(spec, value.args[0].type):
            tiles = ceil_div(rows, 128) * ceil_div(columns, 128 if rows > 64 else 256)
        else:
            tiles = ceil_div(rows, 64) * ceil_div(columns, 128)
        parts = max(min(2 * spec.cores // (groups * tiles), pixels // SHORTEST_PART), 1)
    parts = max(parts, parts_within_limit(pixels, 1 if in_strips else DEPTH, spec))
    return ceil_div(pixels, part_length(pixels, parts))


def _deviation(total: Value) -> tuple[Value, ...] | None:
    """(x, centre), if this is a sum of the squares of a float x less one centre for each channel."""
    square = total.args[0]
    if (
        total.op != "sum"
        or total.dtype != "float32"
        or square.op != "mul"
        or square.args[0] is not square.args[1]
        or square.args[0].op != "sub"
    ):
        return None
    x, centre = square.args[0].args
    return (x, centre) if (x.shape, centre.shape) == (square.shape, total.shape) else None


def _cut(b: Builder, x: Value, channels: int, parts: int) -> Value:
    return b.reshape(x, (parts, x.type.size // channels // parts, channels))


def _moments(b: Builder, cut: Value) -> tuple[Value, Value]:
    """Each part's mean, and its squared distances from that.

    One pass over an image then gives its mean and its variance, and unlike a sum of squares nothing cancels.
    """
    means = b.emit("sum", cut, axes=(1,)) * (1 / cut.shape[1])
    return means, b.emit("sum", (cut - means) * (cut - means), axes=(1,))
