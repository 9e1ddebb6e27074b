"""A template's settings as text, and how far apart two of them are."""

import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar

_Settings = TypeVar("_Settings")


def as_text(fields: Any) -> str:
    """Equal settings have equal text."""
    return json.dumps(fields, sort_keys=True)


def coordinates(settings: Any) -> list[float]:
    """Doubling a number is one step, and flipping a switch a little more."""
    fields = vars(settings).values()
    numbers = (n for field in fields for n in (field if isinstance(field, tuple) else [field]))
    return [1.5 * n if isinstance(n, bool) else math.log2(n) for n in numbers]


def distance(a: Any, b: Any) -> float:
    """The settings of two templates are as far apart as can be."""
    return math.dist(coordinates(a), coordinates(b)) if type(a) is type(b) else math.inf


def nearest_first(centre: _Settings, others: Iterable[_Settings]) -> list[_Settings]:
    return sorted(others, key=lambda each: distance(centre, each))
