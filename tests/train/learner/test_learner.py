import csv
import struct

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.session import engine_of

from programs.killed_fit import BATCH, blobs, classifier
from support.train import Twin, assert_same, close, regression, samples

SGD = gk.Optimizer.sgd(0.05)


class Rows:
    """Keeps the first feature of every sample that it is shown."""

    name = "rows"

    def __init__(self):
        self.seen = []

    def statistics(self, outputs, batch):
        self.seen += batch["x"][:, 0].tolist()
        return len(batch["x"])

    def value(self, totals):
        return totals[0]


class Scripted:
    """Takes the next of its values in each epoch, and notes the weights that earned it."""

    name = "scripted"

    def __init__(self, values):
        self.values, self.weights, self.learner = list(values), [], None

    def statistics(self, outputs, batch):
        return 0

    def value(self, totals):
        self.weights.append(self.learner.model())
        return self.values.pop(0)


def test_fit_matches_the_float64_twin(device, cached):
    graph, schedule, data, twin = regression("batch"), gk.schedules.cosine(4), samples(10), Twin()
    builder = gk.LearnerBuilder().num_epochs(2).metric_train_numeric(gk.LearningRateMetric())
    learner = builder.build(graph, SGD, schedule, **cached(graph, device))
    session = learner.fit(gk.DataLoader(data, batch_size=4, shuffle=False))
    factors, losses = [1, 0.853553, 0.5, 0.146447, 0, 0], []
    for step, factor in enumerate(factors):
        losses.append(twin.step({k: v[step % 3 * 4 :][:4] for k, v in data.items()}, 0.05 * factor))
    twin.assert_matches(session)
    close([r.train["loss"] for r in learner.history()], np.reshape(losses, (2, 3)) @ [0.4, 0.4, 0.2])
    close([r.train["learning_rate"] for r in learner.history()], [0.025, 0])


def test_custom_loops(any_device, cached):
    graph, twin, a, b = regression(), Twin(), samples(seed=3), samples(seed=4)
    learner = gk.Learner(graph, SGD, gk.schedules.exponential(0.5), **cached(graph, any_device))
    first, second = learner.train_step(a), learner.train_step((b["x"], b["labels"]))
    twin.assert_matches(learner.session())
    close(first.loss, twin.gradients(a)[0])
    close(first.outputs[1], twin.predict(a["x"]))
    close(first.grads["fc.w"], twin.gradients(a)[1]["fc.w"])
    learner.optimizer_step_multi([first.grads, second.grads])
    twin.step({name: np.concatenate([a[name], b[name]]) for name in a}, 0.05)
    assert learner.lr_current() == 0.05
    learner.lr_step()
    learner.optimizer_step(learner.train_step(a).grads)
    twin.step(a, 0.025)
    learner.step(b)
    twin.step(b, 0.025)
    twin.assert_matches(learner.session())
    assert learner.lr_current() == 0.0125 and not learner.grad_sharded()


def test_records_clones_and_forks_go_on_alike(device, any_device, cached):
    graph, batch = classifier(), blobs(BATCH)

    def make():
        return gk.Learner(graph, gk.Optimizer.adam(0.05), gk.schedules.linear(9), **cached(graph, any_device))

    learner, loaded = make(), make()
    learner.session().set_input("labels", batch["labels"])
    for _ in range(3):
        learner.step({"x": batch["x"]})
    copy = learner.clone() if device == any_device else learner.fork(device)
    loaded.load_model(learner.model())
    loaded.load_optim(learner.optim_record())
    assert loaded.lr_current() == 0.05
    loaded.load_scheduler(learner.scheduler_record())
    for each in (learner, copy):
        each.step({"x": batch["x"]})
    loaded.step(batch)
    assert_same(loaded.model(), learner.model())
    for name, array in learner.model().items():
        close(copy.model()[name], array)
    with pytest.raises(gk.DataError, match=r"(?s)lacks 'hidden0.weight'.*no 'w'"):
        loaded.load_model({"w": [1.0]})
    with pytest.raises(gk.DataError, match="only one of the two trains"):
        gk.Learner(graph, SGD, params="head.*", device=any_device).load_optim(learner.optim_record())


