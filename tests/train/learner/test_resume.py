import csv
import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln.train.learner.validation import Validation

from programs import killed_fit
from programs.killed_fit import BATCH, At, blobs, classifier, long_loader, resumable
from support.train import assert_same

pytestmark = pytest.mark.usefixtures("no_picture")


@pytest.fixture
def cache(cached, any_device):
    return cached(classifier(dropout=0.3), any_device)["cache"]


@pytest.fixture
def make(tmp_path, cache, any_device):
    return lambda name="run", **keywords: resumable(tmp_path / name, cache, any_device, **keywords)


def outcome(learner, loader=None):
    session = learner.fit(loader or long_loader())
    with session.use_ema():
        averages = {f"average {name}": array for name, array in learner.model().items()}
    return learner.model() | averages, [(r.epoch, r.step, r.train, r.valid) for r in learner.history()]


def assert_same_outcome(got, want):
    assert_same(got[0], want[0])
    assert got[1] == want[1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_real_kills_end_at_the_same_bits(make, tmp_path, cache, any_device, caplog):
    want = outcome(make("whole"))
    kills = [
        ("SIGKILL", "replace", 1, -9),  # the first checkpoint is written but not yet in place
        ("SIGINT", "step", 30, -2),
        ("SIGKILL", "link", 1, -9),  # the best epoch is saved but not yet named so
        ("SIGTERM", "step", 10, 143),
        ("SIGKILL", "step", 330, -9),
        ("SIGKILL", "replace", 2, -9),
    ]
    reached = []
    for *arguments, status in kills:
        command = [sys.executable, killed_fit.__file__, tmp_path / "run", cache, any_device, *arguments]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert run.returncode == status, run.stderr
        reached.append(
            max((int(n[5:14]) for n in names(tmp_path / "run") if n.startswith("step")), default=0)
        )
    assert reached[0] == 0 and reached == sorted(reached) and any(step % 401 for step in reached)
    assert_same_outcome(outcome(make()), want)
    assert "other settings" not in caplog.text
    assert names(tmp_path / "run") == names(tmp_path / "whole")
    assert len(names(tmp_path / "run")) == 3 and "best.safetensors" in names(tmp_path / "run")
    assert (tmp_path / "run/steps.csv").read_text() == (tmp_path / "whole/steps.csv").read_text()
    with open(tmp_path / "run/epochs.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2", "3"]


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("route", ["chunks", "dataset"])
def test_data_that_is_not_on_the_device_resumes_mid_epoch(route, make, ctrl_c, tmp_path, monkeypatch):
    data = blobs(200)
    if route == "chunks":
        monkeypatch.setattr("gradkiln.train.data.sources.rows_that_fit", lambda *_: 4 * BATCH)
        np.save(tmp_path / "x.npy", data["x"])
        loader = gk.DataLoader(np.load(tmp_path / "x.npy", mmap_mode="r"), data["labels"], batch_size=BATCH)
    else:
        loader = gk.DataLoader.from_dataset(
            range(200), lambda rows: {k: v[rows] for k, v in data.items()}, batch_size=BATCH, workers=2
        )
    want = outcome(make("whole"), loader)
    monkeypatch.setattr("gradkiln.train.loop.LONGEST_RUN", 1)
    with pytest.raises(KeyboardInterrupt):
        make(callbacks=[At(25, ctrl_c)]).fit(loader)
    assert_same_outcome(outcome(make(), loader), want)
    assert_same_outcome(outcome(make("resident"), gk.DataLoader(data, batch_size=BATCH)), want)


def test_ctrl_c_during_validation(make, ctrl_c, monkeypatch):
    want, batches = outcome(make("whole")), Validation._batches

    def interrupted(self):
        for count, batch in enumerate(batches(self)):
            if count == 3:
                ctrl_c()
            yield batch

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Validation, "_batches", interrupted)
        make().fit(long_loader())
    assert_same_outcome(outcome(make()), want)


def test_a_finished_fit_trains_only_added_epochs(make, caplog):
    first = outcome(make(epochs=2))
    assert_same_outcome(outcome(make(epochs=2)), first)
    assert "already finished" in caplog.text
    assert_same_outcome(outcome(make()), outcome(make("whole")))
    learner = make(epochs=5, lr=0.5)
    learner.fit(long_loader())
    assert "other settings: optimizer" in caplog.text
    assert learner.history()[4].valid != learner.history()[3].valid


def test_rates_set_on_the_session_outlive_a_resume(make, caplog):
    loader, learner = gk.DataLoader(blobs(80), batch_size=BATCH), make(epochs=1)
    learner.fit(loader)
    before = learner.model()
    learner.session().set_learning_rate(0.5)
    learner.session().set_lr_multiplier("head", 0)
    learner.fit(loader, epochs=2)
    assert "other settings: optimizer" in caplog.text and "rate multipliers: {} then" in caplog.text
    assert learner.optim_record().optimizer.learning_rate == 0.5
    changed = {name for name, array in learner.model().items() if (array != before[name]).any()}
    assert changed == {"hidden0.weight", "hidden0.bias"}


