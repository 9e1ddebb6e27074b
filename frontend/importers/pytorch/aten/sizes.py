"""PyTorch's symbolic sizes as named sizes, and the conditions on them that a trace relied on."""

import functools
import itertools
import math
import operator
from collections.abc import Container, Iterable, Mapping
from typing import Any

import sympy
import torch

from ....arguments import INT_MAX
from ....sizes import Dim, Size, larger, least, named, resolve, smaller
from ...common.refusals import UnsupportedError, refuse_unless

_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": smaller,
    "Max": larger,
}
# Each is positive exactly where the relation holds.
_MARGINS = {
    "==": lambda d: 1 - d * d,
    "!=": lambda d: d * d,
    ">": lambda d: d,
    ">=": lambda d: d + 1,
    "<": lambda d: -d,
    "<=": lambda d: 1 - d,
}
_SAMPLES = (2, 3, 4, 5, 6, 8, 16, 63, 64, 1000, 2**17)
_SHORT_EXAMPLE = 3


def size_of(value: Any, symbols: Mapping[Any, Dim]) -> Dim:
    """Of an int, a SymInt or a SymPy expression."""
    expr = value.node.expr if isinstance(value, torch.SymInt) else value
    if isinstance(expr, int | sympy.Integer):
        return int(expr)
    if expr in symbols:
        return symbols[expr]
    kind = type(expr).__name__
    if kind in _OPERATORS:
        return functools.reduce(_OPERATORS[kind], (size_of(arg, symbols) for arg in expr.args))
    if kind == "Pow" and expr.exp.is_Integer and expr.exp > 0:
        return math.prod([size_of(expr.base, symbols)] * int(expr.exp))
    if kind in ("TruncToInt", "FloorToInt"):
        factor, scaled = expr.args[0].as_coeff_Mul()
        above, below = float(factor).as_integer_ratio()
        # With any other factor, how float64 rounds the product decides the size.
        if type(scaled).__name__ == "ToFloat" and above > 0 and above * below <= 2**20:
            return size_of(scaled.args[0], symbols) * above // below
    if expr.is_Symbol:
        raise UnsupportedError("a size that depends on a tensor's values is not supported")
    raise UnsupportedError(f"the size {_worded(expr, symbols)} is not supported")


def _worded(expr: Any, symbols: Mapping[Any, Dim]) -> str:
    return str(expr.xreplace({symbol: sympy.Symbol(str(size)) for symbol, size in symbols.items()}))


def _margin(condition: Any, symbols: Mapping[Any, Dim]) -> Dim:
    refuse_unless(condition.is_Relational, "it is not a comparison")
    return _MARGINS[condition.rel_op](size_of(condition.lhs - condition.rhs, symbols))


def _seems_to_hold(condition: Any) -> bool:
    """For the conditions that named sizes cannot express, most of which are about strides."""
    symbols = list(condition.free_symbols)
    samples = itertools.product(map(sympy.Integer, _SAMPLES), repeat=len(symbols))
    return all(condition.xreplace(dict(zip(symbols, values, strict=True))) for values in samples)


def symbols_of(exported: Any, axes: Mapping[Any, Mapping[int, str]]) -> tuple[dict[Any, str], Any]:
    """The name of each of a trace's symbols, and their environment. `axes` has an entry for every input."""
    given = [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]
    names: dict[Any, str] = {}
    environment = None
    for name, node in zip(axes, given, strict=True):
        for axis, wanted in axes[name].items():
            size = node.meta["val"].shape[axis]
            if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol:
                # A trace also fixes a size from which an axis of 1 comes, as in shifted labels.
                is_fixed = not isinstance(size, torch.SymInt) or size.node.expr.is_Integer
                advice = ": if that is only so for a short example, give a longer one"
                advice *= is_fixed and int(size) <= _SHORT_EXAMPLE
                raise UnsupportedError(f"it does not let axis {axis} of {name!r} vary freely{advice}")
            if names.setdefault(size.node.expr, wanted) != wanted:
                raise UnsupportedError(f"it needs {wanted!r} and {names[size.node.expr]!r} to be equal")
            environment = size.node.shape_env
    return names, environment


def conditions(program: Any, environment: Any, names: Mapping[Any, str]) -> tuple[dict[str, Size], list[Any]]:
    """Each in words, with a size that is positive where it holds. Then those that only seem to hold always.

    PyTorch traces for sizes of 2 or more and lets the result serve for 1, so here 1 counts as 2.
    """
    at_least_two = {symbol: named(name) + 1 // named(name) for symbol, name in names.items()}
    found = [environment.replace(guard.expr) for guard in environment.guards]
    found += [
        environment.replace(each.expr)
        for group in environment.deferred_runtime_asserts.values()
        for each in group
    ]
    for symbol in names:
        bounds = program.range_constraints[symbol]
        found += [symbol >= bounds.lower] if bounds.lower > 2 else []
        found += [symbol <= bounds.upper] if bounds.upper < INT_MAX else []
    margins, above_one = {}, {symbol: named(name) + 1 for symbol, name in names.items()}
    unproved = []
    for condition in (part for each in found for part in sympy.And.make_args(each)):
        if condition is sympy.true or not condition.free_symbols <= names.keys():
            continue
        try:
            if least(_margin(condition, above_one)) <= 0:
                margins[_worded(condition, names)] = _margin(condition, at_least_two)
        except UnsupportedError:
            refuse_unless(
                _seems_to_hold(condition), f"its trace holds only where {_worded(condition, names)}"
            )
            unproved.append(condition)
    return margins, unproved


def refuse_unproved(
    guards: Iterable[Any], unproved: Container[Any], environment: Any, names: Mapping[Any, str]
) -> None:
    """For a Graph, which cannot check those. An operator's are about strides, but a module's pick a path."""
    for condition in (part for each in guards for part in sympy.And.make_args(environment.replace(each))):
        refuse_unless(condition not in unproved, f"its trace holds only where {_worded(condition, names)}")


def all_hold(
    margins: Iterable[Size], unproved: Iterable[Any], names: Mapping[Any, str], sizes: Mapping[str, int]
) -> bool:
    """Of what `conditions` gave."""
    values = {symbol: sympy.Integer(max(sizes[name], 2)) for symbol, name in names.items()}
    return all(resolve(x, sizes) > 0 for x in margins) and all(x.xreplace(values) for x in unproved)
