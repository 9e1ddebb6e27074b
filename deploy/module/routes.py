"""Which of a module's plans serve inputs of given shapes."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...ir.ops.base import with_size
from ...ir.support.errors import InputError
from ...ir.types import Shape, show
from .contents import Contents, IdRange, Port, Variant
from .formulas import value_of

# What one more run costs, in rows: each reads all the weights.
RUN_COST = 4
_MOST_SHOWN = 12


class Run(NamedTuple):
    """Variant `number` at the true values of its run-time `sizes`, with the shapes and ids that it has there.

    One that `fills` the plan has the very shapes that it was built for.
    """

    number: int
    rows: int
    sizes: tuple[int, ...]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    ids: tuple[IdRange, ...]
    fills: bool


class Route(NamedTuple):
    """`pieces` has each run, and how many times in a row it is made. Only the last one is padded.

    Where one run takes the inputs as they are, `exact` is set and `rows` does not matter.
    """

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    rows: int
    pieces: tuple[tuple[Run, int], ...]
    exact: bool


class _NotServedError(Exception):
    """Sizes within a plan's bounds break one of its conditions, which it words."""


def cheapest_pieces(rows: int, sizes: Collection[int]) -> dict[int, int]:
    """Runs of each size that cover `rows`: whole ones from the largest down, until padding is cheaper."""
    whole: dict[int, int] = {}
    choices = []
    for size in sorted(sizes, reverse=True):
        whole[size], rows = divmod(rows, size)
        choices.append(whole | {size: whole[size] + (rows > 0)})
    best = min(choices, key=lambda choice: sum(count * (size + RUN_COST) for size, count in choice.items()))
    return {size: count for size, count in best.items() if count}


def preferred(contents: Contents) -> list[int]:
    """The variants' numbers, the largest batch first. Of one batch, the first that serves the sizes runs."""

    def rank(number: int) -> tuple[int, ...]:
        variant = contents.variants[number]
        return -contents.rows_of(variant), math.prod(variant.sizes.values()), len(variant.run_time.names)

    return sorted(range(len(contents.variants)), key=rank)


def find_route(contents: Contents, shapes: Sequence[Shape]) -> Route:
    """Each array has its input's shape, or as many elements in one axis."""
    _check_sizes_show(contents.inputs, shapes)
    fitting: dict[tuple[tuple[Shape, ...], tuple[Shape, ...], int], dict[int, Run]] = {}
    past, broken = list[tuple[str, int]](), list[str]()
    for number in preferred(contents):
        variant = contents.variants[number]
        sizes, built = _sizes_given(contents, variant, shapes), contents.rows_of(variant)
        rows = sizes.pop(contents.batch, built) if contents.batch else built
        own = tuple(
            _shape_at(port, shape, sizes) for port, shape in zip(contents.inputs, variant.inputs, strict=True)
        )
        wanted = _resized(contents.inputs, own, built, rows)
        if not (rows and all(sizes.values()) and all(map(_fits, shapes, wanted))):
            continue
        if any(size > variant.sizes[name] for name, size in sizes.items()):
            past += (each for each in sizes.items() if each[1] > largest(contents, each[0]))
            continue
        try:
            run = _run_at(contents, number, sizes, own)
        except _NotServedError as why:
            broken.append(f"the module cannot take {_assigned(sizes)}: {why}")
            continue
        key = wanted, _resized(contents.outputs, run.outputs, built, rows), rows
        fitting.setdefault(key, {}).setdefault(built, run)
    if not fitting and past:
        name, size = past[0]
        raise InputError(f"the size {name!r} is {size}, which is past its bound of {largest(contents, name)}")
    if len(fitting) != 1:
        raise InputError(broken[-1] if broken else _refusal(contents, shapes))
    (((inputs, outputs, rows), runs),) = fitting.items()
    counts = cheapest_pieces(rows, runs)
    pieces = tuple((runs[size], count) for size, count in counts.items())
    return Route(inputs, outputs, rows, pieces, counts == {rows: 1})


def _check_sizes_show(ports: Sequence[Port], shapes: Sequence[Shape]) -> None:
    """A flat array gives one named size at most: 8 tokens must not pass for 2 sequences of 4."""
    given = [(port, shape, _names_in(port)) for port, shape in zip(ports, shapes, strict=True)]
    known = {name for port, shape, names in given if len(shape) == len(port.shape) for name in names}
    for port, shape, names in sorted(given, key=lambda each: len(each[2])):
        if len(names - known) > 1:
            raise InputError(f"input {port.name!r} needs the shape {show(port.shape)}, but got {show(shape)}")
        known.update(names)


def _names_in(port: Port) -> set[str]:
    return {size for size in port.shape if isinstance(size, str)}


