"""Files of each version of our formats. They must always load: never write them again."""

import shutil

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.device import DeviceSpec
from gradkiln.train.build.tuning_records import Records

from support.modules import runs_kept
from support.paths import STORED
from support.stored_weights import GAIN, KEPT_CHECKPOINTS, KEPT_SPIRV, KEPT_STORED, WEIGHTS, four_storages
from support.train import Twin, assert_same, close, parameters, regression, samples

VERSION_1 = STORED / "version-1"


def test_a_sessions_checkpoint(build, any_device):
    """Three steps of SGD at 0.05 with momentum 0.9, twice the rate for the bias, and a moving average."""
    twin, velocities = Twin(), {"fc.w": 0, "out.b": 0}
    averages = {name: value.copy() for name, value in twin.values.items()}

    def step(number):
        for name, gradient in twin.gradients(samples(seed=number))[1].items():
            velocities[name] = 0.9 * velocities[name] + gradient
            twin.values[name] -= (0.1 if name == "out.b" else 0.05) * velocities[name]
            averages[name] = (averages[name] + twin.values[name]) / 2

    session = build(regression(init=False), any_device, ema_decay=0.5)
    session.load_checkpoint(VERSION_1 / "session.safetensors")
    for number in range(3):
        step(number)
    twin.assert_matches(session)
    with session.use_ema():
        for name, average in averages.items():
            close(session.read_param(name), average)
    step(3)
    session.step(samples(seed=3))
    twin.assert_matches(session)


def test_checkpoints_with_stored_weights_and_without_frozen_ones(build, any_device):
    session = build(four_storages({name: 0 * x for name, x in WEIGHTS.items()}), any_device)
    for path in KEPT_CHECKPOINTS:
        session.set_parameter("gain", 0 * GAIN)
        session.load_checkpoint(path)
        assert_same(parameters(session), WEIGHTS | {"gain": GAIN})


@pytest.mark.parametrize(
    "path", [pytest.param(KEPT_STORED, marks=runs_kept), KEPT_SPIRV], ids=["cpu", "spirv"]
)
def test_a_module_with_stored_weights(path, request):
    if path == KEPT_SPIRV:
        request.getfixturevalue("spirv")
    x = np.sin(np.arange(140.0)).reshape(2, 70)
    close(gk.load(path).run({"x": x})[0], x @ sum(WEIGHTS.values()).T * GAIN)


def test_a_fits_folder(any_device, tmp_path, caplog):
    """Two epochs of SGD at 0.01, of which the first validated best."""
    folder = shutil.copytree(VERSION_1 / "fit", tmp_path / "fit")
    builder = gk.LearnerBuilder(folder).with_file_checkpointer().num_epochs(3)
    learner = builder.build(regression(init=False), gk.Optimizer.sgd(0.01), device=any_device)
    twin, valid, losses = Twin(), samples(4, seed=9), []
    learner.load_model(folder / "checkpoints" / "best.safetensors")
    for epoch in range(3):
        losses.append((np.mean(twin.epoch(samples(12), 4, epoch)), twin.gradients(valid)[0]))
        if epoch == 0:
            twin.assert_matches(learner.session())
    session = learner.fit(gk.DataLoader(samples(12), batch_size=4), gk.DataLoader(valid, batch_size=4))
    twin.assert_matches(session)
    close([(each.train["loss"], each.valid["loss"]) for each in learner.history()], losses)
    assert [each.step for each in learner.history()] == [3, 6, 9]
    assert learner.history()[0].seconds == pytest.approx(0.8414438)
    assert "other settings" not in caplog.text


@pytest.mark.parametrize("name", ["config.json", "config.toml"])
def test_a_training_config(name):
    assert gk.TrainingConfig.load(VERSION_1 / name) == gk.TrainingConfig(
        device_config="cpu",
        learning_rate=3e-4,
        batch_size=16,
        epochs=7,
        weight_decay=0.05,
        grad_clip=None,
        beta1=0.8,
        beta2=0.99,
        eps=1e-6,
        scheduler="cosine(warmup=5)",
        track_metrics=False,
        log_interval=3,
        validation_split=0.25,
        early_stopping_patience=None,
        use_gradient_checkpointing=True,
        checkpoint_segment_size=4,
        mixed_precision="fp16",
        loss_scale=256.0,
    )


def test_tuning_records(caplog):
    spec = DeviceSpec("cpu", "AMD EPYC", "x86-64-v4", 1, 1.0, 1e4, 1e5)
    records = Records(spec, VERSION_1 / "tuning.jsonl", trials=True)
    settings = '{"columns": 192, "depth": 208, "strips": 2, "turned": [false, false]}'
    assert records.tuned(lambda: "5f46a3d83dc3a4bf") == ("default", {"b0792367aab2daf3": settings})
    assert [trial["us"] for trial in records.of_kind["trial"]] == [58.535, 60.293]
    assert len(records.runs_of("5f46a3d83dc3a4bf")) == 1 and not caplog.records
