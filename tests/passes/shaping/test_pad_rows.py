import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.kernels.boxes import boxes_of
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.shaping import pad_rows


def language_model(g, tokens=24, width=16, vocabulary=37):
    table = g.parameter("table", [vocabulary, width])
    ids, labels = (g.input(name, [2, tokens // 2], dtype="int32") for name in ("ids", "labels"))
    return g.cross_entropy_loss(g.matmul_bt(g.tanh(g.embedding(ids, table)), table), labels)


def odd_everywhere(g):
    """The padding of `log` and of the division is not finite, and the least logit is above zero."""
    x = g.layer_norm(g.input("x", [11, 13]), g.parameter("gain", [13]), g.parameter("shift", [13]), 1e-5)
    h = g.log(g.abs(x @ g.parameter("first", [13, 19])) + g.abs(g.parameter("bias", [19])))
    y = (h / g.var(h, axis=0, keepdims=True)) @ g.parameter("second", [19, 5])
    return g.mean_all(g.min(g.exp(y / 50), axis=1)) + g.mean_all(g.reshape(y, [55])[3:40])


def batched(g):
    x, w = g.input("x", [3, 9, 10]), g.parameter("w", [1, 10, 9])
    weights = g.softmax(x @ w + g.parameter("bias", [9, 9]))
    return g.sum_all(g.tanh(g.matmul_at(weights, g.concat([x, x * x], 2))))


def stages(network, spec=None):
    """The module after each pass."""
    g, found = gk.Graph(), {}
    g.set_outputs([network(g)])
    context = PassContext(spec or spec_for("sm_90"), precision=Precision("bf16"), observer=found.__setitem__)
    run_passes(lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=tuple(g.parameters)), context)
    return found


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(pad_rows, "LEAST_FLOPS", 0)
    monkeypatch.setattr(pad_rows, "LEAST_SIDE", 2)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("network", [language_model, odd_everywhere, batched])
def test_padding_keeps_the_loss_and_the_gradients(network):
    found, rng = stages(network), np.random.default_rng(0)
    slots = {
        name: rng.normal(size=x.shape) if x.dtype == "float32" else rng.integers(0, 37, x.shape)
        for name, x in read(found["place_casts"]).slots.items()
    }
    wanted = reference.run(found["place_casts"], slots)
    for stage in ("pad_rows", "fuse"):
        for name, got in reference.run(found[stage], slots).items():
            np.testing.assert_allclose(got, wanted[name], 1e-9, 1e-12, equal_nan=False, err_msg=name)
    assert all(x.shape[-1] % 8 == 0 for x in read(found["pad_rows"]).values if x.op == "matmul")


def test_an_odd_vocabulary_is_copied_whole_and_its_logits_are_stored_twice_only():
    fused = read(stages(lambda g: language_model(g, 2000, 256, 5003))["fuse"]).values
    kernels = [x.attrs["kernel"] for x in fused if x.op == "fused" and x.attrs["output"] == 0]
    products = [kernel for kernel in kernels if kernel.name == "matmul"]
    assert len(products) == 3 and all(map(boxes_of, products))
    assert [x.dtype for x in fused if x.type.size >= 2000 * 5003] == ["bfloat16"] * 2


def test_small_products_and_cards_without_tensor_cores_are_left_alone():
    found = stages(language_model)
    assert found["pad_rows"] is found["place_casts"]
    assert "pad_rows" not in stages(language_model, spec_for("sm_75"))


def test_a_step_on_an_odd_vocabulary_is_the_same_padded_or_not(need, monkeypatch):
    rng, changes = np.random.default_rng(0), []
    table = rng.normal(0, 0.2, (2051, 100)).astype("float32")
    batch = {name: rng.integers(0, 2051, (2, 250)) for name in ("ids", "labels")}
    for least in (0, np.inf):
        monkeypatch.setattr(pad_rows, "LEAST_FLOPS", least)
        g = gk.Graph()
        g.set_outputs([language_model(g, 500, 100, 2051)])
        session = gk.build_session(g, device=need("cuda"), precision="bf16", optimizer=gk.Optimizer.sgd(1.0))
        session.set_parameter("table", table)
        for _ in range(2):
            session.step(batch)
        changes.append(session.read_param("table") - table)
    assert np.linalg.norm(changes[0] - changes[1]) < 2.0**-8 * np.linalg.norm(changes[1])
