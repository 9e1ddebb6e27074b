import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.passes.training.pick_classes import pick_classes


def lowered(loss, rows=5, classes=7, width=3):
    g = gk.Graph()
    logits = g.parameter("x", [rows, width]) @ g.parameter("w", [width, classes])
    g.set_outputs([g.sum_all(loss(g, logits, g.input("ids", [rows, 1], dtype="int32")))])
    return lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=("x", "w"))


def logsumexp(g, x):
    largest = g.max(x, 1, True)
    return largest + g.log(g.sum(g.exp(x - largest), 1, True))


SPELT = {
    "log_softmax": lambda g, x, ids: -g.gather(g.log_softmax(x), ids, 1),
    "logsumexp": lambda g, x, ids: logsumexp(g, x) - g.gather(x, ids, 1),
    "columns": lambda g, x, ids: -g.gather(g.log_softmax(g.transpose(x), 0), g.transpose(ids), 0),
}


@pytest.mark.parametrize("name", SPELT)
def test_the_loss_and_its_gradient_are_the_cross_entropy(name):
    rng, module = np.random.default_rng(0), pick_classes(lowered(SPELT[name]))
    assert "gather" not in {x.op for x in read(module).values}
    x, w, ids = rng.normal(size=(5, 3)), rng.normal(size=(3, 7)), rng.integers(0, 7, (5, 1))
    found = reference.run(autodiff(module), {"parameter:x": x, "parameter:w": w, "input:ids": ids})
    p = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    np.testing.assert_allclose(found["output:0"], -np.log(np.take_along_axis(p, ids, 1)).sum(), rtol=1e-5)
    np.testing.assert_allclose(found["gradient:w"], x.T @ (p - (np.arange(7) == ids)), atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda g, x, ids: g.gather(g.log_softmax(x, 0), ids, 1),
        lambda g, x, ids: g.gather(g.log_softmax(x), g.concat([ids, ids], 1), 1),
        lambda g, x, ids: g.gather(x - g.log(g.sum(g.exp(2 * x), 1, True)), ids, 1),
        lambda g, x, ids: g.gather(x, ids, 1),
    ],
)
def test_other_gathers_stay(loss):
    module = lowered(loss)
    assert pick_classes(module) is module


def test_one_kernel_reads_the_logits_and_leaves_their_gradient_in_their_place():
    context = PassContext(spec_for("sm_90"), precision=Precision("bf16"))
    plan, _ = draft_plan(run_passes(lowered(SPELT["log_softmax"], 2048, 5003, 64), context), context)
    wide = {n: x for n, x in enumerate(plan.buffers) if x.type.size >= 2048 * 5003}
    assert len({x.offset for x in wide.values()}) == 1
    assert sum(not wide.keys().isdisjoint(each.operands) for each in plan.dispatches) == 4
