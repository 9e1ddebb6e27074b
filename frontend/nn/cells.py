"""One direction of one recurrent layer, as a scan. The layers and the importers share it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..graph import Graph
from ..tensor import Tensor

States = tuple[Tensor, ...]
# From what the input adds to the gates, and the states, to the next states. The first state is the output.
Cell = Callable[[Tensor, States], States]


class Affine(NamedTuple):
    """`weight` is [n_out, n_in], as PyTorch and ONNX hold a recurrent layer's."""

    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        y = g.matmul_bt(x, self.weight)
        return y if self.bias is None else y + self.bias


def lstm_cell(g: Graph, hidden: Affine, projection: Tensor | None = None) -> Cell:
    def cell(given: Tensor, states: States) -> States:
        write, keep, new, show = g.split(given + hidden(g, states[0]), 4, -1)
        c = g.sigmoid(keep) * states[1] + g.sigmoid(write) * g.tanh(new)
        h = g.sigmoid(show) * g.tanh(c)
        return h if projection is None else g.matmul_bt(h, projection), c

    return cell


def gru_cell(g: Graph, hidden: Affine) -> Cell:
    def cell(given: Tensor, states: States) -> States:
        outer, inner = g.split(given, 3, -1), g.split(hidden(g, states[0]), 3, -1)
        reset, keep = g.sigmoid(outer[0] + inner[0]), g.sigmoid(outer[1] + inner[1])
        new = g.tanh(outer[2] + reset * inner[2])
        return (new + keep * (states[0] - new),)

    return cell


def plain_cell(g: Graph, hidden: Affine, activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda given, states: (activation(given + hidden(g, states[0])),)


def run_cell(
    g: Graph, cell: Cell, outer: Affine, x: Tensor, states: Sequence[Tensor], reverse: bool
) -> tuple[States, Tensor]:
    """The last states and every output. `x` is [seq, batch, n_in], and `outer` makes the gates of it."""

    def body(before: States, row: Tensor) -> tuple[States, Tensor]:
        after = cell(outer(g, row), before)
        return after, after[0]

    last, outputs = g.scan(body, tuple(states), x, reverse)
    return last, outputs