def _sizes_given(contents: Contents, variant: Variant, shapes: Sequence[Shape]) -> dict[str, int]:
    """The batch and the variant's run-time sizes, as they would have to be for the arrays to fit it."""
    free, found = {contents.batch, *variant.run_time.names}, dict[str, int]()
    given = list(zip(contents.inputs, variant.inputs, shapes, strict=True))
    for port, _, shape in given:
        for declared, size in zip(port.shape, shape, strict=True) if len(shape) == len(port.shape) else ():
            if isinstance(declared, str) and declared in free:
                found.setdefault(declared, size)
    for port, own, shape in sorted(given, key=lambda each: len(_names_in(each[0]))):
        for name in sorted((_names_in(port) & free) - found.keys()):
            found[name] = math.prod(shape) // max(math.prod(_shape_at(port, own, found | {name: 1})), 1)
    return found


def _shape_at(port: Port, built: Shape, sizes: Mapping[str, int]) -> Shape:
    pairs = zip(port.shape, built, strict=True)
    return tuple(sizes.get(declared, size) if isinstance(declared, str) else size for declared, size in pairs)


def _run_at(contents: Contents, number: int, given: Mapping[str, int], inputs: tuple[Shape, ...]) -> Run:
    variant = contents.variants[number]
    run_time, rows = variant.run_time, contents.rows_of(variant)
    if not run_time.names:
        return Run(number, rows, (), variant.inputs, variant.outputs, variant.ids, True)
    sizes = tuple(given[name] for name in run_time.names)
    for margin, need in run_time.conditions:
        if (value := value_of(margin, sizes)) is None or value < 0:
            raise _NotServedError(need)
    outputs = tuple(tuple(value_of(axis, sizes) or 0 for axis in shape) for shape in run_time.outputs)
    # The conditions imply this, unless the file is wrong.
    for port, shape, room in zip(contents.outputs, outputs, variant.outputs, strict=True):
        is_whole = port.batch_axis is None or shape[port.batch_axis] % rows == 0
        if not (is_whole and all(1 <= size <= most for size, most in zip(shape, room, strict=True))):
            raise _NotServedError(f"an output of {show(shape)} does not fit its plan's {show(room)}")
    ids = tuple(
        each._replace(low=value_of(low, sizes) or 0, high=value_of(high, sizes) or 0)
        for each, (low, high) in zip(variant.ids, run_time.id_limits, strict=True)
    )
    return Run(
        number, rows, sizes, inputs, outputs, ids, (inputs, outputs) == (variant.inputs, variant.outputs)
    )


def _resized(ports: Sequence[Port], shapes: Sequence[Shape], built: int, rows: int) -> tuple[Shape, ...]:
    return tuple(
        shape if (axis := port.batch_axis) is None else with_size(shape, axis, shape[axis] // built * rows)
        for port, shape in zip(ports, shapes, strict=True)
    )


def _fits(given: Shape, wanted: Shape) -> bool:
    return given == wanted or (len(given) <= 1 and math.prod(given) == math.prod(wanted))


def largest(contents: Contents, name: str) -> int:
    return max(variant.sizes[name] for variant in contents.variants)


def _built_for(variant: Variant, name: str) -> str:
    return "up to " * (name in variant.run_time.names) + str(variant.sizes[name])


def served(contents: Contents) -> dict[str, str]:
    """The values that each named size may take, in words."""
    found = {}
    for name in contents.variants[0].sizes:
        variants = sorted(contents.variants, key=lambda variant: variant.sizes[name])
        built = ", ".join(dict.fromkeys(_built_for(variant, name) for variant in variants))
        lead = "any; built for " if name == contents.batch else "only " * (name not in contents.bounded)
        found[name] = lead + built
    return found


def needs(contents: Contents) -> list[str]:
    """What else the sizes must meet, in words."""
    return list(dict.fromkeys(each.need for v in contents.variants for each in v.run_time.conditions))


def _assigned(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _refusal(contents: Contents, shapes: Sequence[Shape]) -> str:
    pairs = list(zip(contents.inputs, shapes, strict=True))
    text = "the module takes " + ", ".join(f"{port.name!r} {show(port.shape)}" for port, _ in pairs)
    text += ", but got " + ", ".join(show(shape) for _, shape in pairs)
    built = dict.fromkeys(
        ", ".join(
            f"{name}{'<=' if name in variant.run_time.names else '='}{value}"
            for name, value in variant.sizes.items()
            if name != contents.batch
        )
        for variant in contents.variants
    )
    if any(built):
        text += f". It was built for {'; '.join(list(built)[:_MOST_SHOWN])}" + "; ..." * (
            len(built) > _MOST_SHOWN
        )
    return text + "".join(
        f". It serves no other {name}, because {why}" for name, why in exact_sizes(contents).items()
    )


def exact_sizes(contents: Contents) -> dict[str, str]:
    """The names that are served only at the values that were built, and why."""
    return {name: why for name, why in contents.interactions.items() if name not in contents.bounded}
