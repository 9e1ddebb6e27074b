"""The calls that stand for PyTorch's recurrent layers and its `scan` in a trace."""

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
    last, outputs = run_cell(g, cell, outer, c.x, states, c["reverse"])
    return outputs, *last


def _enter_scan(c: Call) -> tuple[Tensor, ...]:
    """The calls up to the next `leave_scan` are the body. Its token only keeps the two together."""
    init, xs = ([tensor(c.g, x) for x in c[name]] for name in ("init", "xs"))
    given = c.g._open_loop(init, xs, False)
    return c.g._broadcast(c.g._full(0.0), c["xs"][0].shape[:1]), *given


def _leave_scan(c: Call) -> tuple[Tensor, ...]:
    return tuple(c.g._close_loop([tensor(c.g, x) for x in c["made"]]))


LOOPS: dict[str, Converter] = {
    "recurrent.default": _recurrent,
    "enter_scan.default": _enter_scan,
    "leave_scan.default": _leave_scan,
}
