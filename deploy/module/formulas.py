"""Sizes as a module stores them, and works them out from a plan's run-time sizes. model.c does the same.

A formula is in postfix order. Its tokens are numbers, `$N` for run-time size N, and the operators.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...frontend.sizes import Dim, Size, rebuilt

Formula = tuple[int | str, ...]

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
}
NUMBERS = range(-(2**63) + 1, 2**63)
MOST_DEPTH = 64


def value_of(formula: Formula, sizes: Sequence[int]) -> int | None:
    """None where it divides by zero, or passes 64 bits."""
    stack: list[int] = []
    for token in formula:
        if isinstance(token, int):
            stack.append(token)
        elif token not in OPERATORS:
            stack.append(sizes[int(token[1:])])
        elif token == "//" and not stack[-1]:
            return None
        else:
            stack[-2:] = [OPERATORS[token](*stack[-2:])]
        if stack[-1] not in NUMBERS:
            return None
    return stack[0]


def is_well_formed(formula: Formula, size_count: int) -> bool:
    depth = 0
    for token in formula:
        depth += -1 if token in OPERATORS else 1
        is_size = isinstance(token, str) and token not in OPERATORS
        if not 1 <= depth <= MOST_DEPTH or (is_size and int(str(token)[1:]) >= size_count):
            return False
    return depth == 1


@dataclass(frozen=True)
class _Postfix:
    tokens: Formula

    def joined(self, other: "_Postfix | int", symbol: str) -> "_Postfix":
        return _Postfix((*self.tokens, *(other.tokens if isinstance(other, _Postfix) else [other]), symbol))

    def __add__(self, other: "_Postfix | int") -> "_Postfix":
        return self.joined(other, "+")

    def __mul__(self, other: "_Postfix | int") -> "_Postfix":
        return self.joined(other, "*")


def formula_of(size: Dim, names: Sequence[str]) -> Formula:
    """`names` are those of the run-time sizes, in their order."""

    def postfix(part: Dim) -> _Postfix:
        if not isinstance(part, Size):
            return _Postfix((int(part),))
        found: _Postfix = rebuilt(
            part,
            lambda name: _Postfix((f"${names.index(name)}",)),
            lambda a, b: postfix(a).joined(postfix(b), "//"),
            lambda a, b: postfix(a).joined(postfix(b), "min"),
        )
        return found

    return postfix(size).tokens
