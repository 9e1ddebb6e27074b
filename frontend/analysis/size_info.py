"""The named sizes that arrays give, and a Graph's types at those sizes."""

import math
import re
from collections.abc import Mapping

from ...ir.support.errors import InputError, ShapeError
from ...ir.support.origins import describe, place
from ...ir.types import Shape, TensorType, show
from ..arguments import check_extent
from ..graph import Graph
from ..sizes import name_of, names_in, resolve
from ..tensor import Tensor


def tensor_type(tensor: Tensor, sizes: Mapping[str, int]) -> TensorType:
    """As it is held."""
    if 0 in tensor.shape:
        return TensorType((), tensor.dtype)
    try:
        shape = resolve(tensor.shape, sizes)
        check_extent(shape)
    except ShapeError as error:
        raise at_sizes(tensor, str(error), sizes) from None
    return TensorType(shape, tensor.dtype)


def at_sizes(node: Tensor, problem: str, sizes: Mapping[str, int]) -> ShapeError:
    """An error that showed only once the named sizes were known."""
    known = ", ".join(f"{name}={size}" for name, size in sizes.items())
    lead = "" if problem.startswith(f"{node._operator} ") else f"{node._operator}: "
    return ShapeError(f"{lead}{problem}{f' (with {known})' if known else ''}\n  {describe(node._origin)}")


def called(node: Tensor) -> str:
    """Its operator and the user's line, without that line's text."""
    return (node._operator or node._op) + (f" at {place(node._origin)}" if node._origin else "")


def stated_need(node: Tensor) -> str | None:
    """What it needs of the named sizes, if it has words of its own for that."""
    if node._op != "required":
        return None
    # The node keeps SymPy's spelling, since stored fingerprints cover it.
    return re.sub(r"(Eq|Ne)\((.*), ([^,()]*)\)$", _comparison, str(node._attrs["problem"]))


def _comparison(found: re.Match[str]) -> str:
    kind, left, right = found.groups()
    words = f"{left} {'==' if kind == 'Eq' else '!='} {right}"
    return words + " (PyTorch traces an axis of size 1 apart: pad the input)" * ((kind, right) == ("Ne", "1"))


def match_sizes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The named sizes that arrays of these shapes give. An array has its input's shape, or one axis."""
    for name in shapes:
        if name not in graph._inputs:
            raise InputError(f"there is no input named {name!r}; the graph has {list(graph._inputs)}")
    given = [(name, graph._inputs[name].shape, tuple(shape)) for name, shape in shapes.items()]
    sizes: dict[str, int] = {}
    givers: dict[str, str] = {}
    for name, declared, shape in given:
        if len(shape) == len(declared):
            for size, actual in zip(map(name_of, declared), shape, strict=True):
                if size and size not in sizes:
                    sizes[size], givers[size] = actual, name
    for name, declared, shape in sorted(given, key=lambda entry: len(names_in(entry[1]))):
        unknown = [size for size in declared if not names_in(size) <= sizes.keys()]
        if len(shape) == 1 and len(unknown) == 1 and (size := name_of(unknown[0])):
            rest = math.prod(resolve(declared, {**sizes, size: 1}))
            sizes[size], givers[size] = shape[0] // max(rest, 1), name
    for name, declared, shape in given:
        names = names_in(declared)
        expected = resolve(declared, sizes) if names <= sizes.keys() and 0 not in shape else None
        if expected is None or shape not in (expected, (math.prod(expected),)):
            others = (size for size in sorted(names) if givers.get(size, name) != name)
            known = "".join(f" with {size}={sizes[size]} from input {givers[size]!r}" for size in others)
            raise InputError(f"input {name!r} needs the shape {show(declared)}{known}, but got {show(shape)}")
    return sizes
