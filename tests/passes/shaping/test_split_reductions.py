import dataclasses
import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir import reference
from gradkiln.ir.ops import ANCHORS
from gradkiln.ir.program import Builder
from gradkiln.ir.types import TensorType
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.context import PassContext
from gradkiln.passes.shaping.split_reductions import split_reductions

from support.plans import BRANCHING, SERIAL

LIMITED = dataclasses.replace(SERIAL, backend="vulkan", max_iterations=16)
WINDOW = {"window": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 2, "parts": 1}


def single(op, shapes, attrs, dtype="float32"):
    b = Builder()
    operands = [b.slot(str(n), TensorType(shape, dtype)) for n, shape in enumerate(shapes)]
    return b.finish({"out": b.emit(op, *operands, **attrs)})


def split_anchors(spec, op, shapes, attrs, dtype="float32", shift=0):
    """Checks that splitting keeps the numbers, and gives the anchors that it leaves."""
    module, rng = single(op, shapes, attrs, dtype), np.random.default_rng(0)
    split = split_reductions(module, PassContext(spec))
    slots = {str(n): (rng.normal(shift, 9, shape)).astype(dtype) for n, shape in enumerate(shapes)}
    np.testing.assert_allclose(reference.run(split, slots)["out"], reference.run(module, slots)["out"], 1e-8)
    return [
        value for value in verify(split, Stage.DIFFERENTIATED, "splitting").values if value.kind in ANCHORS
    ]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("sum", [(1_000_003,)], {"axes": (0,)}),
        ("sum", [(16, 3, 97, 101)], {"axes": (0, 2, 3)}),
        ("sum", [(40_009, 20)], {"axes": (0,)}),
        ("max", [(2, 1, 300_000)], {"axes": (1, 2)}),
        ("matmul", [(5, 30_011), (30_011, 7)], {}),
        ("matmul", [(2, 20, 8192), (2, 8192, 33)], {}),
        ("conv2d_weight_grad", [(12, 4, 40, 40), (12, 6, 40, 40)], WINDOW),
    ],
)
def test_long_sums_spread_over_a_large_device(op, shapes, attrs):
    partial, total = split_anchors(BRANCHING, op, shapes, attrs)
    assert partial.op == op and partial.type.size >= 8 * total.type.size
    module = single(op, shapes, attrs)
    assert split_reductions(module, PassContext(SERIAL)) is module


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("sum", [(64, 784)], {"axes": (0, 1)}),
        ("sum", [(64, 784)], {"axes": (0,)}),
        ("max", [(1024, 200_000)], {"axes": (1,)}),
        ("sum", [(7, 1)], {"axes": (1,)}),
        ("matmul", [(64, 784), (784, 256)], {}),
        ("matmul", [(2048, 8192), (8192, 2048)], {}),
    ],
)
def test_sums_that_are_short_or_fill_the_device_stay_whole(op, shapes, attrs):
    module = single(op, shapes, attrs)
    assert split_reductions(module, PassContext(BRANCHING)) is module


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(("op", "shift"), [("sum", 1), ("max", -100), ("min", 100)])
@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 7919), (1,)), ((1009, 33), (0,)), ((5, 2, 3, 211), (0, 2, 3))]
)
def test_padding_is_the_identity_and_loops_stay_short(op, shift, dtype, shape, axes):
    anchors = split_anchors(LIMITED, op, [shape], {"axes": axes}, dtype, shift)
    assert len(anchors) > 1
    for anchor in anchors:
        length = math.prod(anchor.args[0].shape[axis] for axis in anchor.attrs["axes"])
        assert length <= 256 * LIMITED.max_iterations // 8


def test_a_contraction_stays_under_the_loop_limit():
    product = split_anchors(LIMITED, "matmul", [(3, 1009), (1009, 4)], {})[0]
    assert product.args[0].shape[-1] <= 8 * LIMITED.max_iterations


def test_long_sums_of_prime_length_are_right_on_a_device(device):
    rng, g = np.random.default_rng(0), gk.Graph()
    arrays = {"a": rng.random((3, 100_003)), "b": rng.random((100_003, 2)), "x": -1 - rng.random(3_000_017)}
    a, b, x = (g.input(name, array.shape) for name, array in arrays.items())
    g.set_outputs([a @ b, g.max(x), g.sum(x)])
    got = gk.build_inference_session(g, device=device).run(arrays)
    expected = [arrays["a"] @ arrays["b"], arrays["x"].max(), arrays["x"].sum()]
    for ours, right in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, right, 1e-5)


@pytest.mark.parametrize("result", [0, 1])
def test_shared_keys_get_their_gradient_head_by_head(result):
    q, k, row = (2, 6, 5, 3), (2, 2, 7, 3), (2, 6, 5, 1)
    attrs = {"scale": 0.5, "causal": True, "window": 0}
    apart, total = split_anchors(
        BRANCHING, "attention_dkv", [q, k, k, q, row, row], attrs | {"result": result}
    )
    assert (apart.shape, total.shape) == ((2, 6, 7, 3), (2, 2, 1, 7, 3))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((2, 40_000, 3), 1)])
def test_a_long_cumulative_sum_spreads_over_a_large_device(shape, axis, reverse, exclusive):
    attrs = {"axis": axis, "reverse": reverse, "exclusive": exclusive}
    anchors = split_anchors(BRANCHING, "cumsum", [shape], attrs, "int32")
    assert [each.op for each in anchors] == ["sum", "cumsum", "cumsum"]
    assert anchors[0].type.size >= BRANCHING.cores
