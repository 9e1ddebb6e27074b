"""One row times a matrix of weights, written out as sums.

On a GPU the tiles of a matmul would be all but empty. A sum reads each weight once, where it lies, spreads
over a whole device, and fuses with what is around it.
"""

from collections import Counter

from ...ir.copier import Copier
from ...ir.ops import ANCHORS
from ...ir.ops.full_precision import FULL
from ...ir.program import Builder, IRModule, Value, read
from ...ir.state import slots
from ..context import PassContext

# A matrix that is summed down its columns is read so many rows at a time, from end to end.
_BAND = 8


def row_products(ir_module: IRModule, context: PassContext) -> IRModule:
    """A half precision rounds the weights, but not the row or the result. Gradients keep their products."""
    program = read(ir_module)
    products = [
        x
        for x in program.values
        if x.op == "matmul" and x.shape[:-1] == (1,) and x.args[0].dtype == "float32"
    ]
    if not products or any(x.op == "grad" for x in program.values):
        return ir_module
    weights = _weights(program.values)
    found = {x for x in products if x.args[1] in weights and min(x.args[1].shape) > 1}
    if context.spec.is_processor:
        found = _side_by_side(found)
    if not found:
        return ir_module
    b = Copier(program)

    def as_sums(value: Value) -> Value | None:
        if value not in found:
            return None
        row, matrix = b.operands(value)
        turned = matrix.op == "transpose"
        matrix = matrix.args[0] if turned else matrix
        if context.precision.is_half and FULL not in value.attrs:
            matrix = b.cast(b.cast(matrix, context.precision.dtype), "float32")
        return b.reshape((_along_rows if turned else _down_columns)(b, row, matrix), value.shape)

    context.record.rules["row-product"] += len(found)
    return b.finish(b.run(as_sums))


def _weights(values: list[Value]) -> set[Value]:
    """Parameters, and what is made of them alone with no sum."""
    found: set[Value] = set()
    for x in values:
        if x.op == "slot":
            is_weight = x.attrs["slot"].startswith(slots.PARAMETERS)
        else:
            is_weight = x.kind not in ANCHORS and all(arg in found for arg in x.args)
        if is_weight:
            found.add(x)
    return found


def _side_by_side(products: set[Value]) -> set[Value]:
    """A processor's template for thin products is quicker, but for several that would be merged into one."""
    along = [x for x in products if x.args[1].op == "transpose"]
    readers = Counter(x.args[0] for x in along)
    return {x for x in along if readers[x.args[0]] > 1}


def _along_rows(b: Builder, row: Value, matrix: Value) -> Value:
    return b.emit("sum", matrix * row, axes=(1,))


def _down_columns(b: Builder, row: Value, matrix: Value) -> Value:
    inner, columns = matrix.shape
    terms = matrix * b.reshape(row, (inner, 1))
    if inner % _BAND == 0 and inner > _BAND:
        terms = b.emit("sum", b.reshape(terms, (inner // _BAND, _BAND, columns)), axes=(1,))
        terms = b.reshape(terms, (inner // _BAND, columns))
    return b.emit("sum", terms, axes=(0,))
