"""Checking users' names and numbers, and showing them in errors."""

import difflib
import math
import numbers
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from .errors import InputError

_NAMES_SHOWN = 40


def one_or_several(given: Any) -> Iterable[Any]:
    return given if np.iterable(given) and not isinstance(given, str) else [given]


def listed(names: Collection[Any], show: Callable[[Any], str] = repr) -> str:
    shown = ", ".join(map(show, list(names)[:_NAMES_SHOWN])) or "none"
    return shown + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")


def type_name(value: Any) -> str:
    """With its package, which tells PyTorch's DataLoader from ours."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "__main__") else f"{kind.__name__} from {package}"


def check_name(name: Any, known: Collection[str], kind: str) -> None:
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name), list(known), 1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise InputError(f"unknown {kind} {name!r}{hint}; the known ones are {listed(known)}")


def check_flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{what} must be True or False, but got {value!r}")
    return value


def whole_number(value: Any, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{what} must be an integer of at least {least}, but got {value!r}")
    return int(value)


def real_number(value: Any, what: str, below: float = math.inf) -> float:
    """A finite number from 0 up to, but not including, `below`."""
    too_long = isinstance(value, int) and abs(value) > sys.float_info.max
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or too_long
        or not 0 <= float(value) < below
    ):
        bound = "a finite number, 0 or more" if below == math.inf else f"at least 0 and less than {below:g}"
        raise InputError(f"{what} must be {bound}, but got {value!r}")
    return float(value)
