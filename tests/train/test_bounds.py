import dataclasses
import logging
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.analysis.size_info import tensor_type
from gradkiln.train.build.bounds import Bounds
from gradkiln.train.data.sources import BatchSource
from gradkiln.train.learner.folder.digests import digest_of
from gradkiln.train.session import engine_of

from programs import ragged_fit
from programs.killed_fit import At
from programs.ragged_fit import WORDS, batch_of, fitted, tagger
from support.train import assert_same, risen


def plans(session):
    return engine_of(session).compiler.cache.compiled


def weights(session):
    return {name: session.read_param(name) for name in session.param_names()}


def assert_close(got, want):
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-6, err_msg=name)


def test_one_plan_trains_as_a_plan_for_each_size_does(device):
    optimizer = gk.Optimizer.sgd(0.5).with_accumulation(2)
    bounded, exact = (
        gk.build_session(tagger(), device=device, optimizer=optimizer, bounds=bounds)
        for bounds in ({"batch": 4, "seq": 9}, "exact")
    )
    for sizes in (4, 9), (1, 1), (3, 5), (4, 9):
        for session in bounded, exact:
            session.step(batch_of(*sizes))
        assert bounded.read_output(1).shape == (*sizes, WORDS)
        assert_close(*({n: each.read_output(n) for n in (0, 1)} for each in (bounded, exact)))
    assert_close(weights(bounded), weights(exact))
    assert (plans(bounded), plans(exact)) == (1, 3)


def test_by_default_lengths_have_bounds_and_batches_do_not():
    bounds = Bounds(tagger())
    lengths = 1, 2, 3, 16, 17, 129, 257, 512, 513, 1025, 5000
    found = [bounds.of({"batch": 7, "seq": length}) for length in lengths]
    assert found == [{}, *({"seq": n} for n in (2, 4, 16, 32, 192, 384, 512, 640, 1280, 5120))]
    assert Bounds(tagger(), "auto").of({"batch": 7, "seq": 9}) == {"batch": 8, "seq": 16}
    assert Bounds(tagger(), {"seq": [40, 10]}).of({"batch": 7, "seq": 10}) == {"seq": 10}


def test_on_a_gpu_small_bounds_rise_while_the_inputs_stay_small():
    def found(g, given, **sizes):
        bounds = Bounds(g, given, spec_for("sm_90"))
        built = sizes | bounds.of(sizes)
        for name, x in g.inputs.items():
            assert bounds.room(name, tensor_type(x, sizes)) == tensor_type(x, built)
        return built["seq"]

    g = tagger()
    assert {found(g, None, batch=16, seq=n) for n in range(2, 513)} == {128, 192, 256, 384, 512}
    assert [found(g, None, batch=n, seq=9) for n in (1, 17, 64, 65, 4000)] == [128, 64, 32, 16, 16]
    assert found(g, None, batch=16, seq=1) == 1
    assert found(g, {"batch": 64}, batch=3, seq=9) == 32
    assert found(g, {"seq": [10, 40]}, batch=3, seq=9) == 10
    g.input("mask", ["batch", "seq", "seq"], "bool")
    assert found(g, None, batch=2, seq=9) == 32
    g.input("positions", [1, "seq"], "int32")
    assert found(g, None, batch=2, seq=9) == 16


def test_a_bound_does_not_rise_to_where_a_tensor_is_large_or_fits_no_buffer():
    g, card = gk.Graph(), spec_for("sm_90")
    x = gk.nn.Embedding(g, "words", WORDS, 2)(g.input("ids", ["batch", "seq"], "int32"))
    g.set_outputs([g.mean(gk.nn.Linear(g, "head", 2, 50257)(x))])
    specs = (
        card,
        dataclasses.replace(card, max_buffer_bytes=2**27),
        dataclasses.replace(card, max_buffer_bytes=2**20),
    )
    assert [Bounds(g, None, spec).of({"batch": 16, "seq": 7})["seq"] for spec in specs] == [64, 32, 8]


