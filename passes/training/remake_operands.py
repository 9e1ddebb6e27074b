"""Makes an activation again in the backward pass, if only the gradients of thin weights read it there.

A frozen layer needs nothing of its input, but an adapter beside it does. Where that input follows element by
element from values that are kept anyway, the kernel that reads those for their own gradient also writes it.
"""

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.program import IRModule, Value, read
from ...ir.support.reachable import reachable
from ..shaping.low_rank import is_thin, updates
from .forward_pass import forward_values

LEAST_ELEMENTS = 2**20
MOST_OPERATORS = 16


def remake_operands(ir_module: IRModule, context: object = None) -> IRModule:
    program = read(ir_module)
    products = [x for x in program.values if _thin_gradient_of(x)]
    # With no adapter, such a product is a lone narrow head, whose input is not worth writing twice.
    if not products or not any(map(updates, program.values)):
        return ir_module
    forward = forward_values(program)
    users, place = program.users(), {x: n for n, x in enumerate(program.values)}
    thin = set(products) - forward
    readers = {x: [user for user in users[x] if user not in forward] for x in forward}
    operands = {x for x in forward if readers[x] and all(_only_for(each, thin, users) for each in readers[x])}
    kept = {x for x in forward if readers[x]} - operands

    recipes: dict[Value, tuple[list[Value], Value]] = {}
    for x in operands:
        steps = sorted(_steps(x, kept), key=place.__getitem__)
        sources = {arg for step in steps for arg in step.args if _is_whole(arg, x)} - set(steps)
        signals = [user for each in sources & kept for user in readers[each] if _is_beside(user, x)]
        if signals and sources <= kept and len(steps) <= MOST_OPERATORS:
            recipes[x] = steps, min(signals, key=place.__getitem__)
    if not recipes:
        return ir_module

    b = Copier(program)

    def copied(value: Value) -> Value:
        """The signal may stand later in the program than the product that now waits for it."""
        pending = [value]
        while pending:
            x = pending[-1]
            remade = [arg for arg in x.args if arg in recipes and x not in forward]
            waited = [
                each for each in (*x.args, *(recipes[arg][1] for arg in remade)) if each not in b.copies
            ]
            if waited:
                pending += waited
            elif pending.pop() not in b.copies:
                given = {arg: _again(b, *recipes[arg]) if arg in remade else b.copies[arg] for arg in x.args}
                b.origin = x.origin
                b.copies[x] = b.copy(x, given)
        return b.copies[value]

    return b.finish(b.run(copied))


def _thin_gradient_of(product: Value) -> bool:
    return (
        product.op == "matmul"
        and len(product.shape) == 2
        and is_thin(*sorted(product.shape))
        and max(x.type.size for x in product.args) >= LEAST_ELEMENTS
    )


def _only_for(reader: Value, products: set[Value], users: dict[Value, list[Value]]) -> bool:
    """Whether nothing but a weight's gradient follows, so that no signal can depend on it."""
    if (
        reader.op != "transpose"
        or reader.type.size < LEAST_ELEMENTS
        or not products.issuperset(users[reader])
    ):
        return False
    later = reachable(users[reader], users.__getitem__)
    return all(x in products or (x.type.size < reader.type.size and _ends_there(x)) for x in later)


def _ends_there(x: Value) -> bool:
    return x.kind in (Kind.POINTWISE, Kind.MOVEMENT)


def _is_whole(x: Value, operand: Value) -> bool:
    return x.type.size == operand.type.size and x.op not in ("broadcast_to", "full")


def _is_beside(reader: Value, operand: Value) -> bool:
    return reader.kind is Kind.POINTWISE and reader.dtype == "float32" and _is_whole(reader, operand)


def _steps(operand: Value, kept: set[Value]) -> set[Value]:
    def is_step(x: Value) -> bool:
        return x not in kept and _is_whole(x, operand) and (x.kind is Kind.POINTWISE or x.op == "reshape")

    return set(reachable(filter(is_step, [operand]), lambda x: filter(is_step, x.args)))


def _again(b: Copier, steps: list[Value], signal: Value) -> Value:
    again: dict[Value, Value] = {}
    for step in steps:
        b.origin = step.origin
        given = {arg: again.get(arg) or b.copies[arg] for arg in step.args}
        for arg in given:
            if arg not in again and _is_whole(arg, step):
                given[arg] = b.emit("barrier", given[arg], b.reshape(b.copies[signal], arg.shape))
        again[step] = b.copy(step, given)
    return again[steps[-1]]
