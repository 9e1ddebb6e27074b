"""`g.grouped_matmul` and the layer of experts. `long/experts.py` has more."""

import numpy as np
import pytest

import gradkiln as gk

from support.experts import assert_agrees_at_any_load
from support.train import assert_same, parameters


def product():
    g = gk.Graph()
    x, sizes = g.input("x", [37, 13]), g.input("sizes", [3], "int32")
    y = g.grouped_matmul(x, g.parameter("w", [3, 13, 9], lambda rng, shape: rng.normal(size=shape)), sizes)
    g.set_outputs([g.mean_all(y * y), y])
    return g


def test_bad_sizes_raise_and_change_nothing(build, any_device):
    session, x = build(product(), any_device, optimizer=gk.Optimizer.adam(0.1)), np.ones((37, 13))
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


@pytest.mark.parametrize(("backend", "precision"), [("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "bf16")])
def test_the_layer_agrees_with_a_loop_over_experts(need, backend, precision):
    assert_agrees_at_any_load(need(backend), precision)


def test_the_layer_refuses_what_does_not_fit():
    g = gk.Graph()
    with pytest.raises(gk.ShapeError, match="top_k of at most the 2 experts"):
        gk.nn.MixtureOfExperts(g, "moe", 4, 4, 2, 3)
    layer, x = gk.nn.MixtureOfExperts(g, "moe", 4, 4, 2), g.input("x", [3, 4])
    with pytest.raises(gk.ShapeError, match=r"\[\.\.\., 4\]"):
        layer(x[:, :3])
    with pytest.raises(gk.ShapeError, match="an entry for each token"):
        layer(x, x > 0)
