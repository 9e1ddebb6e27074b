import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.bounded import layouts, masks
from gradkiln.frontend.bounded.survey import Survey
from gradkiln.frontend.sizes import named, resolve, smaller, substitute

from support import ragged_runs
from support.ragged_graphs import GROUPS, RaggedGraph

BATCH, SEQ = named("batch"), named("seq")
SEEDS = range(36)
# Nearly all the time goes into compiling.
SHORT = [seed for seed in SEEDS if len(RaggedGraph(seed).groups) <= 6][:6]


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_beyond_the_true_sizes_reaches_a_result(seed):
    assert ragged_runs.mismatches(seed) == []


@pytest.mark.parametrize("seed", SHORT)
def test_nor_does_it_on_a_device(device, seed):
    assert ragged_runs.mismatches(seed, device) == []


def test_a_gradient_penalty_through_a_convolution_is_pytorchs():
    torch = pytest.importorskip("torch")
    random, g = np.random.default_rng(0), gk.Graph()
    weights, x = random.normal(size=(3, 2, 3)), g.input("x", [2, 2, "seq"])
    scores = g.sin(g.conv1d(x, g.parameter("w", weights.shape, weights), padding=1))
    slope = g.grad(g.sum(scores), x)
    g.set_outputs([g.sum((slope - 1) ** 2)])
    signal = random.normal(size=(2, 2, 5))
    state = ragged_runs.state_of(g, {"x": signal}, 0)
    got = ragged_runs.on_reference(g, {"seq": 8})({"seq": 5}, {"x": signal}, state)

    x, w = (torch.tensor(each, requires_grad=True) for each in (signal, weights))
    (slope,) = torch.autograd.grad(torch.conv1d(x, w, padding=1).sin().sum(), x, create_graph=True)
    ((slope - 1) ** 2).sum().backward()
    np.testing.assert_allclose(got["gradient:w"], w.grad, rtol=1e-4)


@pytest.mark.parametrize("also", ["nothing", "a reader", "an output", "a penalty", "its own gradient"])
def test_a_product_under_a_bias_has_a_mask_only_if_something_else_reads_it(also):
    g = gk.Graph()
    x = g.input("x", [2, "seq", 3])
    product = g.sin(x) @ g.parameter("w", [3, 4], np.linspace(-1, 2, 12).reshape(3, 4))
    loss = g.sum(g.sin(product + g.parameter("bias", [4], np.arange(4.0))))
    loss += {
        "a reader": lambda: g.sum(g.cos(product)),
        "a penalty": lambda: g.sum((g.grad(loss, x) - 1) ** 2),
        "its own gradient": lambda: g.sum((g.grad(loss, product) - 1) ** 2),
    }.get(also, lambda: 0.0)()
    g.set_outputs(roots := [loss, *[product] * (also == "an output")])
    spared = masks.Masks(Survey(g, roots, True, {"seq": 8}, ["seq"]), g.parameters.values()).spared
    assert any(node is product for node in spared) == (also in ("nothing", "a penalty"))

    feed = {"x": np.random.default_rng(0).normal(size=(2, 5, 3))}
    state = ragged_runs.state_of(g, feed, 0)
    got = ragged_runs.on_reference(g, {"seq": 8})({"seq": 5}, feed, state)
    wanted = ragged_runs.expected(ragged_runs.program_of(g, {"seq": 5}), state)
    for slot in "gradient:w", "gradient:bias":
        np.testing.assert_allclose(got[slot], wanted[slot][0], rtol=1e-6)


def test_the_seeds_reach_every_group():
    assert {group for seed in SEEDS for group in RaggedGraph(seed).groups} == set(GROUPS)


def test_a_missing_mask_is_noticed(monkeypatch):
    monkeypatch.setattr(masks.Masks, "_clear", lambda *_: None)
    seed = next(seed for seed in SEEDS if "attention" in RaggedGraph(seed).groups)
    assert any(ragged_runs.mismatches(each) for each in SEEDS[seed:])


@pytest.mark.parametrize(
    ("before", "shape", "after"),
    [
        ((4, SEQ, 6), (4 * SEQ, 6), ((4, SEQ), (6,))),
        ((BATCH, SEQ, 6), (BATCH, SEQ, 2, 3), ((BATCH,), (SEQ,), (2,), (3,))),
        ((BATCH, 4, SEQ), (BATCH, 4 * SEQ), ((BATCH,), (4, SEQ))),
        ((SEQ, 6), (2 * SEQ, 3), ((2 * SEQ,), (3,))),
        ((BATCH, SEQ), (SEQ, BATCH), None),
        ((6, SEQ), (SEQ, 6), None),
    ],
)
def test_axes_merge_and_split_in_place_where_the_order_allows(before, shape, after):
    assert layouts.regrouped(layouts.plain(before), shape) == after


def test_names_can_be_filled_in_one_at_a_time():
    size = (BATCH * SEQ - 7) // (SEQ + 1) + smaller(BATCH, 9 - SEQ) * (SEQ % 3)
    for batch, seq in np.ndindex(5, 12):
        sizes = {"batch": batch + 1, "seq": seq + 1}
        assert resolve(substitute(size, {"batch": batch + 1}), sizes) == resolve(size, sizes)
        assert substitute(size, sizes) == resolve(size, sizes)
