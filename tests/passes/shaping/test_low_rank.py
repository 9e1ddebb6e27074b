import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.passes.shaping.low_rank import low_rank, updates
from gradkiln.passes.training.autodiff import autodiff


def lowered(total, rank=2):
    g = gk.Graph()
    x = g.parameter("x", [3, 5, 9])
    whole = x @ g.parameter("w", [9, 7])
    thin = (x @ g.parameter("a", [9, rank])) @ g.parameter("b", [rank, 7])
    g.set_outputs([g.sum_all(g.sin(total(g, whole, thin)))])
    return lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=tuple(g.parameters))


@pytest.mark.parametrize(
    "total",
    [
        lambda g, whole, thin: whole + thin,
        lambda g, whole, thin: 3 * (thin * -0.5) + whole,
        lambda g, whole, thin: (whole + g.parameter("bias", [7])) + thin * 2,
        lambda g, whole, thin: g.parameter("shift", [5, 1]) + (g.parameter("bias", [7]) + whole) + thin,
    ],
)
def test_the_two_products_are_added_first(total):
    before, rng = lowered(total), np.random.default_rng(0)
    after = low_rank(before)
    assert sum(map(updates, read(after).values)) == 1
    slots = {slot: rng.normal(size=x.shape) for slot, x in read(before).slots.items()}
    found = reference.run(autodiff(after), slots)
    for slot, expected in reference.run(autodiff(before), slots).items():
        np.testing.assert_allclose(found[slot], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("total", "rank"),
    [
        (lambda g, whole, thin: whole + thin, 5),
        (lambda g, whole, thin: whole + thin * 1e6, 2),
        (lambda g, whole, thin: whole + thin * g.parameter("scale", [7]), 2),
        (lambda g, whole, thin: (whole + thin) * whole, 2),
        (lambda g, whole, thin: g.reshape(whole, [15, 1, 7]) + g.reshape(thin, [15, 7]), 2),
    ],
)
def test_any_other_sum_is_left(total, rank):
    before = lowered(total, rank)
    assert low_rank(before) is before


@pytest.mark.parametrize("update", [lambda u, b: (u @ b) * 32, lambda u, b: (u * 32) @ b])
def test_a_scale_takes_no_float16_activation_out_of_range(any_device, update):
    g = gk.Graph()
    x = g.input("x", [3, 8])
    w, a, b = (g.parameter(*each) for each in (("w", [8, 5], 0.5), ("a", [8, 2], 1.0), ("b", [2, 5], 2**-10)))
    g.set_outputs([x @ w + update(x @ a, b)])
    session = gk.build_inference_session(g, device=any_device, precision="fp16")
    (found,) = session.run({"x": np.full((3, 8), 512, "float32")})
    np.testing.assert_array_equal(found, np.full((3, 5), 2048 + 256))
