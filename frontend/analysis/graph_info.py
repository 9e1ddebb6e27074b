"""What a Session needs to know of a Graph. Nothing here imports the compiler."""

import copy
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...ir.ops import OPS, Kind
from ...ir.support.errors import GraphError, InputError, ShapeError
from ...ir.support.origins import describe
from ...ir.support.reachable import reachable
from ...ir.types import Origin, Shape, TensorType, show
from ..arguments import Needs, check_extent
from ..graph import Graph
from ..initializers import generator_for, is_stock
from ..operators.leaves import fit_initial
from ..recorder import range_problem
from ..sizes import name_of, names_in, resolve
from ..tensor import Tensor
from .traversal import operands, ordered, source_of

_Result = TypeVar("_Result")


class ValueInfo(NamedTuple):
    """A tensor that a Graph method gave to the user."""

    tensor: Tensor
    operator: str
    origin: Origin | None
    scope: tuple[str, ...]


def _remembered(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For what a Session asks on every step. Any edit of the graph clears it."""

    @functools.wraps(function)
    def call(graph: Graph, *args: Any) -> _Result:
        if (function, args) not in graph._memo:
            graph._memo[function, args] = function(graph, *args)
        return graph._memo[function, args]

    return call


def snapshot(graph: Graph) -> Graph:
    """A copy that later edits of the graph do not touch."""
    duplicate = copy.copy(graph)
    vars(duplicate).update({field: copy.copy(value) for field, value in vars(graph).items()})
    return duplicate


def output_tensors(graph: Graph) -> list[Tensor]:
    if not graph._outputs:
        raise GraphError("the graph has no outputs; call g.set_outputs([...]) first")
    return list(graph._outputs)


def output_names(graph: Graph) -> list[str | None]:
    """One for each output: its name, or None if the outputs were given as a list."""
    return [*graph._output_names] if graph._output_names else [None] * len(graph._outputs)


def values(graph: Graph, training: bool | None = None) -> list[ValueInfo]:
    """The user's tensors that the outputs depend on, in that mode or in either, operands first."""
    published = set(graph._values)
    nodes = (node for node in ordered(graph, output_tensors(graph), training) if node in published)
    return [ValueInfo(node, node._operator, node._origin, node._scope) for node in nodes]


def trainable(graph: Graph) -> list[str]:
    return [name for name in graph._parameters if name not in graph._frozen]


def reached(graph: Graph, loss: int) -> list[str]:
    """The parameters that a gradient of output number `loss` flows to in training."""

    def follow(node: Tensor) -> Iterable[Tensor]:
        if node._op == "stop_gradient":
            return ()
        args = operands(graph, node, True)
        return (
            x for x in (args[:1] if node._op in ("write_state", "grad") else args) if x.dtype == "float32"
        )

    found = reachable([output_tensors(graph)[loss]], follow)
    return [name for name, tensor in graph._parameters.items() if tensor in found]


def contracted(graph: Graph) -> list[str]:
    """The parameters that a contraction or attention reads as they are, or only rearranged, and rounds."""

    def kind(node: Tensor) -> Kind | None:
        return OPS[node._op].kind if node._op in OPS else None

    def follow(node: Tensor) -> Iterable[Tensor]:
        if node._op in ("alias", "by_mode", "stop_gradient", "read_state"):
            return operands(graph, node)
        return operands(graph, node) if kind(node) is Kind.MOVEMENT and node._op != "take" else ()

    nodes = ordered(graph, graph._outputs)
    anchors = (x for x in nodes if kind(x) in (Kind.CONTRACTION, Kind.ATTENTION) or x._op == "factor")
    found = reachable((arg for x in anchors if x not in graph._precise for arg in operands(graph, x)), follow)
    return [name for name, x in graph._parameters.items() if x in found and x.dtype == "float32"]


def initial_value(graph: Graph, name: str, seed: int) -> np.ndarray | None:
    """None if the parameter was declared without one. The caller must not write to the array."""
    init, tensor = graph._initial[name], graph._parameters[name]
    if isinstance(init, float):
        return np.full(tensor.shape, init, "float32")
    if not callable(init):
        return init
    try:
        return fit_initial(init(generator_for(name, seed), tensor.shape), tensor.shape)
    except ShapeError as error:
        problem = f"parameter {name!r}{'' if isinstance(error, Needs) else ':'} {error}"
        raise ShapeError(f"{problem}\n  {describe(tensor._origin)}") from None


def has_stock_initializer(graph: Graph, name: str) -> bool:
    """Whether it is one of `initializers`, which touch nothing but their own generator."""
    return is_stock(graph._initial[name])


def fingerprint(graph: Graph, marks: bool = True) -> dict[str, str]:
    """Digests of all that shapes the compiled code. Parameter values and source lines are left out.

    Without `marks`, so is which nodes stay in float32 or are checked. Stored records name a graph that way.
    """
    nodes = ordered(graph, graph._outputs)
    number = {node: n for n, node in enumerate(nodes)}
    constants = [node for node in nodes if node._op in ("constant", "full")]
    parts: dict[str, Any] = {
        "operators": [(node._op, [number[arg] for arg in operands(graph, node)]) for node in nodes],
        "attributes": [node._attrs for node in nodes if node._op not in ("constant", "full")],
        "constants": [node._attrs for node in constants],
        "shapes": [(node.shape, sorted(names_in(node.shape))) for node in nodes],
        "dtypes": [node.dtype for node in nodes],
        "parameters": [(name, x.shape, name in graph._frozen) for name, x in graph._parameters.items()],
        "outputs": ([number[output] for output in graph._outputs], graph._output_names),
    }
    if marks and (precise := [number[node] for node in nodes if node in graph._precise]):
        parts["attributes"] = parts["attributes"], precise
    if marks and graph._must_fit:
        order = {source: n for n, source in enumerate(graph._overflow_sources())}
        parts["dtypes"] = (
            parts["dtypes"],
            [(number.get(x), order[each]) for x, each in graph._must_fit.items()],
        )
    return {name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()}


def inputs_needed(graph: Graph, outputs: Sequence[int], training: bool) -> list[str]:
    """The inputs that those outputs read, and any more that it takes to know their named sizes."""
    return list(_inputs_needed(graph, tuple(outputs), training))


@_remembered
def _inputs_needed(graph: Graph, outputs: Sequence[int], training: bool) -> list[str]:
    roots = [output_tensors(graph)[index] for index in outputs]
    live = reachable(roots, lambda node: operands(graph, node, training))
    needed = {name for name, tensor in graph._inputs.items() if tensor in live}
    for size in sorted(set().union(*(names_in((node.shape, *node._attrs.values())) for node in live))):
        givers = [name for name, tensor in graph._inputs.items() if size in tensor.shape]
        if not needed.intersection(givers):
            needed.update(givers[:1])
    return [name for name in graph._inputs if name in needed]


def tensor_type(tensor: Tensor, sizes: Mapping[str, int]) -> TensorType:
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


@_remembered
def range_checks(graph: Graph) -> list[Tensor]:
    """The nodes that check ids. One's position here, plus 1, is its fault code."""
    return [node for node in ordered(graph, graph._outputs) if node._op == "checked"]


def check_ids(graph: Graph, input_name: str, array: np.ndarray, sizes: Mapping[str, int]) -> None:
    """Refuses an array that would be out of range where the graph uses that input as ids or classes."""
    for node in range_checks(graph):
        if source_of(graph, operands(graph, node)[0]) is graph._inputs[input_name]:
            attrs = node._attrs
            # A bound whose size is unknown belongs to an output that this call does not compute.
            if names_in((attrs["low"], attrs["high"])) <= sizes.keys():
                limits = {key: resolve(value, sizes) for key, value in attrs.items()}
                problem = range_problem(np.asarray(array), **limits)
                if problem:
                    where = describe(node._origin)
                    raise InputError(f"input {input_name!r}: {problem} for {node._operator}\n  {where}")


def fault_message(graph: Graph, code: int) -> str:
    checks = range_checks(graph)
    if code > len(checks):
        problem, origin = graph._overflow_sources()[code - len(checks) - 1]
        return f"{problem}\n  {describe(origin)}"
    node = checks[code - 1]
    what, low, high = (node._attrs[key] for key in ("what", "low", "high"))
    problem = f"a computed {what} is out of range: it must be from {low} to {high - 1}"
    return f"{problem} for {node._operator}\n  {describe(node._origin)}"
