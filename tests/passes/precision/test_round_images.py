import numpy as np
import pytest

from gradkiln.ir import reference
from gradkiln.ir.program import Builder
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.precision.round_images import round_images

from support.images import CARD

CONTEXT = PassContext(CARD, precision=Precision("fp16"))
WINDOW = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}


@pytest.mark.parametrize("has_float32_path", [False, True])
def test_a_convolved_image_is_rounded_for_all_unless_a_float32_one_runs_through(has_float32_path):
    b = Builder()
    x, w = b.slot("x", TensorType((1, 2, 3, 3))), b.slot("w", TensorType((2, 2, 1, 1)))
    image = b.emit("conv2d", x, w, **WINDOW) + (x if has_float32_path else 1.0)
    module = b.finish({"next": b.emit("conv2d", image, w, **WINDOW), "other": -image})
    rng = np.random.default_rng(0)
    given = {"x": rng.normal(size=x.shape), "w": rng.normal(size=w.shape)}
    exact, got = (reference.run(each, given)["other"] for each in (module, round_images(module, CONTEXT)))
    np.testing.assert_array_equal(got, exact if has_float32_path else exact.astype("float16"))
