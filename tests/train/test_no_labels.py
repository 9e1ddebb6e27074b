"""A batch with no labels adds nothing and stops nothing."""

import math

import numpy as np
import pytest

import gradkiln as gk


def classifier(by_hand=False):
    g = gk.Graph()
    logits = g.input("x", ["batch", 2]) @ g.parameter("w", [2, 2], 0.0)
    labels = g.input("labels", ["batch"], "int32")
    kept = g.cast(labels > -1, "float32")
    rows = g.cross_entropy_loss(logits, labels, reduction="none")
    g.set_outputs([g.sum(rows * kept) / g.sum(kept) if by_hand else g.cross_entropy_loss(logits, labels)])
    return g


def loader(x=1.0):
    return gk.DataLoader(np.full((4, 2), x, "f4"), np.array([-100, -100, 1, 1]), batch_size=2, shuffle=False)


@pytest.mark.parametrize(("group", "by_hand"), [(1, False), (1, True), (2, False)])
def test_a_fit_and_its_validation_leave_it_out(any_device, group, by_hand):
    learner = gk.Learner(classifier(by_hand), gk.Optimizer.sgd(1).with_accumulation(group), device=any_device)
    learner.fit(loader(), loader(), epochs=1)
    np.testing.assert_allclose(learner.model()["w"], [[-0.5, 0.5]] * 2, rtol=1e-6)
    (epoch,) = learner.history()
    assert epoch.train["loss"] == pytest.approx(math.log(2))
    assert epoch.valid["loss"] == pytest.approx(math.log1p(math.exp(-2)), rel=1e-5)


def test_a_trainer_reports_zero_for_it_and_leaves_it_out_of_the_mean(any_device):
    session, steps = gk.build_session(classifier(), device=any_device), gk.LossHistory()
    assert gk.Trainer(session, callbacks=[steps]).train(loader(), 1).final_loss() == pytest.approx(
        math.log(2)
    )
    assert steps.losses == pytest.approx([0, math.log(2)])


def test_a_real_nan_still_stops_a_fit(any_device):
    with pytest.raises(gk.TrainingError, match="the loss is nan"):
        gk.Learner(classifier(), gk.Optimizer.sgd(1), device=any_device).fit(loader(math.nan), epochs=1)
