"""Finding the language model in a graph, and proving that a cache of keys and values can stand for its past.

That holds if causal attention is the only operator through which one position sees another.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ir.ops.axes import APART
from ...ir.support.errors import GraphError
from ...ir.support.origins import describe
from ..analysis import graph_info
from ..analysis.traversal import fates, operands, ordered, source_of
from ..graph import Graph
from ..sizes import Dim, Size, name_of, names_in
from ..tensor import Tensor


class CausalModel(NamedTuple):
    """`nodes` lead from `ids`, [batch, seq], to `logits`, [batch, seq, vocabulary], in evaluation."""

    graph: Graph
    ids: Tensor
    logits: Tensor
    nodes: list[Tensor]

    @property
    def seq(self) -> Size:
        return self.ids.shape[1]

    def operands(self, node: Tensor) -> tuple[Tensor, ...]:
        return operands(self.graph, node, False)

    def axes_of_seq(self, x: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if names_in(size) & names_in(self.seq)]

    def is_position_table(self, node: Tensor) -> bool:
        """Whether it is `table[:seq]`, or the like."""
        return (
            node._op == "slice"
            and bool(self.axes_of_seq(node))
            and not self.axes_of_seq(self.operands(node)[0])
        )

    def position_limits(self) -> Iterator[int]:
        """How many positions each learned table holds, whether it is sliced or looked up by a count."""
        for node in self.nodes:
            for axis in self.axes_of_seq(node):
                if self.is_position_table(node):
                    yield self.operands(node)[0].shape[axis] - node._attrs["starts"][axis]
                elif node._op == "checked" and source_of(self.graph, self.operands(node)[0])._op == "iota":
                    yield node._attrs["high"]


def find_model(graph: Graph) -> CausalModel:
    outputs = graph_info.output_tensors(graph)
    named = [x for name, x in zip(graph_info.output_names(graph), outputs, strict=True) if name == "logits"]
    found = [x for x in named or outputs if len(x.shape) == 3 and x.dtype == "float32"]
    if len(found) != 1:
        raise GraphError(
            'generation needs an output of [batch, seq, vocabulary], named "logits" if there are several, '
            f"but the outputs are {', '.join(str(x._type) for x in outputs)}"
        )
    (logits,), nodes = found, ordered(graph, found, False)
    inputs = [node for node in nodes if node._op == "input"]
    if [(x.shape, x.dtype) for x in inputs] != [(logits.shape[:2], "int32")]:
        raise GraphError(
            f"generation needs logits made from ids of [batch, seq] alone, but they read {inputs}"
        )
    batch, seq, vocabulary = logits.shape
    if not name_of(seq) or batch == seq or names_in(vocabulary):
        raise GraphError(
            f"generation needs a named length, as in [1, 'seq'], but got {inputs[0]!r}: "
            "declare the model again with one, and pass share=session to use a Session's weights"
        )
    model = CausalModel(graph, inputs[0], logits, nodes)
    _check_causal(model)
    return model


def _check_causal(model: CausalModel) -> None:
    # Index i of the axis that holds a value's positions lies at position i // step % seq. A value that is the
    # same at all positions has no step.
    steps: dict[Tensor, Dim] = {}
    for node in model.nodes:
        found = _steps(model, node, steps)
        if found is None or len(found) > 1:
            raise GraphError(
                f"generation cannot cache this model, since its {node._operator} may mix positions or keep "
                "state. Only attention with causal=True and no mask may look back"
                f"\n  {describe(node._origin)}"
            )
        steps.update((node, step) for step in found)


def _steps(model: CausalModel, node: Tensor, steps: dict[Tensor, Dim]) -> set[Dim] | None:
    """The steps that the node's operands ask of it, or None if it is not known to keep positions apart."""
    seq, op, attrs, args = model.seq, node._op, node._attrs, model.operands(node)
    axes, varying = model.axes_of_seq(node), [x for x in args if model.axes_of_seq(x)]
    sized = tuple(value for key, value in attrs.items() if key not in ("shape", "length"))
    if op in ("write_state", "random", "grad") or names_in(sized) & names_in(seq):
        return None
    if len(axes) != 1:
        return None if axes or varying else set()
    (axis,) = axes
    size, given = node.shape[axis], {steps[x] for x in varying if x in steps}
    if op == "reshape":
        (x,) = varying
        stride = steps.get(x, 1) * math.prod(x.shape[model.axes_of_seq(x)[0] + 1 :])
        inner = math.prod(node.shape[axis + 1 :])
        return {stride // inner} if stride % inner == 0 and size * inner % (stride * seq) == 0 else None
    match op:
        case "input" | "rope_table":
            return {1} if size == seq else None
        case "iota":
            return {1} if node._type.size == seq else None
        case "attention":
            fits = attrs["causal"] and len(args) == 3 and all(x.shape[2] == seq for x in args)
            return {1} if fits else None
        case "slice" if not varying:
            return {1} if size == seq and attrs["steps"][axis] == 1 else None
    for x, each in zip(args, fates(node, args), strict=True):
        own = model.axes_of_seq(x)
        for n, fate in enumerate(each):
            if (n in own or fate.to == axis) and (fate.to != axis or fate.role not in APART):
                return None
    return given if varying or op in ("full", "broadcast_to") else None