@pytest.mark.parametrize(
    ("bounds", "problem"),
    [
        ({"sq": 8}, "unknown size .*did you mean 'seq'"),
        ({"seq": 0}, "a bound on 'seq'.* at least 1"),
        ({"seq": []}, "a bound on 'seq'"),
        ({"seq": "any"}, "a bound on 'seq'"),
        (128, "bounds is"),
    ],
)
def test_bad_bounds_are_refused(bounds, problem):
    with pytest.raises(gk.InputError, match=problem):
        gk.build_session(tagger(), device="cpu", bounds=bounds)


def test_a_size_past_its_bound_is_refused_and_changes_nothing(any_device):
    session = gk.build_inference_session(tagger(), device=any_device, bounds={"seq": 6})
    session.step(batch_of(2, 5))
    before = session.read_output(1)
    for call in session.step, session.run, lambda batch: session.set_input("ids", batch["ids"]):
        with pytest.raises(gk.InputError, match="'seq' is 7, which is past its bound of 6"):
            call(batch_of(2, 7))
    session.run(batch_of(2, 3))
    session.step()
    np.testing.assert_array_equal(session.read_output(1), before)


def test_a_size_at_which_the_graph_is_wrong_is_refused_though_its_bound_is_right(any_device):
    g = gk.Graph()
    x = g.input("x", [2, "n"])
    g.set_outputs([g.sum(g.reshape(x, [2, -1, 2]), 2)[:, :2]])
    session = gk.build_inference_session(g, device=any_device, bounds={"n": 9})
    for n in 4, 8:
        x = np.arange(2.0 * n).reshape(2, n)
        np.testing.assert_array_equal(session.run({"x": x})[0], x.reshape(2, -1, 2).sum(2)[:, :2])
    assert plans(session) == 1
    for n, problem in (5, "reshape"), (2, "do not fit axis 1"):
        with pytest.raises(gk.ShapeError, match=problem):
            session.run({"x": np.ones((2, n))})


def test_a_computed_index_is_checked_against_the_true_size(device):
    g = gk.Graph()
    x, ids = g.input("x", [1, "n"]), g.input("ids", [1, "m"], "int32")
    g.set_outputs([g.take(x, ids - 20, 1)])
    session = gk.build_inference_session(g, device=device, bounds={"n": 8, "m": 8})
    assert session.run({"x": [[1, 2, 3]], "ids": [[22, 17]]})[0].tolist() == [[[3, 1]]]
    with pytest.raises(gk.InputError, match="out of range"):
        session.run({"x": [[1, 2, 3]], "ids": [[23, 20]]})


def test_an_operator_that_needs_exact_sizes_gets_them_and_is_named(any_device):
    g = gk.Graph()
    g.set_outputs(
        [g.sum(g.interpolate(g.input("x", [1, 1, "height", 2]), [3, 2], "linear") * g.parameter("w", [], 1))]
    )
    session, report = gk.build_session_with_report(g, device=any_device)
    for height in 5, 6:
        assert session.run({"x": np.ones((1, 1, height, 2))})[0] == pytest.approx(6)
    assert plans(session) == 2
    (reason,) = report.exact_sizes
    assert reason.startswith("interpolate is worked out for each size") and "test_bounds.py" in reason


def test_so_is_one_whose_size_falls_as_a_name_rises(any_device):
    g = gk.Graph()
    (length,) = g.input("x", ["length"]).shape
    g.set_outputs([g.sum(g.inputs["x"]) * g.constant(np.arange(10.0))[length:]])
    session = gk.build_inference_session(g, device=any_device, bounds="auto")
    np.testing.assert_array_equal(session.run({"x": np.ones(5)})[0], 5 * np.arange(5, 10))
    (reason,) = engine_of(session).compiler.report.exact_sizes
    assert reason.startswith("slice has the size") and "test_bounds.py" in reason


def test_arrays_of_one_size_get_an_exact_plan(any_device):
    session = gk.build_session(tagger(), device=any_device)
    gk.Trainer(session).train(gk.DataLoader(batch_of(8, 5), batch_size=4), 1)
    assert [bound.entry.bounds for bound in engine_of(session).bound.values()] == [()]


