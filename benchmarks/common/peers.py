"""The same training steps in PyTorch and JAX, in true f32, with the data already on the device."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.common.timing import Runner, repeated
from benchmarks.common.workloads import Mlp, layer_names

RATE = 1e-3
SCAN_LENGTH = 100


def home(device: str) -> str:
    """Where PyTorch runs beside our device. It has no Vulkan, so it takes the same card through CUDA."""
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


class TorchMlp:
    def __init__(self, workload: Mlp, device: str = "cpu") -> None:
        self.device, self.parameters = device, {}
        self.loss = torch.nn.functional.cross_entropy if workload.classifies else torch.nn.functional.mse_loss
        weights, modules = workload.weights(), []
        for layer, (n_in, n_out) in enumerate(itertools.pairwise(workload.sizes)):
            linear = torch.nn.Linear(n_in, n_out, device=device)
            for name, parameter in zip(layer_names(layer), linear.parameters(), strict=True):
                parameter.data.copy_(torch.from_numpy(weights[name].T))
                self.parameters[name] = parameter
            modules += [linear, torch.nn.ReLU()]
        self.model = torch.nn.Sequential(*modules[:-1])

    def forward(self, x: np.ndarray, labels: np.ndarray) -> Callable[[], Any]:
        batch = torch.from_numpy(x).to(self.device)
        target = torch.from_numpy(labels.astype("int64") if labels.dtype.kind == "i" else labels).to(
            self.device
        )
        return lambda: self.loss(self.model(batch), target)

    def step(self, forward: Callable[[], Any], rate: float, fused: bool = False) -> Callable[[], Any]:
        optimizer = torch.optim.SGD(self.model.parameters(), lr=rate, fused=fused or None)

        def step() -> Any:
            optimizer.zero_grad()
            loss = forward()
            loss.backward()
            optimizer.step()
            return loss

        return step


def torch_eager(workload: Mlp, device: str) -> Runner:
    peer = TorchMlp(workload, device)
    step = peer.step(peer.forward(*workload.data(1)), RATE, fused=True)
    return repeated(step, torch.cuda.synchronize if device == "cuda" else lambda: None)


def torch_best(workload: Mlp) -> Runner:
    """torch.compile with a fused optimizer, and the whole step replayed as one CUDA graph."""
    torch.compiler.reset()
    peer = TorchMlp(workload, "cuda")
    return graphed(peer.step(torch.compile(peer.forward(*workload.data(1))), RATE, fused=True))


def graphed(step: Callable[[], Any]) -> Runner:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        repeated(step, torch.cuda.synchronize)(3)
    with torch.cuda.graph(graph, stream=stream):
        step()
    # The graph holds only the addresses of what `step` keeps alive.
    return repeated(graph.replay, lambda: (torch.cuda.synchronize(), step))


def jax_scan(workload: Mlp) -> Runner:
    """A hundred steps, each on a batch of its own, in one compiled scan."""
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")

    def loss(weights: dict[str, Any], h: Any, labels: Any) -> Any:
        for layer in range(len(workload.sizes) - 1):
            w, b = layer_names(layer)
            h = (jax.nn.relu(h) if layer else h) @ weights[w] + weights[b]
        if workload.classifies:
            return -(labels * jax.nn.log_softmax(h)).sum(-1).mean()
        return ((h - labels) ** 2).mean()

    def step(weights: dict[str, Any], batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        return {name: weights[name] - RATE * gradients[name] for name in weights}, value

    x, labels = workload.data(SCAN_LENGTH)
    dense = np.eye(workload.sizes[-1], dtype="float32")[labels] if workload.classifies else labels
    batches = jax.device_put([array.reshape(SCAN_LENGTH, workload.batch, -1) for array in (x, dense)])
    scan = jax.jit(lambda weights, batches: jax.lax.scan(step, weights, batches), donate_argnums=0)
    weights = jax.device_put(workload.weights())

    def run(steps: int) -> None:
        nonlocal weights
        for _ in range(steps // SCAN_LENGTH):
            weights, losses = scan(weights, batches)
        losses.block_until_ready()

    return run
