"""Lets halves be stored and read, in place of float32 values that would only be rounded."""

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.ops.gather import LOOKUPS
from ...ir.program import IRModule, Program, Value, read
from ...ir.state import slots
from ...ir.state.precision import half_copy
from ...ir.types import TensorType
from ..context import PassContext
from .casts import narrowed
from .narrow_stacks import narrow_stacks


def place_casts(ir_module: IRModule, context: PassContext) -> IRModule:
    """Moves each cast to a half type back through movement, to where its operand is computed.

    The kernel that computes it can then store the half. A cast that reaches a weight reads the weight's half
    copy instead, and one that reaches a widened half vanishes. Whatever writes a weight writes its copy too.
    """
    program, dtype = read(ir_module), context.precision.dtype
    copied = {
        slots.parameter(name): half_copy(name)
        for name in (*context.precision.copied, *dict(context.precision.stored))
        if half_copy(name) not in program.results
    }
    b, wanted = Copier(program), _wanted_in_half(program, dtype)
    # The values whose half is at hand, with no rounding of their own.
    halves: dict[Value, Value] = {}
    weights = {value for slot, value in program.results.items() if slot in copied}
    new_copies: dict[Value, Value] = {}
    loops = narrow_stacks(b, wanted, dtype)

    def with_half(value: Value) -> Value:
        if value.op == "cast" and value.dtype == dtype and value.args[0] in halves:
            return halves[value.args[0]]
        copy = loops(value) or b.again(value)
        if copy.dtype != value.dtype:
            halves[value], copy = copy, b.cast(copy, value.dtype)
        if value in weights:
            # Right behind it, since fusion looks only so far ahead.
            new_copies[value] = narrowed(b, copy, dtype)
        if value.op == "slot" and value.attrs["slot"] in copied:
            halves[value] = b.slot(copied[value.attrs["slot"]], TensorType(value.shape, dtype))
        elif value.op == "cast" and value.args[0].dtype == dtype and value.dtype == "float32":
            halves[value] = b.copies[value.args[0]]
        elif value.kind is Kind.MOVEMENT and value.dtype == "float32":
            moved = [arg for arg in value.args if arg.dtype == "float32"]
            # Rounding all of an operand is wasteful where only a part of it is taken.
            whole = value in wanted and (value.op not in ("slice", *LOOKUPS) or moved[0] in wanted)
            if whole or all(arg in halves for arg in moved):
                given = {arg: halves.get(arg) or narrowed(b, b.copies[arg], dtype) for arg in moved}
                args = (given.get(arg) or b.copies[arg] for arg in value.args)
                halves[value] = b.emit(value.op, *args, **value.attrs)
        return copy

    results = b.run(with_half)
    results |= {copied[slot]: new_copies[value] for slot, value in program.results.items() if slot in copied}
    return b.finish(results)


def _wanted_in_half(program: Program, dtype: str) -> set[Value]:
    """The values that are only ever moved about and then cast to the half type."""
    whole, wanted = set(program.results.values()), set[Value]()
    for value in reversed(program.values):
        if value not in whole:
            wanted.add(value)
        narrows = value.op == "cast" and value.dtype == dtype
        if not narrows and not (value.kind is Kind.MOVEMENT and value in wanted):
            whole.update(value.args)
    return wanted
