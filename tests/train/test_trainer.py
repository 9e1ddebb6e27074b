import contextlib
import io
import itertools
import logging

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.train.engine.feed import Feed
from gradkiln.train.engine.replay import Replay
from gradkiln.train.session import engine_of

from support.train import Twin, assert_same, close, parameters, regression, samples


class Steps(gk.MetricCallback):
    def __init__(self):
        self.seen = []

    def on_step(self, metrics):
        self.seen.append(metrics[:2])


def assert_trains_as_numpy(session, count, epochs, keep_last=False):
    data, twin, history, steps = samples(count), Twin(), gk.LossHistory(), Steps()
    loader = gk.DataLoader(data["x"], data["labels"], batch_size=4, seed=3)
    result = gk.Trainer(session, gk.TrainConfig(), [history, steps]).train(loader, epochs)
    losses = [twin.epoch(data, 4, epoch, seed=3, keep_last=keep_last) for epoch in range(epochs)]
    close(history.losses, np.ravel(losses))
    assert steps.seen == list(itertools.product(range(epochs), range(len(loader))))
    weights = [min(4, count - 4 * step) for step in range(len(loader))]
    close(result.epochs, [(n, np.average(each, weights=weights), len(each)) for n, each in enumerate(losses)])
    assert result.final_loss() == result.epochs[-1].avg_loss
    twin.assert_matches(session)
    close(session.read_loss(), losses[-1][-1])


def test_training_matches_numpy_past_the_ring_of_losses(build, device):
    assert_trains_as_numpy(build(regression(), device), 1403, 3)


def test_many_steps_go_in_one_submission_with_no_wait(build, gpu_like, submissions, monkeypatch):
    session = build(regression(), gpu_like)
    monkeypatch.setattr(open_device(gpu_like), "wait", lambda: pytest.fail("the loop waited"))
    gk.Trainer(session).train(gk.DataLoader(samples(1403), batch_size=4), 1)
    assert len(submissions) < 350 / 10
    gathers = sum(submissions) - 350 * len(session.plan().dispatches)
    assert len(submissions) <= gathers <= 2 * len(submissions)


def test_a_batch_of_a_large_data_set_is_gathered_in_one_dispatch(build, any_device, submissions):
    session = build(regression(), any_device)

    class Stop:
        def on_step(self, metrics):
            raise InterruptedError

    data = {"x": np.zeros((1_000_000, 5), "f4"), "labels": np.zeros((1_000_000, 3), "f4")}
    with pytest.raises(InterruptedError):
        gk.Trainer(session, callbacks=[Stop()]).train(gk.DataLoader(data, batch_size=4), 1)
    steps = engine_of(session).state.counters.steps
    assert 0 < sum(submissions) - steps * len(session.plan().dispatches) <= steps


def test_steps_that_take_turns_with_two_copies_of_the_inputs(build, gpu_like):
    assert_trains_as_numpy(build(regression(), gpu_like), 1403, 3)


def test_a_named_batch_size_keeps_the_short_last_batch(build, any_device):
    assert_trains_as_numpy(build(regression("batch"), any_device), 23, 2, keep_last=True)


@pytest.mark.parametrize("batch", [4, "batch"])
def test_data_that_does_not_fit_goes_in_chunks(build, any_device, monkeypatch, batch):
    session, device = build(regression(batch), any_device), open_device(any_device)
    monkeypatch.setattr(device, "free_bytes", lambda: 5000)
    assert_trains_as_numpy(session, 203, 2, keep_last=batch == "batch")
    loader, trainer = gk.DataLoader(samples(203), batch_size=4), gk.Trainer(session)
    trainer.train(loader, 1)
    assert trainer._store.feed.rows == 32


