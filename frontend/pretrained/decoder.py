"""What the families of models share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ..graph import Graph
from ..nn.blocks import join_heads
from ..tensor import Tensor
from .config import Config

HEAD = "lm_head.weight"


class Names(NamedTuple):
    """What a file's names start with, and what it calls the table of tokens."""

    prefix: str
    table: str


class Decoder(ABC):
    """Reads its options when it is made. Parameters take the files' names and layouts, and get no values."""

    # How the names of a whole model start. A file of the model without its output layer leaves that out.
    prefix: str
    table: str
    tied: bool

    def __init__(self, config: Config, dropout: bool) -> None:
        self._config, self._dropout = config, dropout

    def _rate(self, key: str, default: float) -> float:
        return self._config.probability(key, default) * self._dropout

    @abstractmethod
    def logits(self, g: Graph, ids: Tensor, names: Names) -> Tensor: ...

    def _output(self, g: Graph, x: Tensor, table: Tensor) -> Tensor:
        return g.matmul_bt(x, table if self.tied else g.parameter(HEAD, table.shape))


def attend(
    g: Graph, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None, scale: float = 1.0
) -> Tensor:
    """Causal attention, as [batch, seq, width]."""
    mixed = g.attention(q, k, v, causal=True, window=window, scale=scale)
    if dropout:
        mixed = g._node("by_mode", (_dropping(g, q, k, v, dropout, window, scale), mixed), mixed._type)
    return join_heads(g, mixed)


def _dropping(
    g: Graph, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scale: float
) -> Tensor:
    """A pass fuses this. It is written out since a fit's checkpoint knows its graph by the nodes."""
    batch, heads, length, dim = q.shape
    grouped = g.reshape(q, (batch, k.shape[1], heads // k.shape[1], length, dim))
    behind = g._iota(length, 1) - g._iota(1, length)
    scores = g.where(behind < 0, -np.inf, g.matmul_bt(grouped, k[:, :, None]) * scale)
    if window:
        scores = g.where(behind < window, scores, -np.inf)
    return g.reshape(g.dropout(g.softmax(scores), dropout) @ v[:, :, None], q.shape)
