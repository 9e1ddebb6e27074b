"""Whether the Python code that asks for a tensor's truth is a check: a branch with a side that only raises.

It reads bytecode, which a notebook's or a prompt's functions have too.
"""

import dis
import functools
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

_CALLS = ("PRECALL", "CALL", "CALL_KW")
_IDLE = ("TO_BOOL", "EXTENDED_ARG", "NOP")
_AFTER_MATCHING = ("POP_JUMP", "JUMP", "RERAISE", "RETURN")
_LEAVING = ("RETURN", "YIELD", "JUMP_BACKWARD", "FOR_ITER")
# The truths of its elements that settle each builtin's result.
_SETTLED_BY = {"bool": (False, True), "any": (True,), "all": (False,)}


class Check(NamedTuple):
    raises_if: bool
    message: str


class _Code:
    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.steps, self.handlers = list(bytecode), bytecode.exception_entries
        self.at = {step.offset: n for n, step in enumerate(self.steps)}

    def running(self, frame: FrameType) -> int:
        return max(n for offset, n in self.at.items() if offset <= frame.f_lasti)

    def callee(self, n: int) -> Any:
        """The name that a call starts with."""

        def start(step: Any) -> tuple[int, int]:
            return step.positions.lineno, step.positions.col_offset

        names = (step for step in self.steps[:n] if step.opname == "LOAD_GLOBAL")
        return next((step.argval for step in names if start(step) == start(self.steps[n])), None)

    def past_variable(self, n: int) -> int:
        """Past the steps that keep a result in a variable and read it back at once."""
        first, second = self.steps[n : n + 2]
        if first.opname == "STORE_FAST_LOAD_FAST":
            return n + (first.argval[0] == first.argval[1])
        reads_back = second.opname.startswith("LOAD_FAST") and second.argval == first.argval
        return n + 2 * (first.opname == "STORE_FAST" and reads_back)

    def sides(self, n: int) -> dict[bool, int]:
        """Where each truth leads, if the steps from there on branch on the value at hand."""
        flipped = False
        while (step := self.steps[n]).opname in (*_IDLE, "UNARY_NOT", "JUMP_FORWARD"):
            flipped ^= step.opname == "UNARY_NOT"
            n = self.at[step.argval] if step.opname == "JUMP_FORWARD" else n + 1
        if not (step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE"))):
            return {}
        jumps_if = step.opname.endswith("TRUE") ^ flipped
        return {jumps_if: self.at[step.argval], not jumps_if: n + 1}

    def following(self, n: int) -> list[int]:
        step = self.steps[n]
        # Python 3.14 writes `any` of a generator as a loop that ends in a constant.
        if step.opname == "LOAD_CONST" and isinstance(step.argval, bool) and (sides := self.sides(n + 1)):
            return [sides[step.argval]]
        return ([self.at[step.argval]] if "JUMP" in step.opname else []) + [n + 1] * (
            step.opname != "JUMP_FORWARD"
        )

    def way_to_raise(self, n: int) -> list[dis.Instruction] | None:
        """The steps from there on, if every way through them ends by raising."""
        seen, pending = set(), [n]
        while pending:
            n = pending.pop()
            step = self.steps[n]
            if step.opname.startswith(_LEAVING):
                return None
            if n not in seen and step.opname != "RAISE_VARARGS":
                pending += self.following(n)
            seen.add(n)
        return [self.steps[n] for n in sorted(seen)]

    def may_catch(self, n: int) -> bool:
        """Whether the step lies in a `try` with an `except`."""
        offset = self.steps[n].offset
        while entry := next((each for each in self.handlers if each.start <= offset < each.end), None):
            handler = (step.opname for step in self.steps[self.at[entry.target] :])
            names = list(itertools.takewhile(lambda name: not name.startswith(_AFTER_MATCHING), handler))
            if names[:2] == ["PUSH_EXC_INFO", "POP_TOP"] or "CHECK_EXC_MATCH" in names:
                return True
            if entry.target <= offset:
                break
            offset = entry.target
        return False


_code_of = functools.lru_cache(maxsize=256)(_Code)


def _text_in(step: dis.Instruction, variables: Mapping[str, Any]) -> str | None:
    is_variable = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    value = (
        variables.get(step.argval) if is_variable else step.argval if step.opname == "LOAD_CONST" else None
    )
    return value if isinstance(value, str) else None


def _words(steps: list[dis.Instruction], variables: Mapping[str, Any]) -> Iterator[str]:
    """The text that the steps put together. What they would compute is left as dots."""
    for n, step in enumerate(steps[:-1]):
        text, formatted = _text_in(step, variables), steps[n + 1].opname.startswith("FORMAT_")
        if formatted:
            yield "..." if text is None or step.opname == "LOAD_CONST" else text
        elif text is not None:
            yield text


def may_catch(frame: FrameType) -> bool:
    code = _code_of(frame.f_code)
    return code.may_catch(code.running(frame))


def check_at(frame: FrameType, by_call: bool) -> Check | None:
    """`by_call` says that the truth is the result of the call that is running, as of `item()`."""
    code = _code_of(frame.f_code)
    n = code.running(frame)
    allowed: tuple[bool, ...] = (False, True)
    if code.steps[n].opname in _CALLS:
        allowed = allowed if by_call else _SETTLED_BY.get(code.callee(n), ())
        n += 1 + (code.steps[n].opname == "PRECALL")
    elif code.steps[n].opname == "COMPARE_OP" and code.steps[n].argrepr.startswith("bool"):
        n += 1
    sides = code.sides(code.past_variable(n) if by_call else n)
    for truth in allowed if sides else ():
        if steps := code.way_to_raise(sides[truth]):
            return Check(truth, "".join(_words(steps, frame.f_locals)))
    return None
