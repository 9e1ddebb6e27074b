import logging

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.export.combinations import Combinations
from gradkiln.deploy.export.signature import Signature
from gradkiln.deploy.module.archive import read_module
from gradkiln.deploy.module.routes import served
from gradkiln.train.build.bounds import Bounds

from support.modules import bounded_graph, bounded_inputs, check_bounded, exported


def centring(*shape):
    g = gk.Graph()
    x = g.input("x", shape)
    g.set_outputs([x - g.mean(x, tuple(range(1, len(shape))), True)])
    return g


def plans(g, sizes=None, bounds=None, inherited=None, seen=()):
    """The sizes of each, with the bounds as text."""
    found = Combinations(Signature(g, None), sizes, bounds, Bounds(g, inherited), seen).found
    return [[f"<={n}" if name in each.bounded else n for name, n in each.sizes.items()] for each in found]


def test_a_module_takes_any_size_up_to_its_bound(device, tmp_path):
    module = exported(bounded_graph(), tmp_path / "m", device, sizes={"batch": 3}, bounds={"seq": 5})
    module.run({"x": np.full((5, 3, 2), np.nan), "ids": [4, 4, 4]})
    for sizes in (1, 1), (4, 3), (5, 3), (2, 8):
        check_bounded(module.run(bounded_inputs(*sizes)), bounded_inputs(*sizes))


def test_a_session_of_ragged_batches_exports_a_few_plans(any_device, tmp_path):
    with gk.build_inference_session(centring(2, "seq"), device=any_device, bounds={"seq": 40}) as session:
        for length in range(1, 40):
            session.run({"x": np.ones((2, length))})
        gk.export(session, tmp_path / "stated")
    with gk.build_inference_session(centring(2, "seq"), device=any_device) as session:
        for length in range(33, 60):
            session.run({"x": np.ones((2, length))})
        gk.export(session, tmp_path / "automatic")
    for name, bound in ("stated", 40), ("automatic", 64):
        contents, x = read_module(tmp_path / name)[0], np.arange(2.0 * bound).reshape(2, bound)
        assert len(contents.variants) == 1 and served(contents) == {"seq": f"up to {bound}"}
        np.testing.assert_allclose(
            gk.load(tmp_path / name).run({"x": x})[0], x - x.mean(1)[:, None], atol=1e-4
        )


def test_sizes_count_though_their_plans_were_let_go(any_device, tmp_path, monkeypatch):
    monkeypatch.setattr("gradkiln.train.engine.engine._MOST_BOUND", 1)
    with gk.build_inference_session(centring(2, "seq"), device=any_device, bounds="exact") as session:
        for length in 5, 3:
            session.run({"x": np.ones((2, length))})
        gk.export(session, tmp_path / "m")
    assert served(read_module(tmp_path / "m")[0]) == {"seq": "only 3, 5"}


def test_the_keywords_come_before_the_sessions_bounds():
    g, one = centring("batch", "seq"), {"batch": 2}
    ragged = [{"batch": 5, "seq": length} for length in range(1, 101)]
    assert plans(g, one, seen=ragged) == [[2, "<=32"], [2, "<=64"], [2, "<=128"]]
    assert plans(g, one, seen=ragged[-1:]) == [[2, 100]]
    assert plans(g, one, "auto", seen=ragged[-1:]) == [[2, "<=128"]]
    assert plans(g, one, "exact", seen=ragged) == [[2, length] for length in range(93, 101)]
    assert plans(g, None, inherited={"seq": 9}) == [[rows, "<=9"] for rows in (1, 8, 32)]
    assert plans(g, None, inherited={"batch": 4, "seq": [1, 9]}) == [[4, 1], [4, "<=9"]]
    assert plans(g, one, {"seq": 7}, {"seq": 9}, ragged) == [[2, "<=7"]]
    assert plans(g, one | {"seq": 4}, None, {"seq": 9}, ragged) == [[2, 4]]
    assert plans(g, one | {"seq": 4}, {"seq": 7}) == [[2, 4], [2, "<=7"]]
    assert plans(g, one | {"seq": 5}, {"seq": "auto"}) == [[2, 5], [2, "<=8"]]
    for bounds, message in [
        ({"sq": 8}, "did you mean 'seq'"),
        ({"seq": 0}, "at least 1"),
        ({"seq": 2**31}, "needs values from 1"),
        ("auto", r"or its bound \(bounds="),
        (8, "bounds is"),
    ]:
        with pytest.raises(gk.InputError, match=message):
            plans(g, one, bounds)


def test_automatic_bounds_are_combined_only_as_they_were_met():
    seen = [{"h": 60, "w": 9}, {"h": 9, "w": 60}]
    assert plans(centring(2, "h", "w"), seen=seen) == [["<=16", "<=64"], ["<=64", "<=16"], ["<=64", "<=64"]]


def test_a_recent_size_that_the_bound_cannot_serve_gets_an_exact_plan():
    g = gk.Graph()
    x = g.input("x", [2, "n"])
    g.set_outputs([g.mean(x, 1, True) * g.random_uniform([12 - x.shape[1]])])
    assert plans(g, bounds={"n": 8}, seen=[{"n": 5}, {"n": 9}]) == [["<=8"], [5]]


def test_an_operator_that_needs_exact_sizes_gets_them_and_is_named(any_device, tmp_path, caplog):
    g = gk.Graph()
    y = g.interpolate(g.input("x", [1, 1, "height", 2]), [3, 2], "linear")
    g.set_outputs([y + g.mean(g.input("extra", [1, "count"]))])
    with caplog.at_level(logging.WARNING, "gradkiln"):
        module = exported(g, tmp_path / "m", any_device, bounds={"height": 6, "count": 6})
    reason = r"interpolate at test_bounded_exports.py:\d+ is worked out for each size$"
    assert "takes 'height' only at the values" in caplog.text and "interpolate" in caplog.text
    (got,) = module.run({"x": np.ones((1, 1, 6, 2)), "extra": [[1, 2, 6]]})
    np.testing.assert_allclose(got, np.full((1, 1, 3, 2), 4), rtol=1e-6)
    with pytest.raises(
        gk.InputError, match=f"count<=6, height=6. It serves no other height, because {reason}"
    ):
        module.run({"x": np.ones((1, 1, 5, 2)), "extra": [[1]]})
    assert b"g.interpolate" not in (tmp_path / "m").read_bytes()


def test_a_size_that_the_trace_did_not_allow_is_refused(any_device, tmp_path):
    torch = pytest.importorskip("torch")
    from support.importers import Lambda

    model = Lambda(lambda m, x: x.softmax(1) if x.shape[1] > 3 else x)
    g = gk.from_torch(model, torch.ones(2, 5), named_sizes={"inputs.0": {1: "seq"}})
    module, x = exported(g, tmp_path / "m", any_device, bounds={"seq": 9}), torch.arange(8.0).view(2, 4)
    np.testing.assert_allclose(module.run({"inputs.0": x.numpy()})[0], model(x), atol=1e-6)
    with pytest.raises(
        gk.InputError, match=r"cannot take seq=3: from_torch .*traced a path that needs seq > 3"
    ):
        module.run({"inputs.0": np.ones((2, 3))})


def test_a_large_input_below_its_bound_is_not_read_in_place(need, tmp_path):
    module = exported(centring(3, "n"), tmp_path / "m", need("cpu"), bounds={"n": 4096})
    for n in 4096, 3001, 4096, 7:
        x = np.random.default_rng(n).standard_normal((3, n), "float32")
        np.testing.assert_allclose(module.run({"x": x})[0], x - x.mean(1, "float64")[:, None], atol=1e-5)
