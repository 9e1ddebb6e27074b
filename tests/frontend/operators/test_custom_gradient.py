"""`g.custom_gradient`, against gradients worked out in NumPy."""

import pickle

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis import graph_digest, parameter_info
from gradkiln.ir.state import slots

from support.operators import evaluate, run_slots

RNG = np.random.default_rng(0)
X, W, V = (RNG.normal(size=shape).astype("float32") for shape in ((6, 5), (5, 7), (7, 3)))


def clipped_model(limit=0.2, outputs=("loss",)):
    """Two layers. The gradient between them is clipped, and then meets a product of the rule's own."""
    g = gk.Graph()
    x, w, v = g.input("x", ["batch", 5]), g.parameter("w", W.shape, W), g.parameter("v", V.shape, V)

    def backward(gradient, y, x, w):
        return None, g.transpose(x, [1, 0]) @ (g.clip(gradient, -limit, limit) * (1 - y * y))

    with g.scope("first"):
        h = g.custom_gradient(lambda x, w: g.tanh(x @ w), backward)(x, w)
    with g.scope("second"):
        y = h @ v
    g.set_outputs([{"loss": g.mean(y * y), "y": y}[name] for name in outputs])
    return g


def clipped_gradient(x, limit=0.2):
    h = np.tanh(x.astype("float64") @ W)
    incoming = (2 * (h @ V) / (len(x) * 3)) @ V.T
    assert 0.02 < (abs(incoming) < limit).mean() < 0.98
    return x.T @ (incoming.clip(-limit, limit) * (1 - h * h))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-5), ({"recompute": 1}, 1e-5), ({"precision": "fp16"}, 1e-2), ({"precision": "bf16"}, 6e-2)],
)
def test_a_rule_that_is_not_linear_sees_the_true_gradient(options, tolerance):
    g = pickle.loads(pickle.dumps(clipped_model()))
    session = gk.build_session(g, device="cpu", **options)
    session.backward({"x": X})
    expected = clipped_gradient(X)
    assert np.linalg.norm(session.read_param_grad("w") - expected) < tolerance * np.linalg.norm(expected)


def test_each_accumulated_batch_goes_through_the_rule():
    session = gk.build_session(clipped_model(0.2), device="cpu")
    session.set_optimizer(gk.Optimizer.sgd(1.0).with_accumulation(2))
    session.step({"x": X[:3]})
    session.step({"x": X[3:]})
    expected = W - (clipped_gradient(X[:3]) + clipped_gradient(X[3:])) / 2
    np.testing.assert_allclose(session.read_param("w"), expected, atol=1e-5)


def test_a_clip_does_not_hide_an_overflow_from_loss_scaling():
    g = gk.Graph()
    w = g.parameter("w", W.shape, W * 1e-3)
    h = g.custom_gradient(lambda h: h, lambda gradient, y, h: g.clip(gradient, -1, 1))(
        g.input("x", X.shape) @ w
    )
    g.set_outputs([g.sum_all(h @ np.ones((7, 3), "float32")) * 100])
    session = gk.build_session(g, device="cpu", precision="fp16")
    session.set_optimizer(gk.Optimizer.sgd(1.0))
    session.step({"x": X})
    np.testing.assert_array_equal(session.read_param("w"), W * 1e-3)


def test_an_export_holds_only_the_forward_function(tmp_path):
    session = gk.build_session(clipped_model(outputs=("loss", "y")), device="cpu")
    gk.export(session, tmp_path / "m.gkm", outputs=[1], sizes={"batch": 4})
    (y,) = gk.load(tmp_path / "m.gkm", device="cpu").run({"x": X})
    np.testing.assert_allclose(y, np.tanh(X @ W) @ V, atol=1e-5)


def test_several_inputs_and_outputs():
    g = gk.Graph()
    a, b, c = (g.parameter(name, [5], X[n]) for n, name in enumerate("abc"))
    only_backward = g.input("k", [5])

    def backward(gradients, outputs, a, b, c, factor):
        first, second, ids, unused = gradients
        assert ids is None
        return first * second + unused, outputs[1] * factor + only_backward, None, None

    def forward(a, b, c, factor):
        return a + c, b * factor, g.cast(a, "int32"), a * a

    p, q, *_ = g.custom_gradient(forward, backward)(a, b, c, 3.0)
    g.set_outputs([g.sum(p * X[3] + q * X[4] + a)])
    written = run_slots(g, {"k": X[5]}, wrt=["a", "b", "c"])
    for name, expected in zip("abc", (X[3] * X[4] + 1, X[1] * 9 + X[5], 0), strict=True):
        np.testing.assert_allclose(written[slots.gradient(name)], expected, atol=1e-6)
    assert parameter_info.reached(g, 0) == ["a", "b"]


@pytest.mark.parametrize("training", [True, False])
def test_a_rule_is_differentiated_again_through_its_own_output(training):
    g = gk.Graph()
    x = g.input("x", [5])
    y = g.custom_gradient(g.exp, lambda gradient, y, x: gradient * y * 2)(x)
    first = g.grad(g.sum(y * y), x)
    found = evaluate(g, [first, g.grad(g.sum(first), x)], {"x": X[0]}, training=training)
    np.testing.assert_allclose(found, np.exp(2 * X[0]) * [[4], [16]], rtol=1e-5)


def test_a_rule_may_take_a_gradient_itself():
    g = gk.Graph()
    w = g.parameter("w", [5], X[0])
    step = g.custom_gradient(
        lambda x: g.cast(x > 0, "float32"), lambda gradient, y, x: g.grad(g.sum(g.tanh(x) * gradient), x)
    )
    g.set_outputs([g.sum(step(w * 2) * X[1])])
    expected = 2 * X[1] / np.cosh(2 * X[0]) ** 2
    np.testing.assert_allclose(run_slots(g, wrt=["w"])[slots.gradient("w")], expected, rtol=1e-5)


def test_replacing_an_output_leaves_its_rule_alone():
    g = gk.Graph()
    w = g.parameter("w", [5], X[0])
    y = g.custom_gradient(g.exp, lambda gradient, y, x: gradient * y)(w)
    g.set_outputs([g.sum(y)])
    g.replace(y, y * 3)
    np.testing.assert_allclose(run_slots(g, wrt=["w"])[slots.gradient("w")], 3 * np.exp(X[0]), rtol=1e-5)


def test_plans_are_not_shared_between_rules():
    assert graph_digest.fingerprint(clipped_model(0.1)) != graph_digest.fingerprint(clipped_model(0.2))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda gradient, y, x: gradient[:2], r"float32\[5\] for input 0, but got float32\[2\]"),
        (lambda gradient, y, x: (gradient, gradient), "each of 1 inputs, but got 2"),
        (lambda gradient, y, x: 1.0, "but got float"),
    ],
)
def test_a_wrong_gradient_is_refused_with_the_line(backward, message):
    g = gk.Graph()
    with pytest.raises(gk.GradientError, match=f"(?s){message}.*test_custom_gradient.py:"):
        g.custom_gradient(g.exp, backward)(g.input("x", [5]))


def test_a_weight_that_forward_closes_over_is_refused():
    g = gk.Graph()
    x, w = g.input("x", [5]), g.parameter("w", [5], 1.0)
    with pytest.raises(gk.GradientError, match="would give 'w' no gradient"):
        g.custom_gradient(lambda x: x * w, lambda gradient, y, x: gradient)(x)
