"""In a half precision, keeps the images between convolutions in the half type, in both directions.

Norms, activations and pooling take as long as their bytes do. They still compute in float32.
"""

from collections import defaultdict

from ...ir.ops import Kind
from ...ir.ops.halves import FULL, narrowed, rounded_to
from ...ir.program import Builder, IRModule, Program, Value, read
from ..context import PassContext

_MAKE_IMAGES = ("conv2d", "conv2d_input_grad")


def _users(program: Program) -> defaultdict[Value, list[Value]]:
    users = defaultdict(list)
    for value in program.values:
        for arg in value.args:
            users[arg].append(value)
    return users


def _after_convolutions(program: Program) -> set[Value]:
    found: set[Value] = set()
    for value in program.values:
        if value.op in _MAKE_IMAGES or not found.isdisjoint(value.args):
            found.add(value)
    return found


def _made_by_convolutions(program: Program) -> set[Value]:
    """Not a float32 image that convolutions only add to, which would lose their small changes if rounded."""
    found: set[Value] = set()
    for value in program.values:
        if value.op == "unrounded" or FULL in value.attrs:
            continue
        kept = (arg for arg in value.args if arg not in found and _passes_into(arg, value))
        if value.op in _MAKE_IMAGES or (not found.isdisjoint(value.args) and next(kept, None) is None):
            found.add(value)
    return found


def _passes_into(operand: Value, value: Value) -> bool:
    """Whether the operand's own digits can reach the result, element by element."""
    is_whole = value.op == "concat" or operand.type.size == value.type.size
    is_plain = operand.op == "full" or (operand.op == "cast" and operand.args[0].dtype != "float32")
    is_product = value.kind in (Kind.CONTRACTION, Kind.ATTENTION)
    return operand.dtype == "float32" and is_whole and not is_plain and not is_product


def _is_convolved(value: Value, users: list[Value]) -> bool:
    return any(user.op in _MAKE_IMAGES and user.args[0] is value for user in users)


def _is_small_position(value: Value) -> bool:
    """Whether it says where in its window a maximum lies, which either half type holds exactly."""
    if value.op != "min" or value.args[0].op != "where":
        return False
    _, positions, last = value.args[0].args
    counts = positions.op == "cast" and positions.args[0].op == "iota" and positions.type.size <= 256
    return counts and last.op == "full" and last.attrs["value"] == positions.type.size - 1


def round_images(module: IRModule, context: PassContext) -> IRModule:
    """An image that a convolution rounds is rounded for its other users too, as is one that is max-pooled."""
    program, dtype = read(module), context.precision.dtype
    users = _users(program)
    chosen = {
        value
        for value in _made_by_convolutions(program)
        if value.dtype == "float32"
        and (
            (len(users[value]) > 1 and _is_convolved(value, users[value]))
            or any(user.op == "windows" and user.attrs["fill"] for user in users[value])
            or _is_small_position(value)
        )
        and all(user.op not in ("grad", "unrounded") for user in users[value])
    }
    if not chosen:
        return module
    b = Builder()
    copies: dict[Value, Value] = {}
    for value in program.values:
        copy = b.copy(value, copies)
        copies[value] = rounded_to(b, copy, dtype) if value in chosen else copy
    return b.finish({slot: copies[value] for slot, value in program.results.items()})


def keep_halves(module: IRModule, context: PassContext) -> IRModule:
    """After autodiff, lets the images' gradients be stored as halves, and needs no mask for a ReLU."""
    program, dtype = read(module), context.precision.dtype
    images = {value for value in _after_convolutions(program) if len(value.shape) == 4}
    if not images:
        return module
    users, b = _users(program), Builder()

    def is_cast(value: Value, to: str) -> bool:
        return value.op == "cast" and value.dtype == to

    def stays_as_half(value: Value) -> bool:
        """Whether its half is kept for a weight's gradient, and the float32 is long gone by then."""
        halves = (user for user in users[value] if is_cast(user, dtype))
        return any(
            _is_convolved(x, users[x]) and any(is_cast(y, "float32") for y in users[x]) for x in halves
        )

    copies: dict[Value, Value] = {}
    for value in program.values:
        copy = copies[value] = b.copy(value, copies)
        if value not in images:
            continue
        args, by_zero = copy.args, copy.args[-1].op == "full" and copy.args[-1].attrs["value"] == 0
        if value.op == "conv2d_input_grad" and FULL not in value.attrs:
            copies[value] = rounded_to(b, copy, dtype)
        elif is_cast(value, dtype):
            copies[value] = narrowed(b, args[0], dtype)
        elif (
            value.op == "greater" and by_zero and value.args[0].op == "relu" and stays_as_half(value.args[0])
        ):
            copies[value] = b.emit("greater", rounded_to(b, args[0], dtype), args[1])
        elif (
            value.op == "where" and by_zero and is_cast(args[1], "float32") and args[1].args[0].dtype == dtype
        ):
            half = b.emit("where", args[0], args[1].args[0], b.full(0.0, args[2].shape, dtype))
            copies[value] = narrowed(b, half, "float32")
    return b.finish({slot: copies[value] for slot, value in program.results.items()})
