"""What a model computes from its other inputs alone, once a text: an encoder, and its keys and values."""

from typing import NamedTuple

from ...ir.types import TensorType
from ..graph import Graph
from ..sizes import substitute
from ..tensor import Tensor
from .causality import Causality
from .copying import copy_of, made_like
from .state import PREFIX, finished

TURN = 0, 1, 3, 2


class Form(NamedTuple):
    """How a value is kept. Attention's values are `turned`, so that one token's sums run along memory."""

    node: Tensor
    dtype: str
    turned: bool


class Encoder:
    """`graph` is None for a model with no other inputs. `dtype` is that of the operands of products."""

    def __init__(self, causality: Causality, batch: int, length: int, dtype: str) -> None:
        self._model, self._dtype = causality.model, dtype
        model, self._names = causality.model, dict[Form, str]()
        for node in dict.fromkeys(use.node for use in causality.uses if use.node in model.timed):
            for place in range(len(model.operands(node))):
                if form := self.form(node, place):
                    self._names.setdefault(form, f"encoded.{len(self._names)}")
        self.graph = self._graph(model.sizes(batch, length)) if self._names else None

    def form(self, reader: Tensor, place: int) -> Form | None:
        """Of an operand, if the encoder gives it."""
        model = self._model
        node = model.operands(reader)[place]
        if node in model.timed or node not in model.sourced:
            return None
        is_product = reader._op == "matmul" or (reader._op == "attention" and place < 3)
        dtype = self._dtype if is_product and reader not in model.graph._precise else node.dtype
        return Form(node, dtype, reader._op == "attention" and place == 2)

    def _graph(self, sizes: dict[str, int]) -> Graph:
        model, g, copies = self._model, Graph(), dict[Tensor, Tensor]()
        for node in (node for node in model.nodes if node not in model.timed):
            made_like(g, node)
            args = [copies[arg] for arg in model.operands(node)]
            copies[node] = copy_of(g, model.graph, node, args, substitute(node.shape, sizes), sizes)
        outputs = {}
        for (node, dtype, turned), name in self._names.items():
            made_like(g, node)
            x = g.transpose(copies[node], TURN) if turned else copies[node]
            outputs[name] = x if x.dtype == dtype else g._emit("cast", x, dtype=dtype)
        return finished(g, **outputs)

    def read(self, g: Graph, form: Form) -> Tensor:
        """In a step's graph, as the model has it."""
        assert self.graph and isinstance(self.graph.outputs, dict)
        name, stored = PREFIX + self._names[form], self.graph.outputs[self._names[form]]
        if name not in g._inputs:
            g._inputs[name] = g._node("input", (), TensorType(stored.shape, stored.dtype), name=name)
        x = g._inputs[name]
        x = x if x.dtype == form.node.dtype else g._emit("cast", x, dtype=form.node.dtype)
        return g.transpose(x, TURN) if form.turned else x
