"""Keeps the gradients of half images as halves too."""

from ...ir.copier import Copier
from ...ir.ops.full_precision import FULL
from ...ir.program import IRModule, Program, Value, read
from ..context import PassContext
from .casts import narrowed, rounded_to
from .round_images import MAKE_IMAGES, is_convolved


def keep_halves(ir_module: IRModule, context: PassContext) -> IRModule:
    """After autodiff, lets the images' gradients be stored as halves, and needs no mask for a ReLU."""
    program, dtype = read(ir_module), context.precision.dtype
    images = {value for value in _after_convolutions(program) if len(value.shape) == 4}
    if not images:
        return ir_module
    users, b = program.users(), Copier(program)

    def is_cast(value: Value, to: str) -> bool:
        return value.op == "cast" and value.dtype == to

    def stays_as_half(value: Value) -> bool:
        """Whether its half is kept for a weight's gradient, and the float32 is long gone by then."""
        halves = (user for user in users[value] if is_cast(user, dtype))
        return any(is_convolved(x, users[x]) and any(is_cast(y, "float32") for y in users[x]) for x in halves)

    def as_half(value: Value) -> Value:
        copy = b.again(value)
        if value not in images:
            return copy
        args, by_zero = copy.args, copy.args[-1].op == "full" and copy.args[-1].attrs["value"] == 0
        if value.op == "conv2d_input_grad" and FULL not in value.attrs:
            return rounded_to(b, copy, dtype)
        elif is_cast(value, dtype):
            return narrowed(b, args[0], dtype)
        elif (
            value.op == "greater" and by_zero and value.args[0].op == "relu" and stays_as_half(value.args[0])
        ):
            return b.emit("greater", rounded_to(b, args[0], dtype), args[1])
        elif (
            value.op == "where" and by_zero and is_cast(args[1], "float32") and args[1].args[0].dtype == dtype
        ):
            half = b.emit("where", args[0], args[1].args[0], b.full(0.0, args[2].shape, dtype))
            return narrowed(b, half, "float32")
        return copy

    return b.finish(b.run(as_half))


def _after_convolutions(program: Program) -> set[Value]:
    found: set[Value] = set()
    for value in program.values:
        if value.op in MAKE_IMAGES or not found.isdisjoint(value.args):
            found.add(value)
    return found