def test_arrays_that_change_between_calls_are_sent_again(build, any_device):
    session, twin, data = build(regression(), any_device), Twin(), samples(22)
    trainer, loader = gk.Trainer(session), gk.DataLoader(data, batch_size=4)
    for epoch in (5, 0):
        stats = trainer.train_epoch(loader, epoch)
        close(stats, (epoch, np.mean(twin.epoch(data, 4, epoch)), 5))
        data["labels"] += 1
    assert trainer.session() is trainer.into_session() is session
    assert trainer.train(loader, 0).final_loss() is None


def test_read_only_arrays_are_sent_once_and_freed_with_the_session(build, any_device, monkeypatch):
    session, data, uploads, upload = build(regression(), any_device), samples(22), [], Feed.upload
    monkeypatch.setattr(Feed, "upload", lambda *args: (uploads.append(1), upload(*args)))
    views = {name: array[:] for name, array in data.items()}
    trainer = gk.Trainer(session)
    for arrays, expected in ((views, 2), (data, 3)):
        for array in arrays.values():
            array.flags.writeable = False
        loader = gk.DataLoader(arrays, batch_size=4)
        for epoch in range(2):
            trainer.train_epoch(loader, epoch)
        assert len(uploads) == expected
    session.close()
    assert trainer._store.feed is None


def test_training_is_right_after_an_interrupt_in_the_middle_of_a_launch(build, any_device, monkeypatch):
    session, run = build(regression(), any_device, optimizer=gk.Optimizer.sgd(0)), Replay.run

    def interrupted(replay, steps, name):
        run(replay, steps // 2, name)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Replay, "run", interrupted)
        gk.Trainer(session).train(gk.DataLoader(samples(22), batch_size=4), 1)
    session.set_learning_rate(0.01)
    assert_trains_as_numpy(session, 22, 2)


def test_an_epoch_callback_sees_and_steers_the_session_between_epochs(build, gpu_like):
    session, twin, data, rates = build(regression(), gpu_like), Twin(), samples(22), [0.01, 0.1, 0.05, 0]

    class Steer:
        def on_epoch(self, stats):
            twin.epoch(data, 4, stats.epoch, rates[stats.epoch])
            twin.assert_matches(session)
            session.set_optimizer(gk.Optimizer.adam(1))
            session.set_optimizer(gk.Optimizer.sgd(rates[stats.epoch + 1]))
            session.step(samples())
            twin.step(samples(), rates[stats.epoch + 1])

    assert (
        len(gk.Trainer(session, callbacks=[Steer()]).train(gk.DataLoader(data, batch_size=4), 3).epochs) == 3
    )
    twin.assert_matches(session)


def test_a_step_callback_may_use_the_session_mid_epoch(build, gpu_like):
    session, data, history = build(regression(), gpu_like), samples(1403), gk.LossHistory()

    class Meddle:
        def on_step(self, metrics):
            if metrics.step % 100 == 0:
                session.step(samples())
                session.step()

    config = gk.TrainConfig(learning_rate=0)
    gk.Trainer(session, config, [Meddle(), history]).train(gk.DataLoader(data, batch_size=4), 3)
    close(history.losses, np.ravel([Twin().epoch(data, 4, epoch, lr=0) for epoch in range(3)]))


def test_each_config_field_changes_the_run(build, any_device, caplog):
    data = samples(22)

    def run(graph=None, optimizer=None, **fields):
        session = build(graph or regression(), any_device, optimizer=optimizer)
        config = gk.TrainConfig(**{name.rstrip("_"): value for name, value in fields.items()})
        caplog.clear()
        with caplog.at_level(logging.INFO, "gradkiln"):
            gk.Trainer(session, config).train(gk.DataLoader(*data.values(), batch_size=4), 1)
        return session

    def lines():
        return sum("loss" in message for message in caplog.messages)

    sgd = gk.Optimizer.sgd
    for lr, fields in [
        (0.01, {}),
        (0.1, {"learning_rate": 0.1}),
        (0.2, {"optimizer": sgd(0.2)}),
        (0.05, {"optimizer": sgd(0.2), "optimizer_": sgd(0.05), "learning_rate": 0.1}),
    ]:
        twin = Twin()
        twin.epoch(data, 4, 0, lr)
        twin.assert_matches(run(**fields))
    assert [(run(log_interval=n), lines())[1] for n in (0, 2, 100)] == [0, 4, 2]
    renamed = regression(x="image", labels="target")
    assert_same(parameters(run(renamed, data_input="image", label_input="target")), parameters(run()))
    for fields in ({"data_input": "image"}, {"label_input": "target"}):
        with pytest.raises(gk.InputError, match="'image', 'target'"):
            run(renamed, **fields)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (gk.DataLoader(samples(22), batch_size=5), "5 samples, but input 'x' takes 4"),
        (gk.DataLoader(samples(22), batch_size=4, drop_last=False), "last batch of 2"),
        (gk.DataLoader(np.zeros((22, 6)), np.zeros((22, 3)), batch_size=4), r"\[4, 6\].*\[4, 5\]"),
        (gk.DataLoader(np.zeros((22, 5)), batch_size=4), "no value for the input 'labels'"),
        (gk.DataLoader({"y": np.zeros((22, 5))}, batch_size=4), "unknown input 'y'"),
        ([samples()], "needs a gk.DataLoader"),
    ],
)
def test_a_loader_that_does_not_fit_is_refused_and_the_session_trains_on(build, any_device, loader, message):
    session = build(regression(), any_device)
    with pytest.raises(gk.GradkilnError, match=message):
        gk.Trainer(session).train(loader, 1)
    assert_trains_as_numpy(session, 22, 1)


