"""What one call leaves for the next: inputs, the schedule's step and moving averages."""

import itertools

import numpy as np
import pytest

import gradkiln as gk

from support.train import Twin, assert_same, parameters, regression, samples

CHAIN = gk.schedules.chain([gk.schedules.constant(0.25), gk.schedules.cosine(4)], [2])


@pytest.mark.parametrize("method", ["step", "backward"])
def test_a_step_does_not_take_part_of_an_earlier_batch(build, any_device, method):
    session, first = build(regression(), any_device), samples()
    getattr(session, method)(first)
    before = parameters(session)
    with pytest.raises(gk.InputError, match=r"'labels'.*set_input"):
        getattr(session, method)({"x": first["x"]})
    assert_same(parameters(session), before)


def test_set_input_lasts_until_replaced_and_a_bare_step_repeats(build, any_device):
    session, twin, first, second = build(regression(), any_device), Twin(), samples(), samples(seed=3)
    session.set_input("labels", first["labels"])
    session.step({"x": first["x"]})
    session.step({"x": second["x"]})
    session.step(second)
    session.step()
    for batch in (first, first | {"x": second["x"]}, second, second):
        twin.step(batch)
    twin.assert_matches(session)
    with pytest.raises(gk.InputError, match="'labels'"):
        session.step({"x": first["x"]})


@pytest.mark.parametrize(
    ("calls", "factor"),
    [
        ("load schedule", 0.5),
        ("schedule load", 0.5),
        ("load optimizer schedule", 0.5),
        ("load schedule schedule optimizer", 0.5),
        ("load restart", 0.25),
    ],
)
def test_a_schedule_goes_on_from_a_checkpoint_in_any_order(build, any_device, tmp_path, calls, factor):
    first, second, twin = build(regression(), any_device), build(regression(), any_device), Twin()
    first.set_schedule(CHAIN)
    for each in (0.25, 0.25, 1, (1 + np.cos(np.pi / 4)) / 2):
        first.step(samples())
        twin.step(samples(), 0.01 * each)
    first.save_checkpoint(tmp_path / "saved")
    actions = {
        "load": lambda: second.load_checkpoint(tmp_path / "saved"),
        "schedule": lambda: second.set_schedule(CHAIN),
        "restart": lambda: second.set_schedule(CHAIN, step=0),
        "optimizer": lambda: second.set_optimizer(gk.Optimizer.sgd(0.01)),
    }
    for call in calls.split():
        actions[call]()
    second.step(samples())
    twin.step(samples(), 0.01 * factor)
    twin.assert_matches(second)

    second.set_schedule(CHAIN)
    second.step()
    twin.step(samples(), 0.01 * 0.25)
    twin.assert_matches(second)


def test_a_trainer_does_not_take_labels_from_an_earlier_step(build, any_device):
    session = build(regression(), any_device)
    session.step(samples())
    with pytest.raises(gk.InputError, match="'labels'"):
        gk.Trainer(session).train(gk.DataLoader({"x": samples(8)["x"]}, batch_size=4), 1)


def test_a_learners_records_load_in_any_order(any_device, plan_folder):
    def learner():
        keywords = {"device": any_device, "ema_decay": 0.5, "cache": plan_folder / "records.plans"}
        return gk.Learner(regression(), gk.Optimizer.adam(0.1), CHAIN, **keywords)

    def after_a_step(each):
        each.step(samples())
        return each.model() | each.optim_record().state

    first = learner()
    for _ in range(4):
        first.step(samples())
    model, optim, scheduler = first.model(), first.optim_record(), first.scheduler_record()
    expected = after_a_step(first)
    calls = [
        lambda each: each.load_model(model),
        lambda each: each.load_optim(optim),
        lambda each: each.load_scheduler(scheduler),
        lambda each: each.session().set_schedule(CHAIN),
    ]
    for order in itertools.permutations(calls):
        second = learner()
        for call in order:
            call(second)
        assert_same(after_a_step(second), expected)
