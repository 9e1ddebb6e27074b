"""Recurrent layers, on [batch, seq, width]. Their parameters have PyTorch's names and layouts."""

from collections.abc import Callable
from typing import Any

from ..arguments import as_flag, as_int, as_real
from ..graph import Graph
from ..initializers import uniform
from ..tensor import Tensor
from .cells import Affine, Cell, gru_cell, lstm_cell, run_cell
from .layer import Layer


class _Recurrent(Layer):
    _gates: int
    _cell: Callable[[Graph, Affine], Cell]

    def __init__(
        self,
        g: Graph,
        name: str,
        n_in: int,
        width: int,
        layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        with self._declaring(g, name):
            self._n_in, self._width = as_int(n_in, "n_in", 1), as_int(width, "width", 1)
            self._dropout, bias = as_real(dropout, "dropout", 0), as_flag(bias, "bias")
            directions = ("", "_reverse")[: 1 + as_flag(bidirectional, "bidirectional")]
            spread, rows = uniform(-(width**-0.5), width**-0.5), self._gates * width

            def affine(suffix: str, columns: int) -> Affine:
                weight = self._parameter(f"weight_{suffix}", [rows, columns], spread)
                return Affine(weight, self._parameter(f"bias_{suffix}", [rows], spread) if bias else None)

            self._layers = [
                [
                    (
                        affine(f"ih_l{n}{way}", width * len(directions) if n else n_in),
                        affine(f"hh_l{n}{way}", width),
                    )
                    for way in directions
                ]
                for n in range(as_int(layers, "layers", 1))
            ]

    def _run(self, x: Tensor, states: list[Any]) -> tuple[Tensor, list[Tensor]]:
        self._expect(x, 3, "[batch, seq, n_in]")
        self._need(x.shape[2] == self._n_in, f"a tensor of [batch, seq, {self._n_in}]", x)
        g, shape = self._g, (sum(map(len, self._layers)), x.shape[0], self._width)
        for state in states:
            fits = state is None or (isinstance(state, Tensor) and state.shape == shape)
            self._need(fits, f"each state to be of [layers * directions, batch, width], {list(shape)}", state)
        x, last = g.transpose(x, [1, 0, 2]), list[tuple[Tensor, ...]]()
        for n, layer in enumerate(self._layers):
            with g.scope(f"{self._name}.{n}"):
                x, outputs = g.dropout(x, self._dropout) if n and self._dropout else x, []
                for way, (outer, hidden) in enumerate(layer):
                    first = [g.broadcast_to(0.0, shape[1:]) if s is None else s[len(last)] for s in states]
                    ends, output = run_cell(g, self._cell(g, hidden), outer, x, first, bool(way))
                    last.append(ends)
                    outputs.append(output)
                x = g.concat(outputs, -1) if outputs[1:] else outputs[0]
        return g.transpose(x, [1, 0, 2]), [g.stack(each) for each in zip(*last, strict=True)]


class Lstm(_Recurrent):
    """`layer(x, state=None)` gives every output and the last `(h, c)`."""

    _gates, _cell = 4, staticmethod(lstm_cell)

    def __call__(self, x: Tensor, state: Any = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        is_pair = isinstance(state, list | tuple) and len(state) == 2
        self._need(state is None or is_pair, "its state to be a pair (h, c)", state)
        outputs, (h, c) = self._run(x, list(state or (None, None)))
        return outputs, (h, c)


class Gru(_Recurrent):
    """`layer(x, state=None)` gives every output and the last `h`."""

    _gates, _cell = 3, staticmethod(gru_cell)

    def __call__(self, x: Tensor, state: Any = None) -> tuple[Tensor, Tensor]:
        outputs, (h,) = self._run(x, [state])
        return outputs, h
