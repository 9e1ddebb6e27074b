"""Takes rows from a product's operand, where only those rows of its result are read.

A language model's `logits[:, :-1]` would otherwise be a copy of the logits, and its gradient another.
"""

import math

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.program import IRModule, Value, read
from .split_logits import widens


def slice_early(ir_module: IRModule, context: object = None) -> IRModule:
    program = read(ir_module)
    uses = program.uses()
    paths = {x: path for x in program.values if (path := _path(x)) and all(uses[each] == 1 for each in path)}
    if not paths:
        return ir_module
    b = Copier(program)

    def early(value: Value) -> Value | None:
        if value not in paths:
            return None
        product, *steps = paths[value]
        b.origin = product.origin
        left, right = b.operands(product)
        whole, kept = ((*x.shape[:-1], left.shape[1]) for x in (value.args[0], value))
        left = b.emit("slice", b.reshape(left, whole), **value.attrs | {"shape": kept})
        left = b.reshape(left, (math.prod(kept[:-1]), kept[-1]))
        x = b.reshape(b.emit("matmul", left, right, **product.attrs), value.shape)
        for step in (each for each in steps if each.op != "reshape"):
            b.origin = step.origin
            args = (b.reshape(b.copies[y], y.shape[-1:]) if _is_one_row(y) else x for y in step.args)
            x = b.emit(step.op, *args, **step.attrs)
        return x

    return b.finish(b.run(early))


def _is_one_row(x: Value) -> bool:
    return math.prod(x.shape[:-1]) == 1


def _path(value: Value) -> list[Value]:
    """From a product to the operand of a slice of whole rows, if each step treats all rows alike."""
    if value.op != "slice" or not value.shape or value.type.size == value.args[0].type.size:
        return []
    path = [value.args[0]]
    if (value.attrs["starts"][-1], value.attrs["steps"][-1]) != (0, 1):
        return []
    while (x := path[-1]).shape[-1:] == value.shape[-1:]:
        if widens(x):
            return path[::-1]
        rows = [arg for arg in x.args if not _is_one_row(arg)]
        if len(rows) != 1 or (x.kind is not Kind.POINTWISE and x.op != "reshape"):
            break
        path += rows
    return []
