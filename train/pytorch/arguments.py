"""A call's arguments: what to name them, whether a trace serves them, and which of their sizes vary."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from ...frontend.importers.pytorch.live.call import NUMBERS, is_input
from ...frontend.importers.pytorch.live.nests import Form, paths
from ...frontend.importers.pytorch.live.varying_numbers import can_vary
from ...frontend.importers.pytorch.state_places import is_feed
from ...ir.support.errors import InputError
from .python_changes import Changed, are_equal
from .sizes import Axes, Shapes


def argument_names(form: Form, function: Callable[..., Any], skipped: int) -> list[str]:
    """One for each leaf. The function's first `skipped` parameters are not the call's."""
    try:
        listed = inspect.signature(function).parameters.values()
        given = [each.name for each in listed if each.kind <= each.POSITIONAL_OR_KEYWORD][skipped:]
    except (TypeError, ValueError):
        given = []
    names = [NUMBERS]
    for by_keyword, first, *rest in paths(form):
        lead = first if by_keyword else given[first] if first < len(given) else f"args.{first}"
        name = ".".join(map(str, (lead, *rest)))
        while name in names or name.startswith("captured_"):
            name = f"_{name}"
        names.append(name)
    return names[1:]


def check_argument(name: str, x: Any, optimized: Collection[int] | None) -> None:
    if isinstance(x, np.ndarray):
        raise InputError(f"the argument {name!r} is a NumPy array: pass torch.from_numpy of it")
    if is_feed(x):
        raise InputError(f"the argument {name!r} is an iterator or a queue: pass its next item")
    if is_input(x):
        check_detached(x, f"the argument {name!r}")
        if id(x) in (optimized or ()):
            raise InputError(
                f"the argument {name!r} is the optimizer's: make it a torch.nn.Parameter to train it"
            )


def check_detached(x: torch.Tensor, what: str) -> None:
    if x.grad_fn is not None:
        raise InputError(
            f"{what} was computed outside the step, so no gradient could flow through it: "
            "detach it, or compute it in the loss"
        )


def shapes_of(names: Sequence[str], leaves: Sequence[Any]) -> Shapes:
    return {name: tuple(x.shape) for name, x in zip(names, leaves, strict=True) if is_input(x)}


class Signature:
    """The calls that a trace serves. The arguments at the positions `varying` may have any value."""

    def __init__(
        self, form: Form, names: Sequence[str], leaves: Sequence[Any], axes: Axes, varying: Collection[int]
    ) -> None:
        self.form, self.names, self._axes = form, names, axes
        self.shapes = shapes_of(names, leaves)
        self._tensors = [(n, x.dtype, x.device) for n, x in enumerate(leaves) if is_input(x)]
        self._others = [(n, x, n in varying) for n, x in enumerate(leaves) if not is_input(x)]

    def look(self, form: Form, leaves: Sequence[Any]) -> Changed | tuple[torch.Size, ...]:
        """The shapes of the tensors, if all else is as in the trace."""
        if form != self.form:
            return Changed("the layout of the arguments")
        shapes = []
        for n, dtype, place in self._tensors:
            x = leaves[n]
            if not is_input(x) or x.dtype is not dtype or x.device != place or x.grad_fn is not None:
                return Changed(f"the argument {self.names[n]!r}")
            shapes.append(x.shape)
        changed = [
            (self.names[n], type(leaves[n]) is type(old) and can_vary(old))
            for n, old, varies in self._others
            if not (type(leaves[n]) is type(old) if varies else are_equal(old, leaves[n]))
        ]
        if changed:
            varying = [name for name, may in changed if may]
            return Changed(f"the argument {changed[0][0]!r}", (*varying, *self._listed_with(varying)))
        return tuple(shapes)

    def _listed_with(self, names: Sequence[str]) -> list[str]:
        """The other numbers of their lists, such as of lengths. Those are the same only by chance."""
        lists = {name.rpartition(".")[0] for name in names if name.rpartition(".")[2].isdecimal()} - {"args"}
        others = (self.names[n] for n, old, _ in self._others if type(old) is int)
        return [name for name in others if name.rpartition(".")[0] in lists and name not in names]

    def sizes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        """The named ones, or None if the trace is not for these shapes."""
        if len(shapes) != len(self.shapes):
            return None
        sizes: dict[str, int] = {}
        for (name, traced), shape in zip(self.shapes.items(), shapes, strict=True):
            if len(shape) != len(traced):
                return None
            for axis, size in enumerate(shape):
                named = self._axes.get(name, {}).get(axis)
                if size != (sizes.setdefault(named, size or -1) if named else traced[axis]):
                    return None
        return sizes
