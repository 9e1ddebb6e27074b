"""Mixed precision: contractions and attention get narrow operands, and all else stays float32."""

from collections.abc import Mapping
from typing import Any

from ...ir.kernel import Kernel, Node
from ...ir.ops import Kind
from ...ir.ops.halves import FULL, narrowed, rounded_to
from ...ir.program import Builder, IRModule, Program, Value, read
from ...ir.state import slots
from ...ir.state.precision import half_copy
from ...ir.types import TensorType
from ..context import PassContext
from .loss_scale import scaled_gradient


def _narrow_operands(op: str, kind: Kind, attrs: Mapping[str, Any]) -> int:
    """How many of an operator's first operands take the narrow type."""
    if FULL in attrs:
        return 0
    if kind is Kind.ATTENTION:
        return 3 if op in ("attention", "attention_lse") else 4
    return 2 if kind is Kind.CONTRACTION else 0


def precision(module: IRModule, context: PassContext) -> IRModule:
    """Casts the operands, and rounds the results so that they can be stored in half. Also scales the loss.

    The gradient rules of these operators and of `cast` then do the same for the backward pass.
    """
    dtype, program, b = context.precision.dtype, read(module), Builder()
    copies: dict[Value, Value] = {}
    for value in program.values:
        b.origin, count = value.origin, _narrow_operands(value.op, value.kind, value.attrs)
        if count and value.args[0].dtype != dtype:
            args = [copies[arg] for arg in value.args]
            args[:count] = (narrowed(b, arg, dtype) for arg in args[:count])
            copies[value] = rounded_to(b, b.emit(value.op, *args, **value.attrs), dtype)
        else:
            copies[value] = b.copy(value, copies)
    results = {slot: copies[value] for slot, value in program.results.items()}
    for slot, value in results.items():
        if context.precision.scaled and value.op == "grad" and slot.startswith(slots.gradient("")):
            b.origin = value.origin
            results[slot] = scaled_gradient(b, *value.args)
    return b.finish(results)


def place_casts(module: IRModule, context: PassContext) -> IRModule:
    """Moves each cast to a half type back through movement, to where its operand is computed.

    The kernel that computes it can then store the half. A cast that reaches a weight reads the weight's half
    copy instead, and one that reaches a widened half vanishes. Whatever writes a weight writes its copy too.
    """
    program, b, dtype = read(module), Builder(), context.precision.dtype
    copied = {
        slots.parameter(name): half_copy(name)
        for name in context.precision.copied
        if half_copy(name) not in program.results
    }
    wanted = _wanted_in_half(program, dtype)
    copies: dict[Value, Value] = {}
    # The values whose half is at hand, with no rounding of their own.
    halves: dict[Value, Value] = {}
    weights = {value for slot, value in program.results.items() if slot in copied}
    new_copies: dict[Value, Value] = {}
    for value in program.values:
        if value.op == "cast" and value.dtype == dtype and value.args[0] in halves:
            copies[value] = halves[value.args[0]]
            continue
        copies[value] = b.copy(value, copies)
        if value in weights:
            # Right behind it, since fusion looks only so far ahead.
            new_copies[value] = narrowed(b, copies[value], dtype)
        if value.op == "slot" and value.attrs["slot"] in copied:
            halves[value] = b.slot(copied[value.attrs["slot"]], TensorType(value.shape, dtype))
        elif value.op == "cast" and value.args[0].dtype == dtype and value.dtype == "float32":
            halves[value] = copies[value.args[0]]
        elif value.kind is Kind.MOVEMENT and value.dtype == "float32":
            moved = [arg for arg in value.args if arg.dtype == "float32"]
            # Rounding all of an operand is wasteful where only a part of it is taken.
            whole = value in wanted and (value.op not in ("slice", "take") or moved[0] in wanted)
            if whole or all(arg in halves for arg in moved):
                given = {arg: halves.get(arg) or narrowed(b, copies[arg], dtype) for arg in moved}
                args = (given.get(arg) or copies[arg] for arg in value.args)
                halves[value] = b.emit(value.op, *args, **value.attrs)
    results = {slot: copies[value] for slot, value in program.results.items()}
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


def round_tf32(module: IRModule, context: PassContext) -> IRModule:
    """Rounds the operands of contractions and attention right where they are read.

    It comes after fusion, so that a template finds the rounding beside its anchor whatever was stored.
    """
    if context.precision.name != "tf32":
        return module
    program, b = read(module), Builder()
    copies: dict[Value, Value] = {}
    outputs: list[Value] = []
    for value in program.values:
        b.origin, args = value.origin, [copies[arg] for arg in value.args]
        if value.op == "fused":
            if value.attrs["output"] == 0:
                outputs = b.call(_with_tf32(value.attrs["kernel"]), args, value.attrs["origins"])
            copies[value] = outputs[value.attrs["output"]]
        elif count := _narrow_operands(value.op, value.kind, value.attrs):
            args[:count] = (b.emit("round_tf32", arg) for arg in args[:count])
            copies[value] = b.emit(value.op, *args, **value.attrs)
        else:
            copies[value] = b.copy(value, copies)
    return b.finish({slot: copies[value] for slot, value in program.results.items()})


def _with_tf32(kernel: Kernel) -> Kernel:
    nodes: list[Node] = []
    number: dict[int, int] = {}
    rounded: dict[int, int] = {}
    for n, node in enumerate(kernel.nodes):
        args = [number[arg] for arg in node.args]
        for position, arg in enumerate(args[: _narrow_operands(node.op, node.kind, node.attr)]):
            if nodes[arg].op != "round_tf32" and arg not in rounded:
                rounded[arg] = len(nodes)
                nodes.append(Node("round_tf32", (arg,), (), nodes[arg].type))
            args[position] = rounded.get(arg, arg)
        number[n] = len(nodes)
        nodes.append(node._replace(args=tuple(args)))
    return Kernel(tuple(nodes), kernel.inputs, tuple(number[n] for n in kernel.outputs))
