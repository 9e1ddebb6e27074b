import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan
from gradkiln.passes.shaping.place_masks import place_masks
from gradkiln.passes.training.autodiff import autodiff

from support.plans import SERIAL
from support.ragged_runs import expected, poisoned, program_of, state_of, traced


def encoder(batch, width):
    g = gk.Graph()
    x = g.input("x", [batch, "seq", width])
    g.set_outputs([g.mean(g.sin(gk.nn.Attention(g, "attention", width, 2, causal=False, bias=True)(x)))])
    return g


def turned_products(shared=False):
    """The gradient's transpose is not its own inverse, and the product may have a second reader."""
    g, random = gk.Graph(), np.random.default_rng(0)

    def parameter(name, *shape):
        return g.parameter(name, shape, random.normal(size=shape))

    x = g.input("x", [3, "seq", 4]) * parameter("scale", 4)
    y = g.transpose(g.reshape(x, [3, -1, 2, 2]), [2, 0, 3, 1]) + parameter("shift", 2, 1, 2, 1)
    z = g.transpose(y, [1, 3, 0, 2])
    product = g.reshape(z, [3, -1, 4]) @ parameter("w", 4, 5)
    total = g.sin(product + parameter("bias", 5))
    g.set_outputs([g.sum(total + g.cos(product) if shared else total)])
    return g


def lowered(g, size, bounded):
    wrt = parameter_info.reached(g, 0)
    return lower(g, sizes={"seq": size}, training=True, outputs=[0], loss=0, wrt=wrt, bounded=bounded)


@pytest.mark.parametrize("g", [encoder(3, 6), turned_products(), turned_products(shared=True)])
def test_nothing_beyond_the_true_sizes_passes_a_moved_mask(g):
    with poisoned(only="input"):
        before = autodiff(lowered(g, 9, ["seq"]))
    after = place_masks(before, PassContext(SERIAL))
    assert after is not before
    feed = {"x": np.random.default_rng(0).normal(size=(3, 5, g.inputs["x"].shape[2]))}
    state = state_of(g, feed, 0)
    got, wanted = traced(read(after))({"seq": 5}, feed, state), expected(program_of(g, {"seq": 5}), state)
    assert wanted
    for slot, (want, allowed) in wanted.items():
        assert np.linalg.norm(got[slot] - want) <= allowed, slot


def test_fixed_sizes_are_left_alone():
    module = autodiff(lowered(encoder(3, 6), 9, []))
    assert place_masks(module, PassContext(SERIAL)) is module


def test_attention_for_a_bound_needs_no_kernel_for_its_gradients_masks():
    def moved_bytes(bounded):
        context = PassContext(spec_for("sm_90"), precision=Precision("bf16"))
        plan, _ = draft_plan(run_passes(lowered(encoder(16, 128), 128, bounded), context), context)
        return sum(dispatch.nbytes for dispatch in plan.dispatches)

    assert moved_bytes(["seq"]) < 1.1 * moved_bytes([])


@pytest.mark.parametrize("name", ["cuda", "vulkan"])
def test_in_bf16_the_gradients_are_those_of_exact_sizes(name, need_or_emulate):
    need_or_emulate(name)
    g, random = encoder(2, 128), np.random.default_rng(0)
    longer, x = np.full((2, 64, 128), np.nan), random.normal(size=(2, 37, 128))
    state = state_of(g, {"x": x}, 0)
    wanted = expected(program_of(g, {"seq": 37}), state)
    with gk.build_session(g, device=name, precision="bf16", bounds={"seq": 64}) as session:
        session.backward({"x": longer})
        session.backward({"x": x})
        # That of the keys' bias is zero.
        for each in set(g.parameters) - {"attention.k_proj.bias"}:
            want = wanted[slots.gradient(each)][0]
            assert np.linalg.norm(session.read_param_grad(each) - want) < 0.02 * np.linalg.norm(want), each