def classifier(shift=None):
    g = gk.Graph()
    labels = g.input("labels", [4], dtype="int32")
    logits = g.input("x", [4, 5]) @ g.parameter("w", [5, 3], init=np.zeros((5, 3)))
    g.set_outputs([g.cross_entropy_loss(logits, labels if shift is None else labels + shift)])
    return g


def test_ids_out_of_range_stop_training(build, any_device):
    session, x, labels = build(classifier(), any_device), samples(22)["x"], np.arange(22) % 3
    for wrong, message in [(np.where(np.arange(22) == 21, 3, labels), "3"), (labels * 1.0, "integers")]:
        with pytest.raises(gk.InputError, match=message):
            gk.Trainer(session).train(gk.DataLoader(x, wrong, batch_size=4), 1)
    assert not session.read_param("w").any()
    with pytest.raises(gk.InputError, match="computed"):
        gk.Trainer(build(classifier(1), any_device)).train(gk.DataLoader(x, labels, batch_size=4), 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_a_batcher_trains_as_its_arrays_do(build, any_device, workers):
    session, twin, data = build(regression(), any_device), Twin(), samples(22)

    def batcher(rows):
        return {name: array[rows] for name, array in data.items()}

    loader = gk.DataLoader.from_dataset(range(22), batcher, batch_size=4, workers=workers, pad_to_multiple=8)
    history = gk.Trainer(session).train(loader, 2)
    close([stats.avg_loss for stats in history.epochs], [np.mean(twin.epoch(data, 4, n)) for n in range(2)])


def test_a_terminal_gets_a_bar_in_place_of_log_lines(build, any_device, caplog, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stderr(Terminal()) as screen, caplog.at_level(logging.INFO, "gradkiln"):
        session = gk.build_session(regression(), device=any_device)
        gk.Trainer(session).train(gk.DataLoader(samples(22), batch_size=4), 2)
    assert all(
        text in screen.getvalue() for text in ("Compiling step", "Compiling feed", "epoch 1: average loss")
    )
    assert "average loss" not in caplog.text


def test_a_loss_that_is_not_finite_is_reported_once(build, any_device, caplog):
    data = samples(22)
    data["x"][9] = np.nan
    gk.Trainer(build(regression(), any_device)).train(gk.DataLoader(data, batch_size=4, shuffle=False), 2)
    assert [message for message in caplog.messages if "is nan" in message] == [
        "the loss is nan at epoch 0, step 2"
    ]
