"""Accumulated batches make the update of one larger batch, however the loss is written, or are refused."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis.losses.loss_terms import loss_terms
from gradkiln.train.session import engine_of

WIDTH = 4
KINDS = {"sum", "mean", "penalty", "ratio"}


def counted(g, y, labels):
    return g.cross_entropy_loss(y, labels)


def kept(g, labels):
    return g.cast(g.greater(labels, -1), "float32")[:, None]


def penalty(g):
    return g.sum(g.parameters["w"] ** 2)


def over(guard, masked=True):
    return lambda g, y, n: g.sum(y * kept(g, n) if masked else y) / guard(g, g.sum(kept(g, n)))


def unless_empty(g, y, n):
    return g.where(g.sum(kept(g, n)) > 0, over(lambda g, count: count)(g, y, n), 0.0)


# With the kinds of their terms. "weight" is one count for them all.
LOSSES = {
    "mean": (lambda g, y, _: g.mean(y), "mean"),
    "sum of means over the batch": (lambda g, y, _: g.sum(g.mean(y, 0)), "mean"),
    "sum of means over features": (lambda g, y, _: g.sum(g.mean(y, 1)), "sum"),
    "mean of sums over the batch": (lambda g, y, _: g.mean(g.sum(y, 0)), "sum"),
    "mean of sums over features": (lambda g, y, _: g.mean(g.sum(y, 1)), "mean"),
    "mean of means": (lambda g, y, _: g.mean(g.mean(y, 0)), "mean"),
    "mean of one sum": (lambda g, y, _: g.mean(g.sum(y)), "sum"),
    "transposed, means over the batch": (lambda g, y, _: g.sum(g.mean(g.transpose(y), 1)), "mean"),
    "transposed, means over features": (lambda g, y, _: g.sum(g.mean(g.transpose(y), 0)), "sum"),
    "weighted means": (lambda g, y, _: -g.sum(0.3 * g.mean(y, 0)), "mean"),
    "half a mean": (lambda g, y, _: 0.5 * g.mean(y / 20), "mean"),
    "normalised rows": (lambda g, y, _: g.mse_loss(g.layer_norm(y), y), "mean"),
    "divided by a sum before": (lambda g, y, n: g.sum(y * (kept(g, n) / g.sum(kept(g, n)))), "weight"),
    "negated sum": (lambda g, y, _: -g.sum(y), "sum"),
    "scaled sum": (lambda g, y, _: 0.3 * g.sum(y), "sum"),
    "two sums": (lambda g, y, _: g.sum(y) + 0.003 * g.sum(y * y), "sum"),
    "sums of data and of noise": (
        lambda g, y, _: g.sum(y) - g.sum(g.random_normal(y.shape) * g.parameters["w"]),
        "sum",
    ),
    "summed entropy": (lambda g, y, n: g.cross_entropy_loss(y, n, reduction="sum"), "sum"),
    "entropy": (counted, "weight"),
    "smoothed entropy": (lambda g, y, n: g.cross_entropy_loss(y, n, label_smoothing=0.1), "weight"),
    "scaled entropy": (lambda g, y, n: 0.3 * counted(g, y, n), "weight"),
    "entropies of the same labels": (lambda g, y, n: counted(g, y, n) + counted(g, y * y, n), "weight"),
    "entropy and penalty": (lambda g, y, n: counted(g, y, n) + penalty(g), "weight"),
    "mean over a mean": (lambda g, y, n: g.mean(y * kept(g, n)) / g.mean(kept(g, n)), "weight"),
    "times a reciprocal": (lambda g, y, n: g.sum(y * kept(g, n)) * (1 / g.sum(kept(g, n))), "weight"),
    "unless empty": (unless_empty, "weight"),
    "count and epsilon": (over(lambda g, count: count + 1e-8), "ratio"),
    "clamped count": (over(lambda g, count: g.clip(count, min=1)), "ratio"),
    "all rows over a clamped count, and penalty": (
        lambda g, y, n: over(lambda g, count: g.maximum(count, 2.5), masked=False)(g, y, n) + penalty(g),
        "penalty ratio",
    ),
    "sum and penalty": (lambda g, y, _: g.sum(y) + penalty(g), "penalty sum"),
}
# A named batch size settles these, and a fixed one does not.
SIZED = {
    "divided after": (lambda g, y, _: g.sum(y) / y.shape[0], "mean"),
    "divided by twice the batch": (lambda g, y, _: g.sum(y) / (2 * y.shape[0]), "mean"),
    "divided before": (lambda g, y, _: g.sum(y / y.shape[0]), "mean"),
    "mean times the batch": (lambda g, y, _: g.mean(y) * y.shape[0], "sum"),
}
UNEQUAL = {
    "entropy and mean": (lambda g, y, n: counted(g, y, n) + g.mean(y), "mean ratio"),
    "entropy and sum": (lambda g, y, n: counted(g, y, n) + g.sum(y), "ratio sum"),
    "entropies of other labels": (lambda g, y, n: counted(g, y, n) + counted(g, y, g.abs(n) * 0), "ratio"),
    "sum and mean": (lambda g, y, _: g.sum(y) - g.mean(y * y), "mean sum"),
}
UNPROVED = {
    "squared means": (lambda g, y, _: g.sum(g.mean(y, 0) ** 2), None),
    "root of a sum": (lambda g, y, _: g.sqrt(g.sum(y * y)), None),
    "count within a function": (lambda g, y, n: g.sum(g.abs(g.tanh(y / g.sum(kept(g, n))))), None),
    "largest": (lambda g, y, _: g.max(y), None),
    "over a learned sum": (lambda g, y, _: g.sum(y) / g.sum(y * y), None),
    "penalty over the batch": (lambda g, y, _: (g.sum(y) + penalty(g)) / y.shape[0], None),
}
EVERY = LOSSES | SIZED | UNEQUAL | UNPROVED


def model(name, batch):
    g = gk.Graph()
    x, labels = g.input("x", [batch, WIDTH]), g.input("labels", [batch], dtype="int32")
    w = g.parameter("w", [WIDTH], init=np.linspace(-1, 2, WIDTH))
    g.set_outputs([EVERY[name][0](g, g.tanh(x * w), labels)])
    return g


def kinds(g, accumulates=True, reduction=None):
    terms = loss_terms(g, g._outputs[0], list(g.parameters), accumulates, reduction)
    weights = {"weight" for marks in terms.nodes.values() if "weight" in marks}
    return " ".join(sorted(set(terms.uses.values()) & KINDS | weights))


@pytest.mark.parametrize("name", LOSSES)
def test_each_term_is_of_its_kind_even_where_the_batch_is_one_row_or_square(name):
    assert [kinds(model(name, batch)) for batch in ("batch", 1, WIDTH, 10)] == [LOSSES[name][1]] * 4


@pytest.mark.parametrize("batch", ["batch", 1, 3])
@pytest.mark.parametrize("length", ["seq", 4])
def test_statistics_of_the_batch_inside_a_model_leave_its_loss_as_it_is(batch, length):
    g = gk.Graph()
    x, labels = g.input("x", [batch, length, 6]), g.input("labels", [batch, length], "int32")
    rows = g.reshape(x, (-1, 6))
    normal, by_hand = gk.nn.BatchNorm(g, "norm", 6)(rows), rows - g.sum(rows, 0) / rows.shape[0]
    image = g.transpose(g.group_norm(g.batch_norm(g.transpose(x, (0, 2, 1))), 2), (0, 2, 1))
    head, found = gk.nn.Linear(g, "head", 6, 6), []
    for y in (normal, by_hand, g.reshape(image, (-1, 6)), (rows - g.mean(rows, 0)) / g.var(rows, 0)):
        for loss in (
            g.cross_entropy_loss(head(y), g.reshape(labels, -1)),
            g.l1_loss(y, rows, reduction="sum"),
        ):
            g.set_outputs([loss])
            found.append(kinds(g))
    g.set_outputs([g.sum(head(normal))])
    assert [*found, kinds(g)] == ["weight", "sum"] * 4 + ["sum"]


@pytest.mark.parametrize("name", SIZED)
def test_a_named_size_is_read_and_the_same_number_is_refused(name):
    assert kinds(model(name, "batch")) == SIZED[name][1]
    with pytest.raises(gk.GraphError, match=r"may be the batch's size.*reduction="):
        kinds(model(name, 10))
    assert kinds(model(name, 10), reduction=SIZED[name][1]) == SIZED[name][1]


@pytest.mark.parametrize("name", UNEQUAL)
def test_terms_with_different_counts_are_weighted_among_ranks_and_refused_in_accumulation(name):
    assert kinds(model(name, "batch"), accumulates=False) == UNEQUAL[name][1]
    with pytest.raises(gk.GraphError, match=r"different counts.*reduction="):
        kinds(model(name, "batch"))


@pytest.mark.parametrize("batch", ["batch", 10])
@pytest.mark.parametrize("name", UNPROVED)
def test_what_is_no_sum_or_mean_is_refused_until_the_user_says(name, batch):
    with pytest.raises(gk.GraphError, match=r"(?s)reduction=.*test_batch_weight.py"):
        kinds(model(name, batch), accumulates=False)
    assert "mean" in kinds(model(name, batch), reduction="mean")


@pytest.mark.parametrize(
    ("batch", "factor", "in_doubt"),
    [
        *[(8, 1 / 8, True), (7, 0.5 / 7, True), (2, 0.5, True), (1, 0.5, True), (8, 0.3 / 8, True)],
        *[(8, 1 / 24, True), (8, 0.5, False), (8, 2.0, False), ("n", 1 / 8, False)],
    ],
)
def test_a_factor_is_in_doubt_only_if_a_fixed_batch_size_may_be_in_it(batch, factor, in_doubt):
    g = gk.Graph()
    g.set_outputs([factor * g.sum(g.input("x", [batch, 3]))])
    if in_doubt:
        with pytest.raises(gk.GraphError, match="reduction="):
            kinds(g)
    else:
        assert kinds(g) == "sum"


@pytest.mark.parametrize("named", [True, False])
def test_pytorchs_losses_are_proved(named):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Losses(torch.nn.Linear):
        def forward(self, x, labels):
            y, mask = super().forward(x), labels >= 0
            return (
                functional.cross_entropy(y, labels),
                functional.cross_entropy(y, labels, label_smoothing=0.1),
                functional.cross_entropy(y, labels, torch.ones(4)),
                functional.mse_loss(y, x),
                functional.binary_cross_entropy_with_logits(y, x),
                functional.l1_loss(y, x, reduction="sum"),
                (y.sum(1) * mask).sum() / mask.sum().clamp(min=1),
            )

    batch = {"x": torch.ones(4, 4), "labels": torch.arange(4)}
    g = gk.from_torch(Losses(4, 4), batch, named_sizes={name: {0: "batch"} for name in batch if named})
    found = []
    for loss in list(g._outputs):
        g.set_outputs([loss])
        found.append(kinds(g))
    assert found == ["weight", "weight", "weight", "mean", "mean", "sum", "ratio"]


@pytest.mark.parametrize(
    ("name", "reduction", "slope"),
    [
        ("sum of means over the batch", None, lambda y, kept, w: (1 / len(y), 0)),
        ("scaled sum", None, lambda y, kept, w: (0.3, 0)),
        ("clamped count", None, lambda y, kept, w: (kept / kept.sum(), 0)),
        ("times a reciprocal", None, lambda y, kept, w: (kept / kept.sum(), 0)),
        (
            "all rows over a clamped count, and penalty",
            None,
            lambda y, kept, w: (1 / max(kept.sum(), 2.5), 2 * w),
        ),
        ("sum and penalty", None, lambda y, kept, w: (1, 2 * w)),
        ("sum and mean", None, lambda y, kept, w: (1 - 2 * y / y.size, 0)),
        ("divided after", "mean", lambda y, kept, w: (1 / len(y), 0)),
        ("divided after", "sum", lambda y, kept, w: (1 / 3, 0)),
    ],
)
def test_a_whole_group_and_one_cut_short_equal_the_larger_batches(any_device, name, reduction, slope):
    x = np.random.default_rng(0).normal(size=(15, WIDTH)).astype("f4")
    labels = np.where(np.isin(np.arange(15), [0, 1, 2, 4, 9, 10, 12, 13]), -100, 0)
    optimizer = gk.Optimizer.sgd(0.1).with_accumulation(3, reduction=reduction)
    session = gk.build_session(model(name, 3), device=any_device, optimizer=optimizer)
    w = session.read_param("w").astype("f8")
    loader = gk.DataLoader(x, labels, batch_size=3, shuffle=False)
    gk.Trainer(session, gk.TrainConfig(log_interval=0)).train(loader, 2)
    for rows in [slice(9), slice(9, 15)] * 2:
        y = np.tanh(x[rows] * w)
        through_y, direct = slope(y, labels[rows, None] >= 0, w)
        w = w - 0.1 * ((through_y * (1 - y * y) * x[rows]).sum(0) + direct)
    np.testing.assert_allclose(session.read_param("w"), w, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("by_mask", [True, False])
def test_sequences_of_other_lengths_count_by_their_tokens(any_device, by_mask):
    g = gk.Graph()
    y, mask = g.parameter("w", [], 0.0) * g.input("x", ["b", "s"]), g.input("mask", ["b", "s"], "bool")
    masked = g.sum(g.where(mask, y, 0.0)) / g.cast(g.clip(g.sum(mask), min=1), "float32")
    g.set_outputs([masked if by_mask else g.mean(y)])
    session = gk.build_session(g, device=any_device, optimizer=gk.Optimizer.sgd(1).with_accumulation(2))
    for x in ([[7.0]], [[0.0] * 6]):
        session.step({"x": x, "mask": np.ones_like(x, bool)})
    assert session.read_param("w") == pytest.approx(-1)


def test_the_build_a_config_and_the_optimizer_each_take_the_reduction(any_device):
    g, optimizer = model("root of a sum", "batch"), gk.Optimizer.sgd(1).with_accumulation(2)
    with pytest.raises(gk.GraphError, match="reduction="):
        gk.build_session(g, device=any_device, optimizer=optimizer)
    gk.build_session(g, device=any_device, optimizer=optimizer, reduction="sum")
    with pytest.raises(gk.InputError, match="'sum', but the optimizer has 'mean'"):
        gk.build_session(
            g, device=any_device, optimizer=optimizer.with_accumulation(2, "mean"), reduction="sum"
        )
    with pytest.raises(gk.InputError, match="reduction must be"):
        gk.TrainingConfig(reduction="average")
    config = gk.TrainingConfig.from_toml(gk.TrainingConfig(reduction="sum").to_toml())
    learner = gk.Learner.from_config(g, config, device=any_device)
    assert engine_of(learner.session()).compiler.reduction == "sum"


@pytest.mark.parametrize("outer", ["relu", "tanh", "exp"])
def test_a_named_size_within_a_function_is_not_taken_for_a_plain_sum(outer):
    g = gk.Graph()
    y = g.input("x", ["batch", WIDTH]) * g.parameter("w", [WIDTH], init=1.0)
    g.set_outputs([g.sum(getattr(g, outer)(g.abs(y / y.shape[0]) * 2))])
    with pytest.raises(gk.GraphError, match="this abs gives no sum or mean"):
        kinds(g)
