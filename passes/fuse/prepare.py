"""Puts a program into the form in which every value can be made by some legal kernel."""

from collections.abc import Sequence

from ...ir.device import DeviceSpec
from ...ir.ops import OPS, Kind
from ...ir.program import Program, Value


def operand_limit(program: Program, spec: DeviceSpec) -> int:
    """Buffers that one kernel may use. Where bindings are scarce, half are left for joined launches."""
    scarce = spec.runs_shaders
    # The widest single operators are attention's gradients, and sweeps.
    wide = (x for x in program.values if x.kind is Kind.ATTENTION or x.op == "sweep")
    widest = max([8, *(len(x.args) + len(x.attrs.get("summaries", [0])) for x in wide)])
    return max(spec.max_operands // 2, min(spec.max_operands, widest)) if scarce else spec.max_operands


def prepare(program: Program, spec: DeviceSpec) -> Program:
    """Splits concats that are too wide for a kernel, and gives each result a computed value of its own."""
    width = max(2, min(operand_limit(program, spec) - 1, 32))
    values: list[Value] = []
    copies: dict[Value, Value] = {}

    def add(op: str, args: Sequence[Value], like: Value, **attrs: object) -> Value:
        type = OPS[op].infer(*(arg.type for arg in args), **attrs)
        values.append(Value(None, op, args, attrs, type, like.origin))
        return values[-1]

    slots_of: dict[Value, list[str]] = {}
    for slot, value in program.results.items():
        slots_of.setdefault(value, []).append(slot)
    results: dict[str, Value] = {}
    for value in program.values:
        args = [copies[arg] for arg in value.args]
        while value.op == "concat" and len(args) > width:
            runs = (args[start : start + width] for start in range(0, len(args), width))
            args = [add("concat", run, value, **value.attrs) if len(run) > 1 else run[0] for run in runs]
        copy = copies[value] = value.on(args)
        if value.kind is Kind.REDUCE:
            # Reductions that differ only in axes of size one can share a kernel.
            wide = tuple(axis for axis in value.attrs["axes"] if args[0].shape[axis] > 1)
            attrs = {"axes": wide or tuple(axis for axis, size in enumerate(value.shape) if size == 1)}
            copy = copies[value] = Value(None, value.op, args, attrs, value.type, value.origin)
        values.append(copy)
        taken = value.kind in (Kind.LEAF, Kind.GENERATOR)
        for slot in slots_of.get(value, ()):
            if value.op == "slot" and value.attrs["slot"] == slot:
                results[slot] = copy
            else:
                results[slot] = add("reshape", [copy], value, shape=value.shape) if taken else copy
                taken = True
    return Program(values, {slot: results[slot] for slot in program.results})
