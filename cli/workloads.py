"""The built-in workloads: well-known networks at fixed sizes, each with its optimizer."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..frontend import models, nn
from ..frontend.graph import Graph
from ..frontend.tensor import Tensor
from ..train.optim.optimizer import Optimizer


class Workload(NamedTuple):
    """`graph()` has the loss as its only output. `graph(scores=True)` adds the predictions, for metrics."""

    graph: Callable[..., Graph]
    optimizer: Optimizer


def _finished(g: Graph, loss: Tensor, predicted: Tensor, scores: bool) -> Graph:
    g.set_outputs([loss, predicted] if scores else [loss])
    return g


def _diffusion(scores: bool = False) -> Graph:
    g = Graph()
    predicted = nn.Mlp(g, "mlp", [784, 256, 256, 256, 784], "relu")(g.input("x", [64, 784]))
    return _finished(g, g.mse_loss(predicted, g.input("labels", [64, 784])), predicted, scores)


def _mnist(scores: bool = False) -> Graph:
    g = Graph()
    logits = nn.Mlp(g, "mlp", [784, 128, 10], "relu")(g.input("x", [32, 784]))
    return _finished(g, g.cross_entropy_loss(logits, g.input("labels", [32], dtype="int32")), logits, scores)


def _language(
    config: models.Gpt2Config | models.LlamaConfig, batch: int, length: int, scores: bool = False
) -> Graph:
    g = Graph()
    model = models.Gpt2(g, config) if isinstance(config, models.Gpt2Config) else models.Llama(g, config)
    ids, labels = (g.input(name, [batch, length], dtype="int32") for name in ("input_ids", "labels"))
    logits = model(ids)
    return _finished(g, g.cross_entropy_loss(logits, labels), logits, scores)


def _resnet18(scores: bool = False) -> Graph:
    g = Graph()
    logits = models.ResNet(g, models.RESNET18)(g.input("x", [64, 3, 224, 224]))
    return _finished(g, g.cross_entropy_loss(logits, g.input("labels", [64], dtype="int32")), logits, scores)


_CHARGPT = models.Gpt2Config(65, context=256, layers=6, width=384, heads=6, bias=False, activation="gelu")
_SGD, _ADAMW = Optimizer.sgd(1e-3), Optimizer.adamw(1e-4)

WORKLOADS = {
    "diffusion": Workload(_diffusion, _SGD),
    "mnist": Workload(_mnist, _SGD),
    "chargpt": Workload(functools.partial(_language, _CHARGPT, 64, 256), _ADAMW),
    "smollm2-short": Workload(functools.partial(_language, models.SMOLLM2_135M, 1, 128), _ADAMW),
    "smollm2-long": Workload(functools.partial(_language, models.SMOLLM2_135M, 8, 1024), _ADAMW),
    "resnet18": Workload(_resnet18, Optimizer.sgd(1e-3, momentum=0.9)),
}
