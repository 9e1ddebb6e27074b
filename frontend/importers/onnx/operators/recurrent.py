"""Recurrent layers. Their gates are in other orders than PyTorch's."""

from collections.abc import Callable

from ....graph import Graph
from ....nn.cells import Affine, Cell, States, gru_cell, lstm_cell, plain_cell
from ....tensor import Tensor
from ...common.refusals import refuse_unless
from ..node import Converter, Node

_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ACTIVATIONS: dict[str, Callable[[Graph, Tensor], Tensor]] = {
    "Tanh": Graph.tanh,
    "Relu": Graph.relu,
    "Sigmoid": Graph.sigmoid,
}


def _gru_that_resets_first(g: Graph, hidden: Affine) -> Cell:
    edge = [hidden.weight.shape[1] * 2]
    biases = [None, None] if hidden.bias is None else g.split(hidden.bias, edge)
    gates, candidate = map(Affine, g.split(hidden.weight, edge), biases)

    def cell(given: Tensor, states: States) -> States:
        (h,), (for_gates, for_new) = states, g.split(given, edge, -1)
        reset, keep = g.split(g.sigmoid(for_gates + gates(g, h)), 2, -1)
        new = g.tanh(for_new + candidate(g, reset * h))
        return (new + keep * (h - new),)

    return cell


def _cell(n: Node, hidden: Affine, way: int) -> Cell:
    g, usual = n.g, _USUAL[n.op]
    named = [name.decode(errors="replace") for name in n.attrs.get("activations", [])]
    own = named[way * len(usual) :][: len(usual)] if named else usual
    known = own == usual or (n.op == "RNN" and len(own) == 1 and own[0] in _ACTIVATIONS)
    refuse_unless(known, f"the attribute activations={named} is not supported")
    if n.op == "LSTM":
        refuse_unless(n.input(7) is None, "peepholes are not supported")
        return lstm_cell(g, hidden)
    if n.op == "GRU":
        return (gru_cell if n.attrs.get("linear_before_reset") else _gru_that_resets_first)(g, hidden)
    return plain_cell(g, hidden, lambda x: _ACTIVATIONS[own[0]](g, x))


def _run(
    g: Graph, cell: Cell, outer: Affine, x: Tensor, first: States, lengths: Tensor | None, reverse: bool
) -> tuple[States, Tensor]:
    """Beyond a row's length its states stay as they are, and its outputs are zero."""

    def body(before: States, rows: tuple[Tensor, Tensor]) -> tuple[States, Tensor]:
        after = cell(outer(g, rows[0]), before)
        if lengths is None:
            return after, after[0]
        within = (rows[1] < lengths)[:, None]
        kept = tuple(g.where(within, *pair) for pair in zip(after, before, strict=True))
        return kept, g.where(within, after[0], 0.0)

    last, outputs = g.scan(body, first, (x, g._iota(x.shape[0])), reverse)
    return last, outputs


def _recurrent(n: Node) -> tuple[Tensor, ...]:
    g, order, batch_first = n.g, _ORDERS[n.op], n.attrs.get("layout", 0)

    def swapped(x: Tensor) -> Tensor:
        return g.transpose(x, [1, 0, 2]) if batch_first else x

    def reordered(x: Tensor) -> Tensor:
        gates = g.split(x, len(order))
        return g.concat([gates[place] for place in order])

    direction = n.attrs.choice("direction", "forward", "reverse", "bidirectional")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x, weights, biases, width = (
        swapped(n.tensor(0)),
        [n.tensor(1), n.tensor(2)],
        n.optional(3),
        n.tensor(2).shape[-1],
    )
    fits = n.attrs.get("hidden_size", width) == width and all(w.shape[0] == len(ways) for w in weights)
    refuse_unless(fits, f"its weights of {weights[1]._type} do not fit its hidden_size and direction")
    starts = [n.optional(place) for place in (5, 6)[: 1 + (n.op == "LSTM")]]
    outputs, ends = [], []
    for way, reverse in enumerate(ways):
        offsets = [None, None] if biases is None else map(reordered, g.split(biases[way], 2))
        outer, hidden = map(Affine, (reordered(w[way]) for w in weights), offsets)
        first = tuple(
            g.broadcast_to(0.0, (x.shape[1], width)) if s is None else swapped(s)[way] for s in starts
        )
        last, output = _run(g, _cell(n, hidden, way), outer, x, first, n.optional(4), reverse)
        outputs.append(output)
        ends.append(last)
    every = g.stack(outputs, 1)
    every = g.transpose(every, [2, 0, 1, 3]) if batch_first else every
    return every, *(swapped(g.stack(each)) for each in zip(*ends, strict=True))


CONVERTERS: dict[str, Converter] = dict.fromkeys(_ORDERS, _recurrent)
