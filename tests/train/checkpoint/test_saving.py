import os
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln.cli import main
from gradkiln.ir.support.files import replacing
from gradkiln.train.checkpoint import contents

from support.train import regression, samples

SIDE, LAYERS = 512, 6
TENSOR_BYTES = 4 * SIDE * SIDE


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_and_loading_hold_one_tensor_at_a_time(build, tmp_path):
    g = gk.Graph()
    g.set_outputs([sum(g.sum(g.parameter(f"w{n}", [SIDE, SIDE], n)) for n in range(LAYERS))])
    session, path = build(g, "cpu", optimizer=gk.Optimizer.adam(0.1)), tmp_path / "model"
    session.save_checkpoint(path)
    session.step()
    assert peak_of(lambda: session.save_checkpoint(path)) < 1.5 * TENSOR_BYTES
    session.step()
    assert peak_of(lambda: session.load_checkpoint(path)) < 1.5 * TENSOR_BYTES
    np.testing.assert_allclose(session.read_param("w3"), 2.9, rtol=1e-6)
    assert len(safetensors.numpy.load_file(path)) == 3 * LAYERS


def test_a_fit_saves_one_tensor_at_a_time_and_keeps_permissions(tmp_path, monkeypatch):
    monkeypatch.setattr("gradkiln.train.learner.fit.draw_curves", lambda *_: None)
    g = gk.Graph()
    total = sum(g.sum(g.parameter(f"w{n}", [SIDE, SIDE], n)) for n in range(LAYERS))
    g.set_outputs([g.mean(g.input("x", [2, 1])) * total])
    loader = gk.DataLoader(np.ones((2, 1)), batch_size=2)
    builder = gk.LearnerBuilder(tmp_path).with_file_checkpointer()
    builder.build(g, gk.Optimizer.adam(0.1), device="cpu").fit(loader)
    for path in tmp_path.rglob("*.safetensors"):
        path.chmod(0o600)
    learner = builder.num_epochs(2).build(g, gk.Optimizer.adam(0.1), device="cpu")
    peaks, write = [], contents.write
    monkeypatch.setattr(contents, "write", lambda *a, **k: peaks.append(peak_of(lambda: write(*a, **k))))
    learner.fit(loader)
    assert len(peaks) == 2 and all(TENSOR_BYTES < peak < 1.5 * TENSOR_BYTES for peak in peaks)
    assert [mode(path) for path in tmp_path.rglob("*.safetensors")] == [0o600] * 4


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_file_keeps_its_permissions_from_the_first_byte(tmp_path, wanted):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    path.chmod(wanted)
    with replacing(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == wanted
        file.write(b"new")
    assert (mode(path), path.read_bytes(), list(tmp_path.iterdir())) == (wanted, b"new", [path])


def test_a_killed_save_is_cleared_away_and_a_live_one_is_not(tmp_path):
    program = (
        "import sys, pathlib; from gradkiln.ir.support.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command, foreign = [sys.executable, "-c", program, tmp_path / "other"], tmp_path / ".notes.partial"
    foreign.touch()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        with replacing(tmp_path / "model") as outer:
            with replacing(tmp_path / "model"):
                pass
            outer.write(b"last")
        assert len(list(tmp_path.glob(".other.*.partial"))) == 1
        child.kill()
    assert (tmp_path / "model").read_bytes() == b"last"
    (tmp_path / ".model.0123456789ab.partial").touch()
    with replacing(tmp_path / "model"):
        pass
    assert sorted(tmp_path.iterdir()) == [foreign, tmp_path / "model"]


def masked():
    g = gk.Graph()
    mask = g.parameter("mask", [2], trainable=False)
    bias = g.parameter("bias", [2], [0, -np.inf])
    y = g.input("x", [1, 2]) * g.parameter("w", [2], 1.0)
    g.set_outputs([g.sum(y * y) + g.sum(g.exp(mask + bias)), y])
    return g


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_weights_that_are_not_finite_replace_nothing(build, any_device, tmp_path, poison, caplog):
    session = build(masked(), any_device)
    sharing = gk.build_inference_session(masked(), share=session)
    session.set_parameter("mask", [-np.inf, 0])
    session.step({"x": [[1, 2]]})
    savers = {
        "checkpoint": session.save_checkpoint,
        "shared": sharing.save_checkpoint,
        "module": lambda path: gk.export(session, path),
    }
    for name, save in savers.items():
        (tmp_path / name).touch()
        save(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    session.set_parameter("w", [1, poison])
    for name, save in savers.items():
        with pytest.raises(gk.TrainingError, match=r"^'w' holds values that are not finite"):
            save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    session.save_checkpoint(tmp_path / "broken")
    assert "not finite" in caplog.text and "w" in safetensors.numpy.load_file(tmp_path / "broken")


def test_gradients_that_will_break_the_weights_replace_nothing(build, any_device, tmp_path):
    g = gk.Graph()
    g.set_outputs([g.mse_loss(g.input("x", [1, 2]) * g.parameter("w", [2], 1.0), g.constant([[0.0, 0.0]]))])
    session = build(g, any_device, optimizer=gk.Optimizer.sgd(0.1).with_accumulation(2))
    session.save_checkpoint(tmp_path / "model")
    session.step({"x": [[1, np.nan]]})
    with pytest.raises(gk.TrainingError, match="'w'"):
        session.save_checkpoint(tmp_path / "model")


def test_a_tilde_means_home(build, any_device, tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("GRADKILN_DUMP_IR", "~/dumps")
    monkeypatch.chdir(tmp_path)
    session = build(regression(), any_device)
    session.save_checkpoint("~/weights")
    session.load_checkpoint(Path("~/weights"))
    gk.export(session, "~/model.gkm")
    gk.load("~/model.gkm", weights="~/weights").close()
    np.savez(home / "in.npz", **samples())
    assert main(["run", "~/model.gkm", "~/in.npz", "--weights=~/weights", "-o", "~/out.npz"]) == 0
    assert list(tmp_path.iterdir()) == [home] and (home / "out.npz").exists() and (home / "dumps").exists()


def test_an_export_is_not_named_onnx(build, any_device, tmp_path):
    with pytest.raises(gk.InputError, match="not ONNX"):
        gk.export(build(regression(), any_device), tmp_path / "model.ONNX")
    assert not list(tmp_path.iterdir())
