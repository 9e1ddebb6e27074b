import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.passes.shaping.slice_early import slice_early
from gradkiln.passes.training.autodiff import autodiff


def lowered(part):
    g = gk.Graph()
    logits = g.parameter("x", [3, 5, 2]) @ g.parameter("w", [2, 11])
    g.set_outputs([g.sum_all(g.sin(part(g, logits)))])
    return lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=tuple(g.parameters))


@pytest.mark.parametrize(
    ("part", "rows"),
    [
        (lambda g, x: x[:, :-1], 12),
        (lambda g, x: x[:, -1], 3),
        (lambda g, x: x[1:, ::-2], 6),
        (lambda g, x: x[:1, 2:3], 1),
        (lambda g, x: (3 * g.tanh(g.parameter("bias", [1, 1, 11]) - x))[:, 1:], 12),
    ],
)
def test_only_the_rows_that_are_read_are_computed(part, rows):
    late, rng = lowered(part), np.random.default_rng(0)
    early = slice_early(late)
    assert [x.shape for x in read(early).values if x.op == "matmul"] == [(rows, 11)]
    slots = {slot: rng.normal(size=x.shape) for slot, x in read(late).slots.items()}
    found = reference.run(autodiff(early), slots)
    for slot, expected in reference.run(autodiff(late), slots).items():
        np.testing.assert_allclose(found[slot], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "part",
    [
        lambda g, x: x[:, 1:] + g.mean(x),
        lambda g, x: x[..., :-1],
        lambda g, x: x[:, 1:, ::-1],
        lambda g, x: (x + g.parameter("bias", [5, 11]))[:, 1:],
        lambda g, x: g.cumsum(x, 1)[:, 1:],
        lambda g, x: g.reshape(x, [5, 33])[1:],
    ],
)
def test_other_slices_stay(part):
    module = lowered(part)
    assert slice_early(module) is module
