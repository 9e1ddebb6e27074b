"""Whether a Session trains as PyTorch does. Losses alone prove little, so this compares parameters."""

from dataclasses import dataclass

import numpy as np

import gradkiln as gk

from benchmarks.common.peers import TorchMlp
from benchmarks.common.workloads import Mlp

TOLERANCE = 1e-4
STEPS = 4


@dataclass(frozen=True)
class Agreement:
    """The worst relative distances from PyTorch over all parameters, and our loss at each step."""

    gradient: float
    change: float
    losses: list[float]

    @property
    def holds(self) -> bool:
        return self.gradient <= TOLERANCE and self.change <= TOLERANCE


def _worst(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> float:
    return float(
        np.max([np.linalg.norm(ours[name] - each) / np.linalg.norm(each) for name, each in theirs.items()])
    )


def compare(workload: Mlp, session: gk.Session) -> Agreement:
    """From the same weights and batches: each gradient, and each change over a few large SGD steps."""
    peer, start = TorchMlp(workload), workload.weights()
    batches = list(zip(*(np.split(array, STEPS) for array in workload.data(STEPS)), strict=True))
    for name, array in {"x": batches[0][0], "labels": batches[0][1]}.items():
        session.set_input(name, array)
    session.backward()
    peer.forward(*batches[0])().backward()
    gradient = _worst(
        {name: session.read_param_grad(name) for name in start},
        {name: parameter.grad.numpy().T for name, parameter in peer.parameters.items()},
    )
    session.set_learning_rate(workload.large_rate)
    losses = []
    for x, labels in batches:
        session.step({"x": x, "labels": labels})
        losses.append(session.read_loss())
        peer.step(peer.forward(x, labels), workload.large_rate)()
    change = _worst(
        {name: session.read_param(name) - start[name] for name in start},
        {name: parameter.detach().numpy().T - start[name] for name, parameter in peer.parameters.items()},
    )
    return Agreement(gradient, change, losses)
