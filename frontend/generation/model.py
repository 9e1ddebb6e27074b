"""Finding the language model in a graph, and what each of its values depends on."""

from typing import Any

from ...ir.ops import OPS
from ...ir.support.errors import GraphError
from ...ir.support.origins import describe
from ..analysis import graph_info
from ..analysis.routing import Routing
from ..analysis.traversal import operands, ordered
from ..graph import Graph
from ..sizes import name_of, names_in
from ..tensor import Tensor

# Where several inputs could be the text, the first of these is.
_IDS = ("decoder_input_ids", "input_ids")
COUNT = "count"
# What the other inputs of [batch, seq] hold for one text with no padding.
FILLED: dict[str, int | str] = {
    "attention_mask": 1,
    "decoder_attention_mask": 1,
    "segments": 0,
    "position_ids": COUNT,
    "decoder_position_ids": COUNT,
}
# In evaluation these are their first operand.
SAME = ("alias", "by_mode", "custom", "stop_gradient")
VIEWS = (*SAME, "reshape", "transpose", "broadcast_to")
_COMPUTED = (*SAME, "checked", "required", "rope_table")


class LanguageModel:
    """`nodes` lead from `ids`, [batch, seq], to `logits`, [batch, seq, vocabulary], in evaluation.

    inputs    the others, which have no positions: those of an encoder
    timed     the nodes that depend on the length of the text
    textual   those that depend on its tokens
    sourced   those that depend on `inputs`
    known     those that depend on nothing but the sizes of `ids`, as masks and rotary tables do
    routing   those that sort the tokens for experts, which a step does for its own tokens alone
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.logits = graph, _logits(graph)
        self.batch, self.seq, self.vocabulary = self.logits.shape
        nodes = ordered(graph, [self.logits], False)
        self.ids, self.inputs = self._sort_inputs([node for node in nodes if node._op == "input"])
        self.routing = Routing(nodes, lambda node: operands(graph, node, False), self.batch * self.seq)
        self.timed: set[Tensor] = set()
        self.textual, self.sourced, self.known = {self.ids}, set(self.inputs.values()), set[Tensor]()
        self.nodes: list[Tensor] = []
        # Each layer may work out the same table again.
        self._first: dict[Tensor, Tensor] = {}
        alike: dict[Any, Tensor] = {}
        for node in nodes:
            args = self.operands(node)
            if self._is_known(node, args):
                self._first[node] = alike.setdefault((node._op, args, node._type, *node._attrs.items()), node)
                if self._first[node] is not node:
                    continue
                self.known.add(node)
            self.nodes.append(node)
            if names_in(self.seq) & _names_of(node):
                self.timed.add(node)
            for group in (self.timed, self.textual, self.sourced):
                if not group.isdisjoint(args):
                    group.add(node)
        self.logits = self._first.get(self.logits, self.logits)

    def _sort_inputs(self, inputs: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        named = {x._attrs["name"]: x for x in inputs}
        shaped = {name: x for name, x in named.items() if x.shape == (self.batch, self.seq)}
        choices = [name for name, x in shaped.items() if x.dtype == "int32" and name not in FILLED]
        choices = [name for name in _IDS if name in choices][:1] or choices
        if len(choices) != 1:
            raise GraphError(
                "generation needs logits made from ids of [batch, seq], named input_ids or "
                f"decoder_input_ids if there are several, but they read {inputs}"
            )
        ids = named.pop(choices[0])
        if not name_of(self.seq) or self.batch == self.seq or names_in(self.vocabulary):
            raise GraphError(
                f"generation needs a named length, as in [1, 'seq'], but got {ids!r}: import the model with "
                "named_sizes=, or declare it again with a name and pass share=session for a Session's weights"
            )
        others = {name: x for name, x in named.items() if not (name in FILLED and name in shaped)}
        if along := [x for x in others.values() if self.axes_of_seq(x)]:
            raise GraphError(
                f"generation cannot know {along[0]!r} for tokens yet to be written. It fills in only "
                f"{', '.join(FILLED)}. Give the length of an encoder's input another name than {self.seq}"
            )
        return ids, others

    def _is_known(self, node: Tensor, args: tuple[Tensor, ...]) -> bool:
        if node._op == "input":
            return node is not self.ids and node not in self.sourced
        return (
            (node._op in OPS or node._op in _COMPUTED)
            and node._op != "grad"
            and node not in self.routing.inner
            and node.dtype in ("float32", "int32", "bool")
            and self.known.issuperset(args)
            and _names_of(node) <= names_in(self.ids.shape)
        )

    def operands(self, node: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._first.get(x, x) for x in operands(self.graph, node, False))

    def axes_of_seq(self, x: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if names_in(size) & names_in(self.seq)]

    def is_table(self, node: Tensor) -> bool:
        """Whether the host works it out for all positions, and a step looks its own up."""
        sizes = [node.shape[axis] for axis in self.axes_of_seq(node)]
        is_plain = len(sizes) <= 2 and all(size == self.seq for size in sizes) and node._op not in VIEWS
        return node in self.known and node in self.timed and is_plain

    def is_table_slice(self, node: Tensor) -> bool:
        """Whether it is `weights[:seq]`, or the like."""
        is_timed = node in self.timed and node not in self.routing.inner
        return node._op == "slice" and is_timed and self.operands(node)[0] not in self.timed

    def alone(self) -> Graph:
        """The graph with no other output than the logits, and only their parameters."""
        graph, nodes = graph_info.snapshot(self.graph), set(self.nodes)
        graph._parameters = {name: x for name, x in graph._parameters.items() if x in nodes}
        graph._outputs, graph._output_names = [self.logits], None
        return graph

    def sizes(self, batch: int, length: int) -> dict[str, int]:
        names = map(name_of, self.ids.shape)
        return {name: size for name, size in zip(names, (batch, length), strict=True) if name}


def refusal(node: Tensor, why: str = "") -> GraphError:
    why = why or "may mix positions or keep state. Only attention that hides later tokens may look at others"
    return GraphError(
        f"generation cannot cache this model, since its {node._operator or node._op} {why}"
        f"\n  {describe(node._origin)}"
    )


def _names_of(node: Tensor) -> set[str]:
    """A trace's conditions are not about the tensor that carries them."""
    return names_in((node.shape, *(() if node._op == "required" else node._attrs.values())))


def _logits(graph: Graph) -> Tensor:
    outputs = graph_info.output_tensors(graph)
    named = [x for name, x in zip(graph_info.output_names(graph), outputs, strict=True) if name == "logits"]
    found = [x for x in named or outputs if len(x.shape) == 3 and x.dtype == "float32"]
    if len(found) != 1:
        raise GraphError(
            'generation needs an output of [batch, seq, vocabulary], named "logits" if there are several, '
            f"but the outputs are {', '.join(str(x._type) for x in outputs)}"
        )
    return found[0]
