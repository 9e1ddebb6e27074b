"""Reverse-mode differentiation. The driver knows no operator: each rule is in the operator table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...ir.dtypes import is_float
from ...ir.ops import OPS, Kind
from ...ir.program import Builder, IRModule, Program, Value, read
from ...ir.support.errors import GradientError
from ...ir.support.origins import describe
from ...ir.types import Origin, Shape

_Missing = dict[Origin | None, dict[str, None]]


def autodiff(module: IRModule, context: object = None) -> IRModule:
    """Expands every `grad` marker, then removes the other markers."""
    program = read(module)
    if not any(value.kind is Kind.MARKER for value in program.values):
        return module
    if any(value.op == "grad" for value in program.values):
        program = _expand(program)
    b = Builder()
    copies: dict[Value, Value] = {}
    for value in _needed(program.values, program.results.values()):
        copies[value] = copies[value.args[0]] if value.kind is Kind.MARKER else b.copy(value, copies)
    return b.finish({slot: copies[value] for slot, value in program.results.items()})


def _needed(values: Sequence[Value], roots: Iterable[Value]) -> list[Value]:
    live = set(roots)
    for value in reversed(values):
        if value in live:
            live.update(value.args)
    return [value for value in values if value in live]


def _expand(program: Program) -> Program:
    """The other markers stay in place, since a later sweep may pass over what an earlier one made."""
    targets: dict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        if value.op == "grad":
            targets[value.args[0]].append(value.args[1])
    b = Builder()
    copies: dict[Value, Value] = {}
    sweeps: dict[Value, dict[Value, Value]] = {}
    missing: _Missing = defaultdict(dict)
    for value in program.values:
        if value.op != "grad":
            copies[value] = b.copy(value, copies)
            continue
        y, x = value.args
        if y not in sweeps:
            # A target that is not copied yet comes after y, so y cannot depend on it.
            sweeps[y] = _sweep(b, copies[y], {copies[t] for t in targets[y] if t in copies}, missing)
        b.origin = value.origin
        copies[value] = sweeps[y].get(copies[x]) or b.full(0.0, x.shape)
    if missing:
        lines = (f"\n  {', '.join(names)} {describe(origin)}" for origin, names in reversed(missing.items()))
        raise GradientError("these operators have no gradient:" + "".join(lines))
    return Program(b.values, {slot: copies[value] for slot, value in program.results.items()})


def _sweep(b: Builder, y: Value, targets: set[Value], missing: _Missing) -> dict[Value, Value]:
    """The gradient of `y` with respect to each value that lies between it and a target."""
    active = set(targets)
    path = []
    for value in _needed(b.values, [y]):
        if is_float(value.dtype) and value.op != "stop_gradient" and not active.isdisjoint(value.args):
            active.add(value)
            path.append(value)
    b.origin = y.origin
    gradients = {y: b.full(1.0, y.shape)}
    for value in reversed(path):
        if value not in gradients:
            continue
        b.origin = value.origin
        rule = OPS[value.op].gradient
        if rule is None:
            # Going on with zeros finds the other operators that lack a rule.
            missing[value.origin][value.op] = None
            parts = [b.full(0.0, arg.shape) for arg in value.args]
        else:
            parts = rule(b, gradients[value], value, *value.args, **value.attrs)
        for arg, part in zip(value.args, parts, strict=True):
            if part is not None and arg in active:
                part = _undo_broadcast(b, part, arg.shape)
                gradients[arg] = gradients[arg] + part if arg in gradients else part
    return gradients


def _undo_broadcast(b: Builder, gradient: Value, shape: Shape) -> Value:
    padded = (1,) * (len(gradient.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(gradient.shape) if size != padded[axis])
    return b.reshape(b.emit("sum", gradient, axes=axes) if axes else gradient, shape)
