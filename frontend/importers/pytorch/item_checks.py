"""Conditions on the numbers that `item()` gives, as tensors. A trace takes a `torch._check` on trust."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..common.refusals import refuse_unless

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "Pow": operator.pow},
    **{"Mod": operator.mod, "PythonMod": operator.mod, "FloorDiv": operator.floordiv},
    **{"FloatTrueDiv": operator.truediv, "IntTrueDiv": operator.truediv},
    **{"Equality": operator.eq, "Unequality": operator.ne, "And": operator.and_, "Or": operator.or_},
    **{"StrictLessThan": operator.lt, "LessThan": operator.le},
    **{"StrictGreaterThan": operator.gt, "GreaterThan": operator.ge},
}
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {"Abs": abs, "Not": operator.inv, "ToFloat": lambda x: x * 1.0}


@contextlib.contextmanager
def kept_from_size_solver(condition: Any) -> Iterator[None]:
    """PyTorch 2.11 files a check of a float among those of sizes, and then fails to solve for it."""
    asserts = condition.node.shape_env.deferred_runtime_asserts
    count = len(asserts.get(None, ()))
    yield
    if None in asserts:
        del asserts[None][count:]


class Scalars:
    def __init__(self, inputs: Iterable[Any]) -> None:
        self._sizes = {n.node.expr: n for x in inputs for n in x.shape if isinstance(n, torch.SymInt)}
        self._items: dict[Any, Any] = {}

    def note_item(self, x: Any, number: Any) -> None:
        for symbol in number.node.expr.free_symbols if hasattr(number, "node") else ():
            dtype = x.dtype if x.is_floating_point() else torch.int64
            self._items[symbol] = x.detach().reshape(()).to(dtype, copy=True)

    def as_tensor(self, condition: Any) -> Any:
        """None if it does not depend on values. One on named sizes is among the conditions of the trace."""
        if not isinstance(condition, torch.SymBool) or condition.node.has_hint():
            return None
        expr = condition.node.expr
        return None if expr.free_symbols <= self._sizes.keys() else self._value(expr)

    def _value(self, expr: Any) -> Any:
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr in self._items or expr in self._sizes:
            return self._items.get(expr, self._sizes.get(expr))
        kind, operands = type(expr).__name__, [self._value(each) for each in expr.args]
        if kind in _FUNCTIONS:
            return _FUNCTIONS[kind](*operands)
        refuse_unless(kind in _OPERATORS, "this torch._check cannot be made: use torch._check_tensor_all")
        return functools.reduce(_OPERATORS[kind], operands)
