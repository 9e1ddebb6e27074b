import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.export import export
from gradkiln.deploy.module.archive import read_module
from gradkiln.deploy.module.targets import target_spec
from gradkiln.frontend.analysis import parameter_info
from gradkiln.train.build.tuning_records import Records

from support.modules import (
    KEPT,
    KEPT_WEIGHTS,
    exported,
    in_smallest_environment,
    kept_inputs,
    kept_outputs,
    runs_kept,
)
from support.paths import DOCS

RUN = """
import numpy as np, gradkiln as gk
module, x = gk.load(sys.argv[1]), np.load(sys.argv[2])
np.savez(sys.argv[3], *(module.run({'x "é.名': x[:rows]})[0] for rows in (1, 4, 11)))
"""


def classifier(name="x"):
    g = gk.Graph()
    x, labels = g.input(name, ["batch", 13]), g.input("labels", ["batch"], dtype="int32")
    hidden = gk.nn.BatchNorm(g, "norm", 9)(g.matmul_bt(x, g.parameter("it's/w.0", [9, 13], init=0.1)))
    logits = gk.nn.Linear(g, "head", 9, 3)(g.relu(hidden))
    g.set_outputs({"loss": g.cross_entropy_loss(logits, labels), "logits": logits})
    return g


def classifier_logits(x, w):
    hidden = (x.astype("float64") @ w["it's/w.0"].T - w["norm.running_mean"]) / np.sqrt(
        w["norm.running_var"] + 1e-5
    )
    return np.maximum(hidden * w["norm.weight"] + w["norm.bias"], 0) @ w["head.weight"] + w["head.bias"]


def test_a_trained_model_gives_the_sessions_outputs_in_a_new_process(device, tmp_path):
    name, random = 'x "é.名', np.random.default_rng(0)
    x = random.standard_normal((11, 13), "float32")
    with gk.build_session(classifier(name), device=device, optimizer=gk.Optimizer.sgd(0.5)) as session:
        for _ in range(5):
            session.step({name: x, "labels": np.arange(11) % 3})
        gk.export(session, tmp_path / "m", outputs=["logits"], sizes={"batch": 4})
        (want,) = session.run({name: x}, outputs=["logits"])
        weights = {each: session.read_param(each) for each in session.param_names()}
        session.step({name: x, "labels": np.arange(11) % 3})
        session.save_checkpoint(tmp_path / "later")
        (later,) = session.run({name: x}, outputs=["logits"])
    np.testing.assert_allclose(want, classifier_logits(x, weights), atol=1e-5)
    np.save(tmp_path / "x.npy", x)
    in_smallest_environment(device, RUN, tmp_path / "m", tmp_path / "x.npy", tmp_path / "y.npz")
    with np.load(tmp_path / "y.npz") as found:
        for got, rows in zip(found.values(), (1, 4, 11), strict=True):
            np.testing.assert_allclose(got, want[:rows], atol=1e-5)
    assert np.abs(later - want).max() > 1e-2
    (got,) = gk.load(tmp_path / "m", weights=tmp_path / "later").run({name: x, "labels": None})
    np.testing.assert_allclose(got, later, atol=1e-5)


def built(g, target, precision="fp32", outputs=None, sizes=None):
    """The contents before they are written, while dispatches still name their operators."""
    spec = target_spec(target)

    def read(weights):
        return {weight.name: parameter_info.initial_value(g, weight.name, 0) for weight in weights}

    return export.build(export.Source(g, precision, read, Records(spec)), outputs, sizes, spec)[0]


def operators(plan):
    return [op for dispatch in plan.dispatches for kernel in dispatch.operators for op in kernel]