def test_changing_batches_are_told_of_bounds(any_device, caplog, monkeypatch):
    monkeypatch.setattr("gradkiln.train.engine.engine._SIZES_BEFORE_WARNING", 2)
    session = gk.build_inference_session(tagger(), device=any_device)
    with caplog.at_level(logging.WARNING, "gradkiln"):
        for length in 3, 4, 5:
            session.run(batch_of(2, length))
        assert not caplog.text
        session.run(batch_of(3, 5))
    assert 'bounds="auto"' in caplog.text


@pytest.fixture
def fit(tmp_path, any_device, monkeypatch):
    monkeypatch.setattr("gradkiln.train.learner.fit.draw_curves", lambda *_: None)
    monkeypatch.setattr("gradkiln.train.loop.LONGEST_RUN", 1)

    return lambda name, *given, **keywords: fitted(tmp_path / name, any_device, *given, **keywords)


def test_metrics_count_only_the_true_rows(fit):
    bounded, exact = fit("bounded", {"batch": 5, "seq": 9}), fit("exact", "exact")
    assert plans(bounded.session()) == 2
    for got, want in zip(bounded.history(), exact.history(), strict=True):
        assert got.train == pytest.approx(want.train, rel=1e-4)
        assert got.valid == pytest.approx(want.valid, rel=1e-4)


def fail():
    raise RuntimeError("stopped")


def test_a_data_set_of_one_length_gets_exact_plans_wherever_it_is_resumed(fit, any_device):
    def loader():
        reused = batch_of(4, 5)

        def batcher(items):
            for name, array in batch_of(4, 5, items[0]).items():
                reused[name][:] = array
            return batch_of(4, 7) if items[0] == 20 else reused

        return gk.DataLoader.from_dataset(range(28), batcher, batch_size=4, shuffle=False)

    whole = fit("whole", None, loader=loader)
    entries = [bound.entry for bound in engine_of(whole.session()).bound.values()]
    assert {(entry.kind, entry.built["seq"]) for entry in entries} == {
        (kind, length) for kind in ("step", "run") for length in (5, risen(8, any_device))
    }
    assert_close(weights(whole.session()), weights(fit("exact", "exact", loader=loader).session()))
    with pytest.raises(RuntimeError, match="stopped"):
        fit("cut", None, At(12, fail), loader=loader)
    assert_same(fit("cut", None, loader=loader).model(), whole.model())


def test_a_resumed_epoch_has_no_more_threads_on_the_data_set_than_it_was_given(any_device):
    makers, alive = set(), []

    def batcher(items):
        makers.add(threading.current_thread())
        alive.append(sum(maker.is_alive() for maker in makers))
        return batch_of(4, 5, items[0])

    loader = gk.DataLoader.from_dataset(range(28), batcher, batch_size=4, workers=1)
    source = BatchSource(gk.build_session(tagger(), device=any_device), loader)
    assert len(list(source.epoch(0, 8, lambda: 1))) == 5
    assert set(alive) == {1}


def test_batches_that_are_only_looked_at_use_up_no_global_random_numbers(any_device):
    generators = [(random.seed, random.random), (np.random.seed, np.random.random)]
    if torch := sys.modules.get("torch"):
        generators.append((torch.manual_seed, lambda: torch.rand(()).item()))

    def restart():
        for seed, _ in generators:
            seed(0)

    def batcher(items):
        drawn.append([draw() for _, draw in generators])
        return batch_of(4, 5, items[0])

    loader, drawn = gk.DataLoader.from_dataset(range(28), batcher, batch_size=4), []
    restart()
    list(loader)
    wanted = drawn[:5]
    restart()
    digest_of(loader, "training", "x", "labels", {})
    list(BatchSource(gk.build_session(tagger(), device=any_device), loader).epoch(0, 8, lambda: 1))
    assert drawn[-5:] == wanted


def test_a_ragged_fit_that_is_killed_resumes_to_the_same_bits(fit, tmp_path, any_device):
    whole = fit("whole", "auto")
    for step in "9", "5":
        command = [sys.executable, ragged_fit.__file__, str(tmp_path / "cut"), any_device, step]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == -9, run.stderr
    never = At(24, fail)
    resumed = fit("cut", "auto", never)
    assert 0 < never.left < 24
    assert_same(resumed.model(), whole.model())
    assert [(r.train, r.valid) for r in resumed.history()] == [(r.train, r.valid) for r in whole.history()]
