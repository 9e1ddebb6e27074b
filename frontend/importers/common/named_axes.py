"""The keyword `named_sizes`. PyTorch is not imported here."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ....ir.support.errors import InputError


def checked_axes(given: Any) -> dict[str, dict[int, str]]:
    is_nested = isinstance(given, Mapping) and all(isinstance(each, Mapping) for each in given.values())
    if not is_nested or not all(
        isinstance(axis, numbers.Integral) and int(axis) >= 0 and isinstance(size, str) and size
        for each in given.values()
        for axis, size in each.items()
    ):
        raise InputError(f'named_sizes must be like {{"x": {{0: "batch"}}}}, but got {given!r}')
    return {name: {int(axis): size for axis, size in each.items()} for name, each in given.items()}


def check_rank(name: str, axes: Mapping[int, str], shape: Sequence[int]) -> None:
    if (axis := max(axes, default=-1)) >= len(shape):
        raise InputError(f"named_sizes has axis {axis} of {name!r}, of shape {list(shape)}")
