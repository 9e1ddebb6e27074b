"""What the rules share while they search one program."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

from ...ir.program import Builder, Program, Value, needed
from ...ir.support.origins import describe
from .known import Known


class Search:
    """Rules draft replacements in `b`, on the program's own values. Only a match makes anything be copied.

    redrawn   the values whose replacement draws other random numbers
    memo      what was found for a mask, which many layers may share
    """

    def __init__(self, program: Program) -> None:
        self.program, self.b, self.known = program, Builder(), Known(program)
        self.fired: Counter[str] = Counter()
        self.missed: list[str] = []
        self.redrawn: set[Value] = set()
        self.memo: dict[Hashable, Any] = {}

    @functools.cached_property
    def users(self) -> dict[Value, list[Value]]:
        return self.program.users()

    @functools.cached_property
    def differentiated_twice(self) -> set[Value]:
        once = needed(value.args[0] for value in self.program.values if value.op == "grad")
        return needed(value.args[0] for value in once if value.op == "grad")

    def miss(self, value: Value, problem: str) -> None:
        self.missed.append(f"{problem}, {describe(value.origin)}")


def number(x: Value) -> float | None:
    """The value of all its elements, if it is written as one number."""
    while x.op in ("reshape", "broadcast_to"):
        x = x.args[0]
    if x.op == "constant" and x.type.size == 1:
        return float(x.attrs["data"].array.item())
    return float(x.attrs["value"]) if x.op == "full" else None


def either_way(x: Value, op: str) -> list[tuple[Value, Value]]:
    """The operands in both orders if `x` is that operator, and else nothing."""
    return [(x.args[0], x.args[1]), (x.args[1], x.args[0])] if x.op == op else []


def unreshaped(x: Value) -> Value:
    while x.op == "reshape":
        x = x.args[0]
    return x


def settled_check(s: Search, code: Value) -> Value | None:
    """The fault code of a range check on positions, which no input can change, needs no kernel."""
    if code.dtype != "int32" or code.type.size != 1 or (array := s.known(code)) is None:
        return None
    s.fired["settled-check"] += 1
    return s.b.full(array.item(), code.shape, "int32")