def test_what_depends_only_on_weights_is_computed_once_for_all_sizes(need):
    contents = built(classifier(), need("cpu"), "bf16", ["logits"], {"batch": [2, 3]})
    assert "rsqrt" in operators(contents.folding)
    # The transposed half of one weight, the half of the other, and batch norm's scale.
    assert sorted(contents.folded) == [4 * 9, 2 * 28, 2 * 118]
    for variant in contents.variants:
        assert "rsqrt" not in operators(variant.plan) and operators(variant.plan).count("mul") == 1
        read = {b.slot for b in variant.plan.buffers if b.slot and b.slot.startswith("weight:")}
        names = {contents.weights[int(slot.partition(":")[2])].name for slot in read}
        assert names == {"norm.running_mean", "norm.bias", "head.bias"}


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_a_narrow_precision_rounds_as_the_session_does(any_device, tmp_path, precision):
    g = gk.Graph()
    table = g.parameter("table", [7, 33], init=np.random.default_rng(0).normal(size=(7, 33)))
    g.set_outputs([g.matmul_bt(g.embedding(g.input("ids", [5], dtype="int32"), table), table)])
    ids = {"ids": [6, 0, 3, 3, 1]}
    with gk.build_inference_session(g, device=any_device, precision=precision) as session:
        gk.export(session, tmp_path / "m")
        (want,), weights = session.run(ids), session.read_param("table").astype("float64")
    assert np.abs(want - weights[ids["ids"]] @ weights.T).max() > 1e-3
    np.testing.assert_allclose(gk.load(tmp_path / "m").run(ids)[0], want, atol=2e-5)


def test_rows_that_interact_are_served_only_as_built(any_device, tmp_path):
    g = gk.Graph()
    x = g.input("x", ["batch", 3])
    g.set_outputs([x - g.mean(x, 0)])
    module, x = (
        exported(g, tmp_path / "m", any_device, sizes={"batch": [2, 5]}),
        np.arange(15.0).reshape(5, 3),
    )
    for rows in (2, 5):
        np.testing.assert_allclose(module.run({"x": x[:rows]})[0], x[:rows] - x[:rows].mean(0), atol=1e-6)
    with pytest.raises(gk.InputError, match=r"built for batch=2; batch=5.*mean at test_export.py:\d+ mixes"):
        module.run({"x": x[:4]})


def test_a_flat_array_gives_one_named_size_at_most(any_device, tmp_path):
    g = gk.Graph()
    x, gain = g.input("x", ["batch", "seq"]), g.input("gain", ["batch", 1])
    g.set_outputs({"centred": x - g.mean(x, 1, True), "scaled": x * gain})
    sizes = {"batch": 2, "seq": 4}
    module = exported(g, tmp_path / "m", any_device, outputs="centred", sizes=sizes)
    with pytest.raises(gk.InputError, match=r"'x' needs the shape \[batch, seq\], but got \[8\]"):
        module.run({"x": np.arange(8)})
    module = exported(g, tmp_path / "m", any_device, outputs="scaled", sizes=sizes)
    assert module.run({"x": np.arange(8), "gain": [1, 2]})[0].tolist() == [[0, 1, 2, 3], [8, 10, 12, 14]]


