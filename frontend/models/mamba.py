"""A selective state-space language model, from ids of [batch, seq] to logits of [batch, seq, vocabulary]."""

import math
from dataclasses import dataclass

import numpy as np

from ...ir.types import Shape, ceil_div
from ..arguments import as_int, need
from ..graph import Graph
from ..initializers import normal, uniform
from ..nn import Embedding, Linear, RmsNorm
from ..nn.layer import Layer
from ..provenance import provenance_of
from ..tensor import Tensor


@dataclass(frozen=True)
class MambaConfig:
    """The defaults are those of Mamba's size of 130M parameters. `step_rank` is by default `width / 16`."""

    vocabulary: int = 50280
    layers: int = 24
    width: int = 768
    state: int = 16
    expand: int = 2
    window: int = 4
    step_rank: int | None = None
    eps: float = 1e-5


MAMBA_130M = MambaConfig()


def _step_biases(generator: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Their softplus lies between 0.001 and 0.1, evenly in the logarithm."""
    return np.log(np.expm1(np.exp(generator.uniform(math.log(1e-3), math.log(0.1), shape))))


class _Mixer(Layer):
    def __init__(self, g: Graph, name: str, config: MambaConfig) -> None:
        with self._declaring(g, name):
            width, state = config.width, as_int(config.state, "state", 1)
            inner, window = width * as_int(config.expand, "expand", 1), as_int(config.window, "window", 1)
            given = config.step_rank
            rank = ceil_div(width, 16) if given is None else as_int(given, "step_rank", 1)
            self._in = Linear(g, f"{name}.in_proj", width, 2 * inner, False)
            self._taps = self._parameter(
                "conv1d.weight", [inner, 1, window], uniform(-(window**-0.5), window**-0.5)
            )
            self._offset = self._parameter("conv1d.bias", [inner], 0.0)
            self._select = Linear(g, f"{name}.x_proj", inner, rank + 2 * state, False)
            self._step = self._parameter("dt_proj.weight", [rank, inner], uniform(-(rank**-0.5), rank**-0.5))
            self._step_bias = self._parameter("dt_proj.bias", [inner], _step_biases)
            rates = np.log(np.arange(1, state + 1))
            self._log_rates = self._parameter("A_log", [inner, state], np.tile(rates, (inner, 1)))
            self._skip = self._parameter("D", [inner], 1.0)
            self._out = Linear(g, f"{name}.out_proj", inner, width, False)
        provenance_of(g).linear.add(f"{name}.dt_proj.weight")

    def __call__(self, x: Tensor) -> Tensor:
        g, rank, state = self._g, self._step.shape[0], self._log_rates.shape[1]
        u, gate = g.split(self._in(x), 2, -1)
        u = g.silu(self._convolved(u))
        step, write, read = g.split(self._select(u), [rank, rank + state], -1)
        step = g.softplus(step @ self._step + self._step_bias)
        decay = g.exp(step[..., None] * -g.exp(self._log_rates))
        states = g.linear_recurrence(decay, (step * u)[..., None] * write[:, :, None], 1)
        return self._out((g.sum(states * read[:, :, None], -1) + u * self._skip) * g.silu(gate))

    def _convolved(self, u: Tensor) -> Tensor:
        """Each channel alone, over the latest positions."""
        length, window = u.shape[1], self._taps.shape[2]
        padded = self._g.pad(u, [(0, 0), (window - 1, 0), (0, 0)])
        return sum((padded[:, n : n + length] * self._taps[:, 0, n] for n in range(window)), self._offset)


class Mamba(Layer):
    """Parameters are named as in `transformers`' MambaForCausalLM. The token table is the output layer."""

    def __init__(self, g: Graph, config: MambaConfig = MAMBA_130M, name: str = "backbone") -> None:
        with self._declaring(g, name):
            need(isinstance(config, MambaConfig), "a MambaConfig", config)
            self._tokens = Embedding(g, f"{name}.embeddings", config.vocabulary, config.width, normal(0.02))
            self._layers = {
                layer: (
                    RmsNorm(g, f"{layer}.norm", config.width, config.eps),
                    _Mixer(g, f"{layer}.mixer", config),
                )
                for layer in (f"{name}.layers.{n}" for n in range(as_int(config.layers, "layers", 1)))
            }
            self._norm = RmsNorm(g, f"{name}.norm_f", config.width, config.eps)

    def __call__(self, ids: Tensor) -> Tensor:
        self._expect(ids, 2, "[batch, seq]")
        x = self._tokens(ids)
        for layer, (norm, mixer) in self._layers.items():
            with self._g.scope(layer):
                x = x + mixer(norm(x))
        return self._g.matmul_bt(self._norm(x), self._tokens.weight)
