import numpy as np

from gradkiln.ir import reference
from gradkiln.ir.program import Builder, read
from gradkiln.ir.state import slots
from gradkiln.ir.state.precision import Precision, half_copy
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.precision.casts import narrowed
from gradkiln.passes.precision.place_casts import place_casts

from support.plans import SERIAL

CONTEXT = PassContext(SERIAL, precision=Precision("fp16", copied=("w",)))
W = slots.parameter("w")


def test_a_cast_moves_back_to_where_its_operand_is_computed():
    b = Builder()
    turned = b.emit("transpose", -b.slot("x", TensorType((3, 5))), axes=(1, 0))
    placed = read(place_casts(b.finish({"y": narrowed(b, turned, "float16")}), CONTEXT))
    assert [value.op for value in placed.values] == ["slot", "neg", "cast", "transpose"]


def test_a_weight_is_read_from_its_half_copy_and_written_to_both():
    b = Builder()
    w = b.slot(W, TensorType((5,)))
    module = place_casts(b.finish({"y": narrowed(b, w, "float16"), W: w / 3}), CONTEXT)
    got = reference.run(module, {W: np.ones(5), half_copy("w"): np.arange(5)})
    np.testing.assert_array_equal(got["y"], np.arange(5))
    np.testing.assert_array_equal(got[half_copy("w")], np.full(5, 1 / 3, "float16"))