def test_a_rate_set_by_a_callback_outlives_a_resume(make, caplog):
    loader = gk.DataLoader(blobs(80), batch_size=BATCH)
    first = make(epochs=1, callbacks=[At(1, lambda: first.session().set_learning_rate(0.01))])
    first.fit(loader)
    for epochs, learner in (2, first), (3, make()):
        learner.fit(loader, epochs=epochs)
        assert learner.optim_record().optimizer.learning_rate == 0.01
    assert "other settings" not in caplog.text


def test_a_resume_that_holds_out_other_samples_must_be_asked_for(make, caplog):
    first, second = (gk.DataLoader(blobs(80), batch_size=BATCH, shuffle=False, seed=seed) for seed in (1, 2))
    make(epochs=1).fit(first)
    with pytest.raises(gk.DataError, match=r"by seed 1 then.*new_data=True"):
        make(epochs=2).fit(second)
    make(epochs=2).fit(second, new_data=True)
    assert (
        "validation split: 0.1 of 80 by seed 1 then" in caplog.text and "has been trained on" in caplog.text
    )


def test_epochs_that_did_not_measure_the_watched_metric_use_up_no_patience(tmp_path, cached, any_device):
    graph, loader = classifier(), gk.DataLoader(blobs(16), batch_size=BATCH)
    builder = gk.LearnerBuilder(tmp_path).with_file_checkpointer().early_stopping(patience=2)
    learner = builder.build(graph, gk.Optimizer.sgd(0.1), **cached(graph, any_device))
    learner.fit(loader, epochs=3)
    learner.fit(loader, loader, epochs=6)
    assert [bool(record.valid) for record in learner.history()] == [False] * 3 + [True] * 3


def test_a_checkpoint_that_does_not_belong_is_refused_and_nothing_is_overwritten(
    make, tmp_path, ctrl_c, any_device
):
    with pytest.raises(KeyboardInterrupt):
        make(callbacks=[At(1, ctrl_c)]).fit(long_loader())
    latest = tmp_path / "run/checkpoints" / names(tmp_path / "run")[-1]
    good = latest.read_bytes()

    def refused(match, learner, loader):
        files, weights = contents(tmp_path / "run"), learner.model()
        with pytest.raises(gk.DataError, match=match):
            learner.fit(loader)
        assert contents(tmp_path / "run") == files
        assert_same(learner.model(), weights)

    other = resumable(tmp_path / "run", None, any_device, graph=classifier(width=5))
    refused(r"(?s)'hidden0.weight' is float32\[6, 7\].*'head.weight'", other, long_loader())
    refused("mid-epoch.*seed 5 then, seed 6 now", make(), long_loader(6))
    refused("only one of the two trains 'hidden0.bias'", make(params="head.*"), long_loader())
    for damaged in good[:-9], good[:-1] + bytes([good[-1] ^ 1]), good.replace(b"seed 5", b"seed 7"):
        latest.write_bytes(damaged)
        refused("damaged", make(), long_loader())


def test_a_full_disk_leaves_the_last_checkpoint_whole(make, tmp_path, monkeypatch, caplog):
    make(epochs=1).fit(long_loader())
    before = contents(tmp_path / "run/checkpoints")

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(gk.DataError, match="No space left"):
        patch.setattr(os, "fsync", full)
        make().fit(long_loader())
    assert contents(tmp_path / "run/checkpoints") == before and "cannot write the logs" in caplog.text
    assert_same_outcome(outcome(make()), outcome(make("whole")))


@pytest.mark.parametrize(
    "batch, message", [(150, r"nan at epoch 1, step 150 \(after 550 good"), (399, "step 399")]
)
def test_a_nan_stops_the_fit_and_replaces_no_checkpoint(batch, message, make, tmp_path):
    data, valid = blobs(3200), gk.DataLoader(blobs(16), batch_size=BATCH)
    make(epochs=1).fit(gk.DataLoader(data, batch_size=BATCH, shuffle=False), valid)
    data["x"][batch * BATCH, 0] = np.nan
    with pytest.raises(gk.TrainingError, match=message):
        make().fit(gk.DataLoader(data, batch_size=BATCH, shuffle=False), valid, new_data=True)
    for path in (tmp_path / "run").rglob("*.safetensors"):
        assert all(np.isfinite(array).all() for array in safetensors.numpy.load_file(path).values())


def test_weights_that_the_last_update_broke_are_not_saved(make, tmp_path):
    data, valid = blobs(BATCH), gk.DataLoader(blobs(16), batch_size=BATCH)
    data["x"][0, 0] = np.inf  # tanh hides it from the loss, but not from the gradient
    with pytest.raises(gk.TrainingError, match="no longer finite after step 1"):
        make().fit(gk.DataLoader(data, batch_size=BATCH), valid)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_a_fit_goes_on_on_another_device(device, make, tmp_path, cached, any_device):
    if device == any_device:
        pytest.skip("it needs a second device")
    loader = gk.DataLoader(blobs(200), batch_size=BATCH)
    want = outcome(make("whole", epochs=3), loader)[0]
    make(epochs=1).fit(loader)
    resumable(tmp_path / "run", None, device, epochs=2).fit(loader)
    got = outcome(make(epochs=3), loader)[0]
    plain = safetensors.numpy.load_file(tmp_path / "run/model.safetensors")
    assert plain["hidden0.weight"].shape == (6, 7) and len(plain) == 4
    for name, array in want.items():
        np.testing.assert_allclose(got[name], array, rtol=1e-3, atol=1e-4)