def test_a_split_of_sorted_data_is_mixed_and_counts_each_sample_once(any_device, cached):
    graph, data, train, valid = classifier("batch"), blobs(103), Rows(), Rows()
    builder = (
        gk.LearnerBuilder().validation_split(0.2).metric_train_numeric(train).metric_valid_numeric(valid)
    )
    learner = builder.metric_valid_numeric(gk.AccuracyMetric()).build(graph, SGD, **cached(graph, any_device))
    session = learner.fit(gk.DataLoader(data, batch_size=16, shuffle=False))
    assert sorted(train.seen + valid.seen) == sorted(data["x"][:, 0].tolist()) and len(valid.seen) == 21
    held = np.isin(data["x"][:, 0], valid.seen)
    assert np.bincount(data["labels"][held], minlength=3).min() >= 3
    loss, logits = session.run({name: array[held] for name, array in data.items()})
    accuracy = np.mean(logits.argmax(1) == data["labels"][held])
    assert learner.history()[0].valid == pytest.approx(
        {"loss": float(loss), "rows": 21, "accuracy": accuracy}, 1e-5
    )


def test_a_fixed_batch_says_how_many_validation_leaves_out(any_device, cached, caplog):
    graph = classifier()
    learner = gk.Learner(graph, SGD, **cached(graph, any_device))
    train = gk.DataLoader(blobs(40), batch_size=BATCH)
    learner.fit(train, gk.DataLoader(blobs(21), batch_size=BATCH))
    assert "leaves out 5 of 21 samples" in caplog.text and "leaves out 5 of 21" in learner.summary()
    with pytest.raises(gk.DataError, match="3 samples, fewer than one batch of 8"):
        learner.fit(train, gk.DataLoader(blobs(3), batch_size=BATCH, drop_last=False))


def test_workers_visit_each_sample_once_an_epoch_and_their_errors_arrive(any_device, cached):
    graph, rows = classifier("batch"), Rows()

    def batcher(ids):
        if -1 in ids:
            raise KeyError("no such sample")
        return {"x": np.outer(ids, np.ones(6)), "labels": np.zeros(len(ids), "i4")}

    def loader(ids):
        return gk.DataLoader.from_dataset(ids, batcher, batch_size=10, workers=2)

    learner = gk.LearnerBuilder().metric_train_numeric(rows).build(graph, SGD, **cached(graph, any_device))
    learner.fit(loader(range(100)), epochs=2)
    first, second = rows.seen[:100], rows.seen[100:]
    assert sorted(first) == sorted(second) == list(range(100)) and first != second
    assert 15 < sum(value < 50 for value in first[:50]) < 35
    for train, valid in ((range(-1, 99), range(10)), (range(10), range(-1, 99))):
        with pytest.raises(KeyError, match="no such sample"):
            learner.fit(loader(train), loader(valid))
    learner.fit(loader(range(100)))
    assert learner.history()[0].train["rows"] == 100


@pytest.mark.parametrize("files", [False, True])
@pytest.mark.parametrize(
    "mode, values, epochs, best",
    [("min", [3, 2, 2.5, 2.6, 1], 4, 1), ("max", [np.nan, 1, 2, 2, 3, 0], 6, 4)],
)
def test_early_stopping_keeps_the_best(
    mode, values, epochs, best, files, any_device, cached, tmp_path, no_picture
):
    graph, metric, loader = classifier(), Scripted(values), gk.DataLoader(blobs(16), batch_size=BATCH)
    builder = gk.LearnerBuilder(tmp_path).metric_valid_numeric(metric).num_epochs(6)
    builder.early_stopping(metric, mode, patience=2)
    if files:
        builder.with_file_checkpointer(keep=1)
    learner = metric.learner = builder.build(graph, SGD, **cached(graph, any_device))
    learner.fit(loader, loader)
    assert len(learner.history()) == epochs and f"Best epoch: {best}," in learner.summary()
    assert_same(learner.model(), metric.weights[best])
    if files:
        again = builder.build(graph, SGD, **cached(graph, any_device))
        again.fit(loader, loader)
        assert_same(again.model(), metric.weights[best])
        again.load_model(tmp_path / "checkpoints/best.safetensors")
        assert_same(again.model(), metric.weights[best])


