"""Cuts the sorts that no block could hold into short sorts and merges, and sorts the ids of large scatters.

Each block of a scatter's template tests every id, which is quadratic once both ids and places are many.
It also adds the updates of its places one after another, and in text a few places get most of them.
"""

import math

from ...ir.copier import Copier
from ...ir.device import DeviceSpec
from ...ir.ops.base import RESULT, with_size
from ...ir.ops.ordering import LAST_KEY
from ...ir.ops.running import preceding
from ...ir.program import Builder, IRModule, Value, read
from ...ir.types import ceil_div
from ..context import PassContext

# The longest row of one sort: 8 KiB of shared memory, or what a core's cache holds.
GPU_ROW, CPU_ROW = 1024, 65536
# The elements of a scatter's result that one block makes, and the tests of an id that cost as much as
# sorting does for one element.
GPU_SCATTER, CPU_SCATTER = (2048, 32), (65536, 256)
# The ids and places, and the elements of each place, from which a GPU sorts in case the ids are skewed.
MANY, WIDE_ROW = 2048, 32


def split_sorts(ir_module: IRModule, context: PassContext) -> IRModule:
    program, spec = read(ir_module), context.spec
    longest = GPU_ROW if spec.has_blocks else CPU_ROW
    wanted = {
        value
        for value in program.values
        if (value.op == "sort" and value.args[0].shape[-1] > longest)
        or (value.op == "scatter_add" and (_is_crowded(value, spec) or _may_pile_up(value, spec)))
    }
    if not wanted:
        return ir_module
    b = Copier(program)

    def split(value: Value) -> Value | None:
        if value not in wanted:
            return None
        if value.op == "sort":
            return _sorted(b, b.operands(value), value.attrs["count"], longest)[value.attrs.get(RESULT, 0)]
        return _summed_in_order(b, *b.operands(value), axis=value.attrs["axis"], longest=longest)

    return b.finish(b.run(split))


def _is_crowded(value: Value, spec: DeviceSpec) -> bool:
    block, tests = GPU_SCATTER if spec.has_blocks else CPU_SCATTER
    base, ids, updates = (arg.type.size for arg in value.args)
    if spec.has_blocks and math.prod(value.shape[value.attrs["axis"] + 1 :]) % 4 == 0:
        block *= 4
    return base // block * ids > tests * (base + updates)


def _may_pile_up(value: Value, spec: DeviceSpec) -> bool:
    """With fewer places, the template shares out the ids of each among many threads."""
    axis, ids = value.attrs["axis"], value.args[1].type.size
    in_rows = math.prod(value.shape[axis + 1 :]) >= WIDE_ROW
    return spec.has_blocks and not spec.is_processor and in_rows and min(ids, value.shape[axis]) >= MANY


def _in_runs(b: Builder, pair: list[Value], length: int, *outer: int) -> list[Value]:
    """The last axis as [-1, *outer, length]. Padding comes after every key, even after an equal one."""
    *batch, size = pair[0].shape
    group = length * math.prod(outer)
    groups = ceil_div(size, group)
    if groups * group > size:
        pair = [b.pad(x, (*batch, groups * group), LAST_KEY) for x in pair]
    return [b.reshape(x, (*batch, groups, *outer, length)) for x in pair]


def _sorted(b: Builder, pair: list[Value], count: int, longest: int) -> list[Value]:
    *batch, size = pair[0].shape
    if size <= longest:
        return b.emit_all("sort", *pair, count=count)
    # Of the fewest runs, or for merges of a power of two of them, so that none is left without a partner.
    runs = ceil_div(size, longest)
    selects = 8 * count <= longest
    length = ceil_div(size, runs if selects else 1 << (runs - 1).bit_length())
    pair = b.emit_all("sort", *_in_runs(b, pair, length), count=min(count, length))
    while True:
        *_, runs, length = pair[0].shape
        pair = [b.reshape(x, (*batch, runs * length)) for x in pair]
        if runs == 1:
            return pair
        if selects:
            return _sorted(b, pair, count, longest)
        pair = b.emit_all("merge", *_in_runs(b, pair, length, 2), count=min(count, 2 * length))


def _summed_in_order(b: Builder, *operands: Value, axis: int, longest: int) -> Value:
    """Equal ids become neighbours, so a place's total is the last of a running sum that restarts at each."""
    base, ids, updates = operands
    count, rows, ones = ids.type.size, base.shape[axis], (1,) * len(base.shape)
    keys, order = _sorted(b, [b.reshape(ids, (count,)), b.emit("iota", shape=(count,))], count, longest)
    terms = b.emit("take", b.reshape(updates, with_size(base.shape, axis, count)), order, axis=axis)
    fresh = b.emit("not", b.emit("equal", keys, preceding(b, keys, 0, -1)))
    fresh = b.broadcast_to(b.reshape(fresh, with_size(ones, axis, count)), terms.shape)
    totals = b.emit("running", terms, fresh, axis=axis, reduction="sum")
    places = b.emit("iota", shape=(rows,))
    last = b.emit("search", keys, places, right=True) - 1
    # An index of -1 reads zero.
    own = b.emit("where", b.emit("equal", b.emit("take", keys, last, axis=0), places), last, -1)
    return base + b.emit("take", totals, own, axis=axis)
