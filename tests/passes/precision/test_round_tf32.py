import pytest

from gradkiln.ir import reference
from gradkiln.ir.program import Builder
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.fuse import unfused
from gradkiln.passes.precision.round_tf32 import round_tf32

from support.images import CARD


@pytest.mark.parametrize("fused", [False, True])
def test_a_product_reads_ten_bits_of_a_fraction_and_others_read_all(fused):
    b, context = Builder(), PassContext(CARD, precision=Precision("tf32"))
    x = b.slot("x", TensorType((1, 1)))
    module = b.finish({"product": x @ x, "square": x * x})
    module = round_tf32(unfused(module, context) if fused else module, context)
    given = 1 + 2.0**-10 + 2.0**-13
    got = reference.run(module, {"x": [[given]]})
    assert (got["product"].item(), got["square"].item()) == ((1 + 2.0**-10) ** 2, given**2)
