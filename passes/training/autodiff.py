"""Reverse-mode differentiation. The driver knows no operator: each rule is in the operator table."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping

from ...ir.copier import Copier
from ...ir.dtypes import is_float
from ...ir.loops import in_each_body
from ...ir.ops import OPS, Kind
from ...ir.ops.base import for_result
from ...ir.program import Builder, IRModule, Program, Value, needed, read
from ...ir.state import slots
from ...ir.support.errors import GradientError
from ...ir.support.origins import describe
from ...ir.types import Origin, Shape, with_rank
from ..loops.gradient import loop_gradient
from .custom_rules import RuleCopier

_Missing = dict[Origin | None, dict[str, None]]


def autodiff(ir_module: IRModule, context: object = None) -> IRModule:
    """Expands every `grad` marker, then removes the other markers."""
    program = read(ir_module)
    if not any(value.kind in (Kind.MARKER, Kind.LOOP) for value in program.values):
        return ir_module
    if any(value.op == "grad" for value in program.values):
        program = _expand(program)
    results = {slot: x for slot, x in program.results.items() if not slot.startswith(slots.RULES)}
    live = needed(results.values())
    b = Copier(Program([value for value in program.values if value in live], results))
    loop = in_each_body(b, autodiff)
    return b.finish(b.run(lambda x: b.copies[x.args[0]] if x.kind is Kind.MARKER else loop(x)))


class _Sweeper(RuleCopier):
    """`active` has what depends on a target of the sweep that is calling a rule."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.active: set[Value] = set()
        self.missing: _Missing = defaultdict(dict)

    def through_loop(self, given: list[Value | None], results: list[Value]) -> list[Value | None]:
        return loop_gradient(self, functools.partial(_sweep, self), self.active, given, results)


def _expand(program: Program) -> Program:
    """The other markers stay in place, since a later sweep may pass over what an earlier one made."""
    targets: dict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        if value.op == "grad":
            targets[value.args[0]].append(value.args[1])
    b = _Sweeper(program)
    copies, missing = b.copies, b.missing
    sweeps: dict[Value, dict[Value, Value]] = {}

    def gradient(value: Value) -> Value | None:
        if value.op != "grad":
            return None
        y, x = value.args
        if y not in sweeps:
            b.origin = copies[y].origin
            b.start_sweep()
            seeds = {copies[y]: b.full(1.0, y.shape)}
            # A target that is not copied yet comes after y, so y cannot depend on it.
            sweeps[y] = _sweep(b, seeds, {copies[t] for t in targets[y] if t in copies})
        b.origin = value.origin
        return sweeps[y].get(copies[x]) or b.full(0.0, x.shape)

    results = b.run(gradient)
    if missing:
        lines = (f"\n  {', '.join(names)} {describe(origin)}" for origin, names in reversed(missing.items()))
        raise GradientError("these operators have no gradient:" + "".join(lines))
    return Program(b.values, results)


def _sweep(b: _Sweeper, seeds: Mapping[Value, Value], targets: set[Value]) -> dict[Value, Value]:
    """From the gradients `seeds` of some values, that of each value between them and a target."""
    active, live = set(targets), needed(seeds)
    # A call stands at its first result, which comes before the users of all of them.
    path: dict[Hashable, Value] = {}
    for value in filter(live.__contains__, b.values):
        if is_float(value.dtype) and value.op != "stop_gradient" and not active.isdisjoint(value.args):
            active.add(value)
            path.setdefault(value.call, value)
    gradients = dict(seeds)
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
            b.missing[value.origin][value.op] = None
            parts = [b.full(0.0, arg.shape) for arg in value.args]
        elif op.results:
            b.active = active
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
