"""The reference networks, described once for gradkiln and for its peers."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

import gradkiln as gk


@dataclass(frozen=True)
class Mlp:
    """ReLU layers trained by SGD. `large_rate` lowers the loss visibly within a few steps."""

    sizes: tuple[int, ...]
    batch: int
    classifies: bool
    large_rate: float

    def graph(self) -> gk.Graph:
        g = gk.Graph()
        h = g.input("x", [self.batch, self.sizes[0]])
        weights = self.weights()
        for layer in range(len(self.sizes) - 1):
            w, b = (g.parameter(name, weights[name].shape, init=weights[name]) for name in layer_names(layer))
            h = (g.relu(h) if layer else h) @ w + b
        if self.classifies:
            g.set_outputs([g.cross_entropy_loss(h, g.input("labels", [self.batch], dtype="int32"))])
        else:
            g.set_outputs([g.mse_loss(h, g.input("labels", [self.batch, self.sizes[-1]]))])
        return g

    def weights(self) -> dict[str, np.ndarray]:
        rng, weights = np.random.default_rng(0), {}
        for layer, (n_in, n_out) in enumerate(itertools.pairwise(self.sizes)):
            for name, shape in zip(layer_names(layer), [(n_in, n_out), (n_out,)], strict=True):
                weights[name] = (rng.uniform(-1, 1, shape) / n_in**0.5).astype("float32")
        return weights

    def data(self, batches: int) -> tuple[np.ndarray, np.ndarray]:
        """Random samples whose labels can be learnt."""
        rng = np.random.default_rng(1)
        x = rng.random((batches * self.batch, self.sizes[0]), "float32")
        if self.classifies:
            return x, np.minimum(x[:, 0] ** 3 * self.sizes[-1], self.sizes[-1] - 1).astype("int32")
        return x, 1 + rng.standard_normal((len(x), self.sizes[-1]), "float32")


def layer_names(layer: int) -> tuple[str, str]:
    return f"w{layer}", f"b{layer}"


def zipf_ids(rng: np.random.Generator, vocabulary: int, shape: tuple[int, ...]) -> np.ndarray:
    """Skewed as text is: the nth id is drawn in proportion to 1 / n."""
    weights = 1 / np.arange(1, vocabulary + 1)
    return rng.choice(vocabulary, shape, p=weights / weights.sum())


WORKLOADS = {
    "diffusion": Mlp((784, 256, 256, 256, 784), batch=64, classifies=False, large_rate=2.0),
    "mnist": Mlp((784, 128, 10), batch=32, classifies=True, large_rate=0.1),
}


def decoder(vocabulary: int, layers: int, width: int, inner: int, heads: int, shared: int) -> dict[str, Any]:
    """The sizes of a Llama, or its like, as config.json names them."""
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "tie_word_embeddings": True,
    }


LLAMA_1B = decoder(128256, layers=16, width=2048, inner=8192, heads=32, shared=8)
