"""Computes a large last projection, its loss and their gradients for some of the rows at a time.

Only one piece of the logits is then in memory. Nothing is computed twice, but each further piece reads and
writes the weight's gradient once more, so logits that are a small part of the step's memory stay whole.
"""

import math

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.program import IRModule, Program, Value, needed, read
from ...ir.state import slots
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ...ir.types import MAX_INDEX, TensorType, ceil_div, round_up, show
from ..context import PassContext
from .row_pieces import Obstacle, in_pieces, is_wide, region_of

# Logits are cut if they have more than the first, and either the second or that share of the step's memory.
LEAST_BYTES, MOST_BYTES, MOST_SHARE = 2**28, 2**30, 1 / 8
PIECE_SHARE = 1 / 12
# With fewer rows, adding to the weight's gradient takes longer than the piece's product.
LEAST_ROWS = 1024
TILE_ROWS = 128
LEAST_WIDENING = 4
LARGE_OUTPUT = 2**26


def split_logits(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    _note_outputs(program, context)
    lengths = {x: _piece_rows(x, program, context) for x in program.values if widens(x)}
    pending = [(x, length) for x, length in lengths.items() if length < x.shape[0]]
    b = None
    while pending:
        product, length = pending.pop()
        region = region_of(product, program)
        if isinstance(region, Obstacle):
            if _meets_softmax(product, program):
                problem = f"logits of {show(product.shape)} are stored whole: {region.why}"
                context.record.missed.append(f"{problem}, {describe(region.value.origin)}")
        elif any(x.kind is Kind.REDUCE for x in region.rows):
            b = Copier(program)
            results = in_pieces(b, region, length)
            live = needed(results.values())
            program = Program([x for x in b.values if x in live], results)
            pending = [(b.copies[x], rows) for x, rows in pending if b.copies.get(x) in live]
            context.record.rules["logits-in-pieces"] += 1
    return b.finish(program.results) if b else ir_module


def whole_logits(ir_module: IRModule, context: PassContext) -> IRModule:
    _note_outputs(read(ir_module), context)
    return ir_module


def _note_outputs(program: Program, context: PassContext) -> None:
    for slot, x in program.results.items():
        if slot.startswith(slots.OUTPUTS) and x.type.nbytes >= LARGE_OUTPUT:
            context.record.large_outputs[f"{slot} {x.type}"] = x.type.nbytes


def _meets_softmax(product: Value, program: Program) -> bool:
    """Which tells logits from a wide hidden layer."""
    users = program.users()

    def as_wide(x: Value) -> list[Value]:
        return [y for y in users[x] if y.kind in (Kind.POINTWISE, Kind.MOVEMENT) and is_wide(y, product)]

    return any(x.op == "exp" and any(y.op == "sum" for y in users[x]) for x in reachable([product], as_wide))


def widens(x: Value) -> bool:
    return x.op == "matmul" and len(x.shape) == 2 and x.shape[1] >= LEAST_WIDENING * x.args[0].shape[1]


def _piece_rows(product: Value, program: Program, context: PassContext) -> int:
    rows, columns = product.shape
    row_bytes = TensorType((columns,), product.args[0].dtype).nbytes
    nbytes, length = rows * row_bytes, rows
    if nbytes > LEAST_BYTES:
        step = nbytes + _other_bytes(product, program, context)
        if nbytes > min(MOST_BYTES, MOST_SHARE * step):
            pieces = math.ceil(nbytes / min(MOST_BYTES, PIECE_SHARE * step))
            length = max(round_up(ceil_div(rows, pieces), TILE_ROWS), LEAST_ROWS)
    fitting = min(MAX_INDEX // columns, context.spec.max_buffer_bytes // row_bytes)
    return length if length <= fitting else max(fitting // TILE_ROWS * TILE_ROWS, TILE_ROWS)


def _other_bytes(product: Value, program: Program, context: PassContext) -> int:
    """Roughly: the slots, and for the backward pass as much as the earlier products' results in float32."""
    earlier = () if context.recompute else needed(product.args)
    kept = (x for x in earlier if x.kind in (Kind.CONTRACTION, Kind.ATTENTION))
    return sum(x.type.nbytes for x in (*program.slots.values(), *kept))