def test_every_kind_of_array_is_padded_and_chunked(any_device, tmp_path):
    g = gk.Graph()
    x, keep, scale = g.input("x", [3, "n"]), g.input("keep", ["n"], dtype="bool"), g.input("scale", [])
    w = g.parameter("w", [2], init=[1.0, 2.0])
    y = g.where(keep, x * scale, 0.0)
    g.set_outputs([y, g.reshape(g.transpose(y > 0), [-1]), g.argmax(x, 0), g.exp(w), scale * 2])
    module = exported(g, tmp_path / "m", any_device, sizes={"n": [2, 7]})
    for rows in (1, 7, 9, 19):
        x, keep = np.random.default_rng(rows).normal(size=(3, rows)), np.arange(rows) % 3 > 0
        y = np.where(keep, x * 3, 0).astype("float32")
        wanted = [
            y,
            (y > 0).T.reshape(-1),
            x.argmax(0).astype("int32"),
            np.exp([1, 2], dtype="f"),
            np.float32(6),
        ]
        for got, want in zip(module.run({"scale": 3, "keep": keep, "x": x}), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def test_state_draws_and_faults_go_on_as_in_the_session(any_device, tmp_path):
    g = gk.Graph()
    at = g.input("at", [], dtype="int32")
    cache = g.kv_cache("cache", g.input("x", [1, 1, 1, 2]) + g.random_uniform([2]), at, 4)
    g.set_outputs([cache, g.embedding(at * 2, g.parameter("table", [5, 1], init=1.0))])
    with gk.build_inference_session(g, device=any_device, seed=5) as session:
        session.run({"x": [1, 2], "at": 0})
        gk.export(session, tmp_path / "m")
        module = gk.load(tmp_path / "m")
        module.set_weights({"table": np.ones((5, 1))})
        for at in (1, 2):
            np.testing.assert_array_equal(
                *(each.run({"x": [3, 4], "at": at})[0] for each in (module, session))
            )
    with pytest.raises(gk.InputError, match="a computed id is out of range"):
        module.run({"x": [3, 4], "at": 3})
    cache = module.run({"x": [3, 4], "at": 0})[0][0, 0]
    assert cache[:3].all() and not cache[3].any()


def test_a_module_is_built_for_a_gpu_that_is_not_there(any_device, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    with gk.build_inference_session(classifier(), device=any_device) as session:
        gk.export(session, tmp_path / "m", ["logits"], {"batch": 3}, target="cuda:sm_89")
    contents, _ = read_module(tmp_path / "m")
    assert str(contents.target) == "cuda:sm_89"
    for plan in contents.plans:
        assert plan.kernels
        for code in plan.kernels:
            assert plan.binaries[code.binary].startswith(b"\x7fELF")
            assert code.name.encode() in plan.binaries[code.binary]


def test_a_bad_export_says_why_and_keeps_the_old_file(any_device, tmp_path):
    g = gk.Graph()
    g.set_outputs({"y": g.input("x", ["batch", 2]) * g.parameter("unset", [2])})
    (tmp_path / "m").write_text("old")
    with gk.build_inference_session(g, device=any_device) as session:
        for keywords, message in [
            ({}, "no value for the parameter 'unset'"),
            ({"outputs": ["z"]}, "unknown output 'z'"),
            ({"outputs": []}, "one output or more"),
            ({"target": "cuda:ampere"}, "unknown target"),
            ({"target": "cuda:sm_61"}, "sm_75 or later"),
            ({"format": "dll"}, "unknown format"),
        ]:
            with pytest.raises(gk.GradkilnError, match=message):
                gk.export(session, tmp_path / "m", **keywords)
    with pytest.raises(gk.InputError, match="takes a Session"):
        gk.export(g, tmp_path / "m")
    assert os.listdir(tmp_path) == ["m"] and (tmp_path / "m").read_text() == "old"


@runs_kept
def test_weights_that_do_not_fit_are_all_named_and_change_nothing(tmp_path):
    module, inputs = gk.load(KEPT), kept_inputs(3)
    with pytest.raises(
        gk.InputError, match=r"(?s)missing: 'table'.*not in the model: 'b'.*'w' needs.*\[16, 5\]"
    ):
        module.set_weights({"w": KEPT_WEIGHTS["w"].T, "b": [1]})
    with pytest.raises(gk.InputError, match="'table' needs shape"):
        module.set_weights({"w": KEPT_WEIGHTS["w"] * 2, "table": [1]})
    np.savez(tmp_path / "pickled.npz", w=np.array([{}]))
    with pytest.raises(gk.DataError, match="never unpickled"):
        module.set_weights(tmp_path / "pickled.npz")
    np.testing.assert_allclose(module.run(inputs)[0], kept_outputs(inputs), atol=2e-5)
    new = {name: 1 - array for name, array in KEPT_WEIGHTS.items()}
    np.savez(tmp_path / "new.npz", **new)
    module.set_weights(tmp_path / "new.npz")
    np.testing.assert_allclose(module.run(inputs, "y")[0], kept_outputs(inputs, new), atol=2e-5)


@runs_kept
def test_weights_come_in_half_types_too(tmp_path):
    w, table = np.arange(-40, 40, dtype="<f4").reshape(5, 16) / 64, KEPT_WEIGHTS["table"].astype("<f2")
    entries = {
        "w": {"dtype": "BF16", "shape": w.shape, "data_offsets": [0, 160]},
        "table": {"dtype": "F16", "shape": table.shape, "data_offsets": [160, 230]},
    }
    header, inputs = json.dumps(entries).encode(), kept_inputs(3)
    data = len(header).to_bytes(8, "little") + header + w.view("<u2")[:, 1::2].tobytes() + table.tobytes()
    (tmp_path / "w").write_bytes(data)
    (got,) = gk.load(KEPT, weights=tmp_path / "w").run(inputs)
    np.testing.assert_allclose(got, kept_outputs(inputs, {"w": w, "table": table}), atol=2e-5)
    (tmp_path / "w").write_bytes(data[:-1])
    with pytest.raises(gk.DataError, match="damaged"):
        gk.load(KEPT, weights=tmp_path / "w")


def test_the_pages_example_runs(any_device, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKILN_DEVICE", any_device)
    monkeypatch.chdir(tmp_path)
    page, names = (DOCS / "guide" / "modules.md").read_text(), {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    (want,) = names["session"].run({"x": np.ones((100, 20))}, ["logits"])
    np.testing.assert_allclose(names["scores"], want, atol=1e-5)


@runs_kept
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((16, 3))}, r"takes 'x' \[batch, 16\], 'ids' \[batch\], but got \[16, 3\], \[3\]"),
        ({"ids": [1, 2]}, "but got"),
        ({"x": np.zeros((0, 16)), "ids": np.zeros(0, int)}, "but got"),
        ({"ids": [1, 7, 2]}, "input 'ids': id 7 is out of range"),
        ({"ids": [1.0, 2.0, 3.0]}, "takes integers"),
        ({"x": "text"}, "real numbers"),
        ({"idz": [1]}, "did you mean 'ids'"),
        ({"ids": None}, "no value for the input 'ids'"),
    ],
)
def test_bad_inputs_are_refused(change, message):
    inputs = {name: value for name, value in (kept_inputs(3) | change).items() if value is not None}
    with pytest.raises(gk.InputError, match=message):
        gk.load(KEPT).run(inputs)


