"""Reverse-mode differentiation. The driver knows no operator: each rule is in the operator table."""

from collections import defaultdict
from collections.abc import Hashable

from ...ir.copier import Copier
from ...ir.dtypes import is_float
from ...ir.ops import OPS, Kind
from ...ir.ops.base import for_result
from ...ir.program import Builder, IRModule, Program, Value, needed, read
from ...ir.state import slots
from ...ir.support.errors import GradientError
from ...ir.support.origins import describe
from ...ir.types import Origin, Shape, with_rank
from .custom_rules import RuleCopier

_Missing = dict[Origin | None, dict[str, None]]


def autodiff(ir_module: IRModule, context: object = None) -> IRModule:
    """Expands every `grad` marker, then removes the other markers."""
    program = read(ir_module)
    if not any(value.kind is Kind.MARKER for value in program.values):
        return ir_module
    if any(value.op == "grad" for value in program.values):
        program = _expand(program)
    results = {slot: x for slot, x in program.results.items() if not slot.startswith(slots.RULES)}
    live = needed(results.values())
    b = Copier(Program([value for value in program.values if value in live], results))
    return b.finish(b.run(lambda value: b.copies[value.args[0]] if value.kind is Kind.MARKER else None))


def _expand(program: Program) -> Program:
    """The other markers stay in place, since a later sweep may pass over what an earlier one made."""
    targets: dict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        if value.op == "grad":
            targets[value.args[0]].append(value.args[1])
    b = RuleCopier(program)
    copies = b.copies
    sweeps: dict[Value, dict[Value, Value]] = {}
    missing: _Missing = defaultdict(dict)

    def gradient(value: Value) -> Value | None:
        if value.op != "grad":
            return None
        y, x = value.args
        if y not in sweeps:
            # A target that is not copied yet comes after y, so y cannot depend on it.
            sweeps[y] = _sweep(b, copies[y], {copies[t] for t in targets[y] if t in copies}, missing)
        b.origin = value.origin
        return sweeps[y].get(copies[x]) or b.full(0.0, x.shape)

    results = b.run(gradient)
    if missing:
        lines = (f"\n  {', '.join(names)} {describe(origin)}" for origin, names in reversed(missing.items()))
        raise GradientError("these operators have no gradient:" + "".join(lines))
    return Program(b.values, results)


def _sweep(b: RuleCopier, y: Value, targets: set[Value], missing: _Missing) -> dict[Value, Value]:
    """The gradient of `y` with respect to each value that lies between it and a target."""
    active, live = set(targets), needed([y])
    # A call stands at its first result, which comes before the users of all of them.
    path: dict[Hashable, Value] = {}
    for value in filter(live.__contains__, b.values):
        if is_float(value.dtype) and value.op != "stop_gradient" and not active.isdisjoint(value.args):
            active.add(value)
            path.setdefault(value.call, value)
    b.origin = y.origin
    b.start_sweep()
    gradients = {y: b.full(1.0, y.shape)}
    for value in reversed(path.values()):
        b.origin, op, attrs = value.origin, OPS[value.op], for_result(value.attrs)
        results = b.emit_all(value.op, *value.args, **attrs) if op.results else [value]
        given = [gradients.get(result) for result in results]
        if not any(given):
            continue
        if given[0]:
            given[0], results[0] = b.for_rule(given[0], results[0])
        if op.gradient is None:
            # Going on with zeros finds the other operators that lack a rule.
            missing[value.origin][value.op] = None
            parts = [b.full(0.0, arg.shape) for arg in value.args]
        elif op.results:
            parts = op.gradient(b, given, results, *value.args, **attrs)
        else:
            parts = op.gradient(b, given[0], results[0], *value.args, **attrs)
        for arg, part in zip(value.args, parts, strict=True):
            if part is not None and arg in active:
                part = _undo_broadcast(b, part, arg.shape)
                gradients[arg] = gradients[arg] + part if arg in gradients else part
    return gradients


def _undo_broadcast(b: Builder, gradient: Value, shape: Shape) -> Value:
    padded = with_rank(shape, len(gradient.shape))
    axes = tuple(axis for axis, size in enumerate(gradient.shape) if size != padded[axis])
    return b.reshape(b.emit("sum", gradient, axes=axes) if axes else gradient, shape)
