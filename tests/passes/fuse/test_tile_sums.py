"""Batch norm's sums in the epilogues of convolutions: what fusion makes of them, and whole steps."""

import random

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir import reference
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.train.build.tuning_records import Records, Tuned
from gradkiln.train.build.variants import variants_for

from support.images import CARD, compiled, kernels, small_resnet
from support.plans import SERIAL


def summing(module):
    return [
        kernel.name for kernel in kernels(module) if kernel.reductions and kernel.kind is Kind.CONTRACTION
    ]


def normed(g, name, x, filters, window=3, **options):
    shape = [filters, x.shape[1] // options.get("groups", 1), window, window]
    rng = np.random.default_rng(list(name.encode()))
    w = g.parameter(name, shape, init=rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))
    gain, bias = (
        g.parameter(f"{name}.{each}", [filters], init=rng.uniform(0.5, 1, filters)) for each in "gb"
    )
    return g.batch_norm(g.conv2d(x, w, padding=window // 2, **options), gain, bias)


def block(height=32, width=32):
    """Its activations are smooth, so that no rounding decides a gradient."""
    g = gk.Graph()
    x = g.tanh(normed(g, "stem", g.input("x", [4, 3, height, width]), 36))
    h = g.tanh(normed(g, "second", g.tanh(normed(g, "first", x, 36, 1)), 36) + x)
    g.set_outputs([g.mse_loss(h, g.input("labels", h.shape))])
    return g


def test_a_resnet_reads_no_image_again_for_its_statistics():
    module = compiled(small_resnet(), precision="bf16")
    # The other norms get their gradients from pooling, or from a convolution with a stride.
    assert summing(module) == ["conv2d"] * 6 + ["conv2d_input_grad"] * 2
    sweeps = (k for k in kernels(module) if k.name == "sum" and k.inputs == 1 and len(k.anchors) == 2)
    assert not any(k.domain.size >= 32**4 / 2 for k in sweeps)


@pytest.mark.parametrize(
    ("graph", "spec", "allowed"),
    [(block(), CARD, False), (block(), SERIAL, True), (block(33, 31), CARD, True)],
)
def test_the_sums_stay_apart_if_asked_on_the_cpu_and_without_whole_runs(graph, spec, allowed):
    assert not summing(compiled(graph, spec, tile_sums=allowed))


def test_only_a_gpu_is_also_tuned_without_them():
    assert [name for name in variants_for(CARD) if "tile sums" in name] == ["no tile sums"]
    assert not any("tile sums" in name for name in variants_for(SERIAL))


def tangled(seed):
    """Norms whose inputs and gradients come from several convolutions, in any order."""
    g, rng = gk.Graph(), random.Random(seed)
    images = [normed(g, "stem", g.input("x", [rng.choice([16, 17]), 2, 32, 34]), 8)]
    for n in range(3):
        x, y = rng.choice(images), rng.choice(images)
        made = normed(g, f"layer{n}", x, 8, rng.choice([1, 3]), groups=rng.choice([1, 1, 1, 2]))
        also = g.conv2d(y, g.parameter(f"other{n}", [8, 8, 1, 1]))
        images.append(
            rng.choice(
                [
                    g.tanh(made + y),
                    g.batch_norm(made * y + also),
                    g.batch_norm(also + g.conv2d(x, g.parameter(f"twin{n}", [8, 8, 1, 1]))) + made,
                    made + g.batch_norm(also - g.mean(also, axis=(2, 3), keepdims=True) * 0.5),
                    made * g.mean(g.cast(g.greater(also, 0.0), "float32"), axis=(0, 2, 3), keepdims=True),
                ]
            )
        )
    g.set_outputs([g.sum(sum(images[1:]) * g.input("labels", images[0].shape))])
    return g


@pytest.mark.parametrize("seed", range(3))
def test_tangled_norms_keep_their_numbers(seed):
    g, rng = tangled(seed), np.random.default_rng(seed)
    plain = compiled(g, disabled=("layout", "rewrite", "split_reductions", "fuse"))
    fused = compiled(g)
    assert summing(fused)
    state = {slot: rng.standard_normal(x.shape) for slot, x in read(plain).slots.items()}
    wanted, got = (reference.run(module, state) for module in (plain, fused))
    for slot, array in wanted.items():
        np.testing.assert_allclose(got[slot], array, 1e-6, 1e-6, err_msg=slot)


@pytest.mark.parametrize("variant", ["default", "no tile sums"])
@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_a_step_matches_the_reference(need_or_emulate, backend, variant, monkeypatch):
    monkeypatch.setattr(Records, "tuned", lambda *_: Tuned(variant, {}))
    g, rng = block(), np.random.default_rng(0)
    batch = {name: rng.standard_normal(x.shape, "float32") for name, x in g.inputs.items()}
    session, report = gk.build_session_with_report(
        g, device=need_or_emulate(backend), optimizer=gk.Optimizer.sgd(1.0)
    )
    assert report.fusions["tile sums"] >= 4 if variant == "default" else "tile sums" not in report.fusions
    before = {name: session.read_param(name) for name in g.parameters}
    session.step(batch)
    state = {slots.input(name): x for name, x in batch.items()}
    state |= {slots.parameter(name): x for name, x in before.items()}
    wanted = reference.run(compiled(g, SERIAL, disabled=("rewrite", "fuse")), state)
    np.testing.assert_allclose(session.read_loss(), wanted[slots.output(0)], 1e-5)
    for name, start in before.items():
        gradient = wanted[slots.gradient(name)]
        assert np.linalg.norm(start - session.read_param(name) - gradient) < 1e-4 * np.linalg.norm(gradient)