@runs_kept
def test_any_layout_is_taken_and_results_are_the_callers():
    inputs = kept_inputs(6)
    x, want = inputs["x"], kept_outputs(inputs)
    with gk.load(KEPT) as module:
        forms = [x.tolist(), x.reshape(-1), np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2]]
        for form in forms:
            np.testing.assert_allclose(module.run(inputs | {"x": form})[0], want, atol=2e-5)
        with ThreadPoolExecutor(4) as pool:
            rows = list(
                pool.map(lambda n: module.run({"x": x[n], "ids": inputs["ids"][n]})[0], [*range(6)] * 50)
            )
        np.testing.assert_allclose(np.concatenate(rows), np.tile(want, (50, 1)), atol=2e-5)
    with pytest.raises(gk.InputError, match="closed"):
        module.run(inputs)


@runs_kept
def test_large_inputs_are_read_wherever_they_lie():
    module, inputs = gk.load(KEPT), kept_inputs(4096)
    x, want = inputs["x"], kept_outputs(inputs)
    unaligned = np.frombuffer(bytearray(b"\0" + x.tobytes()), "float32", offset=1)
    for given in (x.copy(), np.frombuffer(x.tobytes(), "float32"), unaligned, x.reshape(-1)):
        module.run(inputs | {"x": -x})
        np.testing.assert_allclose(module.run(inputs | {"x": given})[0], want, atol=2e-5)
        np.testing.assert_array_equal(given.reshape(x.shape), x)
