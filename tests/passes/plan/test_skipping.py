import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.frontend.lowering import lower
from gradkiln.ir.kernel import Skips, Span, TrueSize
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan

from support.ragged_runs import expected, on_device, program_of, state_of
from support.random_graphs import norm

WIDTH = 24
BOUNDS = {"batch": 3, "seq": 192}
TEXTS, TOKENS = Span(192, 3, TrueSize(0)), Span(1, 192, TrueSize(1))


def tagger():
    g = gk.Graph()
    x = gk.nn.Linear(g, "up", WIDTH, 40)(g.input("x", ["batch", "seq", WIDTH]))
    y = gk.nn.Linear(g, "down", 40, WIDTH)(gk.nn.LayerNorm(g, "norm", 40)(g.tanh(x)))
    g.set_outputs([g.mean(y * y), y])
    return g


def skips_of(g, bounded, wrt=(), disabled=()):
    context = PassContext(open_device("cpu").spec, disabled=disabled)
    outputs, loss = range(len(g.outputs)), 0 if wrt else None
    module = lower(g, sizes=BOUNDS, training=bool(wrt), outputs=outputs, loss=loss, wrt=wrt, bounded=bounded)
    launches = draft_plan(run_passes(module, context), context)[1]
    return [(kernel.name, kernel.skips) for launch in launches for kernel in launch]


@pytest.mark.parametrize(("bounded", "spans"), [(BOUNDS, (TOKENS, TEXTS)), (["batch"], (TEXTS,))])
def test_every_product_of_a_step_skips_its_rows_or_its_terms(bounded, spans):
    g = tagger()
    found = skips_of(g, bounded, list(g.parameters))
    products = [skips for name, skips in found if name == "matmul"]
    assert sorted(products) == [Skips((), spans)] * 2 + [Skips(spans)] * 3
    assert ("sum", Skips(spans)) in found


def test_an_output_is_needed_only_within_the_true_sizes():
    g = tagger()
    g.set_outputs([g.outputs[1]])
    assert [skips for name, skips in skips_of(g, ["batch"]) if name == "matmul"] == [Skips((TEXTS,))] * 2


def test_nothing_is_skipped_at_fixed_sizes_or_when_switched_off():
    for found in skips_of(tagger(), ()), skips_of(tagger(), BOUNDS, disabled=("skip",)):
        assert {skips for _, skips in found} == {Skips()}


def test_a_shorter_mask_skips_only_what_has_no_other_reader():
    def found(also_whole):
        g = gk.Graph()
        x = g.input("x", ["batch", "seq", WIDTH])
        y, length = gk.nn.Linear(g, "up", WIDTH, 40)(x), x.shape[1]
        is_early = g._iota(length, 1) < length - 5
        g.set_outputs([g.sum(g.where(is_early, y, 0.0), 1), *[g.max(y, 1)] * also_whole])
        (rows,) = (skips.rows for name, skips in skips_of(g, ["seq"]) if name == "matmul")
        return {span.size.offset for span in rows}

    assert (found(False), found(True)) == ({0, -5}, {0})


def test_a_step_that_skips_matches_the_reference(any_device):
    g, random = tagger(), np.random.default_rng(0)
    run = on_device(g, BOUNDS, any_device)
    for draws, (batch, seq) in enumerate([(3, 192), (2, 65), (3, 1), (1, 130)]):
        sizes, feed = {"batch": batch, "seq": seq}, {"x": random.standard_normal((batch, seq, WIDTH), "f4")}
        state = state_of(g, feed, draws)
        got, wanted = run(sizes, feed, state), expected(program_of(g, sizes), state)
        assert wanted
        for slot, (want, allowed) in wanted.items():
            assert norm(np.ravel(got.get(slot, 0)) - want.ravel()) <= allowed, (slot, sizes)
