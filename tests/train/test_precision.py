"""tf32, bf16 and fp16: their numbers, what they store, and the half copies of weights."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir.dtypes import from_memory, rounded, to_memory
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import read
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import make_plan
from gradkiln.train.build.options import precision_for

from support.updates import rule_for

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((5, 7), "float32"), RNG.standard_normal((7, 3), "float32")
FORMATS = {"bf16": "bfloat16", "fp16": "float16", "tf32": "tf32"}


def product(trained=True):
    g = gk.Graph()
    y = g.matmul(g.input("x", X.shape), g.parameter("w", W.shape, init=W))
    g.set_outputs([g.mean(y * y), y] if trained else [y])
    return g


def assert_uses(session, weights, dtype="bfloat16"):
    wanted = rounded(rounded(X, dtype).astype(float) @ rounded(weights, dtype), dtype)
    np.testing.assert_array_equal(session.run({"x": X})[-1], wanted)


def test_rounding_is_pytorchs():
    torch = pytest.importorskip("torch")
    x = RNG.integers(0, 2**32, 100_001, "uint32").view("float32")
    for dtype in ("bfloat16", "float16"):
        wanted = torch.tensor(x).to(getattr(torch, dtype)).float().numpy()
        np.testing.assert_array_equal(rounded(x, dtype), wanted)
        np.testing.assert_array_equal(from_memory(to_memory(x, dtype), x.size, dtype), wanted)
    ties = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-23])
    np.testing.assert_array_equal(rounded(ties, "tf32"), np.float32([1, 1 + 2**-9, 1 + 2**-10]))


def test_sums_of_halves_are_kept_in_float32(any_device):
    g = gk.Graph()
    large, small = (g.cast(g.input(name, [n]), "float16") for name, n in (("large", 3), ("small", 10_000)))
    w = g.parameter("w", [2], init=np.float32([1.00390625, 3.01]))
    dotted = g.matmul(g.input("small_too", [10_000]), g.constant(np.ones(10_000, "float32")))
    g.set_outputs([g.sum(g.cast(w, "bfloat16") * 1.001), g.mean(large), g.mean(small), dotted])
    session = gk.build_session(g, device=any_device, precision="fp16")
    small = np.full(10_000, 0.001, "float32")
    session.backward({"large": np.full(3, 60_000.0), "small": small, "small_too": small})
    assert session.read_output(1) == 60_000
    assert session.read_output(2) == pytest.approx(float(np.float16(0.001)), rel=1e-6)
    assert session.read_output(3) == np.float16(10_000 * float(np.float16(0.001)))
    assert session.read_loss() == pytest.approx((1 + 3.015625) * 1.001, rel=1e-6)
    np.testing.assert_array_equal(session.read_param_grad("w"), np.float32([1.001, 1.001]))


@pytest.mark.parametrize("precision", FORMATS)
def test_a_product_rounds_its_operands_but_not_its_weight_gradient(device, precision):
    session, format = gk.build_session(product(), device=device, precision=precision), FORMATS[precision]
    session.backward({"x": X})
    x, y = rounded(X, format).astype(float), session.read_output(1)
    exact = x @ rounded(W, format)
    np.testing.assert_allclose(y, exact if precision == "tf32" else rounded(exact, format), 1e-6, 1e-6)
    wanted = x.T @ rounded(2 * y / y.size, format)
    np.testing.assert_allclose(session.read_param_grad("w"), wanted, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("between", "precision", "format"),
    [
        (lambda g, y: y, "bf16", "bfloat16"),
        (lambda g, y: y * 0.5 - 1, "fp16", "float16"),
        (lambda g, y: y + g.parameter("stream", y.shape, init=X @ W), "bf16", None),
        (lambda g, y: g.cast(y, "bfloat16"), "fp32", None),
    ],
)
def test_a_bias_sums_rounded_gradients_only_after_a_product_of_halves(between, precision, format):
    g, slopes = gk.Graph(), X @ W / 64
    y = between(g, g.matmul(g.input("x", X.shape), g.parameter("w", W.shape, init=W)))
    g.set_outputs([g.sum((y + g.parameter("bias", [3], init=W[0])) * g.input("slopes", slopes.shape))])
    session = gk.build_session(g, device="cpu", precision=precision)
    session.backward({"x": X, "slopes": slopes})
    terms = rounded(slopes, format) if format else slopes
    np.testing.assert_allclose(session.read_param_grad("bias"), terms.sum(0, float), 1e-6, 1e-8)


def test_small_changes_add_up_in_an_image_that_no_convolution_made(any_device):
    g = gk.Graph()
    x, one = g.input("x", [1, 2, 2, 2]), g.constant(np.ones((1, 1, 1, 1), "float32"))
    for _ in range(5):
        kept, moved = g.split(x, 2, 1)
        x = g.concat([moved + 0.001 * g.conv2d(moved, one), kept * g.exp(0.001 * g.conv2d(kept, one))], 1)
    g.set_outputs([g.max_pool_2d(x, 2)])
    with gk.build_inference_session(g, device=any_device, precision="bf16") as session:
        np.testing.assert_allclose(session.run({"x": np.ones(8, "float32")})[0], 1.001**5, 2e-5)


def test_half_copies_follow_their_weights(any_device, tmp_path):
    session = gk.build_session(product(), device=any_device, precision="bf16", ema_decay=0.5)
    same, other = (
        gk.build_inference_session(product(False), precision=name, share=session) for name in ("bf16", "fp16")
    )

    def assert_all_use(weights):
        for each, dtype in ((same, "bfloat16"), (other, "float16"), (session, "bfloat16")):
            assert_uses(each, weights, dtype)

    assert_all_use(W)
    session.save_checkpoint(tmp_path / "start")
    session.set_input("x", X)
    for _ in range(3):
        session.step()
    trained = session.read_param("w")
    assert abs(trained - W).max() > 0.02
    assert_all_use(trained)
    with session.use_ema():
        assert not np.array_equal(session.read_param("w"), trained)
        assert_all_use(session.read_param("w"))
    assert_all_use(trained)
    other.set_parameter("w", 2 * W)
    assert_all_use(2 * W)
    plain = gk.build_session(product(), share=session)
    plain.step({"x": X})
    assert_all_use(plain.read_param("w"))
    session.load_checkpoint(tmp_path / "start")
    assert_all_use(W)
    assert session.memory_summary().parameters == 4 * W.size + 2 * (W.size + 1)


def test_a_cached_plan_serves_only_its_precision(any_device, tmp_path):
    for precision, loaded in (("bf16", False), ("bf16", True), ("fp16", False)):
        session = gk.build_session_cached(
            product(), tmp_path / "plans", device=any_device, precision=precision
        )
        assert session.from_cache == loaded
        assert_uses(session, W, FORMATS[precision])


def language_model(vocabulary, batch, length):
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, length], dtype="int32") for name in ("ids", "labels"))
    model = gk.models.Gpt2(g, gk.models.Gpt2Config(vocabulary, length, 1, batch * 8, 2))
    g.set_outputs([g.cross_entropy_loss(model(ids), labels)])
    return g


@pytest.mark.parametrize("precision", FORMATS)
def test_check_passes(any_device, precision):
    g = gk.Graph()
    # The norm makes the gradient of the bias a sum whose terms cancel.
    y = gk.nn.BatchNorm(g, "norm", 9)(gk.nn.Linear(g, "first", 7, 9)(g.input("x", [13, 7])))
    g.set_outputs([g.mean(g.tanh(y))])
    report = gk.check(g, any_device, precision=precision)
    assert report, report


def compiled(g, name, clip=False):
    precision = precision_for(g, name, True, None)[0]
    rule = rule_for(g, gk.Optimizer.adamw(0.1, weight_decay=0).with_grad_clip(1 if clip else None))
    context = PassContext(spec_for("sm_90"), rule, precision=precision)
    lowered = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(g))
    module = run_passes(lowered, context)
    return read(module), sum(make_plan(module, context, lambda _: ([], [])).arenas)


@pytest.mark.parametrize(("name", "clip"), [("bf16", False), ("bf16", True), ("fp16", False)])
def test_the_kernel_that_updates_a_weight_writes_its_half_copy(name, clip):
    half, _ = compiled(language_model(5000, 32, 256), name, clip=clip)
    copies = {slot: value for slot, value in half.results.items() if slot.startswith("half:")}
    assert len(copies) == 7
    for slot, copy in copies.items():
        weight = half.results[slot.replace("half:", "parameter:")]
        assert (copy.attrs["kernel"], copy.args) == (weight.attrs["kernel"], weight.args)


def test_what_a_large_step_stores(monkeypatch):
    monkeypatch.setenv("GRADKILN_DISABLE_PASSES", "split_logits")
    g, logits = language_model(20000, 32, 256), 32 * 256 * 20000
    (half, half_bytes), (tf32, full_bytes) = compiled(g, "bf16"), compiled(g, "tf32")
    assert half_bytes < 0.6 * full_bytes
    assert {value.dtype for value in half.values if value.type.size == logits} == {"bfloat16"}
    assert half_bytes < 2 * 2 * logits, "their gradient takes the place of the logits"
    for program, narrow in (
        (half, lambda x: x.type.dtype == "bfloat16"),
        (tf32, lambda x: x.op == "round_tf32"),
    ):
        kernels = {value.attrs["kernel"] for value in program.values if value.op == "fused"}
        products = [kernel for kernel in kernels if kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION)]
        assert len(products) > 10
        for kernel in products:
            assert all(narrow(kernel.nodes[arg]) for arg in kernel.nodes[kernel.anchors[0]].args[:3])
