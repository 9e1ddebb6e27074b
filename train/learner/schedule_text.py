"""Schedules as a configuration file writes them: "cosine(steps=1000, warmup=100)", or a table."""

import ast
import inspect
from collections.abc import Mapping
from typing import Any

from ...ir.support.checks import check_name
from ...ir.support.errors import InputError
from ..optim import schedules
from ..optim.schedules import Schedule

_MAKERS = {name: getattr(schedules, name) for name in schedules.__all__ if name.islower()}
ANY_LENGTH = 2**31 - 1

_SPANNING = ("linear", "cosine", "polynomial", "one_cycle")


def from_table(table: Mapping[Any, Any]) -> str:
    arguments = {str(key).strip().lower(): value for key, value in table.items()}
    name = arguments.pop("name", None)
    if not isinstance(name, str):
        raise InputError(
            f'a schedule\'s table needs a name, as in {{name = "cosine"}}, but got {dict(table)}'
        )
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def parse(text: str, steps: int | None) -> Schedule:
    """`steps` goes to a schedule that needs a length and names none. The text is read, never run."""
    try:
        tree = ast.parse(text.strip().lower().replace("one-cycle", "one_cycle"), mode="eval").body
        if not isinstance(tree, ast.Call | ast.Name):
            raise ValueError
        return _value(tree, steps)
    # MemoryError is how Python's parser refuses deep nesting.
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        raise InputError(f'a schedule is written as in "cosine(warmup=100)", but got {text!r}') from None


def spans_the_fit(text: str) -> bool:
    return repr(parse(text, ANY_LENGTH)) != repr(parse(text, ANY_LENGTH - 1))


def _value(node: ast.expr, steps: int | None = None) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return None if node.id == "none" else _made(node.id, [], {}, steps)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        return _made(node.func.id, [_value(each) for each in node.args], keywords, steps)
    value = ast.literal_eval(node)
    if isinstance(value, str):
        value = ast.parse(value.strip(), mode="eval").body
        return _value(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _made(name: str, arguments: list[Any], keywords: dict[str, Any], steps: int | None) -> Schedule:
    check_name(name, _MAKERS, "schedule")
    signature = inspect.signature(_MAKERS[name])
    for keyword in keywords:
        check_name(keyword, signature.parameters, f"argument of {name},")
    if name in _SPANNING and steps and not arguments:
        keywords.setdefault("steps", steps)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"the schedule {name}: {error}") from None
    return _MAKERS[name](*arguments, **keywords)
