"""`g.grouped_matmul` and the layer of experts, beside loops over the experts in PyTorch's float64."""

import numpy as np
import pytest

import gradkiln as gk

from support.train import assert_same, parameters

torch = pytest.importorskip("torch")

WIDTH, HIDDEN, EXPERTS, TOP = 24, 8, 5, 2
BALANCE = 0.3


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def product(rows=37):
    g = gk.Graph()
    x, sizes = g.input("x", [rows, 13]), g.input("sizes", [3], "int32")
    y = g.grouped_matmul(x, g.parameter("w", [3, 13, 9], lambda rng, shape: rng.normal(size=shape)), sizes)
    g.set_outputs([g.mean_all(y * y), y])
    return g


def test_bad_sizes_raise_and_change_nothing(build, device):
    session, x = build(product(), device, optimizer=gk.Optimizer.adam(0.1)), np.ones((37, 13))
    session.step({"x": x, "sizes": [30, 0, 7]})
    before = parameters(session)
    for sizes in ([30, 0, 6], [30, 1, 7], [40, -3, 0], [2**31 - 1, 2**31 - 1, 39], [-(2**31), 0, 37]):
        with pytest.raises(gk.InputError, match=r"sizes .* are negative or do not add up(.|\n)*test_experts"):
            session.step({"x": x, "sizes": sizes})
            session.wait()
        assert_same(parameters(session), before)
    session.step({"x": x, "sizes": [0, 37, 0]})
    assert not np.array_equal(parameters(session)["w"], before["w"])


@pytest.mark.parametrize(
    ("x", "weights", "sizes", "words"),
    [
        ([4, 3], [2, 3, 5], [3, 2], "add up to the 4 rows"),
        ([4, 3], [2, 3, 5], [5, -1], "not negative"),
        ([4, 3], [2, 3, 5], [2.5, 1.5], "integers"),
        ([4, 3], [2, 3, 5], [4], r"\[groups\]"),
        ([4, 3], [2, 4, 5], [2, 2], "inner"),
        ([1, 4, 3], [2, 3, 5], [2, 2], "rows"),
    ],
)
def test_what_is_plainly_wrong_is_refused_at_once(x, weights, sizes, words):
    g = gk.Graph()
    with pytest.raises(gk.ShapeError, match=f"grouped_matmul .*{words}(.|\n)*test_experts"):
        g.grouped_matmul(g.input("x", x), g.parameter("w", weights, 0.0), sizes)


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


@pytest.mark.parametrize(
    ("backend", "precision"), [("cpu", "fp32"), ("vulkan", "fp32"), ("cuda", "fp32"), ("cuda", "bf16")]
)
def test_the_layer_agrees_with_a_loop_over_experts(build, need_or_emulate, backend, precision):
    session, feed = build(mixture([3, 47]), need_or_emulate(backend), precision=precision), {"x": drawn(3, 47)}
    tolerance = 2e-5 if precision == "fp32" else 1e-2
    assert_agrees(session, feed, tolerance)
    session.zero_grad()
    # The first expert now gets every token, and the last none.
    router = session.read_param("moe.router.weight")
    router[0, 0], router[0, -1], feed["x"][..., 0] = 1.0, -2.0, 3.0
    session.write_param("moe.router.weight", router)
    assert not assert_agrees(session, feed, tolerance)["moe.up"][-1].any()
    assert not session.read_param_grad("moe.up")[-1].any()
    first, again = (session.run(feed, outputs=["y"])[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)


def test_its_options_at_named_sizes_with_recomputation(build, any_device):
    options = {"normalize": False, "activation": "tanh"}
    session = build(mixture(["batch", "seq"], masked=True, **options), any_device, recompute=1)
    for shape in ((1, 1), (2, 7)):
        mask = np.arange(shape[1]) < np.array([[5], [2]])[: shape[0]]
        assert_agrees(session, {"x": drawn(*shape), "mask": mask}, **options)
        session.zero_grad()


def test_accumulated_batches_update_as_one(build, any_device):
    session = build(mixture(["batch"], 0), any_device, optimizer=gk.Optimizer.sgd(1.0).with_accumulation(2))
    before, x = parameters(session), drawn(12)
    for part in (x[:3], x[3:]):
        session.step({"x": part})
    for name, gradient in expected(before, x, balance=0)[2].items():
        assert distance(before[name] - session.read_param(name), gradient) < 1e-4, name


def test_an_exported_layer_gives_the_same(build, any_device, tmp_path):
    session, x = build(mixture(["batch"]), any_device), drawn(7)
    gk.export(session, tmp_path / "moe.gkm", outputs=["y"], sizes={"batch": 7})
    (y,) = gk.load_module(tmp_path / "moe.gkm", device=any_device).run({"x": x})
    assert distance(y, expected(parameters(session), x)[1]) < 2e-5


def test_the_layer_refuses_what_does_not_fit():
    g = gk.Graph()
    with pytest.raises(gk.ShapeError, match="top_k of at most the 2 experts"):
        gk.nn.MixtureOfExperts(g, "moe", 4, 4, 2, 3)
    layer, x = gk.nn.MixtureOfExperts(g, "moe", 4, 4, 2), g.input("x", [3, 4])
    with pytest.raises(gk.ShapeError, match=r"\[\.\.\., 4\]"):
        layer(x[:, :3])
    with pytest.raises(gk.ShapeError, match="an entry for each token"):
        layer(x, x > 0)
