import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.passes.shaping.slice_early import slice_early
from gradkiln.passes.training.autodiff import autodiff

from support import ragged_runs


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
        lambda g, x: (x + g.broadcast_to(g.parameter("bias", [11]), [2, 3, 5, 11]))[:, 1:],
        lambda g, x: g.cumsum(x, 1)[:, 1:],
        lambda g, x: g.reshape(x, [5, 33])[1:],
    ],
)
def test_other_slices_stay(part):
    module = lowered(part)
    assert slice_early(module) is module


@pytest.mark.parametrize(
    ("part", "rows"),
    [
        (lambda g, x: x[:, :-1], 28),
        (lambda g, x: x[:, -1], 4),
        (lambda g, x: x[:, x.shape[1] // 2 :] + 1, 16),
        (
            lambda g, x: g.tanh(x * g.parameter("scale", [11], 0.5) + g.parameter("bias", [11], 0.2))[:, 1:],
            28,
        ),
        (lambda g, x: (x * g.parameter("scale", [], 0.5))[-1], 8),
    ],
)
def test_so_it_is_under_bounds(part, rows):
    g, rng, bounds = gk.Graph(), np.random.default_rng(0), {"batch": 4, "seq": 8}
    logits = g.input("x", ["batch", "seq", 2]) @ g.parameter("w", [2, 11], rng.normal(size=(2, 11)))
    g.set_outputs([g.sum_all(g.sin(part(g, logits)))])

    def early(module):
        module = slice_early(module)
        assert [x.shape for x in read(module).values if x.op == "matmul"] == [(rows, 11)]
        return module

    with ragged_runs.poisoned("input"):
        run = ragged_runs.traced(ragged_runs.program_of(g, bounds, bounds, early))
    for batch, seq in (4, 8), (3, 5), (1, 2):
        sizes, feed = {"batch": batch, "seq": seq}, {"x": rng.normal(size=(batch, seq, 2))}
        state = ragged_runs.state_of(g, feed, 0)
        found = run(sizes, feed, state)
        exact = lower(g, sizes=sizes, training=True, outputs=[0], loss=0, wrt=tuple(g.parameters))
        for slot, expected in reference.run(autodiff(exact), state).items():
            np.testing.assert_allclose(found[slot], expected, rtol=1e-5, atol=1e-5)
