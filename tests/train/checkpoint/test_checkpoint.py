import json
import os

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln.train.checkpoint import contents

from support.train import assert_same, parameters, regression, samples, start_values


def noisy():
    g = gk.Graph()
    w, gain = g.parameter("w", [5, 3], init=start_values()["fc.w"]), g.parameter("gain", [], init=np.ones(()))
    g.set_outputs([g.mse_loss(g.dropout(g.input("x", [4, 5]), 0.3) @ w * gain, g.input("labels", [4, 3]))])
    return g


def test_a_resumed_run_is_the_unbroken_one(build, any_device, tmp_path):
    adam, path = gk.Optimizer.adam(0.05), tmp_path / "new" / "model.safetensors"
    unbroken = build(noisy(), any_device, optimizer=adam, ema_decay=0.5, seed=7)
    unbroken.set_lr_multiplier("gain", 0.1)
    for _ in range(3):
        unbroken.step(samples())
    unbroken.save_checkpoint(path)
    opened = safetensors.numpy.load_file(path)
    assert_same({name: opened[name] for name in ("w", "gain")}, parameters(unbroken))
    assert opened["gain"].shape == ()

    resumed = build(noisy(), any_device, ema_decay=0.5)
    resumed.step(samples(seed=8))
    resumed.load_checkpoint(path)
    for session in (unbroken, resumed):
        for _ in range(3):
            session.step(samples())
    assert_same(parameters(resumed), parameters(unbroken))
    with resumed.use_ema(), unbroken.use_ema():
        assert_same(parameters(resumed), parameters(unbroken))


def test_weights_load_across_devices_and_into_other_kinds_of_session(build, device, any_device, tmp_path):
    source = build(regression(), device)
    source.step(samples())
    source.save_checkpoint(tmp_path / "full")
    safetensors.numpy.save_file(parameters(source), tmp_path / "plain")
    for name in ("full", "plain"):
        g = regression("batch", init=False)
        for target in (gk.build_inference_session(g, device=any_device), build(g, any_device, params="fc.*")):
            target.load_checkpoint(tmp_path / name)
            assert_same(parameters(target), parameters(source))


def test_a_file_that_does_not_fit_changes_nothing(build, any_device, tmp_path):
    session, path = build(regression(), any_device), tmp_path / "checkpoint"
    session.save_checkpoint(path)
    good = path.read_bytes()
    session.step(samples())
    before, save = parameters(session), safetensors.numpy.save
    for content, message in [
        (good[:-5], "damaged"),
        (b"", "damaged"),
        (good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (save(start_values(), {"gradkiln": json.dumps({"version": 99})}), "version 99"),
        (save(start_values(), {"gradkiln": json.dumps({"version": 1})}), "header does not match"),
        (save(start_values(), {"gradkiln": "[]"}), "damaged"),
        (save({"fc.w": np.zeros((3, 5)), "head": np.zeros(1)}), r"(?s)lacks 'out.b'.*no 'head'.*\[3, 5\]"),
    ]:
        path.write_bytes(content)
        with pytest.raises(gk.DataError, match=message):
            session.load_checkpoint(path)
    with pytest.raises(gk.DataError, match="no checkpoint"):
        session.load_checkpoint(tmp_path / "missing")
    assert_same(parameters(session), before)


def test_a_failed_save_leaves_the_last_checkpoint_whole(build, any_device, tmp_path, monkeypatch):
    session, path = build(regression(), any_device), tmp_path / "checkpoint"
    session.save_checkpoint(path)
    good = path.read_bytes()
    session.step(samples())

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(gk.DataError, match="No space"):
        session.save_checkpoint(path)
    assert path.read_bytes() == good and list(tmp_path.iterdir()) == [path]


def test_bfloat16_weights_need_no_numpy_extension_and_eight_bit_floats_are_refused_by_name(tmp_path):
    def stored(dtype, data):
        header = json.dumps({"w": {"dtype": dtype, "shape": [1, 2], "data_offsets": [0, len(data)]}}).encode()
        (tmp_path / dtype).write_bytes(len(header).to_bytes(8, "little") + header + data)
        return tmp_path / dtype

    (array,) = contents.read(stored("BF16", b"\xc0\x3f\x00\xc0")).tensors.values()
    assert array.dtype == "float32" and array.tolist() == [[1.5, -2]]
    with pytest.raises(gk.DataError, match=r"'w' in .* is F8_E4M3: save it with at least 16 bits"):
        contents.read(stored("F8_E4M3", b"ab"))
