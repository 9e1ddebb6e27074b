"""Packs attention's masks into bits, once for all the layers that share one.

A kernel then reads a word for 32 scores, and skips the tiles before the first and after the last that its
rows can see, whatever made the mask. `ir/ops/packed_masks.py` has the format.
"""

import functools

from ...ir.copier import Copier
from ...ir.device import DeviceSpec
from ...ir.dtypes import is_half
from ...ir.ops import Kind
from ...ir.ops.base import with_size
from ...ir.ops.packed_masks import PACKED, SKIP_ROWS, WORD_BITS
from ...ir.program import Builder, IRModule, Value, read
from ...ir.types import ceil_div, with_rank
from ..context import PassContext

# With fewer, as in decoding, the launches that pack cost more than they save.
_LEAST_QUERIES = 32
# Only tensor cores read the format. Their tiles fit heads of such a width into so much shared memory.
_SHARED_BYTES = {64: 96 * 1024, 128: 160 * 1024, 256: 224 * 1024}


def pack_masks(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    wanted = {value for value in program.values if _takes_packed(value, context.spec)}
    if not wanted:
        return ir_module
    b = Copier(program)
    packed = functools.cache(functools.partial(pack, b))

    def rule(value: Value) -> Value | None:
        if value not in wanted:
            return None
        args = b.operands(value)
        (mask,), others = [x for x in args if x.dtype == "bool"], [x for x in args if x.dtype != "bool"]
        by_keys = value.op == "attention_dkv"
        operands = packed(mask, args[0 if by_keys else 1].shape[2], by_keys)
        return b.emit(value.op, *others, *operands, **value.attrs, **{PACKED: 1})

    return b.finish(b.run(rule))


def _takes_packed(value: Value, spec: DeviceSpec) -> bool:
    if value.kind is not Kind.ATTENTION or all(x.dtype != "bool" for x in value.args):
        return False
    q, _, v = value.args[:3]
    width = max(q.shape[3], v.shape[3])
    fits = any(width <= most and spec.dynamic_shared_bytes >= n for most, n in _SHARED_BYTES.items())
    return fits and is_half(q.dtype) and q.shape[2] >= _LEAST_QUERIES


def pack(b: Builder, mask: Value, columns: int, by_keys: bool) -> tuple[Value, Value]:
    """The words and the skips."""
    mask = b.reshape(mask, with_rank(mask.shape, 4))
    mask = b.emit("transpose", mask, axes=(0, 1, 3, 2)) if by_keys else mask
    (batch, heads, rows, _), count = mask.shape, ceil_div(columns, WORD_BITS)
    hidden = b.broadcast_to(b.emit("where", mask, b.full(0, dtype="int32"), 1), (batch, heads, rows, columns))
    hidden = b.reshape(_padded(b, hidden, 3, count * WORD_BITS, 1), (batch, heads, rows, count, WORD_BITS))
    bits = b.emit("shift_left", hidden, b.emit("iota", shape=(WORD_BITS,)))
    words = b.reshape(b.emit("sum", bits, axes=(4,)), (batch, heads, rows, count))

    together, groups = min(rows, SKIP_ROWS), ceil_div(rows, SKIP_ROWS)
    grouped = b.reshape(
        _padded(b, words, 2, groups * together, -1), (batch, heads, groups, 1, together, count)
    )
    place, is_start = b.emit("iota", shape=(count,)), b.emit("equal", b.emit("iota", shape=(2, 1, 1)), 0)
    distance = b.emit("where", is_start, place, b.emit("sub", count - 1, place))
    skips = b.emit("min", b.emit("where", b.emit("equal", grouped, -1), count, distance), axes=(1, 4, 5))
    return words, b.reshape(skips, (batch, 1, groups, 2))


def _padded(b: Builder, x: Value, axis: int, size: int, fill: int) -> Value:
    return x if x.shape[axis] == size else b.pad(x, with_size(x.shape, axis, size), fill)
