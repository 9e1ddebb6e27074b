"""A small mixture of experts, and the same as a loop over the experts in PyTorch's float64."""

import numpy as np
import pytest

import gradkiln as gk

from support.train import parameters

torch = pytest.importorskip("torch")

WIDTH, HIDDEN, EXPERTS, TOP = 24, 8, 5, 2
BALANCE = 0.3


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def mixture(shape, balance=BALANCE, masked=False, **options):
    g = gk.Graph()
    x = g.input("x", [*shape, WIDTH]) * g.parameter("scale", [WIDTH], 1.0)
    layer = gk.nn.MixtureOfExperts(g, "moe", WIDTH, HIDDEN, EXPERTS, TOP, **options)
    y, imbalance = layer(x, g.input("mask", shape, "bool") if masked else None)
    loss = g.mean_all(g.sin(y + x))
    g.set_outputs({"loss": loss + balance * imbalance if balance else loss, "y": y})
    return g


def expected(weights, x, mask=None, balance=BALANCE, normalize=True, activation="swiglu"):
    """The loss, the result and the gradients."""
    w = {name: torch.tensor(each, dtype=torch.float64, requires_grad=True) for name, each in weights.items()}
    tokens = torch.tensor(x, dtype=torch.float64).reshape(-1, WIDTH) * w["scale"]
    scores = (tokens @ w["moe.router.weight"]).softmax(-1)
    shares, chosen = scores.topk(TOP)
    shares, y = shares / shares.sum(-1, keepdim=True) if normalize else shares, torch.zeros_like(tokens)
    for expert in range(EXPERTS):
        token, rank = torch.where(chosen == expert)
        h = tokens[token] @ w["moe.up"][expert]
        h = torch.nn.functional.silu(h[:, :HIDDEN]) * h[:, HIDDEN:] if activation == "swiglu" else h.tanh()
        y = y.index_add(0, token, h @ w["moe.down"][expert] * shares[token, rank, None])
    counted = slice(None) if mask is None else torch.tensor(mask.reshape(-1))
    load = chosen[counted].reshape(-1).bincount(minlength=EXPERTS) / chosen[counted].numel()
    loss = (y + tokens).sin().mean() + balance * EXPERTS * (load * scores[counted].mean(0)).sum()
    loss.backward()
    return loss.item(), y.detach().numpy().reshape(x.shape), {name: x.grad.numpy() for name, x in w.items()}


def drawn(*shape):
    return np.random.default_rng(shape).normal(0.5, 1, (*shape, WIDTH)).astype("float32")


def assert_agrees(session, feed, tolerance=2e-5, **options):
    loss, y, gradients = expected(parameters(session), **feed, **options)
    session.backward(feed)
    assert session.read_loss() == pytest.approx(loss, rel=tolerance)
    assert distance(session.read_output("y"), y) < tolerance
    for name, gradient in gradients.items():
        assert distance(session.read_param_grad(name), gradient) < tolerance, name
    return gradients


def assert_agrees_at_any_load(device, precision):
    session, feed = (
        gk.build_session(mixture([3, 47]), device=device, precision=precision),
        {"x": drawn(3, 47)},
    )
    tolerance = 2e-5 if precision == "fp32" else 1e-2
    assert_agrees(session, feed, tolerance)
    # The first expert now gets every token, and the last none.
    router = session.read_param("moe.router.weight")
    router[0, 0], router[0, -1], feed["x"][..., 0] = 1.0, -2.0, 3.0
    session.set_parameter("moe.router.weight", router)
    assert not assert_agrees(session, feed, tolerance)["moe.up"][-1].any()
    assert not session.read_param_grad("moe.up")[-1].any()
    first, again = (session.run(feed, outputs=["y"])[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)
