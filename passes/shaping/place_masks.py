"""Moves a mask of the true sizes back across a transpose, into the epilogue of the product before it.

Where it stood it would take a kernel of its own, since the products that read it copy plain memory.
"""

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.program import IRModule, Program, Value, read
from ...ir.state import slots
from ..context import PassContext

_STEPS = ("reshape", "transpose", "cast")


def place_masks(ir_module: IRModule, context: PassContext) -> IRModule:
    program = read(ir_module)
    paths = _paths(program) if slots.SIZES in program.slots else {}
    if not paths:
        return ir_module
    b = Copier(program)

    def moved(mask: Value) -> Value | None:
        if mask not in paths:
            return None
        inside = b.broadcast_to(b.copies[mask.args[0]], mask.shape)
        for step in paths[mask]:
            if step.op == "transpose":
                axes = step.attrs["axes"]
                inside = b.emit("transpose", inside, axes=tuple(map(axes.index, range(len(axes)))))
            else:
                inside = b.reshape(inside, step.args[0].shape)
        x = b.copies[paths[mask][-1].args[0]]
        x = b.emit("where", inside, x, b.full(0, dtype=x.dtype))
        for step in reversed(paths[mask]):
            x = b.emit(step.op, x, **step.attrs)
        return x

    return b.finish(b.run(moved))


def _paths(program: Program) -> dict[Value, list[Value]]:
    """From each mask that is to move, the steps back to the first transpose of its product."""
    uses, of_sizes, paths = program.uses(), {program.slots[slots.SIZES]}, {}
    for value in program.values:
        is_plain = value.kind in (Kind.GENERATOR, Kind.POINTWISE, Kind.MOVEMENT)
        if is_plain and of_sizes.issuperset(value.args):
            of_sizes.add(value)
        elif value.op == "where" and value.args[0] in of_sizes and _is_zero(value.args[2]):
            x, path = value.args[1], []
            while x.op in _STEPS and uses[x] == 1:
                path.append(x)
                (x,) = x.args
            is_whole = uses[x] == 1 and value.args[1].shape == value.shape
            while path and path[-1].op != "transpose":
                path.pop()
            if x.kind in (Kind.CONTRACTION, Kind.ATTENTION) and is_whole and path:
                paths[value] = path
    return paths


def _is_zero(x: Value) -> bool:
    return x.op == "full" and repr(x.attrs["value"]) in ("0", "0.0")
