"""A Graph's outputs, and the inputs and tensors that they depend on. Nothing here imports the compiler."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

from ...ir.support.errors import GradkilnError, GraphError
from ..graph import Graph
from ..sizes import names_in
from ..tensor import Tensor
from .traversal import lowered, remembered


def snapshot(graph: Graph) -> Graph:
    """A copy that later edits of the graph do not touch."""
    duplicate = copy.copy(graph)
    vars(duplicate).update({field: copy.copy(value) for field, value in vars(graph).items()})
    return duplicate


@contextlib.contextmanager
def undone_on_error(graph: Graph) -> Iterator[None]:
    before = snapshot(graph)
    try:
        yield
    except GradkilnError:
        vars(graph).update(vars(before))
        raise


def output_tensors(graph: Graph) -> list[Tensor]:
    if not graph._outputs:
        raise GraphError("the graph has no outputs; call g.set_outputs([...]) first")
    return list(graph._outputs)


def output_names(graph: Graph) -> list[str | None]:
    """One for each output: its name, or None if the outputs were given as a list."""
    return [*graph._output_names] if graph._output_names else [None] * len(graph._outputs)


def loops_along_a_first_axis(graph: Graph) -> bool:
    """Whether a named size that starts an input, as a batch's does, is a loop's time."""
    first = names_in(tuple(x.shape[:1] for x in graph._nodes if x._op == "input"))
    return any(first & names_in(x._attrs["trips"]) for x in graph._nodes if x._op == "loop_start")


def inputs_needed(graph: Graph, outputs: Sequence[int], training: bool) -> list[str]:
    """The inputs that those outputs read, and any more that it takes to know their named sizes."""
    return list(_inputs_needed(graph, tuple(outputs), training))


@remembered
def _inputs_needed(graph: Graph, outputs: Sequence[int], training: bool) -> list[str]:
    roots = [output_tensors(graph)[index] for index in outputs]
    live = set(lowered(graph, roots, training))
    needed = {name for name, tensor in graph._inputs.items() if tensor in live}
    for size in sorted(set().union(*(names_in((node.shape, *node._attrs.values())) for node in live))):
        givers = [name for name, tensor in graph._inputs.items() if size in tensor.shape]
        if not needed.intersection(givers):
            needed.update(givers[:1])
    return [name for name in graph._inputs if name in needed]
