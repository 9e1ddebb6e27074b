"""Gradient checkpointing: the backward pass reads a second copy of each segment's inner values.

Lowering marks with an `edge` each value that leaves a segment or enters one, and autodiff marks the gradients
that come back there. The copy starts from barriers that wait for such a gradient. So no later pass can merge
it with the first, and no order of the tasks can run it before the backward pass has reached the segment.
"""

from collections import defaultdict
from collections.abc import Iterable

from ...ir.copier import Copier
from ...ir.program import IRModule, Program, Value, read
from ...ir.state import slots
from ...ir.support.reachable import reachable
from .forward_pass import forward_values


def recompute(ir_module: IRModule, context: object = None) -> IRModule:
    program = read(ir_module)
    if not any(value.op == "edge" for value in program.values):
        return ir_module
    forward = forward_values(program)
    inner = _inner_values(program, forward)
    segment_of = {value: segment for segment, values in inner.items() for value in values}

    b = Copier(program)
    again: dict[Value, Value] = {}
    incoming: dict[int, Value] = {}

    def on_second_copies(value: Value) -> Value:
        args = b.operands(value)
        for position, arg in enumerate(() if value in forward else value.args):
            segment = segment_of.get(arg)
            if arg not in again and segment in incoming:
                again.update(_second_copy(b, inner[segment], incoming[segment]))
            args[position] = again.get(arg, args[position])
        if value.op != "edge":
            return b.copy(value, dict(zip(value.args, args, strict=True)))
        if value not in forward:
            incoming[value.attrs["segment"]] = args[0]
        return args[0]

    return b.finish(b.run(on_second_copies))


def _within_edges(values: Iterable[Value]) -> Iterable[Value]:
    return (value for value in values if value.op != "edge")


def _inner_values(program: Program, forward: set[Value]) -> dict[int, list[Value]]:
    """By segment and in order, the values that it alone computes and that do not leave it."""
    leaving: defaultdict[int, set[Value]] = defaultdict(set)
    for value in forward:
        if value.op == "edge" and not value.attrs["backward"]:
            leaving[value.attrs["segment"]].add(value.args[0])
    kept = set().union(*leaving.values())
    numbers = sorted(segment for segment in leaving if segment >= 0)
    owners: defaultdict[Value, list[int]] = defaultdict(list)
    for segment in numbers:
        for value in reachable(_within_edges(leaving[segment]), lambda x: _within_edges(x.args)):
            owners[value].append(segment)
    # The backward pass starts with the last of several segments, so a copy of that would save nothing.
    inner: dict[int, list[Value]] = {segment: [] for segment in numbers[:-1] or numbers}
    for value in program.values:
        if value.args and value not in kept and len(owners[value]) == 1 and owners[value][0] in inner:
            inner[owners[value][0]].append(value)
    return inner


def _second_copy(b: Copier, values: list[Value], gradient: Value) -> dict[Value, Value]:
    """A random operator's bits depend on its operands alone, so the copy of a dropout has the same mask."""
    b.origin = gradient.origin
    if gradient.type.size > 1:
        gradient = b.crop(gradient, (1,) * len(gradient.shape))
    signal, copies = b.reshape(gradient, ()), b.copies
    again: dict[Value, Value] = {}
    for value in values:
        # Where a program has several backward passes, some of a segment may come after the first.
        if value not in copies:
            break
        b.origin = value.origin
        operands = {
            arg: again.get(arg) or (b.emit("barrier", copies[arg], signal) if _varies(arg) else copies[arg])
            for arg in value.args
        }
        again[value] = b.copy(value, operands)
    return again


def _varies(value: Value) -> bool:
    """Whether it differs from batch to batch. What comes from weights and constants alone is not copied."""
    if value.op == "slot":
        return value.attrs["slot"] == slots.SEED or value.attrs["slot"].startswith(slots.INPUTS)
    return bool(value.args)
