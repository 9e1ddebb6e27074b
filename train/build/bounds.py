"""The `bounds=` keyword: which plan serves which named sizes. Nothing else decides that."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...frontend.graph import Graph
from ...frontend.sizes import name_of
from ...ir.support.errors import InputError
from ...ir.types import TensorType
from ..engine.arrays import check_name, one_or_several, whole_number

AUTO, EXACT = "auto", "exact"
GivenBounds = str | Mapping[str, str | int | Sequence[int]] | None


def _ladder() -> Iterator[int]:
    """The steps shorten as plans grow, since a plan takes the time and the memory of its bound."""
    yield from (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384)
    for octave in itertools.count():
        yield from (size << octave for size in (512, 640, 768, 896))


def next_bound(size: int, stated: Iterable[int] | None = None) -> int:
    return next(bound for bound in stated or _ladder() if bound >= size)


class Bounds:
    def __init__(self, graph: Graph, given: GivenBounds = None) -> None:
        self._inputs = graph.inputs
        shapes = [tensor.shape for tensor in self._inputs.values()]
        names = {name: None for shape in shapes for name in map(name_of, shape) if name}
        # A batch's size seldom varies, and is then better off with a plan of its own.
        leading = {name_of(size) for shape in shapes for size in shape[:1]}
        chosen: dict[str, Any] = {name: EXACT if name in leading else AUTO for name in names}
        if isinstance(given, Mapping):
            for name in given:
                check_name(name, names, "size (in bounds)")
            chosen |= given
        elif isinstance(given, str) and given in (AUTO, EXACT):
            chosen = dict.fromkeys(names, given)
        elif given is not None:
            raise InputError(f'bounds is "auto", "exact" or a dict by the name of a size, but got {given!r}')
        # For each name that is not exact. None stands for the ladder.
        self.stated = {name: _checked(name, each) for name, each in chosen.items() if not _is(each, EXACT)}

    def __bool__(self) -> bool:
        return bool(self.stated)

    def extend_to(self, names: Iterable[str]) -> bool:
        """Puts exact sizes on the ladder. If it says that there were any, no plan may stay bound."""
        new = [name for name in names if name not in self.stated]
        self.stated |= dict.fromkeys(new)
        return bool(new)

    def of(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """For the names that have one. A bound of 1 leaves nothing open."""
        found = {name: self._bound(name, size) for name, size in sizes.items() if name in self.stated}
        return {name: bound for name, bound in found.items() if bound > 1}

    def _bound(self, name: str, size: int) -> int:
        stated = self.stated[name]
        if stated and size > stated[-1]:
            raise InputError(f"the size {name!r} is {size}, which is past its bound of {stated[-1]}")
        return next_bound(size, stated)

    def room(self, input: str, type: TensorType) -> TensorType:
        """The type whose memory holds this input, which all the sizes of one plan share."""
        if not self.stated:
            return type
        pairs = zip(map(name_of, self._inputs[input].shape), type.shape, strict=False)
        shape = tuple(self._bound(name, size) if name in self.stated else size for name, size in pairs)
        return TensorType(shape, type.dtype)


def _is(given: Any, word: str) -> bool:
    return isinstance(given, str) and given == word


def _checked(name: str, given: Any) -> list[int] | None:
    if _is(given, AUTO):
        return None
    what = f'a bound on {name!r}, unless it is "auto" or "exact",'
    return sorted(whole_number(each, what, 1) for each in list(one_or_several(given)) or [given])
