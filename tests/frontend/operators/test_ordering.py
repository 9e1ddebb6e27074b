"""Sorts, scatters and scans in whole builds: long axes, named sizes and bad indices."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis.rows.independent_rows import batch_axes
from gradkiln.ir.support.errors import GradkilnError, ShapeError

from support.operators import evaluate


def run(g, outputs, device, **inputs):
    g.set_outputs(outputs)
    return gk.build_inference_session(g, device=device).run(inputs)


def test_the_gradient_of_a_product_passes_a_zero():
    g = gk.Graph()
    x = g.input("x", [4])
    (found,) = evaluate(g, [g.grad(g.sum(g.cumprod(x, 0)), x)], {"x": np.float32([3, 0, 2, 5])})
    assert found.tolist() == [1, 39, 0, 0]


def test_zero_times_an_infinity_is_nan_unless_that_is_an_overflow(device):
    g, inf, nan = gk.Graph(), np.inf, np.nan
    x = g.input("x", [3, 4])
    rows = np.float32([[2, 0, inf, 1], [-inf, 2, 0, 1], [0, 1e30, 1e30, 1e30]])
    (found,) = run(g, [g.cumprod(x, 1)], device, x=rows)
    np.testing.assert_array_equal(found, [[2, 0, nan, nan], [-inf, -inf, nan, nan], [0, 0, 0, 0]])


def test_long_rows_sort_stably(device):
    g, rng = gk.Graph(), np.random.default_rng(0)
    x, weights = g.input("x", [2, "n"]), g.input("weights", [2, "n"])
    values, places = g.sort(x, descending=True)
    outputs = [places, g.topk(x, 50)[1], g.topk(x, 300)[1], g.grad(g.sum(values * weights), x)]
    x, weights = rng.integers(-9999, 9999, (2, 2, 70_001)).astype("float32")
    places, few, many, gradient = run(g, outputs, device, x=x, weights=weights)
    order = np.argsort(-x, kind="stable")
    for found in (places, few, many):
        np.testing.assert_array_equal(found, order[:, : found.shape[1]])
    np.testing.assert_array_equal(np.take_along_axis(gradient, order, 1), weights)


def test_a_computed_value_is_not_less_than_itself(device):
    """As in a top-k filter, where two roundings of one logit would drop the last that is kept."""
    g = gk.Graph()
    x = g.input("x", [500, 8])
    logits = x * 1.7 + g.sin(x) * 0.3
    kept = g.sum(logits >= g.topk(logits, 2)[0][:, -1:], 1)
    (counts,) = run(g, [kept], device, x=np.random.default_rng(0).normal(size=(500, 8)).astype("float32"))
    assert (counts == 2).all()


def test_long_scans_and_crowded_scatters(device):
    g, rng, count = gk.Graph(), np.random.default_rng(0), 300_007
    x, ids = g.input("x", [count]), g.input("ids", [count], "int32")
    sums = g.logcumsumexp(x, 0)
    scatters = [g.scatter(x, ids, x * 2, 0, reduce) for reduce in (None, "sum", "amax")]
    outputs = [sums, g.grad(sums[-1], x), g.cummax(x, 0)[0], *scatters]
    x = rng.normal(size=count).astype("float32")
    ids = np.where(rng.random(count) < 0.5, 7, rng.integers(0, count, count))
    found = run(g, outputs, device, x=x, ids=ids)
    exact, replaced, added, largest = (
        np.logaddexp.accumulate(x, dtype="float64"),
        x.copy(),
        x.astype("f8"),
        x.copy(),
    )
    replaced[ids] = x * 2
    np.add.at(added, ids, x * 2)
    np.maximum.at(largest, ids, x * 2)
    np.testing.assert_allclose(found[1], np.exp(x - exact[-1]), 2e-5)
    for ours, wanted in zip(
        found[:1] + found[2:], [exact, np.maximum.accumulate(x), replaced, added, largest], strict=True
    ):
        np.testing.assert_allclose(ours, wanted, 2e-5, 1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda g, x, ids: g.gather(x, ids, 0),
        lambda g, x, ids: g.scatter(x, ids, 1.0, 0, "amax"),
        lambda g, x, ids: g.one_hot(ids, 3),
        lambda g, x, ids: g.masked_scatter(x, ids > -9, x[:2]),
    ],
)
def test_a_computed_index_out_of_range_is_a_fault(use):
    g = gk.Graph()
    result = use(g, g.input("x", [3]), g.input("ids", [3], "int32") - 1)
    with pytest.raises(GradkilnError, match="out of range"):
        run(g, [result], "cpu", x=np.ones(3, "float32"), ids=np.array([1, 0, 2]))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda g, x: g.topk(x, 4), "topk needs k to be from 1 to the size of axis 1"),
        (lambda g, x: g.gather(x, [[0]] * 3, 1), "gather needs indices of the same rank that are no larger"),
        (lambda g, x: g.scatter(x, [[0]], 1.0, 1, "add"), "scatter needs reduce to be None or one of"),
        (lambda g, x: g.quantile(x, 1.5), "quantile needs q to be from 0 to 1"),
        (lambda g, x: g.einsum("ij,ij", x, g.transpose(x)), "einsum needs sizes that broadcast"),
        (lambda g, x: g.einsum("ij->k", x), "einsum needs a result whose letters"),
        (lambda g, x: g.einsum("i1", x), "einsum needs an equation"),
        (lambda g, x: g.stack([x, x[0]]), "stack needs tensors of one shape"),
    ],
)
def test_bad_arguments_are_named(use, message):
    g = gk.Graph()
    with pytest.raises(ShapeError, match=message):
        use(g, g.input("x", [2, 3]))


def test_a_named_size_must_hold_k():
    g = gk.Graph()
    largest = g.topk(g.input("x", ["n"]), 3)[0]
    assert evaluate(g, [largest], {"x": np.arange(4.0)})[0].tolist() == [3, 2, 1]
    with pytest.raises(ShapeError, match="topk needs 3 elements along axis 0"):
        evaluate(g, [largest], {"x": np.arange(2.0)})


def test_no_group_of_methods_hides_another():
    names = [name for group in gk.Graph.__bases__ for name in vars(group) if not name.startswith("__")]
    assert sorted(name for name in set(names) if names.count(name) > 1) == []


def test_a_router_keeps_its_rows_apart():
    g = gk.Graph()
    x = g.input("x", ["batch", 8])
    weights, experts = g.topk(g.softmax(x), 2)
    routed = g.scatter(x * 0.0, experts, weights, 1)
    assert batch_axes(g, [routed], x.shape[0], {x: 0}) == [0]
