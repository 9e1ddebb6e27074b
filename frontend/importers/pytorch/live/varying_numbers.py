"""Python values that change from call to call, such as a loss's weight, in a trace that serves them all.

Python's arithmetic on one is noted, to be done again for each call. Where the result meets a tensor, it is
an element of an input. Any other use becomes a condition, which a call must meet to use the trace.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..aten.clamps import SPLITS_TIES

MOST_NUMBERS = 256

# A source's position, or a function and its operands. A constant is a tuple of itself.
Formula = Any

_CLAMPS = frozenset(("clamp", "clip", "clamp_min", "clamp_max"))
# These mean the same for a number as for a tensor with no axes. A clamp does by `call_as_with_numbers`, and
# the last by its stand-in.
_ARITHMETIC = _CLAMPS | frozenset(
    "add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv truediv rtruediv itruediv "  # noqa: SIM905
    "divide true_divide lt le gt ge where masked_fill lerp "
    "ctc_loss".split()
)


def can_vary(value: Any) -> bool:
    return type(value) in (float, int, str) or isinstance(value, np.floating | np.integer)


def evaluated(formula: Formula, sources: Sequence[Any]) -> Any:
    if type(formula) is int:
        return sources[formula]
    if len(formula) == 1:
        return formula[0]
    return formula[0](*[evaluated(each, sources) for each in formula[1:]])


def call_as_with_numbers(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call in which tensors may stand for numbers. A clamp needs both of its bounds to be of one kind."""
    name = getattr(func, "__name__", "")
    bounds = dict(zip(("min", "max"), args[1:], strict=False))
    bounds |= {key: kwargs[key] for key in ("min", "max") if key in kwargs}
    like = next((x for x in bounds.values() if isinstance(x, torch.Tensor)), None)
    if name.strip("_") not in _CLAMPS or like is None:
        return func(*args, **kwargs)

    def tensor(x: Any) -> Any:
        return like.new_full((), x) if isinstance(x, int | float) else x

    held = result = func(
        *map(tensor, args), **{key: tensor(x) if key in bounds else x for key, x in kwargs.items()}
    )
    if not (SPLITS_TIES and result.requires_grad):
        return result
    # A bound that is a number keeps the whole of a tie.
    for bound in bounds.values():
        held = held if bound is None else torch.where(held == bound, held.detach(), held)
    return result.copy_(held) if name.endswith("_") else held


class Formulas:
    """`numbers` are those of the input's elements, and `conditions` has what each other one must give."""

    def __init__(self) -> None:
        self.numbers: list[Formula] = []
        self.conditions: list[tuple[Formula, Any]] = []

    def hold_for(self, sources: Sequence[Any]) -> bool:
        try:
            return all(evaluated(formula, sources) == value for formula, value in self.conditions)
        except ArithmeticError:
            return False

    def operand(self, x: "Varying", func: Any, args: Sequence[Any], vector: Any) -> Any:
        """What to give a PyTorch function in its place. `vector` is the input."""
        name, formula = getattr(func, "__name__", "").strip("_"), x._formula
        beside_floats = any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in args)
        is_real = isinstance(x._value, float | np.floating) or (type(x._value) is int and beside_floats)
        known = formula in self.numbers
        if name not in _ARITHMETIC or not is_real or not (known or len(self.numbers) < MOST_NUMBERS):
            return _pinned(x)
        self.numbers += [] if known else [formula]
        return vector[self.numbers.index(formula)]


class Varying:
    """It is no subclass of float, whose value native code would read unseen."""

    def __init__(self, formulas: Formulas, formula: Formula, value: Any) -> None:
        self._formulas, self._formula, self._value = formulas, formula, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)
        return getattr(_pinned(self), name)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Having it lets PyTorch take one where it takes a tensor, and so hand it to the trace."""
        return NotImplemented


def value_for(x: Any, sources: Sequence[Any]) -> Any:
    """What `x` of the trace is in a call with these sources."""
    return evaluated(x._formula, sources) if type(x) is Varying else x


def _pinned(x: Any) -> Any:
    if type(x) is not Varying:
        return x
    if (x._formula, x._value) not in x._formulas.conditions:
        x._formulas.conditions.append((x._formula, x._value))
    return x._value


def _method(function: Callable[..., Any], stays: bool, reflected: bool = False) -> Callable[..., Any]:
    """With `stays` the result varies too. Otherwise it is plain, and a condition."""

    def method(self: Varying, *others: Any) -> Any:
        given = (*others, self) if reflected else (self, *others)
        if any(isinstance(x, torch.Tensor) for x in others):
            return NotImplemented
        if not all(type(x) is Varying or can_vary(x) for x in others):
            return function(*map(_pinned, given))
        formula = function, *(x._formula if type(x) is Varying else (x,) for x in given)
        value = function(*(x._value if type(x) is Varying else x for x in given))
        result = Varying(self._formulas, formula, value)
        return result if stays else _pinned(result)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Varying, f"__{_name}__", _method(getattr(operator, _name), True))
    setattr(Varying, f"__r{_name}__", _method(getattr(operator, _name), True, reflected=True))
for _name in ("neg", "pos", "abs"):
    setattr(Varying, f"__{_name}__", _method(getattr(operator, _name), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "index"):
    setattr(Varying, f"__{_name}__", _method(getattr(operator, _name), False))
for _function in (bool, int, float, str, repr, hash, format, round):
    setattr(Varying, f"__{_function.__name__}__", _method(_function, False))
