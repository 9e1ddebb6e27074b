"""Accumulated batches make the update of one larger batch, however the loss is written."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.loss_terms import loss_terms

WIDTH = 4


def counted(g, y, labels):
    return g.cross_entropy_loss(y, labels)


def kept(g, labels):
    return g.cast(g.greater(labels, -1), "float32")[:, None]


# With the kinds of their terms. Those that are all means have none marked.
LOSSES = {
    "mean": (lambda g, y, _: g.mean(y), ""),
    "sum of means over the batch": (lambda g, y, _: g.sum(g.mean(y, 0)), ""),
    "sum of means over features": (lambda g, y, _: g.sum(g.mean(y, 1)), "sum"),
    "mean of sums over the batch": (lambda g, y, _: g.mean(g.sum(y, 0)), "sum"),
    "mean of sums over features": (lambda g, y, _: g.mean(g.sum(y, 1)), ""),
    "transposed, means over the batch": (lambda g, y, _: g.sum(g.mean(g.transpose(y), 1)), ""),
    "transposed, means over features": (lambda g, y, _: g.sum(g.mean(g.transpose(y), 0)), "sum"),
    "squared means": (lambda g, y, _: g.sum(g.mean(y, 0) ** 2), ""),
    "weighted means": (lambda g, y, _: -g.sum(0.3 * g.mean(y, 0)), ""),
    "divided after": (lambda g, y, _: g.sum(y) / y.shape[0], ""),
    "divided by twice the batch": (lambda g, y, _: g.sum(y) / (2 * y.shape[0]), ""),
    "divided before": (lambda g, y, _: g.sum(y / y.shape[0]), ""),
    "divided by a sum before": (lambda g, y, n: g.sum(y * (kept(g, n) / g.sum(kept(g, n)))), ""),
    "negated sum": (lambda g, y, _: -g.sum(y), "sum"),
    "scaled sum": (lambda g, y, _: 0.3 * g.sum(y), "sum"),
    "two sums": (lambda g, y, _: g.sum(y) + 0.001 * g.sum(y * y), "sum"),
    "sums of data and of noise": (
        lambda g, y, _: g.sum(y) - g.sum(g.random_normal(y.shape) * g.parameters["w"]),
        "sum",
    ),
    "summed entropy": (lambda g, y, n: g.cross_entropy_loss(y, n, reduction="sum"), "sum"),
    "entropy": (counted, "count"),
    "scaled entropy": (lambda g, y, n: 0.3 * counted(g, y, n), "count"),
    "masked mean": (lambda g, y, n: g.sum(y * kept(g, n)) / (g.sum(kept(g, n)) + 1e-8), "count"),
    "entropy and mean": (lambda g, y, n: counted(g, y, n) + g.mean(y), "count mean"),
    "sum and penalty": (lambda g, y, _: g.sum(y) + g.sum(g.parameters["w"] ** 2), "mean sum"),
    "sum and mean": (lambda g, y, _: g.sum(y) - g.mean(y * y), "mean sum"),
    "root of a sum": (lambda g, y, _: g.sqrt(g.sum(y * y)), ""),
}


def model(name, batch):
    g = gk.Graph()
    x, labels = g.input("x", [batch, WIDTH]), g.input("labels", [batch], dtype="int32")
    w = g.parameter("w", [WIDTH], init=np.linspace(-1, 2, WIDTH))
    g.set_outputs([LOSSES[name][0](g, g.tanh(x * w), labels)])
    return g


@pytest.mark.parametrize("batch", ["batch", 1, WIDTH, 10])
@pytest.mark.parametrize("name", LOSSES)
def test_each_term_is_of_its_kind_even_where_the_batch_is_one_row_or_square(name, batch):
    if (name, batch) == ("mean of sums over the batch", 1):
        pytest.skip("it is the same graph as a mean of all")
    g = model(name, batch)
    assert " ".join(sorted(set(loss_terms(g, g.outputs[0], ["w"]).values()))) == LOSSES[name][1]


@pytest.mark.parametrize(
    ("batch", "factor", "adds_up"),
    [(8, 1 / 8, False), (7, 0.5 / 7, False), (8, 0.5, True), ("n", 1 / 8, True)],
)
def test_a_factor_is_a_count_only_if_it_fits_a_fixed_batch_size(batch, factor, adds_up):
    g = gk.Graph()
    assert bool(loss_terms(g, factor * g.sum(g.input("x", [batch, 3])), [])) is adds_up


@pytest.mark.parametrize(
    ("name", "slope"),
    [
        ("sum of means over the batch", lambda y, kept, w: (1 / len(y), 0)),
        ("scaled sum", lambda y, kept, w: (0.3, 0)),
        ("masked mean", lambda y, kept, w: (kept / kept.sum(), 0)),
        ("sum and penalty", lambda y, kept, w: (1, 2 * w)),
        ("sum and mean", lambda y, kept, w: (1 - 2 * y / y.size, 0)),
    ],
)
def test_a_whole_group_and_one_cut_short_equal_the_larger_batches(any_device, name, slope):
    x = np.random.default_rng(0).normal(size=(15, WIDTH)).astype("f4")
    labels = np.where(np.isin(np.arange(15), [0, 1, 2, 4, 9, 10]), -100, 0)
    optimizer = gk.Optimizer.sgd(0.1).with_accumulation(3)
    session = gk.build_session(model(name, 3), device=any_device, optimizer=optimizer)
    w = session.read_param("w").astype("f8")
    loader = gk.DataLoader(x, labels, batch_size=3, shuffle=False)
    gk.Trainer(session, gk.TrainConfig(log_interval=0)).train(loader, 2)
    for rows in [slice(9), slice(9, 15)] * 2:
        y = np.tanh(x[rows] * w)
        through_y, direct = slope(y, labels[rows, None] >= 0, w)
        w = w - 0.1 * ((through_y * (1 - y * y) * x[rows]).sum(0) + direct)
    np.testing.assert_allclose(session.read_param("w"), w, rtol=1e-5, atol=1e-6)
