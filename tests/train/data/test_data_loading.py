import gzip
import struct

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.data.loader import sampler_of

from support.train import close


def test_an_epoch_visits_each_sample_once_in_an_order_set_by_seed_and_epoch():
    def order(seed, epoch):
        return sampler_of(gk.DataLoader(np.arange(100), batch_size=7, seed=seed)).order(epoch).tolist()

    assert sorted(order(0, 0)) == sorted(order(0, 1)) == list(range(100))
    assert order(0, 1) == order(0, 1)
    assert len({tuple(order(seed, epoch)) for seed in range(3) for epoch in range(3)}) == 9
    assert min(order(0, 0)[:50]) < 50 < max(order(0, 0)[:50])


def test_flat_arrays_are_cut_into_samples():
    flat = {"sample_size": 3, "label_size": 1, "batch_size": 4, "shuffle": False}
    loader = gk.DataLoader(list(range(30)), np.arange(10), **flat)
    assert (loader.num_samples, len(loader), loader.num_batches()) == (10, 3, 3)
    last = list(loader)[-1]
    assert (last["x"].tolist(), last["labels"].tolist()) == ([[24, 25, 26], [27, 28, 29]], [[8], [9]])
    assert len(list(gk.DataLoader(np.arange(30), np.arange(10), drop_last=True, **flat))) == 2


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (np.zeros((3, 2)), {}, "3 samples, fewer than one batch of 4"),
        (np.zeros((0, 2)), {"drop_last": False}, "empty"),
        ({}, {}, "empty"),
        (np.zeros((8, 2)), {"labels": np.zeros(7)}, "8 in the data, 7 in the labels"),
        (np.zeros(31), {"sample_size": 3}, "does not divide"),
        (np.zeros(8), {"label_size": 2}, "no labels"),
        (np.zeros(8), {"batch_size": 0}, "batch_size"),
        (1.0, {}, "one number"),
    ],
)
def test_bad_data_is_refused(data, keywords, message):
    with pytest.raises(gk.GradkilnError, match=message):
        gk.DataLoader(data, **{"batch_size": 4, **keywords})


def test_a_batcher_is_padded_and_its_errors_reach_the_caller():
    class Lengths:
        def __len__(self):
            return 4

        def get(self, index):
            return [3, 5, 8][index]

    def batcher(lengths):
        return {"x": np.ones((1, lengths[0]), int), "labels": np.ones((1, 3), "u1")}

    loader = gk.DataLoader.from_dataset(
        Lengths(), batcher, batch_size=1, workers=2, pad_to_multiple=4, shuffle=False
    )
    batches = iter(loader)
    assert {name: array.tolist() for name, array in next(batches).items()} == {
        "x": [[1, 1, 1, 0]],
        "labels": [[1, 1, 1, -100]],
    }
    assert [next(batches)["x"].shape for _ in range(2)] == [(1, 8), (1, 8)]
    with pytest.raises(IndexError):
        next(batches)


PIXELS = (np.arange(9 * 6) * 51 % 256).astype("u1").reshape(9, 2, 3)
CLASSES = (np.arange(9) % 3).astype("u1")


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def load(folder, images, labels):
    (folder / "images").write_bytes(images)
    (folder / "labels.gz").write_bytes(labels)
    return gk.MnistDataset.load_gz(folder / "images", folder / "labels.gz")


def test_compression_is_found_by_content(tmp_path):
    dataset = load(tmp_path, gzip.compress(idx(PIXELS)), idx(CLASSES))
    close(dataset.images, PIXELS.reshape(9, 6) / 255)
    assert (len(dataset), dataset.images.max(), dataset.labels.tolist()) == (9, 1, CLASSES.tolist())


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (idx(CLASSES), idx(PIXELS), "swapped"),
        (idx(PIXELS)[:-1], idx(CLASSES), "truncated: its header promises"),
        (idx(PIXELS)[:9], idx(CLASSES), "inside its header"),
        (b"", idx(CLASSES), "inside its header"),
        (gzip.compress(idx(PIXELS))[:-9], idx(CLASSES), "gzip stream ends early"),
        (gzip.compress(idx(PIXELS))[:-8] + bytes(8), idx(CLASSES), "damaged gzip"),
        (idx(PIXELS), idx(CLASSES) + b"x", "oversized"),
        (idx(PIXELS)[:4] + b"\0\0\x07\xff" * 3, idx(CLASSES), "truncated"),
        (idx(PIXELS)[:4] + b"\xff" * 12, idx(CLASSES), "past the limit"),
        (idx(PIXELS), idx(CLASSES[:8]), "9 images.*8 labels"),
        (idx(PIXELS[:0]), idx(CLASSES[:0]), "empty"),
        (b"<html>not found", idx(CLASSES), "not an IDX file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx_files_get_their_own_errors(tmp_path, images, labels, message):
    with pytest.raises(gk.DataError, match=message):
        load(tmp_path, images, labels)


def test_a_missing_idx_file_is_named(tmp_path):
    with pytest.raises(gk.DataError, match=r"cannot read .*absent"):
        gk.MnistDataset.load(tmp_path / "absent", tmp_path / "absent")


def test_one_loader_serves_integer_and_one_hot_labels(tmp_path, any_device):
    loader = load(tmp_path, idx(PIXELS), idx(CLASSES)).loader(4)

    def losses(shape, dtype, classes=3):
        g = gk.Graph()
        logits = g.input("x", [4, 6]) @ g.parameter("w", [6, classes], init=np.zeros((6, classes)))
        g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", shape, dtype=dtype))])
        trainer = gk.Trainer(gk.build_session(g, device=any_device), gk.TrainConfig(learning_rate=1))
        return [trainer.train_epoch(loader, epoch).avg_loss for epoch in range(3)]

    dense = losses([4, 3], "float32")
    close(losses([4], "int32"), dense)
    assert dense[-1] < dense[0] and len(loader) == 2
    with pytest.raises(gk.DataError, match="class 2, but the graph takes 2"):
        losses([4, 2], "float32", classes=2)
