import numpy as np

from gradkiln.ir import reference
from gradkiln.ir.ops.full_precision import FULL
from gradkiln.ir.program import Builder
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.precision.narrow_operands import precision

from support.plans import SERIAL


def test_only_products_round_and_not_those_in_full_precision():
    b = Builder()
    x, w = b.slot("x", TensorType((3, 5))), b.slot("w", TensorType((5, 7)))
    module = b.finish({"half": x @ w, "full": b.emit("matmul", x, w, **{FULL: 1}), "square": x * x})
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=x.shape), rng.normal(size=w.shape)
    got = reference.run(precision(module, PassContext(SERIAL, precision=Precision("fp16"))), {"x": x, "w": w})
    product = x.astype("float16").astype("float64") @ w.astype("float16")
    np.testing.assert_array_equal(got["half"], product.astype("float16"))
    np.testing.assert_array_equal(got["full"], x @ w)
    np.testing.assert_array_equal(got["square"], x * x)
