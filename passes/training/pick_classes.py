"""Picks one element of each line by comparison, where a softmax sweeps those lines anyway.

This is a cross-entropy as people spell it out. A gather must wait for the whole line's sum, so its kernel
would read the logits again, and keep their gradient from taking their place.
"""

from ...ir.copier import Copier
from ...ir.ops.base import with_size
from ...ir.program import Builder, IRModule, Value, read


def pick_classes(ir_module: IRModule, context: object = None) -> IRModule:
    program = read(ir_module)
    swept = {(x.args[0], x.attrs["axes"]) for x in program.values if x.op == "max"}
    wanted = {
        x
        for x in program.values
        if _picks_one(x)
        and (_is_log_softmax(x.args[0], x.attrs["axis"]) or (x.args[0], (x.attrs["axis"],)) in swept)
    }
    if not wanted:
        return ir_module
    b = Copier(program)

    def picked(value: Value) -> Value | None:
        if value not in wanted:
            return None
        (x, ids), axis = b.operands(value), value.attrs["axis"]
        if not _is_log_softmax(x, axis):
            return _by_comparison(b, x, ids, axis)
        shifted, normaliser = x.args
        inside = b.emit("and", b.emit("greater", ids, -1), b.emit("less", ids, x.shape[axis]))
        return b.emit("where", inside, _by_comparison(b, shifted, ids, axis) - normaliser, 0.0)

    return b.finish(b.run(picked))


def _picks_one(x: Value) -> bool:
    return x.op == "gather" and x.dtype == "float32" and x.shape[x.attrs["axis"]] == 1


def _is_log_softmax(x: Value, axis: int) -> bool:
    if x.op != "sub" or x.args[1].op != "log":
        return False
    shifted, (total,) = x.args[0], x.args[1].args
    if total.op != "sum" or total.attrs["axes"] != (axis,):
        return False
    return total.args[0].op == "exp" and total.args[0].args[0] is shifted


def _by_comparison(b: Builder, x: Value, ids: Value, axis: int) -> Value:
    places = b.emit("iota", shape=with_size((1,) * len(x.shape), axis, x.shape[axis]))
    return b.emit("sum", b.emit("where", b.emit("equal", places, ids), x, 0.0), axes=(axis,))
