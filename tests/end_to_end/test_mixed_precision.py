"""In each precision, models are no further from an exact run than twice as far as PyTorch's autocast is."""

import dataclasses

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device

from support.models import CASES, distance, linear, random_weights, torch

# The CPU has no tf32 in PyTorch. float16 keeps as many digits.
PEER_TYPES = {"tf32": torch.float16, "bf16": torch.bfloat16, "fp16": torch.float16}
RATE, STEPS, PEER_SCALE = 0.05, 3, 1024.0


def mlp(g, rng):
    def forward(p, x):
        return linear(p, "mlp.1", torch.tanh(linear(p, "mlp.0", x)))

    batches = [
        {"x": rng.standard_normal((33, 50), "float32"), "labels": rng.integers(0, 21, 33)}
        for _ in range(STEPS)
    ]
    return gk.nn.Mlp(g, "mlp", [50, 37, 21], "tanh")(g.input("x", [33, 50])), forward, batches


def gpt(g, rng):
    model, config, forward, _ = CASES["gpt"]
    # The ratio of two rounding errors is steady only over more numbers than a narrow model's norms have.
    config = dataclasses.replace(config, width=96, heads=16)
    batches = [{name: rng.integers(0, 23, (16, 9)) for name in ("x", "labels")} for _ in range(STEPS)]
    return model(g, config)(g.input("x", [16, 9], "int32")), forward, batches


def resnet(g, rng):
    model, config, forward, _ = CASES["resnet"]
    shape = (24, 3, 35, 29)
    batch = {"x": rng.standard_normal(shape, "float32"), "labels": rng.integers(0, 7, 24)}
    return model(g, dataclasses.replace(config, width=24))(g.input("x", shape)), forward, batch


def peer_run(forward, weights, batches, dtype):
    """The first gradients, and the change of each weight."""
    statistics = {name: torch.tensor(x) for name, x in weights.items() if "running" in name}
    p = {name: torch.tensor(x, requires_grad=True) for name, x in weights.items() if name not in statistics}
    history = []
    for batch in batches:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = forward(p | statistics, torch.tensor(batch["x"])).flatten(0, -2)
        loss = torch.nn.functional.cross_entropy(logits.float(), torch.tensor(batch["labels"]).flatten())
        scaled = torch.autograd.grad(loss * PEER_SCALE, list(p.values()))
        history.append({name: x.numpy() / PEER_SCALE for name, x in zip(p, scaled, strict=True)})
        p = {
            name: (x - RATE * torch.tensor(history[-1][name])).detach().requires_grad_()
            for name, x in p.items()
        }
    return history[0], {name: x.detach().numpy() - weights[name] for name, x in p.items()}


@pytest.mark.parametrize("precision", PEER_TYPES)
@pytest.mark.parametrize("network", [mlp, gpt])
def test_agrees_with_pytorch(device, network, precision):
    if open_device(device).spec.arch == "software" and (network, precision) != (mlp, "bf16"):
        pytest.skip("a software driver takes too long to compile it")
    g, rng = gk.Graph(), np.random.default_rng(0)
    logits, forward, batches = network(g, rng)
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", logits.shape[:-1], "int32"))])
    weights = random_weights(g, rng)
    session = gk.build_session(g, device=device, precision=precision, optimizer=gk.Optimizer.sgd(RATE))
    for name, values in weights.items():
        session.set_parameter(name, values)
    session.backward(batches[0])
    gradients = {name: session.read_param_grad(name) for name in weights}
    for batch in batches:
        session.step(batch)
    ours = gradients, {name: session.read_param(name) - values for name, values in weights.items()}
    exact, peer = (peer_run(forward, weights, batches, dtype) for dtype in (None, PEER_TYPES[precision]))
    # The gradient of a key's bias is zero in exact arithmetic.
    for name in (name for name in weights if not name.endswith("k_proj.bias")):
        for got, theirs, wanted in zip(ours, peer, exact, strict=True):
            assert 1e-5 < distance(got[name], wanted[name]) <= 2 * distance(theirs[name], wanted[name]), name


def test_a_residual_network_in_bf16_agrees_with_pytorch(device):
    if open_device(device).spec.arch == "software":
        pytest.skip("a software driver takes too long to compile it")
    g, rng = gk.Graph(), np.random.default_rng(0)
    logits, forward, batch = resnet(g, rng)
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", logits.shape[:-1], "int32"))])
    weights = random_weights(g, rng)
    with gk.build_session(g, device=device, precision="bf16") as session:
        for name, values in weights.items():
            session.set_parameter(name, values)
        session.backward(batch)
        exact, peer = (peer_run(forward, weights, [batch], dtype)[0] for dtype in (None, torch.bfloat16))
        for name, wanted in exact.items():
            assert distance(session.read_param_grad(name), wanted) <= 2 * distance(peer[name], wanted), name
