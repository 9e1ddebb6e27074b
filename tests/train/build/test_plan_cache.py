import logging
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.build import plan_file, toolchain

from support.modules import KEPT
from support.train import Twin, close, regression, samples


def scaled(factor, start=1.0):
    g = gk.Graph()
    g.set_outputs([g.sum_all(g.parameter("x", [1], init=np.array([start])) * factor)])
    return g


def loss_of(session):
    session.step()
    return session.read_loss()


def test_the_key_holds_constants_but_no_parameter_values(any_device, tmp_path, caplog):
    path = tmp_path / "plans"
    found = []
    for graph in (scaled(2), scaled(3), scaled(3, start=5.0)):
        session = gk.build_session_cached(graph, path, device=any_device)
        found.append((session.from_cache, loss_of(session)))
    assert found == [(False, 2), (False, 3), (True, 15)]
    assert "stale (graph constants changed)" in caplog.text


@pytest.fixture(scope="module")
def good_bytes():
    return {}


@pytest.fixture
def filled(any_device, tmp_path, good_bytes):
    """The path of a cache that holds the step of `scaled(2)`."""
    path = tmp_path / "plans"
    if not good_bytes:
        gk.build_session_cached(scaled(2), path, device=any_device)
        good_bytes["file"] = path.read_bytes()
    path.write_bytes(good_bytes["file"])
    return path


def test_a_truncated_file_is_rebuilt_with_a_warning(any_device, filled, caplog):
    filled.write_bytes(filled.read_bytes()[:-40])
    session = gk.build_session_cached(scaled(2), filled, device=any_device)
    assert not session.from_cache and loss_of(session) == 2
    assert [record.levelname for record in caplog.records if "damaged" in record.message] == ["WARNING"]
    assert gk.build_session_cached(scaled(2), filled, device=any_device).from_cache


def test_no_changed_byte_gives_another_plan(filled):
    good, original, refused = filled.read_bytes(), plan_file.read_plans(filled), 0
    places = {*range(0, len(good), len(good) // 300), *range(80), *range(len(good) - 250, len(good))}
    for place in places:
        filled.write_bytes(good[:place] + bytes([good[place] ^ 0x41]) + good[place + 1 :])
        try:
            assert plan_file.read_plans(filled) == original
        except gk.DataError:
            refused += 1
    assert refused > len(places) / 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda patch: patch.setattr(toolchain, "_source_digest", lambda: "0" * 64),
            "gradkiln source changed",
        ),
        (lambda patch: patch.setattr(toolchain, "_version", lambda *_: "9"), "apache-tvm version was 0.27"),
        (lambda patch: patch.setattr(plan_file, "VERSION", 0), "its format is gradkiln-plans 2"),
        (lambda patch: patch.setenv("GRADKILN_DISABLE_PASSES", "fuse"), "disabled passes was none, is fuse"),
    ],
)
def test_a_miss_says_what_differed(any_device, filled, caplog, monkeypatch, change, named):
    change(monkeypatch)
    assert not gk.build_session_cached(scaled(2), filled, device=any_device).from_cache
    assert named in caplog.text


def test_a_path_that_cannot_be_written_only_warns(any_device, filled, caplog):
    for path in (filled / "below a file", filled.parent):
        caplog.clear()
        assert loss_of(gk.build_session_cached(scaled(2), path, device=any_device)) == 2
        assert "cannot write the plan cache" in caplog.text
    assert list(filled.parent.iterdir()) == [filled]


def test_another_optimizer_adds_a_plan_and_another_rate_does_not(any_device, filled, caplog):
    def hit(optimizer):
        return gk.build_session_cached(scaled(2), filled, device=any_device, optimizer=optimizer).from_cache

    with caplog.at_level(logging.INFO, "gradkiln"):
        hits = [hit(gk.Optimizer.adam(0.1)), hit(gk.Optimizer.adam(0.2, beta1=0.5)), hit(gk.Optimizer.sgd(9))]
    assert hits == [False, True, True]
    assert "optimizer kind was sgd, is adam" in caplog.text


WARM_START = """
    import sys
    import gradkiln as gk
    from support.train import regression, samples

    session = gk.build_session_cached(regression(), sys.argv[1], device=sys.argv[2])
    history = gk.Trainer(session).train(gk.DataLoader(samples(22), batch_size=4), 2)
    session.run(samples(), outputs=["pred"])
    heavy = [name for name in ("tvm", "egglog.bindings", "scipy", "rich") if name in sys.modules]
    print(session.from_cache, history.final_loss(), *heavy)
"""


def test_a_warm_start_trains_without_the_compiler(device, tmp_path, request):
    path = tmp_path / "plans"
    session = gk.build_session_cached(regression(), path, device=device)
    gk.Trainer(session).train(gk.DataLoader(samples(22), batch_size=4), 1)
    session.run(samples(), outputs=["pred"])
    command = [sys.executable, "-c", textwrap.dedent(WARM_START), path, device]
    done = subprocess.run(
        command, cwd=request.path.parent.parent, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    hit, loss, *heavy = done.stdout.split()
    assert (hit, heavy) == ("True", [])
    twin = Twin()
    close(float(loss), [np.mean(twin.epoch(samples(22), 4, epoch)) for epoch in range(2)][-1])


@pytest.mark.parametrize("name", ["weights.safetensors", "data.npy", "data.npz", "model.gkm"])
def test_other_work_at_the_path_is_not_replaced(any_device, tmp_path, name):
    from safetensors.numpy import save_file

    save_file({"w": np.ones(3)}, tmp_path / "weights.safetensors")
    np.save(tmp_path / "data.npy", np.ones(3))
    np.savez(tmp_path / "data.npz", x=np.ones(3))
    (tmp_path / "model.gkm").write_bytes(KEPT.read_bytes())
    before = (tmp_path / name).read_bytes()
    with pytest.raises(gk.DataError, match="another path"):
        gk.build_session_cached(regression(), tmp_path / name, device=any_device)
    assert (tmp_path / name).read_bytes() == before
