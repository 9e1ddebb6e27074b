"""The operator cases through the whole compiler, against the reference that PyTorch vouches for."""

import functools

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.state import slots

from support.operator_cases import GROUPS, SIZES, Draw, cases
from support.operators import Bench, assert_close, evaluate, run_slots

TOLERANCE = 2e-5


@functools.cache
def graph_and_answers(group, size):
    """The gradients are outputs too, so that one plan computes everything."""
    bench = Bench(cases(group, size))
    g, outputs = bench.g, {}
    for case, result, loss, leaves in zip(
        bench.cases, bench.results, bench.losses, bench.leaves, strict=True
    ):
        outputs[f"{case.name} #{len(outputs)}"] = result
        for name, leaf in leaves.items():
            outputs[f"{case.name} d{name}"] = g.grad(loss, leaf)
    g.set_outputs(outputs)
    return g, bench.inputs, evaluate(g, list(outputs.values()), bench.inputs)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients(device, group, size):
    g, inputs, answers = graph_and_answers(group, size)
    session = gk.build_inference_session(g, device=device)
    for name, actual, expected in zip(g.outputs, session.run(inputs), answers, strict=True):
        assert_close(actual, expected, TOLERANCE, name)
    session.close()


def test_draws_and_running_statistics_follow_the_reference(device):
    g, inputs = gk.Graph(), {"x": Draw("state")(7, 3) + 2}
    running = [g.parameter(name, [3], init, trainable=False) for name, init in (("mean", 0), ("var", 1))]
    y = g.dropout(g.batch_norm(g.input("x", ["batch", 3]), g.parameter("w", [3], 1), None, *running), 0.4)
    g.set_outputs([g.sum(y), y, g.random_normal([37]), g.random_uniform([37]), g.random_int(-3, 9, [37])])
    session = gk.build_session(g, device=device, seed=5, optimizer=gk.Optimizer.sgd(0.0))
    state = {slots.SEED: 5}
    for training in (True, True, False):
        state |= run_slots(g, inputs, training=training, state=state)
        if training:
            session.step(inputs)
        # Evaluation draws from a counter of its own.
        outputs = [session.read_output(n) for n in range(5)] if training else session.run(inputs)[:2]
        for index, output in enumerate(outputs):
            assert_close(output, state[slots.output(index)], TOLERANCE, f"output {index}")
        for name in ("mean", "var"):
            assert_close(session.read_param(name), state[slots.parameter(name)], TOLERANCE, name)


def test_decoding_through_a_cache(device):
    tokens, g, state = Draw("cache")(4, 1, 2, 1, 6), gk.Graph(), {}
    x, at = g.input("x", tokens.shape[1:]), g.input("at", [], "int64")
    keys, values = g.kv_cache("keys", g.rope(x, offset=at), at, 5), g.kv_cache("values", x, at, 5)
    g.set_outputs([g.attention(g.rope(x, offset=at), keys, values, causal=True, offset=at)])
    session = gk.build_inference_session(g, device=device)
    for position, token in enumerate(tokens):
        inputs = {"x": token, "at": position}
        state = run_slots(g, inputs, training=False, state=state)
        assert_close(session.run(inputs)[0], state[slots.output(0)], TOLERANCE, f"position {position}")
    with pytest.raises(gk.GradkilnError, match="position 5 is out of range"):
        session.run({"x": tokens[0], "at": 5})


def test_a_computed_id_out_of_range_raises_and_the_session_goes_on(device):
    g = gk.Graph()
    table = g.parameter("table", [4, 2], init=np.arange(8))
    g.set_outputs([g.embedding(g.input("ids", [3], "int64") * 2, table)])
    session = gk.build_inference_session(g, device=device)
    for bad in (2, -1, 2**29):
        with pytest.raises(gk.GradkilnError, match="computed id is out of range: it must be from 0 to 3"):
            session.run({"ids": [0, bad, 1]})
    assert session.run({"ids": [1, 0, 1]})[0].tolist() == [[4, 5], [0, 1], [4, 5]]


def test_a_gradient_penalty_trains_through_convolution_and_pooling(device):
    g, r = gk.Graph(), Draw("penalty")
    x, w = g.input("x", [2, 2, 7, 5]), g.parameter("w", [3, 2, 3, 3], init=r(3, 2, 3, 3) / 4)
    score = g.sum(g.tanh(g.max_pool_2d(g.conv2d(x, w, padding=1), 3, 2, 1)))
    g.set_outputs([g.mean(g.grad(score, x) ** 2)])
    inputs, session = {"x": r(*x.shape)}, gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(1.0))
    before = session.read_param("w")
    session.step(inputs)
    expected = run_slots(g, inputs, wrt=["w"])[slots.gradient("w")]
    np.testing.assert_allclose(before - session.read_param("w"), expected, rtol=1e-4, atol=1e-6)


def test_softmax_of_huge_products_stays_finite(device):
    g, rows = gk.Graph(), Draw("huge")(5, 37)
    x = g.input("x", rows.shape)
    loss = g.cross_entropy_loss(g.reshape(x * x * 3.3e10, [1, 5, 37]), [np.abs(rows).argmax(1)])
    g.set_outputs([g.softmax(x * 1.2345e10), loss, g.grad(loss, x)])
    with gk.build_inference_session(g, device=device) as session:
        probabilities, loss, gradient = session.run({"x": rows})
    np.testing.assert_array_equal(probabilities, np.eye(37)[rows.argmax(1)])
    assert loss == 0
    assert not gradient.any()
