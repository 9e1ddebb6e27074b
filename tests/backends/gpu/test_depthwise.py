"""The depthwise template, at odd sizes and forced settings."""

import pytest

from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.gpu import depthwise
from gradkiln.backends.gpu.depthwise import Depthwise
from gradkiln.backends.templates import template_for
from gradkiln.ir.ops import OPS
from gradkiln.ir.types import TensorType

from support.kernels import Half, case, check_forced


def convolutions(dtype, image, window, stride, padding, dilation=(1, 1), parts=1, filters=1):
    """The forward one has a prologue and an epilogue, and the input's gradient takes another's memory."""
    channels = image[3]
    attrs = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": channels,
        "channels_last": 1,
    }
    weights = (filters * channels, *window, 1)
    result = OPS["conv2d"].infer(TensorType(image), TensorType(weights), **attrs).shape
    x, w, g = (shape if dtype == "float32" else Half(dtype, shape) for shape in (image, weights, result))

    def forward(b, x, w, bias):
        x = b.emit("exp", x) if dtype == "float32" else x
        return b.cast(b.emit("relu", b.emit("conv2d", x, w, **attrs) + bias), dtype)

    def to_image(b, g, w, other):
        return b.emit("conv2d_input_grad", g, w, size=image[1:3], **attrs) + other

    def to_weights(b, x, g):
        return b.emit("conv2d_weight_grad", x, g, window=window, parts=parts, **attrs)

    name = f"{dtype}-{image}-{window}-{stride}"
    yield case(f"forward-{name}", forward, x, w, result[3:])
    yield case(f"input-{name}", to_image, g, w, image, overwrites={0: 2})
    yield case(f"weights-{name}", to_weights, x, g)


def cases():
    for shape, settings in [
        (("bfloat16", (3, 13, 19, 20), (3, 3), (2, 2), (1, 1), (1, 1), 3), Depthwise(3, 4)),
        (("float32", (2, 9, 10, 16), (4, 2), (2, 3), (4, 0), (2, 2), 2), Depthwise(4, 3)),
        (("float16", (5, 6, 3, 72), (7, 5), (1, 1), (3, 2), (1, 1), 2), None),
    ]:
        yield from ((each, settings) for each in convolutions(*shape))


@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_matches_the_reference(need_or_emulate, backend):
    need_or_emulate(backend)
    check_forced(backend, cases())


@pytest.mark.parametrize(
    ("channels", "window", "filters", "taken"),
    [(16, (11, 3), 1, True), (18, (3, 3), 1, False), (16, (1, 13), 1, False), (16, (3, 3), 2, False)],
)
def test_takes_only_whole_quads_short_windows_and_single_filters(channels, window, filters, taken):
    for each in convolutions("bfloat16", (1, 14, 14, channels), window, (1, 1), (0, 0), filters=filters):
        assert (template_for(each.launch[0], spec_for("sm_90")) is depthwise) == taken
