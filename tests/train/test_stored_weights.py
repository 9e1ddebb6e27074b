"""Frozen weights in bf16, fp16, int8 and NF4."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cpu.host import instruction_sets
from gradkiln.deploy.module.archive import read_module
from gradkiln.ir.program import Builder, kernel_of
from gradkiln.ir.state.packed import Packed, Streamed
from gradkiln.ir.state.storage import NF4_LEVELS, stored_type
from gradkiln.tools.tune import samples

RANDOM = np.random.default_rng(0)
# Groups of 32, 16 and 8 words, and a row that is padded.
WEIGHTS = {
    name: RANDOM.standard_normal(shape, "float32") / shape[1] ** 0.5
    for name, shape in {"table": (37, 256), "a": (128, 256), "b": (128, 192), "c": (192, 77)}.items()
}
BATCH = {"ids": RANDOM.integers(37, size=(5,)), "y": RANDOM.standard_normal((5, 77), "float32")}


def network(storage, weights=WEIGHTS):
    g = gk.Graph()
    w = {name: g.parameter(f"frozen.{name}", x.shape, x) for name, x in weights.items()}
    x = g.embedding(g.input("ids", [5], "int32"), w["table"]) * g.parameter("gain", [256], 8.0)
    y = g.tanh(g.matmul_bt(x, w["a"]) @ w["b"]) @ w["c"]
    g.set_outputs({"loss": g.mse_loss(y, g.input("y", [5, 77])), "y": y})
    g.freeze("frozen.*", storage)
    return g


def widened(session):
    return {name: session.read_param(f"frozen.{name}") for name in WEIGHTS}


def nearest(x, levels):
    """Each element at the nearest level of its block, in float64."""
    blocks = np.pad(x.astype("float64"), ((0, 0), (0, -x.shape[1] % 64))).reshape(-1, 64, 1)
    choices = np.abs(blocks).max(1, keepdims=True) * levels
    chosen = np.take_along_axis(choices, np.abs(blocks - choices).argmin(2)[:, None], 2)
    return chosen.reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("storage, levels", [("nf4", NF4_LEVELS), ("int8", np.arange(-127, 128) / 127)])
def test_each_weight_takes_the_nearest_level_of_its_block(storage, levels):
    session = gk.build_inference_session(network(storage), device="cpu")
    for name, got in widened(session).items():
        x, want = WEIGHTS[name], nearest(WEIGHTS[name], levels)
        # Rounding may settle a tie the other way.
        np.testing.assert_allclose(np.abs(got - x), np.abs(want - x), atol=1e-7)
        assert np.mean(np.abs(got - want) > 1e-7) < 1e-3


def test_a_step_is_that_of_the_weights_widened_beforehand(device):
    g = network("nf4")
    g.freeze("frozen.table", "int8")
    session = gk.build_session(g, device=device)
    w = {name: x.astype("float64") for name, x in widened(session).items()}
    session.backward(BATCH)
    rows = w["table"][BATCH["ids"]]
    hidden = np.tanh(rows * 8 @ w["a"].T @ w["b"])
    y = hidden @ w["c"]
    back = (2 * (y - BATCH["y"]) / y.size @ w["c"].T * (1 - hidden**2)) @ w["b"].T @ w["a"]
    np.testing.assert_allclose(session.read_output("y"), y, atol=1e-5)
    np.testing.assert_allclose(session.read_param_grad("gain"), (back * rows).sum(0), atol=1e-8)


@pytest.mark.parametrize("storage, precision", [("nf4", "bf16"), ("fp16", "bf16")])
def test_the_reference_agrees_in_a_half_precision(any_device, storage, precision):
    report = gk.check(network(storage), any_device, inputs=BATCH, precision=precision)
    assert report, report


def one_row(storage):
    g = gk.Graph()
    x, a, b = (
        g.input("x", [1, 256]),
        *(g.parameter(name, WEIGHTS[name].shape, WEIGHTS[name]) for name in "ab"),
    )
    g.set_outputs([g.matmul_bt(x, a) @ b])
    g.freeze("*", storage)
    return g, {"x": WEIGHTS["table"][:1]}


def row_in_float64(session, given):
    return given["x"].astype("float64") @ session.read_param("a").T @ session.read_param("b")


def test_one_row_is_multiplied_by_the_codes(device):
    g, given = one_row("nf4")
    session = gk.build_inference_session(g, device=device)
    np.testing.assert_allclose(session.run(given)[0], row_in_float64(session, given), atol=1e-6)


@pytest.mark.parametrize("target", instruction_sets()[1:])
def test_older_processors_find_the_levels(target, tmp_path):
    g, given = one_row("nf4")
    session = gk.build_inference_session(g, device="cpu")
    gk.export(session, tmp_path / "m.gkm", target=f"cpu:{target}")
    np.testing.assert_allclose(
        gk.load(tmp_path / "m.gkm").run(given)[0], row_in_float64(session, given), atol=1e-6
    )


def test_no_wide_weight_lasts_from_the_forward_pass_to_the_backward_one(emulate):
    g, layers, width = gk.Graph(), 6, 1024
    x = g.parameter("x", [256, width], 1.0)
    for n in range(layers):
        x = g.matmul_bt(x, g.parameter(f"w{n}", [width, width], 0.0))
    g.set_outputs([g.mean_all(x * x)])
    g.freeze("w*", "nf4")
    plan = gk.build_session(g, device=emulate("sm_90"), precision="bf16").plan()
    assert sum("unpack" in each for dispatch in plan.dispatches for each in dispatch.operators) == 2 * layers


@pytest.mark.parametrize("storage, bits", [("bf16", 16), ("fp16", 16), ("int8", 8.5), ("nf4", 4.5)])
def test_a_weight_is_held_once(storage, bits):
    g = gk.Graph()
    g.set_outputs([g.input("x", ["rows", 512]) @ g.parameter("w", [512, 512], 1.0)])
    g.freeze("w", storage)
    held = gk.build_inference_session(g, device="cpu", precision="bf16").memory_summary().parameters
    assert 0 <= held - 512 * 512 * bits / 8 <= 64


@pytest.mark.parametrize("storage", ["nf4", "bf16"])
def test_a_checkpoint_holds_the_storage_and_serves_any_other(storage, tmp_path):
    zeros = {name: 0 * x for name, x in WEIGHTS.items()}
    session = gk.build_inference_session(network(storage), device="cpu")
    session.save_checkpoint(path := tmp_path / "saved")
    assert path.stat().st_size < session.memory_summary().parameters + 2000
    for other in (storage, None):
        loading = gk.build_inference_session(network(other, zeros), device="cpu")
        loading.load_checkpoint(path)
        np.testing.assert_equal(widened(loading), widened(session))


def test_a_checkpoint_without_frozen_weights_notices_another_base(tmp_path):
    session = gk.build_session(network("nf4"), device="cpu")
    session.step(BATCH)
    session.save_checkpoint(path := tmp_path / "saved", frozen=False)
    assert path.stat().st_size < 4000
    gain = session.read_param("gain")
    session.set_parameter("gain", 0 * gain)
    session.load_checkpoint(path)
    np.testing.assert_array_equal(session.read_param("gain"), gain)
    session.set_parameter("frozen.b", -WEIGHTS["b"])
    with pytest.raises(gk.DataError, match=r"the base has changed in 'frozen\.b'$"):
        session.load_checkpoint(path)
    with pytest.raises(gk.DataError, match="as nf4, which is int8 here"):
        gk.build_inference_session(network("int8"), device="cpu").load_checkpoint(path)


def test_a_fit_resumes_without_its_frozen_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("gradkiln.train.learner.fit.draw_curves", lambda *_: None)

    def fitted(folder, epochs, weights=WEIGHTS):
        builder = gk.LearnerBuilder(tmp_path / folder).with_file_checkpointer(frozen=False).num_epochs(epochs)
        learner = builder.build(
            network("nf4", weights), gk.Optimizer.sgd(1.0), device="cpu", cache=tmp_path / "plans"
        )
        learner.fit(gk.DataLoader(BATCH, batch_size=5))
        return learner.model()

    fitted("resumed", 1)
    assert max(path.stat().st_size for path in (tmp_path / "resumed" / "checkpoints").iterdir()) < 8000
    with pytest.raises(gk.DataError, match="the base has changed"):
        fitted("resumed", 2, WEIGHTS | {"a": -WEIGHTS["a"]})
    np.testing.assert_equal(fitted("resumed", 2), fitted("straight", 2))


def test_the_tuner_tries_kernels_on_codes_that_matter():
    b = Builder()
    words = b.slot("words", stored_type((9, 70), "nf4"))
    wide = b.emit("unpack", words, shape=(9, 70), storage="nf4", dtype="float32")
    (drawn,) = samples.inputs(kernel_of([words], [wide], [wide]))
    assert 0.3 < np.asarray(Packed.from_bytes(drawn, (9, 70), "nf4")).std() < 3


@pytest.mark.parametrize("storage", ["nf4", "bf16"])
def test_a_module_holds_the_storage(storage, tmp_path):
    session = gk.build_inference_session(network(storage), device="cpu", precision="bf16")
    gk.export(session, path := tmp_path / "m.gkm", ["y"])
    contents, _ = read_module(path)
    assert sum(contents.lasting_slots().values()) < session.memory_summary().parameters + 2000
    module, ids = gk.load(path), {"ids": BATCH["ids"]}
    np.testing.assert_array_equal(module.run(ids), session.run(ids, ["y"]))
    session.set_parameter("frozen.c", -WEIGHTS["c"])
    session.save_checkpoint(tmp_path / "part", frozen=False)
    with pytest.raises(gk.DataError, match="it was saved with frozen=False"):
        module.set_weights(tmp_path / "part")
    module.set_weights(
        {"gain": np.full(256, 8.0)} | {f"frozen.{k}": x for k, x in (WEIGHTS | {"c": -WEIGHTS["c"]}).items()}
    )
    np.testing.assert_array_equal(module.run(ids), session.run(ids, ["y"]))


def test_sharing_keeps_the_storage():
    session = gk.build_inference_session(network("nf4"), device="cpu")
    np.testing.assert_allclose(
        gk.build_inference_session(network(None), share=session).run(BATCH)[1],
        session.run(BATCH)[1],
        atol=1e-6,
    )
    with pytest.raises(gk.InputError, match="it is int8 here, but nf4 in that Session"):
        gk.build_inference_session(network("int8"), share=session)


def test_what_a_storage_cannot_hold_is_refused():
    with pytest.raises(gk.GraphError, match="a storage among"):
        network("int4")
    for storage, value, problem in (("nf4", np.nan, "not finite"), ("fp16", 1e6, "too large for fp16")):
        with pytest.raises(gk.InputError, match=f"'frozen.a' holds numbers that are {problem}"):
            gk.build_inference_session(network(storage, WEIGHTS | {"a": WEIGHTS["a"] + value}), device="cpu")


class Unread(Streamed):
    dtype = "bfloat16"

    def part(self, start, stop):
        raise AssertionError("a value was read")


@pytest.mark.parametrize(
    "width, advice", [(2**19, r'weights="nf4" .* about 144\.0 GiB'), (2**6, "a smaller batch")]
)
def test_a_model_that_does_not_fit_is_refused_before_it_is_read(width, advice):
    g = gk.Graph()
    g.set_outputs(
        [g.input("x", [2**37 // max(width, 128), width]) @ g.parameter("w", [width, width], Unread())]
    )
    with pytest.raises(gk.DeviceError, match=f"(?s)needs {4 * width**2:,} bytes.*{advice}"):
        gk.build_inference_session(g, device="cpu")


def adapted_module(torch, dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 6), torch.nn.Linear(6, 33), torch.nn.Linear(33, 3))
    model[1:].to(dtype).requires_grad_(False)
    model[0].register_forward_hook(lambda module, args, y: y.to(dtype))
    return model, torch.randn(4, 9)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_imported_half_that_is_frozen_is_held_in_its_own_type(dtype):
    torch = pytest.importorskip("torch")
    model, x = adapted_module(torch, getattr(torch, dtype))
    session = gk.build_inference_session(gk.from_torch(model, x), device="cpu")
    assert session.memory_summary().parameters == sum(-(-p.nbytes // 4) * 4 for p in model.parameters())
    np.testing.assert_allclose(session.run({"input": x})[0], model(x).float().detach(), atol=1e-2)


def test_a_compiled_step_reads_frozen_halves_as_they_are(any_device):
    torch = pytest.importorskip("torch")
    model, x = adapted_module(torch, torch.bfloat16)

    def loss(model, x):
        return model(x).float().square().mean()

    step = gk.compile(model, torch.optim.SGD(model[0].parameters(), 0.1), loss, device=any_device)
    for _ in range(2):
        with torch.no_grad():
            want = loss(model, x).item()
        assert step(x).item() == pytest.approx(want, rel=2e-2)
        model[1].weight.data.mul_(2)
        model[2].bias.data.add_(1)
    assert step.session.memory_summary().parameters == sum(-(-p.nbytes // 4) * 4 for p in model.parameters())
