from collections import Counter
from unittest import mock

import pytest

import gradkiln as gk
from gradkiln.ir.state import slots
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.context import PassContext
from gradkiln.passes.shaping.channels_last import layout
from gradkiln.passes.training.autodiff import autodiff

from support import graph_generator as generator
from support.images import CARD, assert_same_numbers, compiled, kernels, lowered, small_resnet
from support.plans import SERIAL


def moved(g, feed=()):
    """Checks that the pass keeps the loss and its gradients, and gives the values that it leaves."""
    module = autodiff(lowered(g))
    after = layout(module, PassContext(CARD))
    assert_same_numbers(module, after, {slots.input(name): x for name, x in dict(feed).items()})
    assert layout(after, PassContext(CARD)) is after
    return verify(after, Stage.DIFFERENTIATED, "layout").values


def convolved(image, weights, **options):
    g = gk.Graph()
    y = g.conv2d(g.parameter("x", image), g.parameter("w", weights), **options)
    g.set_outputs([g.sum(y * g.input("labels", y.shape))])
    return moved(g)


def random_images(seed):
    with mock.patch.dict(generator.GROUPS, convolution=25, pool=10):
        return generator.RandomGraph(seed, 0)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_keep_their_numbers(seed):
    case = random_images(seed)
    assert all(
        "channels_last" in x.attrs for x in moved(case.graph, case.feeds[0]) if x.op.startswith("conv")
    )


@pytest.mark.parametrize(("back", "stays"), [((0, 3, 1, 2), True), ((0, 3, 2, 1), False)])
def test_an_image_that_the_model_turns_and_turns_back_is_never_channels_first(back, stays):
    g = gk.Graph()
    x = g.conv2d(g.parameter("x", [2, 4, 5, 5]), g.parameter("w", [8, 4, 3, 3]))
    y = g.transpose(g.layer_norm(g.transpose(x, [0, 2, 3, 1])), back) * g.parameter("scale", [8, 1, 1])
    g.set_outputs([g.sum(g.tanh(x + y))])
    assert stays == all(x.shape != (2, 8, 3, 3) for x in moved(g) if x.op in ("mul", "add"))


def test_a_convolution_of_single_pixels_is_a_matmul():
    ops = Counter(x.op for x in convolved([2, 6, 5, 3], [9, 6, 1, 1]))
    assert ops["matmul"] == 3 and not any(op.startswith("conv") for op in ops)


def test_a_depthwise_convolution_of_whole_quads_is_kept_for_its_template():
    values = convolved([2, 16, 9, 8], [16, 1, 3, 2], stride=2, padding=1, groups=16)
    assert sum(x.op.startswith("conv") for x in values) == 3


@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), ((2, 3), (0, 4), (2, 1))])
def test_a_depthwise_convolution_of_odd_channels_is_a_short_sum(stride, padding, dilation):
    values = convolved(
        [2, 5, 9, 8], [5, 1, 3, 2], stride=stride, padding=padding, dilation=dilation, groups=5
    )
    assert not any(x.op.startswith("conv") or x.op == "matmul" for x in values)


@pytest.mark.parametrize(("width", "padding"), [(20, 3), (21, 0), (7, 9)])
def test_a_strided_row_of_few_channels_is_folded_into_whole_vectors(width, padding):
    values = convolved([2, 3, 9, width], [5, 3, 3, 8], stride=(2, 4), padding=(1, padding + 1))
    assert [x.args[1].shape for x in values if x.op == "conv2d"] == [(5, 3, 2, 12)]


def test_a_residual_network_keeps_its_images_as_halves_with_the_channels_last():
    found = kernels(compiled(small_resnet(), CARD, "bf16"))
    images = [x for kernel in found for x in kernel.operands if x.size >= 32**4 and x.shape[0] == 32]
    assert {x.shape for x in images if x.dtype == "float32"} == {(32, 3, 128, 128)}
    assert {x.shape[-1] for x in images if x.dtype != "float32"} == {8, 32}
    convolutions = [kernel for kernel in found if kernel.name.startswith("conv")]
    for kernel in convolutions:
        assert all(kernel.nodes[n].op in ("slot", "reshape") for n in kernel.nodes[kernel.anchors[0]].args)
    # Without tile sums, each of the six norms still finds its mean and its variance in one pass.
    apart = kernels(compiled(small_resnet(), CARD, "bf16", tile_sums=False))
    assert sum(len(k.anchors) == 2 and k.inputs == 1 and k.name == "sum" for k in apart) == 6


@pytest.mark.parametrize(("spec", "disabled"), [(SERIAL, ()), (CARD, ("layout",))])
def test_the_cpu_and_a_switch_keep_the_channels_first(spec, disabled):
    g = gk.Graph()
    g.set_outputs([g.sum(g.conv2d(g.input("x", [2, 8, 5, 5]), g.parameter("w", [8, 8, 3, 3])))])
    attrs = [
        k.nodes[k.anchors[0]].attr
        for k in kernels(compiled(g, spec, disabled=disabled))
        if k.name.startswith("conv")
    ]
    assert len(attrs) == 2 and not any("channels_last" in each for each in attrs)
