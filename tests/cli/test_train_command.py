import gzip
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from gradkiln.cli import main
from gradkiln.cli.data_files import load_data
from gradkiln.ir.support.errors import DataError

from programs.killed_fit import blobs

MODEL = """
import gradkiln as gk

def make():
    g = gk.Graph()
    logits = gk.nn.Linear(g, "head", 6, 3)(g.input("x", [8, 6]))
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [8], dtype="int32")), logits])
    return g
"""


@pytest.fixture
def train(tmp_path, monkeypatch, capsys, any_device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gradkiln.train.learner.fit.draw_curves", lambda *_: None)
    (tmp_path / "model.py").write_text(MODEL)

    def run(data, epochs=2, *more):
        (tmp_path / "c.toml").write_text(f"learning_rate = 0.05\nbatch_size = 8\nepochs = {epochs}\n")
        flags = "--config", "c.toml", "--data", data, "--device", any_device, "--metric", "accuracy"
        return main(["train", "model.py:make", *flags, *more]), *capsys.readouterr()

    return run


def test_it_trains_from_npz_and_resumes(train):
    data, valid = blobs(80), blobs(16, seed=1)
    np.savez(
        "d.npz", x_train=data["x"], y_train=data["labels"], x_val=valid["x"], y_val=valid["labels"], x_test=0
    )
    status, out, _ = train("d.npz")
    assert status == 0 and "Trained 2 epochs, 20 steps" in out and "accuracy" in out
    status, out, err = train("d.npz", 3)
    assert status == 0 and "resuming in epoch 2" in err and "epoch 1 train" not in err and "30 steps" in out
    epochs = json.loads(train("d.npz", 4, "--json")[1])["epochs"]
    assert [each["step"] for each in epochs] == [10, 20, 30, 40] and epochs[3]["valid"]["accuracy"] > 0.5


def test_other_data_in_the_same_folder_is_refused_until_it_is_asked_for(train):
    data = blobs(80)
    np.savez("a.npz", **data)
    np.savez("b.npz", X=data["x"], y=2.0 - data["labels"])
    train("a.npz")
    model = Path("artifacts/model.safetensors").read_bytes()
    for flags, message in ((2,), "other data"), ((3,), "--new-data"), ((2, "--new-data"), "more than 2"):
        status, _, err = train("b.npz", *flags)
        assert status == 1 and message in err and Path("artifacts/model.safetensors").read_bytes() == model
    epochs = json.loads(train("b.npz", 9, "--new-data", "--json")[1])["epochs"]
    assert len(epochs) == 9 and epochs[-1]["valid"]["accuracy"] > 0.5


@pytest.mark.parametrize(
    "keys",
    [
        "X_train y_train X_val y_val",
        "train_x train_y val_x val_y",
        "x Y x_validation y_validation",
        "trainX trainY devX devY",
        "Xtrain labels-train Xvalid valid/labels",
        "train_images train_labels val_images val_labels",
    ],
)
def test_arrays_as_people_name_them(keys, tmp_path, caplog):
    arrays = {key: np.full(2, float(number)) for number, key in enumerate(keys.split())}
    np.savez(tmp_path / "d.npz", **arrays, X_test=0, notes=0)
    splits = load_data(tmp_path / "d.npz", ["pixels", "labels"], "labels", integers=["labels"])
    assert [split[name][0] for split in splits for name in ("pixels", "labels")] == [0, 1, 2, 3]
    assert [split["labels"].dtype for split in splits] == ["int32"] * 2
    assert "not using 'X_test', 'notes' in" in caplog.text


def test_an_inputs_own_name_wins_and_what_is_doubtful_is_refused(tmp_path):
    def load(inputs, **arrays):
        np.savez(tmp_path / "d.npz", **arrays)
        return load_data(tmp_path / "d.npz", inputs, "labels", integers=["labels"])

    assert load(["x", "X", "y", "x_val"], x=0, X_train=1, y=2, x_val=3) == (
        {"x": 0, "X": 1, "y": 2, "x_val": 3},
        None,
    )
    assert load(["x"], x_train=0, train_images=1) == ({"x": 0}, None)
    with pytest.raises(DataError, match="two arrays for the input 'x': 'x', 'X_train'"):
        load(["x"], x=0, X_train=1)
    for label in (0.5, np.nan, 2.0**31):
        with pytest.raises(DataError, match=f"holds {label}, but the input 'labels' takes whole numbers"):
            load(["labels"], y=[1, label])


def test_it_trains_from_mnist_format_files(train, tmp_path):
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    labels = (np.arange(40) % 3).astype("u1")
    images = (255 * (np.arange(6) % 3 == labels[:, None])).astype("u1")
    packed = gzip.compress(struct.pack(">4I", 0x803, 40, 2, 3) + images.tobytes())
    (raw / "train-images-idx3-ubyte.gz").write_bytes(packed)
    (raw / "t10k-images-idx3-ubyte").touch()
    (raw / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 40) + labels.tobytes())
    status, out, _ = train(".")
    assert status == 0 and "Trained 2 epochs, 8 steps" in out
    assert [len(load_data(folder, [], "labels")[0]) for folder in (raw, raw.parent)] == [40, 40]
    shutil.copytree(raw, tmp_path / "KMNIST/raw")
    status, _, err = train(".")
    assert status == 1 and "KMNIST" in err


def test_several_devices_are_asked_for_as_the_builder_asks(train, capsys):
    command = ["train", "model.py:make", "--data", "d.npz", "--devices"]
    assert main([*command, "cpu, cpu"]) == 1 and "training on 2 devices" in capsys.readouterr().err
    for wrong in (["cpu,"], ["cpu,cpu", "--device", "cpu"]):
        with pytest.raises(SystemExit):
            main([*command, *wrong])


def test_bad_data_is_one_line(train, tmp_path):
    np.savez("objects.npz", x=np.array([{}], object), labels=[0])
    np.savez("names.npz", images=[0], labels=[0])
    np.savez("half.npz", **blobs(40), x_valid=[0])
    np.save("plain.npy", [0])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "half.npz").read_bytes()[:500])
    cases = {
        "objects.npz": "never unpickled",
        "names.npz": "no training array for the input 'x'; it holds 'images', 'labels'",
        "half.npz": "no validation array for the input 'labels'",
        "plain.npy": "neither an .npz file",
        "cut.npz": "is damaged",
        "absent.npz": "no file or folder",
        ".": "one set of training images",
    }
    for name, message in cases.items():
        status, _, err = train(name)
        assert status == 1 and message in err and err.count("\n") == 1
    assert not (tmp_path / "artifacts").exists()
