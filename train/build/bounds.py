"""The `bounds=` keyword: which plan serves which named sizes. Nothing else decides that."""

import contextlib
import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...frontend.analysis.graph_info import output_tensors
from ...frontend.analysis.loops import trip_counts
from ...frontend.analysis.traversal import ordered
from ...frontend.graph import Graph
from ...frontend.sizes import Dims, name_of, names_in, resolve
from ...ir.device import DeviceSpec
from ...ir.support.checks import check_name, one_or_several, whole_number
from ...ir.support.errors import InputError, ShapeError
from ...ir.types import TensorType

AUTO, EXACT = "auto", "exact"
GivenBounds = str | Mapping[str, str | int | Sequence[int]] | None
# A step on a GPU gains little from fewer places than these, so a plan for less would not repay its build.
_FILLING_PLACES, _HIGHEST_RISE = 2048, 128
# A tensor as large as this, such as the logits of many words, fills a GPU whatever the inputs are.
_FILLING_BYTES = 256 * 2**20


def _ladder() -> Iterator[int]:
    """The steps shorten as plans grow, since a plan takes the memory and much of the time of its bound."""
    yield from (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384)
    for octave in itertools.count():
        yield from (size << octave for size in (512, 640, 768, 896))


def next_bound(size: int, stated: Iterable[int] | None = None) -> int:
    return next(bound for bound in stated or _ladder() if bound >= size)


class Bounds:
    """Without a `spec`, every automatic bound is the next on the ladder."""

    def __init__(self, graph: Graph, given: GivenBounds = None, spec: DeviceSpec | None = None) -> None:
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
        self._rising: dict[str, _Rise] = {}
        if spec and not spec.is_processor:
            lengths = _lengths(shapes, leading).items()
            # A loop takes as long for a trip beyond the true length as for any other.
            looped = trip_counts(graph)
            self._rising = {
                name: _Rise(graph, name, own, spec) for name, own in lengths if name not in looped
            }

    def __bool__(self) -> bool:
        return bool(self.stated)

    def extend_to(self, names: Iterable[str]) -> bool:
        """Puts exact sizes on the ladder. If it says that there were any, no plan may stay bound."""
        new = [name for name in names if name not in self.stated]
        self.stated |= dict.fromkeys(new)
        return bool(new)

    def of(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """For the names that have one. A bound of 1 leaves nothing open."""
        found = {name: self._bound(name, sizes) for name in sizes if name in self.stated}
        return {name: bound for name, bound in found.items() if bound > 1}

    def _bound(self, name: str, sizes: Mapping[str, int]) -> int:
        stated, size = self.stated[name], sizes[name]
        if stated and size > stated[-1]:
            raise InputError(f"the size {name!r} is {size}, which is past its bound of {stated[-1]}")
        bound = next_bound(size, stated)
        if stated or bound == 1 or name not in self._rising:
            return bound
        rise = self._rising[name]
        batch = {other: sizes[other] for other in rise.batch_names}
        return max(bound, rise.highest(tuple((batch | self.of(batch)).items())))

    def room(self, input: str, type: TensorType) -> TensorType:
        """The type whose memory holds this input, which all the sizes of one plan share."""
        if not self.stated:
            return type
        pairs = list(zip(map(name_of, self._inputs[input].shape), type.shape, strict=False))
        bounds = self.of({name: size for name, size in pairs if name})
        return TensorType(tuple(bounds.get(name or "", size) for name, size in pairs), type.dtype)


class _Rise:
    """How far the small bounds of one length rise on a GPU. `inputs` are the shapes of those that have it."""

    def __init__(self, graph: Graph, name: str, inputs: Sequence[Dims], spec: DeviceSpec) -> None:
        self._name, self._inputs, names = name, inputs, names_in(inputs[0])
        self.batch_names = sorted(names - {name})
        shapes = {node.shape for node in ordered(graph, output_tensors(graph))}
        self._tensors = [shape for shape in shapes if {name} <= names_in(shape) <= names]
        self._most_elements = min(_FILLING_BYTES, spec.max_buffer_bytes) // 4
        self.highest = functools.lru_cache(maxsize=256)(self._highest)

    def _highest(self, batch: tuple[tuple[str, int], ...]) -> int:
        bound = 1
        while bound < _HIGHEST_RISE and self._is_small({**dict(batch), self._name: 2 * bound}):
            bound *= 2
        return bound

    def _is_small(self, sizes: Mapping[str, int]) -> bool:
        inputs, tensors = (_largest(shapes, sizes) for shapes in (self._inputs, self._tensors))
        return inputs <= _FILLING_PLACES and tensors <= self._most_elements


def _largest(shapes: Iterable[Dims], sizes: Mapping[str, int]) -> int:
    """In elements, of those that exist at these sizes."""
    found = [0]
    for shape in shapes:
        with contextlib.suppress(ShapeError):
            found.append(math.prod(max(size, 0) for size in resolve(shape, sizes)))
    return max(found)


def _lengths(shapes: Sequence[Dims], leading: Container[str | None]) -> dict[str, list[Dims]]:
    """The names whose small bounds may rise, with the shapes of their inputs.

    Any one of those inputs must tell the bound, so they all have the same batch sizes and no other name.
    """
    found = {}
    for name in names_in(tuple(shapes)):
        own = [shape for shape in shapes if name in names_in(shape)]
        names = names_in(tuple(own))
        are_alike = all({name_of(size) for size in shape if names_in(size)} == names for shape in own)
        if are_alike and [each for each in names if each not in leading] == [name]:
            found[name] = own
    return found


def _is(given: Any, word: str) -> bool:
    return isinstance(given, str) and given == word


def _checked(name: str, given: Any) -> list[int] | None:
    if _is(given, AUTO):
        return None
    what = f'a bound on {name!r}, unless it is "auto" or "exact",'
    return sorted(whole_number(each, what, 1) for each in list(one_or_several(given)) or [given])
