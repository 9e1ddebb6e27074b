"""Which axes of a step's arguments get a name, and which of those sizes share plans."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...frontend.graph import Graph
from ...frontend.importers.common.named_axes import check_rank, checked_axes
from ...ir.support.checks import check_name
from ...ir.support.errors import InputError
from ..build.bounds import Bounds, GivenBounds

Shapes = Mapping[str, Sequence[int]]
Axes = dict[str, dict[int, str]]

# A batch's size has a full value and a last one, and each is better off with a plan of its own.
MOST_EXACT = 2


def names_of(axes: Axes) -> list[str]:
    return list(dict.fromkeys(name for each in axes.values() for name in each.values()))


def without(axes: Axes, size: str) -> Axes:
    left = {name: {axis: x for axis, x in each.items() if x != size} for name, each in axes.items()}
    return {name: each for name, each in left.items() if each}


def in_words(axes: Axes, size: str) -> str:
    return next(f"axis {n} of {name!r}" for name in axes for n, x in axes[name].items() if x == size)


class StatedSizes:
    """The keywords `named_sizes` and `bounds`."""

    def __init__(self, axes: Any, bounds: GivenBounds) -> None:
        stated = checked_axes({} if axes is None else axes)
        self.axes, self._bounds = {name: each for name, each in stated.items() if each}, bounds
        self._names = names_of(self.axes)
        if isinstance(bounds, Mapping) and bounds and not self._names:
            raise InputError(
                f"bounds has {next(iter(bounds))!r}, but no size has a name: "
                'give gk.compile named_sizes= too, like {"input_ids": {1: "seq"}}'
            )
        graph = Graph()
        graph.input("sizes", self._names)
        self._limits = Bounds(graph, bounds)

    def check_arguments(self, shapes: Shapes) -> None:
        for name in self.axes:
            check_name(name, shapes, "tensor argument (in named_sizes)")

    def axes_for(self, seen: Sequence[Shapes]) -> Axes:
        """The stated ones, and those whose size has varied. The last of `seen` is the present call's.

        Axes whose sizes have always been equal get one name.
        """
        now, alike = seen[-1], _alike(seen)
        self._check_sizes(now)
        axes = {name: dict(each) for name, each in self.axes.items() if name in now}
        history = {
            (name, axis): tuple(each[name][axis] for each in alike)
            for name, shape in now.items()
            for axis in range(len(shape))
        }
        names = {history[name, axis]: size for name in axes for axis, size in axes[name].items()}
        unused = (size for n in itertools.count() if (size := f"size_{n}") not in self._names)
        for (name, axis), sizes in history.items():
            if len(set(sizes)) > 1 and axis not in axes.get(name, ()):
                names[sizes] = axes.setdefault(name, {})[axis] = names.get(sizes) or next(unused)
        return {} if any(0 in now[name] for name in axes) else axes

    def _check_sizes(self, shapes: Shapes) -> None:
        sizes: dict[str, int] = {}
        for name in (name for name in self.axes if name in shapes):
            check_rank(name, self.axes[name], shapes[name])
            for axis, size in self.axes[name].items():
                if sizes.setdefault(size, shapes[name][axis]) != shapes[name][axis]:
                    raise InputError(
                        f"the size {size!r} is {sizes[size]} along {in_words(self.axes, size)}, "
                        f"but {shapes[name][axis]} along axis {axis} of {name!r}"
                    )
        self._limits.of(sizes)

    def bounds_for(self, axes: Axes) -> GivenBounds:
        if not isinstance(self._bounds, Mapping):
            return self._bounds
        return {name: self._bounds[name] for name in names_of(axes) if name in self._bounds}

    def spread(self, axes: Axes, seen: Sequence[Shapes]) -> "Spread":
        """Of the sizes whose bounds the user has left open."""
        alike = _alike(seen)
        return Spread(
            {
                size: {each[name][axis] for each in alike}
                for name in axes
                for axis, size in axes[name].items()
                if not self._settles(size)
            }
        )

    def _settles(self, name: str) -> bool:
        return name in self._bounds if isinstance(self._bounds, Mapping) else self._bounds is not None


class Spread:
    """The values that some sizes have had, by name."""

    def __init__(self, values: Mapping[str, set[int]]) -> None:
        self._values = values

    def ragged_with(self, sizes: Mapping[str, int]) -> list[str]:
        """The names that have had too many values for a plan each, these included."""
        for name, values in self._values.items():
            if len(values) <= MOST_EXACT:
                values.add(sizes[name])
        return [name for name, values in self._values.items() if len(values) > MOST_EXACT]


def _alike(seen: Sequence[Shapes]) -> list[Shapes]:
    """Those with the arguments of the last, and as many axes."""
    ranks = [{name: len(shape) for name, shape in each.items()} for each in seen]
    return [each for each, own in zip(seen, ranks, strict=True) if own == ranks[-1]]
