"""Takes rows from a product's operand, where only those rows of its result are read.

A language model's `logits[:, :-1]` would otherwise be a copy of the logits, and its gradient another.
"""

import math

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.ops.base import with_size
from ...ir.program import IRModule, Value, needed, read
from ...ir.state import slots
from ..patterns.true_places import is_bounds_mask
from .split_logits import widens


def slice_early(ir_module: IRModule, context: object = None) -> IRModule:
    program = read(ir_module)
    uses = program.uses()
    paths = {x: path for x in program.values if (path := _path(x)) and all(uses[each] == 1 for each in path)}
    if not paths:
        return ir_module
    b = Copier(program)
    return b.finish(b.run(lambda value: _early(b, value, paths[value]) if value in paths else None))


def _early(b: Copier, value: Value, path: list[Value]) -> Value:
    def kept(x: Value) -> Value:
        x = b.reshape(x, (*value.args[0].shape[:-1], x.shape[-1]))
        if value.op == "take":
            return b.emit("take", x, b.copies[value.args[1]], **value.attrs)
        return b.emit("slice", x, **value.attrs | {"shape": (*value.shape[:-1], x.shape[-1])})

    def beside(y: Value, step: Value) -> Value:
        if _is_one_row(y):
            return b.reshape(b.copies[y], y.shape[-1:])
        if y.op == "within":
            return kept(b.broadcast_to(b.copies[y], (*step.shape[:-1], 1)))
        args = [beside(arg, step) for arg in y.args]
        return args[0] if y.op == "broadcast_to" else b.emit(y.op, *args, **y.attrs)

    product, *steps = path
    b.origin = product.origin
    left, right = b.operands(product)
    left = b.reshape(kept(left), (math.prod(value.shape[:-1]), left.shape[1]))
    x = b.reshape(b.emit("matmul", left, right, **product.attrs), value.shape)
    for step in (each for each in steps if each.op != "reshape"):
        b.origin = step.origin
        x = b.emit(step.op, *(x if y in path else beside(y, step) for y in step.args), **step.attrs)
    if value.op == "slice":
        return x
    # A take gives zeros for a place that is not there.
    places, axis = b.copies[value.args[1]], value.attrs["axis"]
    places = b.reshape(places, with_size((1,) * len(x.shape), axis, *places.shape))
    is_there = b.emit("and", b.emit("greater", places, -1), b.emit("less", places, value.args[0].shape[axis]))
    return b.emit("where", is_there, x, b.full(0, dtype=x.dtype))


def _is_one_row(x: Value) -> bool:
    return math.prod(x.shape[:-1]) == 1


def _is_beside(x: Value) -> bool:
    """Whether all its rows are alike, except that a plan for bounds masks some."""
    if _is_one_row(x) or x.op == "within":
        return _is_one_row(x) or x.shape[-1] == 1
    return (x.op == "broadcast_to" or is_bounds_mask(x)) and all(map(_is_beside, x.args))


def _keeps_fewer_rows(value: Value) -> bool:
    """A slice that starts at a run-time size is a take."""
    if value.op not in ("slice", "take") or not value.shape or value.type.size >= value.args[0].type.size:
        return False
    if value.op == "slice":
        return bool((value.attrs["starts"][-1], value.attrs["steps"][-1]) == (0, 1))
    places = value.args[1]
    if len(places.shape) != 1 or value.attrs["axis"] == len(value.shape) - 1:
        return False
    return {x.attrs["slot"] for x in needed([places]) if x.op == "slot"} == {slots.SIZES}


def _path(value: Value) -> list[Value]:
    """From a product to the operand of a slice of whole rows, if each step treats all rows alike."""
    if not _keeps_fewer_rows(value):
        return []
    path = [value.args[0]]
    while (x := path[-1]).shape[-1:] == value.shape[-1:]:
        if widens(x):
            return path[::-1]
        rows = [arg for arg in x.args if not _is_beside(arg)]
        if x.kind is not Kind.POINTWISE and x.op != "reshape":
            break
        if [each.type.size for each in rows] != [x.type.size]:
            break
        path += rows
    return []
