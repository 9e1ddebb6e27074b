"""An artifact folder belongs to one fit, of one model, on one data set."""

import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln.train.learner.folder.digests import differing, digest_of
from gradkiln.train.learner.history import EpochRecord, Goal

from programs.killed_fit import BATCH, At, blobs, classifier
from support.train import assert_same

pytestmark = pytest.mark.usefixtures("no_picture")


@pytest.fixture
def make(tmp_path, cached, any_device):
    def learner(saves=True, callback=None, graph=None, every=None, folder="run"):
        builder, graph = (
            gk.LearnerBuilder(tmp_path / folder).early_stopping(patience=3),
            graph or classifier(),
        )
        if saves:
            builder.with_file_checkpointer(every=every)
        if callback:
            builder.callback(callback)
        return builder.build(graph, gk.Optimizer.sgd(0.1), **cached(graph, any_device))

    return learner


def loader(count=40, seed=0, **replaced):
    return gk.DataLoader(blobs(count, seed) | replaced, batch_size=BATCH)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fail():
    raise KeyboardInterrupt


HOLDER = """
import pathlib, sys
from gradkiln.train.learner.folder.artifacts import holding
with holding(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_one_fit_holds_the_folder_until_it_ends_in_any_way(make, tmp_path):
    second = make(saves=False)

    def refused():
        with pytest.raises(gk.DataError, match="another fit is running"):
            second.fit(loader())

    def meanwhile():
        refused()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(refused).result()
        fail()

    with pytest.raises(KeyboardInterrupt):
        make(callback=At(1, meanwhile)).fit(loader())
    command = [sys.executable, "-c", HOLDER, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        refused()
        holder.kill()
    second.fit(loader())
    assert len(second.history()) == 1


@pytest.mark.parametrize("first_saves, ends", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("saves", [True, False])
def test_another_fit_changes_nothing(first_saves, ends, saves, make, tmp_path):
    make(first_saves).fit(loader(), loader(16))
    if not ends:
        (tmp_path / "run/model.safetensors").unlink()
    files, learner = contents(tmp_path), make(saves)
    weights, relabelled = learner.model(), blobs(40)["labels"]
    relabelled[17] = 0
    for train, valid, part in [
        (loader(seed=1), loader(16), "training 'x'"),
        (loader(labels=relabelled), loader(16), "training 'labels'"),
        (loader(48), None, "training sample count"),
        (loader(), loader(16, seed=1), "validation 'x'"),
    ]:
        with pytest.raises(gk.DataError, match=rf"other data .*{part}.*new_data=True"):
            learner.fit(train, valid, epochs=2)
    with pytest.raises(gk.DataError, match=r"'hidden0.weight' is float32\[6, 7\]"):
        make(saves, graph=classifier(width=5)).fit(loader(), epochs=2, new_data=True)
    assert contents(tmp_path) == files
    assert_same(learner.model(), weights)
    learner.fit(loader(x=blobs(40)["x"].astype("f8")), loader(16), epochs=2)
    learner.fit(loader(seed=1), loader(16), epochs=3, new_data=True)
    # A fit that saves no checkpoints leaves the first one's there.
    learner.fit(loader(seed=1), loader(16), epochs=4, new_data=first_saves and not saves)
    assert len(learner.history()) == 4


def test_weights_that_no_fit_wrote_are_not_replaced(make, tmp_path):
    learner = make(folder=".")
    safetensors.numpy.save_file(learner.model(), tmp_path / "model.safetensors")
    with pytest.raises(gk.DataError, match="not written by a fit"):
        learner.fit(loader())


def test_new_data_goes_on_mid_epoch_and_its_epochs_alone_compete(make):
    with pytest.raises(KeyboardInterrupt):
        make(every=1, callback=At(23, fail)).fit(loader(), loader(), epochs=9)
    noise = loader(24, labels=np.arange(24) % 3)
    for epochs in (6, 7):
        learner = make()
        learner.fit(noise, noise, epochs=epochs, new_data=True)
    history = learner.history()
    assert [record.step for record in history] == [5, 10, 15, 20, 22, 25, 28]
    assert history[3].valid["loss"] < history[6].valid["loss"] and "Best epoch: 6," in learner.summary()


def digest(loader, expected=None):
    return digest_of(loader, "training", "x", "labels", expected or {})


def test_a_large_array_is_sampled_from_end_to_end():
    x = np.zeros((5000, 1000), "u1")
    before = digest(gk.DataLoader(x, batch_size=1))
    assert before == digest(gk.DataLoader({"x": x.reshape(5000, 10, 100)}, batch_size=7, seed=3))
    x[-1, -1] = 1
    assert differing(before, digest(gk.DataLoader(x, batch_size=1))) == ["training 'x'"]


@pytest.mark.parametrize("chance", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("place", ["dataset", "batcher"])
def test_random_augmentation_is_the_same_data_and_hides_no_other(place, chance):
    draws = random.Random(0)

    def augmented(x, here):
        return x[::-1] if here == place and draws.random() < chance * 0.99 else x

    class Items:
        def __init__(self, data):
            self.data = data

        def __len__(self):
            return 100

        def __getitem__(self, row):
            return augmented(self.data["x"][row], "dataset"), int(self.data["labels"][row]), f"/{id(self)}"

    def batcher(items):
        return {"x": [augmented(item[0], "batcher") for item in items], "labels": [item[1] for item in items]}

    def of(data, batch=BATCH):
        return digest(gk.DataLoader.from_dataset(Items(data), batcher, batch_size=batch))

    data = blobs(100)
    digests = [of(data, batch) for batch in (BATCH, 5) * 10]
    assert not any(differing(one, other) for one in digests for other in digests)
    assert differing(digests[0], of(data | {"labels": 2 - data["labels"]}, 3))
    if place == "batcher" or not chance:
        assert differing(digests[0], of(blobs(100, seed=1)))


def test_augmentation_of_whole_batches_resumes_though_it_hid_from_the_first_draws(make):
    data = blobs(32)

    def flipping(flips):
        def batcher(rows):
            return {"x": data["x"][rows] * next(flips), "labels": data["labels"][rows]}

        return gk.DataLoader.from_dataset(range(32), batcher, batch_size=BATCH)

    make().fit(flipping(itertools.repeat(1)))
    with pytest.raises(gk.DataError, match="other data"):
        make().fit(flipping(itertools.repeat(-1)), epochs=2)
    learner = make()
    learner.fit(flipping(itertools.cycle([-1] * 40 + [1])), epochs=2)
    assert len(learner.history()) == 2


def test_items_that_are_only_numbers_of_rows_are_told_apart_by_their_batches():
    def of(data):
        return digest(gk.DataLoader.from_dataset(range(9), lambda rows: {"x": data["x"][rows]}, batch_size=4))

    assert differing(of(blobs(9)), of(blobs(9, seed=1))) and not differing(of(blobs(9)), of(blobs(9)))


@pytest.mark.parametrize("saves", [True, False])
def test_a_validation_loss_that_is_not_finite_is_an_error_that_loses_nothing(saves, make, tmp_path):
    bad, learner, whole = blobs(16)["x"], make(saves), make(folder="whole")
    bad[3, 1] = np.nan
    with pytest.raises(gk.TrainingError, match="validation loss is nan after epoch 0"):
        learner.fit(loader(), loader(16, x=bad), epochs=9)
    whole.fit(loader(), loader(16), epochs=1)
    kept = "checkpoints/step-000000005.safetensors" if saves else "unfinished.safetensors"
    again = make(saves)
    again.load_model(tmp_path / "run" / kept)
    assert_same(again.model(), whole.model())
    assert not (tmp_path / "run/model.safetensors").exists()
    if saves:
        for each in (again, whole):
            each.fit(loader(), loader(16), epochs=2)
        assert_same(again.model(), whole.model())
        assert [record.valid for record in again.history()] == [record.valid for record in whole.history()]


def test_a_fit_that_diverges_with_no_checkpointer_keeps_its_best_epoch(make, tmp_path):
    whole = make(saves=False, folder="whole")
    whole.fit(loader(), epochs=2)
    learner = make(saves=False, callback=At(10, lambda: learner.session().set_learning_rate(3e38)))
    with pytest.raises(gk.TrainingError, match="weights of the best epoch so far are in"):
        learner.fit(loader(), epochs=9)
    assert_same(learner.model(), whole.model())
    assert_same(safetensors.numpy.load_file(tmp_path / "run/unfinished.safetensors"), whole.model())


def test_a_watched_metric_that_is_nan_is_no_lack_of_progress():
    history = [EpochRecord(n, n, 0, {}, {"loss": loss}) for n, loss in enumerate([1, np.nan, np.nan, 2, 3])]
    assert [Goal(patience=2).says_stop(history[:count]) for count in (4, 5)] == [False, True]
