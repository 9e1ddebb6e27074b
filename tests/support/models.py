"""Small models, each beside its twin in PyTorch."""

import functools

import numpy as np
import pytest

from gradkiln.frontend import models
from gradkiln.frontend.graph import Graph

torch = pytest.importorskip("torch")

from benchmarks.common import twins

F, attention, linear = twins.functional, twins.attention, twins.linear
torch_gpt = functools.partial(twins.gpt, head_size=6)
torch_llama = functools.partial(twins.llama, head_size=6, theta=1e5)
torch_unet = functools.partial(twins.unet, groups=2)


def _tokens(rng):
    return {"x": rng.integers(0, 23, (3, 7)), "labels": rng.integers(0, 23, (3, 7))}


def _pictures(rng):
    return {"x": rng.normal(size=(5, 3, 19, 17)).astype("float32"), "labels": rng.integers(0, 7, 5)}


def _noisy(rng):
    x, noise = rng.normal(size=(2, 3, 2, 6, 10)).astype("float32")
    return {"x": x, "steps": rng.integers(0, 50, 3), "labels": noise}


CASES = {
    "gpt": (models.Gpt2, models.Gpt2Config(23, 9, 2, 18, 3), torch_gpt, _tokens),
    "llama": (models.Llama, models.LlamaConfig(23, 2, 24, 29, 4, 2), torch_llama, _tokens),
    "untied llama": (models.Llama, models.LlamaConfig(23, 2, 6, 5, 1, 1, tied=False), torch_llama, _tokens),
    "resnet": (models.ResNet, models.ResNetConfig((1, 1), False, 5, 3, 7), twins.resnet, _pictures),
    "bottleneck": (models.ResNet, models.ResNetConfig((1, 1), True, 3, 3, 7), twins.resnet, _pictures),
    "unet": (models.UNet, models.UNetConfig(2, (4, 6), 6, 2), torch_unet, _noisy),
}


def random_weights(g, rng):
    """Far from zero and one, so that no term of a gradient is hidden."""
    weights = {}
    for name, parameter in g.parameters.items():
        shape, values = parameter.shape, rng.normal(size=parameter.shape)
        if len(shape) == 1:
            values = 0.2 * values + name.endswith(("weight", "running_var"))
        else:
            values /= np.sqrt(shape[0] if len(shape) == 2 else np.prod(shape[1:]))
        weights[name] = values.astype("float32")
    return weights


class Pair:
    """A case's graph, and its twin in float64 PyTorch with the same weights."""

    def __init__(self, case):
        model, config, self._forward, self._draw = CASES[case]
        self._rng, self.graph = np.random.default_rng(0), Graph()
        g = self.graph
        inputs = {name: g.input(name, x.shape, x.dtype) for name, x in self.batch().items()}
        labels = inputs.pop("labels")
        loss = g.mse_loss if labels.dtype == "float32" else g.cross_entropy_loss
        g.set_outputs([loss(model(g, config)(*inputs.values()), labels)])
        self.weights = random_weights(g, self._rng)
        self.twin = {
            name: torch.tensor(x, dtype=torch.float64, requires_grad="running" not in name)
            for name, x in self.weights.items()
        }

    def batch(self):
        return self._draw(self._rng)

    def gradients(self, batch):
        """PyTorch's, less those that are zero in exact arithmetic. It moves the running statistics."""
        given = {
            name: torch.tensor(x.astype(float) if x.dtype.kind == "f" else x) for name, x in batch.items()
        }
        labels = given.pop("labels")
        y = self._forward(self.twin, **given)
        dense = labels.is_floating_point()
        loss = F.mse_loss(y, labels) if dense else F.cross_entropy(y.flatten(0, -2), labels.flatten())
        trained = {name: x for name, x in self.twin.items() if x.requires_grad}
        found = zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True)
        return {name: x.numpy() for name, x in found if x.norm() > 1e-12}


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
