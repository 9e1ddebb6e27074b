"""The calls that stand for PyTorch's recurrent layers in a trace."""

from ....nn.cells import Affine, gru_cell, lstm_cell, plain_cell, run_cell
from ....tensor import Tensor
from ...common.values import tensor
from .call import Call, Converter


def _recurrent(c: Call) -> tuple[Tensor, ...]:
    """Its weights are the input's and the state's, then any biases for those, then any projection."""
    g, kind = c.g, c["kind"]
    weights, states = ([tensor(g, x) for x in c[name]] for name in ("weights", "states"))
    projection = weights.pop() if len(weights) % 2 else None
    outer, hidden = Affine(*weights[::2]), Affine(*weights[1::2])
    if kind == "lstm":
        cell = lstm_cell(g, hidden, projection)
    elif kind == "gru":
        cell = gru_cell(g, hidden)
    else:
        cell = plain_cell(g, hidden, g.tanh if kind == "rnn_tanh" else g.relu)
    last, outputs = run_cell(g, cell, outer(g, c.x), states, c["reverse"])
    return outputs, *last


LOOPS: dict[str, Converter] = {"recurrent.default": _recurrent}
