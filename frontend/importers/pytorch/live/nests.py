"""Nested arguments and results, as their leaves and a form that can be compared."""

import dataclasses
import types
from collections import OrderedDict, UserDict
from collections.abc import Iterator
from typing import Any

import torch

# None for a leaf. Otherwise the type, the keys or None for a sequence, and the form of each part.
Form = tuple[type, tuple[Any, ...] | None, tuple[Any, ...]] | None


def flatten(value: Any, leaves: list[Any]) -> Form:
    """Adds to `leaves`."""
    kind, keys = type(value), None
    if kind is torch.Tensor:
        leaves.append(value)
        return None
    if kind is tuple or kind is list or (isinstance(value, tuple) and _is_named_tuple(kind)):
        parts = value
    elif kind is dict or kind is OrderedDict or isinstance(value, UserDict):
        keys, parts = tuple(value), value.values()
    elif _is_record(value):
        names = vars(value) if hasattr(value, "__dict__") else (x.name for x in dataclasses.fields(value))
        keys = tuple(names)
        parts = [getattr(value, name) for name in keys]
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple([flatten(part, leaves) for part in parts])


def _is_named_tuple(kind: type) -> bool:
    return hasattr(kind, "_make") or kind.__module__ == "torch.return_types"


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)
    return is_instance or type(value) is types.SimpleNamespace


def rebuilt(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    kind, keys, forms = form
    parts = [rebuilt(each, leaves) for each in forms]
    if keys is None:
        return getattr(kind, "_make", kind)(parts)
    if kind in (dict, OrderedDict) or issubclass(kind, UserDict):
        return kind(dict(zip(keys, parts, strict=True)))
    record: Any = kind.__new__(kind)
    # The outputs of `transformers` are dicts as well, which their own method keeps in step.
    assign = setattr if isinstance(record, dict) else object.__setattr__
    for name, part in zip(keys, parts, strict=True):
        assign(record, name, part)
    return record


def paths(form: Form, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys and positions that lead to each leaf."""
    if form is None:
        yield path
        return
    _, keys, forms = form
    for key, each in zip(keys or range(len(forms)), forms, strict=True):
        yield from paths(each, (*path, key))
