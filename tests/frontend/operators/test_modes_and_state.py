"""Operators that draw random numbers, keep state, or differ between training and evaluation."""

import numpy as np
import pytest

from gradkiln.frontend.graph import Graph
from gradkiln.ir.state import slots
from gradkiln.ir.support.errors import GraphError, ShapeError

from support.operator_cases import Draw, attention_oracle
from support.operators import assert_close, evaluate, run_slots, torch_gradients


def test_the_distributions():
    g, shape = Graph(), [200, 500]
    draws = [
        g.random_uniform(shape),
        g.random_normal(shape),
        g.random_int(-2, 5, shape),
        g.random_uniform(shape),
    ]
    uniform, normal, ints, second = evaluate(g, draws)
    assert uniform.min() >= 0 and uniform.max() < 1
    assert (uniform.mean(), uniform.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.004)
    assert [(normal**n).mean() for n in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.06)
    assert np.bincount(ints.ravel() + 2) / ints.size == pytest.approx([1 / 7] * 7, abs=0.005)
    for a, b in ((uniform, second), (uniform[:, 1:], uniform[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.015


def test_a_draw_depends_on_the_seed_and_the_step():
    g = Graph()
    g.set_outputs([g.random_uniform([50])])
    keys = [(0, 0), (0, 1), (1, 0), (0, 0)]
    runs = [run_slots(g, state={slots.SEED: seed, slots.DRAWS: step}) for seed, step in keys]
    assert [run[slots.DRAWS] for run in runs] == [1, 2, 1, 1]
    first, *others, again = (run[slots.output(0)] for run in runs)
    assert (first == again).all() and all((first != other).all() for other in others)


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_dropout(p):
    g = Graph()
    x = g.parameter("x", [20_000], init=1)
    y = g.dropout(x, p)
    g.set_outputs([g.sum(y), y])
    trained, evaluated = run_slots(g, wrt=["x"]), run_slots(g, training=False)
    y = trained[slots.output(1)]
    assert (y == 0).mean() == pytest.approx(p, abs=0.01)
    assert np.allclose(y[y != 0] * (1 - p), 1)
    assert (trained[slots.gradient("x")] == y).all()
    assert (evaluated[slots.output(1)] == 1).all() and slots.DRAWS not in evaluated


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 4}, {"causal": True, "offset": 3}])
def test_attention_drops_weights_in_training(options):
    """The values hold an identity matrix, so the result shows which weights were kept."""
    torch = pytest.importorskip("torch")
    g, r = Graph(), Draw("dropped weights")
    values = np.concatenate([np.tile(np.eye(13, dtype="float32"), (3, 2, 1, 1)), r(3, 2, 13, 4)], -1)
    arrays, incoming, mask = (r(3, 4, 11, 5), r(3, 2, 13, 5), values), r(3, 4, 11, 17), r.flags(3, 1, 11, 13)
    mask[0, 0, 0] = False
    q, k, v = (g.parameter(name, array.shape, array) for name, array in zip("qkv", arrays, strict=True))
    y = g.attention(q, k, v, mask=mask, dropout=0.25, **options)
    g.set_outputs([g.sum(y * incoming), y])
    trained, evaluated = run_slots(g, wrt=["q", "k", "v"]), run_slots(g, training=False)

    q, k, v = leaves = [torch.tensor(array).double().requires_grad_() for array in arrays]
    whole = attention_oracle(torch, q, k, v, torch.tensor(mask), **options)
    assert_close(evaluated[slots.output(1)], whole.detach(), 1e-6, "evaluation")
    weights = attention_oracle(torch, q, k, v[..., :13].detach(), torch.tensor(mask), **options)
    kept = torch.tensor(trained[slots.output(1)][..., :13] != 0)
    assert kept[weights > 0].double().mean().item() == pytest.approx(0.75, abs=0.06)
    expected = (weights * kept / 0.75) @ v.repeat_interleave(2, 1)
    assert_close(trained[slots.output(1)], expected.detach(), 1e-6, "training")
    gradients = torch_gradients(torch, (expected * torch.tensor(incoming)).sum(), leaves)
    for name, gradient in zip("qkv", gradients, strict=True):
        assert_close(trained[slots.gradient(name)], gradient.detach(), 1e-6, name)


def running_statistics(g, channels):
    return [g.parameter(name, [channels], init, trainable=False) for name, init in (("mean", 0), ("var", 1))]


def test_batch_norm_moves_its_statistics_once_for_each_use_and_evaluates_with_them():
    torch = pytest.importorskip("torch")
    g, r = Graph(), Draw("batch norm")
    inputs, weight, bias = {"a": r(5, 3, 7) + 2, "b": r(2, 3) * 3}, r(3), r(3)
    running = running_statistics(g, 3)
    tensors = [g.input(name, ["n" + name, *x.shape[1:]]) for name, x in inputs.items()]
    g.set_outputs([g.batch_norm(x, weight, bias, *running, momentum=0.3) for x in tensors])
    theirs = [torch.tensor(x).double() for x in (np.zeros(3), np.ones(3), weight, bias)]
    state = {}
    for training in (True, True, False):
        written = run_slots(g, inputs, training=training, state=state)
        assert (slots.parameter("mean") in written) == training
        state |= written
        for index, x in enumerate(inputs.values()):
            expected = torch.nn.functional.batch_norm(torch.tensor(x).double(), *theirs, training, 0.3)
            np.testing.assert_allclose(state[slots.output(index)], expected, rtol=1e-9)
        np.testing.assert_allclose([state[slots.parameter(name)] for name in ("mean", "var")], theirs[:2])


def test_batch_norm_of_one_value_evaluates_but_does_not_train():
    g = Graph()
    running = running_statistics(g, 2)
    y = g.batch_norm(g.input("x", [1, 2]), None, None, *running, eps=0)
    assert evaluate(g, [y], {"x": [[3, 4]]}, training=False)[0].tolist() == [[3, 4]]
    with pytest.raises(ShapeError, match=r"batch_norm needs more than one value per channel.*\[1, 2\]"):
        evaluate(g, [y], {"x": [[3, 4]]})
    with pytest.raises(GraphError, match="updated in place"):
        g.replace(running[0], running[1])


def test_decoding_through_a_cache_equals_one_causal_pass():
    tokens = Draw("cache")(2, 2, 7, 4)
    whole = Graph()
    turned = whole.rope(tokens)
    (expected,) = evaluate(whole, [whole.attention(turned, turned, tokens, causal=True, window=4)])
    g = Graph()
    x, at = g.input("x", [2, 2, "seq", 4]), g.input("at", [1], "int32")
    turned = g.rope(x, offset=at)
    keys, values = g.kv_cache("keys", turned, at, 9), g.kv_cache("values", x, at, 9)
    g.set_outputs([g.attention(turned, keys, values, causal=True, window=4, offset=at)])
    state = {}
    for start, stop in ((0, 3), (3, 4), (4, 5), (5, 7)):
        state = run_slots(g, {"x": tokens[:, :, start:stop], "at": [start]}, training=False, state=state)
        np.testing.assert_allclose(state[slots.output(0)], expected[:, :, start:stop], atol=1e-6)
