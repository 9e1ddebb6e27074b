"""A step that meets an id out of range on the device is as if it had never been asked for."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.cli.workloads import WORKLOADS
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.ir.state import slots

from support.train import assert_same, parameters


def shifted():
    g = gk.Graph()
    tokens = g.input("tokens", [3, 5], "int32")
    h = g.reshape(gk.nn.Embedding(g, "table", 11, 7)(tokens[:, :-1]), [12, 7])
    logits = gk.nn.Linear(g, "head", 7, 11)(g.dropout(gk.nn.BatchNorm(g, "norm", 7)(h), 0.2))
    g.set_outputs([g.cross_entropy_loss(logits, g.reshape(tokens[:, 1:], [12]))])
    return g


def batch(seed, bad=False, rows=3):
    tokens = np.random.default_rng(seed).integers(0, 11, (rows, 5))
    if bad:
        tokens[-2, 2] = 11
    return {"tokens": tokens}


def saved(session, path):
    session.save_checkpoint(path)
    from safetensors import safe_open

    with safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in list(file.keys())} | file.metadata()


@pytest.mark.parametrize(("precision", "accumulate"), [("fp32", 1), ("fp16", 3)])
def test_a_bad_step_and_those_behind_it_change_nothing(build, device, tmp_path, precision, accumulate):
    optimizer = gk.Optimizer.adam(0.1).with_accumulation(accumulate)
    hit, spared = pair = [
        build(shifted(), device, optimizer=optimizer, ema_decay=0.5, precision=precision, reduction="mean")
        for _ in range(2)
    ]
    for session in pair:
        session.set_schedule(gk.schedules.exponential(0.7))
        for seed in range(4):
            session.step(batch(seed))
    hit.step(batch(9, bad=True))
    for _ in range(4):
        hit.step(batch(8))
        hit.step()
    with pytest.raises(gk.InputError, match=r"out of range(.|\n)*changed nothing"):
        hit.wait()
    for steps in (0, 5):
        for session in pair:
            for seed in range(steps):
                session.step(batch(seed))
        assert_same(saved(hit, tmp_path / "hit"), saved(spared, tmp_path / "spared"))


def test_a_bad_backward_pass_keeps_no_gradients_and_moves_no_statistics(build, any_device):
    session = build(shifted(), any_device)
    before = parameters(session)
    session.backward(batch(0, bad=True))
    with pytest.raises(gk.InputError, match="out of range"):
        session.wait()
    with pytest.raises(gk.InputError, match="no gradients"):
        session.read_param_grad("head.weight")
    assert_same(parameters(session), before)


def test_a_schedule_set_before_the_fault_is_seen_starts_where_it_was_told_to(build, any_device, tmp_path):
    hit, spared = pair = [build(shifted(), any_device) for _ in range(2)]
    hit.step(batch(0, bad=True))
    for session in pair:
        session.set_schedule(gk.schedules.exponential(0.5), step=2)
    hit.step(batch(1))
    with pytest.raises(gk.InputError, match="out of range"):
        hit.wait()
    for session in pair:
        session.step(batch(2))
    assert_same(saved(hit, tmp_path / "hit"), saved(spared, tmp_path / "spared"))


def test_a_trainer_stops_at_the_last_good_step(build, gpu_like, tmp_path):
    hit, spared = (build(shifted(), gpu_like) for _ in range(2))
    good, later = batch(0, rows=9)["tokens"], batch(1, rows=30)["tokens"]
    tokens = np.concatenate([good, batch(2, bad=True)["tokens"], later])

    def train(session, rows):
        loader = gk.DataLoader({"tokens": rows}, batch_size=3, shuffle=False)
        return gk.Trainer(session, gk.TrainConfig(log_interval=0)).train(loader, 1 + 2 * (rows is tokens))

    with pytest.raises(gk.InputError, match="out of range"):
        train(hit, tokens)
    train(spared, good)
    assert train(hit, later) == train(spared, later)
    assert_same(saved(hit, tmp_path / "hit"), saved(spared, tmp_path / "spared"))


def test_a_session_that_shares_the_parameters_hears_of_it(build, any_device):
    session = build(shifted(), any_device)
    reader = build(shifted(), any_device, share=session)
    session.step(batch(0, bad=True))
    with pytest.raises(gk.InputError, match="out of range"):
        reader.read_param("head.weight")
    session.wait()


def test_a_cache_keeps_its_contents_in_a_session_and_in_a_module(any_device, tmp_path):
    g = gk.Graph()
    rows = g.embedding(g.input("id", [1, 1, 1], "int32") + 1, g.parameter("table", [3, 2], np.ones(6)))
    g.set_outputs([g.kv_cache("cache", rows, g.input("at", [], "int32"), 2)])
    session = gk.build_inference_session(g, device=any_device)
    gk.export(session, tmp_path / "model.gkm")
    for model in (session, gk.load(tmp_path / "model.gkm")):
        model.run({"id": [0], "at": 0})
        with pytest.raises(gk.InputError, match="out of range"):
            model.run({"id": [2], "at": 0})
        np.testing.assert_array_equal(model.run({"id": [0], "at": 1})[0], np.ones((1, 1, 2, 2)))


def test_ids_that_the_host_has_checked_need_no_guard():
    g = WORKLOADS["chargpt"].graph()
    module = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(g))
    assert slots.FAULT not in read(module).results
