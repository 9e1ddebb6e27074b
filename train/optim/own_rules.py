"""What a user gives to `Optimizer.from_rule`, checked."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...frontend.rule_tracing import HEAD_START, Numbers, Rule
from ...ir.state.update_rule import ACCUMULATED, LEARNING_RATE
from ...ir.support.checks import whole_number
from ...ir.support.errors import InputError
from ...ir.types import Shape

StateShapes = Sequence[str] | Callable[[Shape], Mapping[str, Sequence[int]]]

_LARGEST = float(np.finfo("float32").max)
_TAKEN = {*dir(Numbers), HEAD_START, LEARNING_RATE.name}


@dataclass(frozen=True, repr=False, eq=False)
class OwnRule:
    """One that was read from a checkpoint has only its name.

    No two are equal, since a function computes something else once a variable that it reads has changed.
    """

    name: str
    function: Rule | None = None
    state: StateShapes = ()

    def roles(self, shape: Shape) -> dict[str, Shape]:
        if not callable(self.state):
            return dict.fromkeys(self.state, shape)
        shapes = self.state(shape)
        if not isinstance(shapes, Mapping) or not all(isinstance(x, tuple | list) for x in shapes.values()):
            raise InputError(f"the state of {self.name} must be a dict of shapes, but got {shapes!r}")
        return {
            _role(role): tuple(whole_number(size, f"a size of the state {role!r}", 1) for size in sizes)
            for role, sizes in shapes.items()
        }

    def __repr__(self) -> str:
        return self.name


def own_rule(function: Any, state: Any) -> OwnRule:
    try:
        inspect.signature(function).bind(*range(5))
    except (TypeError, ValueError):
        raise InputError(
            f"a rule is a function of (g, weight, gradient, state, numbers), but got {function!r}"
        ) from None
    if not callable(state):
        if not isinstance(state, tuple | list):
            raise InputError(
                f"state is a list of names, or a function of the weight's shape, but got {state!r}"
            )
        state = tuple(map(_role, state))
    named = getattr(function, "func", function)
    return OwnRule(getattr(named, "__name__", type(named).__name__), function, state)


def _role(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name == ACCUMULATED:
        raise InputError(f"state is named by an identifier other than {ACCUMULATED!r}, but got {name!r}")
    return name


def signed_number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) <= _LARGEST:  # type: ignore[operator]
        raise InputError(f"{what} must be a number that fits float32, but got {value!r}")
    return float(value)


def checked_numbers(given: Mapping[str, Any]) -> tuple[tuple[str, float], ...]:
    for name in given:
        if name in _TAKEN or name.startswith("_") or not name.isidentifier():
            raise InputError(f"a rule's number cannot be named {name!r}")
    return tuple((name, signed_number(given[name], name)) for name in sorted(given))