def test_fit_with_metrics_and_a_schedule_submits_long_runs_and_never_waits(
    gpu_like, submissions, monkeypatch
):
    builder = gk.LearnerBuilder().num_epochs(2).metric_train_numeric(gk.AccuracyMetric())
    learner = builder.metric_train_numeric(gk.LossMetric()).build(
        classifier(), SGD, gk.schedules.cosine(2048), device=gpu_like
    )
    device, waits = engine_of(learner.session()).device, []
    for name in ("wait", "read"):
        monkeypatch.setattr(device, name, waits.append)
    learner.fit(gk.DataLoader(blobs(1024 * BATCH), batch_size=BATCH))
    assert len(submissions) <= 2048 / 16 and not waits
    assert learner.history()[1].train["accuracy"] > 0.8


def test_the_artifacts(any_device, cached, tmp_path, capsys):
    graph, losses = classifier(), gk.LossHistory()
    builder = gk.LearnerBuilder(tmp_path).num_epochs(3).log_interval(4).callback(losses).summary()
    learner = builder.devices([any_device]).build(graph, SGD, **cached(graph, any_device))
    learner.fit(gk.DataLoader(blobs(40), batch_size=BATCH), gk.DataLoader(blobs(16), batch_size=BATCH))
    assert "Trained 3 epochs, 15 steps" in capsys.readouterr().out
    steps = np.loadtxt(tmp_path / "steps.csv", delimiter=",", skiprows=1)
    close(steps, [[step, (step - 1) // 5, losses.losses[step - 1]] for step in (4, 8, 12)])
    valid = [record.valid["loss"] for record in learner.history()]
    with open(tmp_path / "epochs.csv") as file:
        close([float(row["valid_loss"]) for row in csv.DictReader(file)], valid)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    from tensorboardX.proto import event_pb2

    raw, found = next((tmp_path / "tensorboard").iterdir()).read_bytes(), []
    while raw:
        (size,) = struct.unpack("<Q", raw[:8])
        event, raw = event_pb2.Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss/valid"]
    close(found, list(zip((5, 10, 15), valid, strict=True)))


def test_an_unusable_folder_is_refused_before_training(any_device, cached, tmp_path):
    (tmp_path / "file").touch()
    learner = gk.LearnerBuilder(tmp_path / "file").build(
        classifier(), SGD, **cached(classifier(), any_device)
    )
    before = learner.model()
    with pytest.raises(gk.DataError, match="as the artifact folder"):
        learner.fit(gk.DataLoader(blobs(16), batch_size=BATCH))
    assert_same(learner.model(), before)


def test_refusals(any_device):
    graph, loader = classifier(), gk.DataLoader(blobs(16), batch_size=BATCH)

    def built(builder):
        return builder.build(graph, SGD, device=any_device)

    cases = {
        "one or more names": lambda b: b.devices([]),
        "need a folder": lambda b: b.with_file_checkpointer(),
        "'min' or 'max'": lambda b: b.early_stopping(mode="low"),
        "train metric 'los' .did you mean 'loss'": lambda b: built(b.early_stopping("los")).fit(loader),
        "no validation data": lambda b: built(b.early_stopping(split="valid")).fit(loader),
        "unknown input 'y'": lambda b: built(b.metric_valid_numeric(gk.AccuracyMetric(target="y"))),
        "needs a gk.DataLoader": lambda b: built(b).fit(blobs(16)),
        "leaves none": lambda b: built(b.validation_split(0.99)).fit(loader),
        "6 samples are left": lambda b: built(b.validation_split(0.6)).fit(loader),
    }
    for message, action in cases.items():
        with pytest.raises(gk.GradkilnError, match=message):
            action(gk.LearnerBuilder())
