import numpy as np

import gradkiln as gk
from gradkiln.ir import reference
from gradkiln.ir.program import Builder, read
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.shaping.split_images import split_images

from support.images import CARD, assert_same_numbers, compiled


def test_a_weight_gradient_is_split_over_pixels_however_few_the_images():
    b, attrs = Builder(), {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 2}
    x, g = (b.slot(name, TensorType((3, 41, 37, 4))) for name in "xg")
    module = b.finish(
        {"w": b.emit("conv2d_weight_grad", x, g, window=(3, 3), parts=1, channels_last=1, **attrs)}
    )
    split = split_images(module, PassContext(CARD))
    assert_same_numbers(module, split)
    assert [value.attrs["parts"] for value in read(split).values if "parts" in value.attrs] == [8]


def test_squared_distances_of_integers_are_split_exactly():
    b, pixels = Builder(), (0, 1, 2)
    x = b.slot("x", TensorType((8, 64, 64, 4), "int32"))
    apart = x - b.emit("max", x, axes=pixels)
    module = b.finish(
        {"sum": b.emit("sum", x, axes=pixels), "far": b.emit("sum", apart * apart, axes=pixels)}
    )
    given = np.random.default_rng(0).integers(9, size=x.shape, dtype="int32")
    got = reference.run(split_images(module, PassContext(CARD)), {"x": given})
    np.testing.assert_array_equal(got["far"], ((given - 8) ** 2).sum(pixels, keepdims=True))


def test_one_pass_statistics_survive_a_large_mean(device):
    x = np.random.default_rng(0).standard_normal((16, 8, 36, 30), "float32") + np.float32(3000)
    g = gk.Graph()
    same = g.conv2d(g.input("x", x.shape), g.constant(np.eye(8, dtype="float32")[:, :, None, None]))
    g.set_outputs([g.batch_norm(same)])
    with gk.build_inference_session(g, device=device) as session:
        (got,) = session.run({"x": x})
    np.testing.assert_allclose(got.std((0, 2, 3), "float64"), 1, 2e-5)
    np.testing.assert_allclose(got.mean((0, 2, 3), "float64"), 0, atol=2e-3)


def test_it_is_switched_off_with_the_other_splits():
    g, seen = gk.Graph(), {}
    g.set_outputs([g.sum(g.conv2d(g.input("x", [2, 8, 5, 5]), g.parameter("w", [8, 8, 3, 3])))])
    for off in ((), ("split_reductions",)):
        compiled(g, disabled=("rewrite", "fuse", *off), observer=seen.__setitem__)
        assert (seen.pop("split_images", None) is None) == bool(off)
