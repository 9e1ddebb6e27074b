import numpy as np

from gradkiln.ir import reference
from gradkiln.ir.program import Builder, read
from gradkiln.ir.state import slots
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.fold_weights import FoldedWeights, fold_weights

from support.plans import SERIAL

W = slots.parameter("w")


def scaled(rows, writes=False):
    b = Builder()
    x, w = b.slot("x", TensorType((rows, 5))), b.slot(W, TensorType((5,)))
    return b.finish({"y": x * b.broadcast_to(b.emit("exp", w), x.shape)} | ({W: -w} if writes else {}))


def test_programs_share_what_comes_from_weights_alone():
    folded = FoldedWeights("folded:{}".format)
    small, large = (fold_weights(scaled(rows), PassContext(SERIAL, folded=folded)) for rows in (2, 3))
    assert read(small).slots.keys() == read(large).slots.keys() == {"x", "folded:0"}
    x, w = np.arange(15).reshape(3, 5), np.linspace(-1, 1, 5)
    stored = reference.run(folded.finish(), {W: w})
    assert stored["folded:0"].shape == (5,)
    np.testing.assert_allclose(reference.run(large, stored | {"x": x})["y"], x * np.exp(w))


def test_a_weight_that_runs_write_is_not_folded():
    folded = FoldedWeights("folded:{}".format)
    assert W in read(fold_weights(scaled(2, writes=True), PassContext(SERIAL, folded=folded))).slots
    assert not folded.slots
