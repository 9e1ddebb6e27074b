"""Small inputs that each stand for a kind of fault, with their right values, on every device."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.state import slots

from support.operators import run_slots

INF = float("inf")
SPECIAL = [[0.0, -INF, 0.0]]

# The fault, then: the result as a function of (g, w), w, the result's value, and the gradient of its sum.
KNOWN = {
    "a rule ignores the incoming gradient": (lambda g, w: 0.1 * g.mean(w), [1, 2, 3, 4], 0.25, [0.025] * 4),
    "the same, behind a factor of 1": (lambda g, w: 3 * g.tanh(w), [0.5], [1.386351], [2.359343]),
    "softmax over the wrong axis": (
        lambda g, w: g.sum(g.softmax(w) * [[1, 0], [0, 2]]),
        np.zeros((2, 2)),
        1.5,
        [[0.25, -0.25], [-0.5, 0.5]],
    ),
    "labels assumed to sum to 1": (
        lambda g, w: g.cross_entropy_loss(w, g.constant([[2, 0]])),
        [[0, 0]],
        1.386294,
        [[-1, 1]],
    ),
    "broadcast undone wrongly": (
        lambda g, w: g.sum((np.ones((2, 3)) + w) * [[1, 2, 3], [4, 5, 6]]),
        [0, 0, 0],
        21,
        [5, 7, 9],
    ),
    "a gradient after an operand with none": (
        lambda g, w: g.sum(g.concat([g.constant([1, 1]), w], 0) * [1, 2, 3, 4]),
        [1, 1],
        10,
        [3, 4],
    ),
    "abs and relu at 0": (lambda g, w: g.abs(w) + g.relu(w), [0], [0], [0]),
    "sigmoid far out": (lambda g, w: g.sigmoid(w), [-100, 100], [0, 1], [0, 0]),
    "softplus far out": (lambda g, w: g.softplus(w), [-200, 200], [0, 200], [0, 1]),
    "silu and gelu far out": (
        lambda g, w: g.silu(w) + g.gelu(w) + g.gelu(w, "tanh"),
        [-200, 200],
        [0, 600],
        [0, 3],
    ),
    "BCE at probabilities 0 and 1": (
        lambda g, w: g.bce_loss(w, [0, 1, 1, 0], reduction="none"),
        [0, 1, 0, 1],
        [0, 0, 100, 100],
        [0, 0, -1e12, 1e12],
    ),
    "BCE at huge logits": (
        lambda g, w: g.bce_with_logits_loss(w, [1, 1, 0], reduction="none"),
        [1e4, -1e4, 1e4],
        [0, 1e4, 1e4],
        [0, -1, 1],
    ),
    "a class ruled out": (lambda g, w: g.cross_entropy_loss(w, [2]), SPECIAL, 0.693147, [[0.5, 0, -0.5]]),
    "the same, with dense labels": (
        lambda g, w: g.cross_entropy_loss(w, [[0.0, 0, 1]]),
        SPECIAL,
        0.693147,
        [[0.5, 0, -0.5]],
    ),
    "powers of zero": (lambda g, w: w[0] ** w[1], [[0, 0], [0, 2]], [1, 0], np.zeros((2, 2))),
    "a power of a negative base": (lambda g, w: w**5, [-2], [-32], [80]),
    "a one-column head": (
        lambda g, w: g.tanh([[1, 0], [0, 1], [1, 1]] @ w + 0.25),
        [[0.5], [-1]],
        [[0.635149], [-0.635149], [-0.244919]],
        [[1.536601], [1.536601]],
    ),
    "edge tiles": (
        lambda g, w: w @ np.ones((33, 15)),
        np.ones((17, 33)),
        np.full((17, 15), 33),
        np.full((17, 33), 15),
    ),
    "one value as two operands": (lambda g, w: w * w + w, [3], [12], [7]),
    "rotary pairs the wrong lanes": (
        lambda g, w: g.rope(w, 10000.0, 1),
        [[1, 0, 0, 0]],
        [[0.540302, 0, 0.841471, 0]],
        [[1.381773, 1.009950, -0.301169, 0.989950]],
    ),
    "repeated ids": (
        lambda g, w: g.embedding([1, 1, 1, 0], w),
        [[1], [2], [3]],
        [[2], [2], [2], [1]],
        [[1], [3], [0]],
    ),
    "a tie in pooling": (
        lambda g, w: g.max_pool_2d(w, 2),
        [[[[1, 5], [5, 5]]]],
        [[[[5]]]],
        [[[[0, 1], [0, 0]]]],
    ),
}


def known_graph():
    g, results = gk.Graph(), []
    for name, (function, start, *_) in KNOWN.items():
        results.append(function(g, g.parameter(name, np.shape(start), init=start)))
    g.set_outputs([sum(map(g.sum_all, results)), *results])
    return g


def check(output, gradient):
    for index, (name, (*_, value, slope)) in enumerate(KNOWN.items(), 1):
        np.testing.assert_allclose(output(index), value, rtol=2e-6, atol=2e-6, err_msg=name)
        np.testing.assert_allclose(gradient(name), slope, rtol=2e-6, atol=2e-6, err_msg=name)


def test_on_the_reference():
    written = run_slots(known_graph(), wrt=list(KNOWN))
    check(lambda index: written[slots.output(index)], lambda name: written[slots.gradient(name)])


def test_on_the_device(device):
    session = gk.build_session(known_graph(), device=device)
    session.backward()
    check(session.read_output, session.read_param_grad)


def test_fusion_keeps_an_output_that_another_reads(device):
    g = gk.Graph()
    p = g.input("x", [1, 2]) @ g.parameter("w", [2, 1], init=[3, 4])
    g.set_outputs([g.mse_loss(p, [[10]]), p])
    session = gk.build_session(g, device=device)
    session.step({"x": [[1, 2]]})
    assert (session.read_loss(), session.read_output(1).item()) == pytest.approx((1, 11))
