"""What the families of models share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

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
    return join_heads(g, g.attention(q, k, v, causal=True, window=window, scale=scale, dropout=dropout))
