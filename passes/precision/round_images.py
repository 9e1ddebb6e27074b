"""In a half precision, keeps the images between convolutions in the half type, in both directions.

Norms, activations and pooling take as long as their bytes do. They still compute in float32.
"""

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.ops.full_precision import FULL
from ...ir.program import IRModule, Program, Value, read
from ..context import PassContext
from .casts import rounded_to

MAKE_IMAGES = ("conv2d", "conv2d_input_grad")


def _made_by_convolutions(program: Program) -> set[Value]:
    """Not a float32 image that convolutions only add to, which would lose their small changes if rounded."""
    found: set[Value] = set()
    for value in program.values:
        if value.op == "unrounded" or FULL in value.attrs:
            continue
        kept = (arg for arg in value.args if arg not in found and _passes_into(arg, value))
        if value.op in MAKE_IMAGES or (not found.isdisjoint(value.args) and next(kept, None) is None):
            found.add(value)
    return found


def _passes_into(operand: Value, value: Value) -> bool:
    """Whether the operand's own digits can reach the result, element by element."""
    is_whole = value.op == "concat" or operand.type.size == value.type.size
    is_plain = operand.op == "full" or (operand.op == "cast" and operand.args[0].dtype != "float32")
    is_product = value.kind in (Kind.CONTRACTION, Kind.ATTENTION)
    return operand.dtype == "float32" and is_whole and not is_plain and not is_product


def is_convolved(value: Value, users: list[Value]) -> bool:
    return any(user.op in MAKE_IMAGES and user.args[0] is value for user in users)


def _is_small_position(value: Value) -> bool:
    """Whether it says where in its window a maximum lies, which either half type holds exactly."""
    if value.op != "min" or value.args[0].op != "where":
        return False
    _, positions, last = value.args[0].args
    counts = positions.op == "cast" and positions.args[0].op == "iota" and positions.type.size <= 256
    return counts and last.op == "full" and last.attrs["value"] == positions.type.size - 1


def round_images(ir_module: IRModule, context: PassContext) -> IRModule:
    """An image that a convolution rounds is rounded for its other users too, as is one that is max-pooled."""
    program, dtype = read(ir_module), context.precision.dtype
    users = program.users()
    chosen = {
        value
        for value in _made_by_convolutions(program)
        if value.dtype == "float32"
        and (
            (len(users[value]) > 1 and is_convolved(value, users[value]))
            or any(user.op == "windows" and user.attrs["fill"] for user in users[value])
            or _is_small_position(value)
        )
        and all(user.op not in ("grad", "unrounded") for user in users[value])
    }
    if not chosen:
        return ir_module
    b = Copier(program)
    return b.finish(b.run(lambda value: rounded_to(b, b.again(value), dtype) if value in chosen else None))
