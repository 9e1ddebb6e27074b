"""Which of a module's plans serve inputs of given shapes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...ir.ops.base import with_size
from ...ir.support.errors import InputError
from ...ir.types import Shape, show
from .contents import Contents, Port, Variant

# What one more run costs, in rows: each reads all the weights.
RUN_COST = 4
_MOST_SHOWN = 12


class Route(NamedTuple):
    """`pieces` has a variant's number, and how many times in a row it runs. Only the last run is padded.

    Where one run takes the inputs as they are, `exact` is set and `rows` does not matter.
    """

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    rows: int
    pieces: tuple[tuple[int, int], ...]
    exact: bool


def cheapest_pieces(rows: int, sizes: Collection[int]) -> dict[int, int]:
    """Runs of each size that cover `rows`: whole ones from the largest down, until padding is cheaper."""
    whole: dict[int, int] = {}
    choices = []
    for size in sorted(sizes, reverse=True):
        whole[size], rows = divmod(rows, size)
        choices.append(whole | {size: whole[size] + (rows > 0)})
    best = min(choices, key=lambda choice: sum(count * (size + RUN_COST) for size, count in choice.items()))
    return {size: count for size, count in best.items() if count}


def find_route(contents: Contents, shapes: Sequence[Shape]) -> Route:
    """Each array has its input's shape, or as many elements in one axis."""
    _check_sizes_show(contents.inputs, shapes)
    fitting: dict[tuple[Shape, ...], dict[int, int]] = {}
    rows_of = {}
    for number, variant in enumerate(contents.variants):
        built = variant.sizes[contents.batch] if contents.batch else 1
        rows = _rows(contents.inputs, variant, shapes, built)
        wanted = _resized(contents.inputs, variant.inputs, built, rows)
        if rows and all(map(_fits, shapes, wanted)):
            fitting.setdefault(wanted, {})[built] = number
            rows_of[wanted] = rows
    if len(fitting) != 1:
        raise InputError(_refusal(contents, shapes))
    ((inputs, numbers),) = fitting.items()
    rows, (built, first) = rows_of[inputs], next(iter(numbers.items()))
    counts = cheapest_pieces(rows, numbers)
    outputs = _resized(contents.outputs, contents.variants[first].outputs, built, rows)
    pieces = tuple((numbers[size], count) for size, count in counts.items())
    return Route(inputs, outputs, rows, pieces, counts == {rows: 1})


def _check_sizes_show(ports: Sequence[Port], shapes: Sequence[Shape]) -> None:
    """A flat array gives one named size at most: 8 tokens must not pass for 2 sequences of 4."""
    given = [
        (port, shape, {size for size in port.shape if isinstance(size, str)})
        for port, shape in zip(ports, shapes, strict=True)
    ]
    known = {name for port, shape, names in given if len(shape) == len(port.shape) for name in names}
    for port, shape, names in sorted(given, key=lambda each: len(each[2])):
        if len(names - known) > 1:
            raise InputError(f"input {port.name!r} needs the shape {show(port.shape)}, but got {show(shape)}")
        known.update(names)


def _rows(ports: Sequence[Port], variant: Variant, shapes: Sequence[Shape], built: int) -> int:
    for port, own, given in zip(ports, variant.inputs, shapes, strict=True):
        if port.batch_axis is not None:
            return math.prod(given) // (math.prod(own) // built)
    return built


def _resized(ports: Sequence[Port], shapes: Sequence[Shape], built: int, rows: int) -> tuple[Shape, ...]:
    return tuple(
        shape if (axis := port.batch_axis) is None else with_size(shape, axis, shape[axis] // built * rows)
        for port, shape in zip(ports, shapes, strict=True)
    )


def _fits(given: Shape, wanted: Shape) -> bool:
    return given == wanted or (len(given) <= 1 and math.prod(given) == math.prod(wanted))


def served(contents: Contents) -> dict[str, str]:
    """The values that each named size may take, in words."""
    found = {}
    for name in contents.variants[0].sizes:
        built = ", ".join(map(str, sorted({variant.sizes[name] for variant in contents.variants})))
        found[name] = f"any; built for {built}" if name == contents.batch else f"only {built}"
    return found


def _refusal(contents: Contents, shapes: Sequence[Shape]) -> str:
    pairs = list(zip(contents.inputs, shapes, strict=True))
    text = "the module takes " + ", ".join(f"{port.name!r} {show(port.shape)}" for port, _ in pairs)
    text += ", but got " + ", ".join(show(shape) for _, shape in pairs)
    built = dict.fromkeys(
        ", ".join(f"{name}={value}" for name, value in variant.sizes.items() if name != contents.batch)
        for variant in contents.variants
    )
    if any(built):
        text += f". It was built for {'; '.join(list(built)[:_MOST_SHOWN])}" + "; ..." * (
            len(built) > _MOST_SHOWN
        )
    return text + "".join(
        f". It serves no other {name}, because {why}" for name, why in contents.interactions.items()
    )
