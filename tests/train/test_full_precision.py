"""`g.full_precision()`: what is made inside stays in float32 in every build."""

import contextlib

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.deploy.generate.base import last_text
from gradkiln.frontend.analysis import graph_digest, parameter_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir.dtypes import rounded
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import read
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.train.build.options import precision_for

NARROW = ["bf16", "fp16", "tf32"]
RNG = np.random.default_rng(0)
X, W, V = (RNG.standard_normal(shape, "float32") for shape in [(5, 7), (7, 3), (7, 3)])
IMAGE = RNG.standard_normal((2, 3, 6, 6), "float32")


def every_product(region, batch=2):
    g, rng = gk.Graph(), np.random.default_rng(1)
    shapes = {"a": (4, 3, 3, 3), "b": (4, 4, 1, 1), "w": (3, 3)}
    a, b, w = (g.parameter(name, s, rng.standard_normal(s, "float32") / 2) for name, s in shapes.items())
    with g.full_precision() if region else contextlib.nullcontext():
        with g.scope("image"):
            h = g.relu(g.conv2d(g.input("x", (batch, 3, 6, 6)), a, padding=1))
            h = g.max_pool_2d(h + g.conv2d(h, b), 2)
        with g.scope("attend"):
            y = g.attention(h @ w, h, h, causal=True)
        g.set_outputs([g.mean(y * y), y])
    return g


def results(g, device, **options):
    session = gk.build_session(g, device=device, **options)
    y = session.run({"x": IMAGE})[1]
    session.backward({"x": IMAGE})
    return [y, *map(session.read_param_grad, "abw")]


@pytest.mark.parametrize("precision", NARROW)
def test_values_and_gradients_are_those_of_float32(any_device, precision):
    wanted = results(every_product(False), any_device)
    got = results(
        every_product(True), any_device, precision=precision, recompute=1 if precision == "bf16" else None
    )
    for found, right in zip(got, wanted, strict=True):
        np.testing.assert_allclose(found, right, rtol=0, atol=1e-5 * abs(right).max())


@pytest.mark.parametrize("precision", NARROW)
def test_no_pass_for_a_gpu_rounds_anything(precision):
    """At this size the 1 x 1 convolution becomes a matmul, and the sums for the weights are split."""
    g = every_product(True, 4096)
    context = PassContext(spec_for("sm_90"), precision=precision_for(g, precision, True, None)[0])
    module = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=list("abw"))
    kernels = [v.attrs["kernel"] for v in read(run_passes(module, context)).values if v.op == "fused"]
    nodes = [node for kernel in kernels for node in kernel.nodes]
    assert {Kind.CONTRACTION, Kind.ATTENTION} <= {node.kind for node in nodes}
    assert not [x for x in nodes if x.op == "round_tf32" or x.type.dtype in ("bfloat16", "float16")]


def side_by_side(region=True):
    g = gk.Graph()
    x, w, v = g.input("x", X.shape), g.parameter("w", W.shape, W), g.parameter("v", V.shape, V)
    with g.full_precision() if region else contextlib.nullcontext():
        precise = x @ w
    g.set_outputs([precise, x @ v])
    return g


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_a_product_beside_it_is_still_rounded(device, precision):
    precise, plain = gk.build_inference_session(side_by_side(), device=device, precision=precision).run(
        {"x": X}
    )
    np.testing.assert_allclose(precise, X.astype(float) @ W, atol=2e-6)
    wanted = rounded(X, "tf32" if precision == "tf32" else "bfloat16").astype(float)
    if precision == "tf32":
        np.testing.assert_allclose(plain, wanted @ rounded(V, "tf32"), atol=2e-6)
    else:
        np.testing.assert_array_equal(plain, rounded(wanted @ rounded(V, "bfloat16"), "bfloat16"))


def test_an_image_from_a_half_convolution_is_not_rounded_again(any_device):
    g = gk.Graph()
    h = g.conv2d(g.input("x", IMAGE.shape), np.ones((1, 3, 1, 1), "float32"))
    with g.full_precision():
        pooled = g.max_pool_2d(h + 257.0, 2)
    g.set_outputs([h, pooled])
    h, pooled = gk.build_inference_session(g, device=any_device, precision="bf16").run({"x": IMAGE})
    np.testing.assert_array_equal(pooled, (h + 257).reshape(2, 1, 3, 2, 3, 2).max((3, 5)))


def test_its_weights_have_no_half_copy_and_its_plans_a_key_of_their_own():
    assert parameter_info.contracted(side_by_side()) == ["v"]
    assert graph_digest.fingerprint(side_by_side()) != graph_digest.fingerprint(side_by_side(False))


def test_adapters_and_an_exported_module_keep_it(any_device, tmp_path):
    g, b = side_by_side(), RNG.standard_normal((3, 2), "float32")
    gk.nn.lora(g, "w", 2, 2.0)
    session = gk.build_inference_session(g, device=any_device, precision="bf16")
    session.set_parameter("w.lora_B.weight", b)
    wanted = X.astype(float) @ (W + (b @ session.read_param("w.lora_A.weight")).T)
    np.testing.assert_allclose(session.run({"x": X})[0], wanted, atol=5e-6)
    gk.export(session, tmp_path / "m.gkm")
    np.testing.assert_allclose(
        gk.load(tmp_path / "m.gkm", device=any_device).run({"x": X})[0], wanted, atol=5e-6
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_the_graphs_for_generation_keep_it(batch, any_device):
    g, head = gk.Graph(), np.random.default_rng(0).normal(size=(6, 6)).astype("float32")
    h = g.embedding(g.input("input_ids", ["batch", "seq"], "int32"), g.parameter("table", [6, 6], np.eye(6)))
    h = h @ g.parameter("plain", [6, 6], np.eye(6) * (1 + 2**-12))
    with g.full_precision():
        g.set_outputs({"logits": h @ g.parameter("head", [6, 6], head)})
    with gk.Generator(g, capacity=2, batch=batch, device=any_device, precision="bf16") as generator:
        generator.generate([3], 1)
        np.testing.assert_allclose(last_text(generator).scores()[0], head[3], rtol=1e-6)


def test_late_positions_stay_exact_without_being_asked(any_device):
    g, rates = gk.Graph(), 10000.0 ** -np.array([0, 0.5])
    x, at = g.input("x", [1, 4]), g.input("at", [1], "int32")
    outer = g.cast(at, "float32")[:, None] @ rates[None]
    g.set_outputs([g.rope(x, offset=257), g.rope(x, offset=at), g.cos(outer)])
    session = gk.build_inference_session(g, device=any_device, precision="bf16")
    for found in session.run({"x": [[1, 1, 0, 0]], "at": [257]}):
        np.testing.assert_allclose(found[0, :2], np.cos(257 * rates), atol=1e-5)
