from gradkiln.ir.program import Builder, read
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.precision.casts import narrowed, rounded_to
from gradkiln.passes.precision.keep_halves import keep_halves

from support.images import CARD

CONTEXT = PassContext(CARD, precision=Precision("fp16"))
WINDOW = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}


def test_a_relu_is_masked_by_the_half_that_is_kept_anyway():
    b = Builder()
    x, w = b.slot("x", TensorType((1, 2, 3, 3), "float16")), b.slot("w", TensorType((2, 2, 1, 1), "float16"))
    image = b.emit("relu", b.emit("conv2d", x, w, **WINDOW))
    results = {
        "next": b.emit("conv2d", narrowed(b, image, "float16"), w, **WINDOW),
        "other": rounded_to(b, image, "float16"),
        "mask": b.emit("greater", image, 0.0),
    }
    kept = read(keep_halves(b.finish(results), CONTEXT)).results
    assert kept["mask"].args[0] is kept["other"]


def test_a_program_without_images_is_left_alone():
    b = Builder()
    module = b.finish({"y": -b.slot("x", TensorType((1, 2, 3, 3)))})
    assert keep_halves(module, CONTEXT) is module
