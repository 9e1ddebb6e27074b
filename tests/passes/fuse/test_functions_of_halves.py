import pytest

from gradkiln.ir.program import Builder, read
from gradkiln.ir.types import TensorType
from gradkiln.passes.fuse.survey import survey


@pytest.mark.parametrize(("other", "recomputed"), [("x", True), ("y", False)])
def test_a_slope_for_a_later_kernel_is_never_stored_if_one_half_gives_it(other, recomputed):
    b = Builder()
    halves = {name: b.slot(name, TensorType((8, 8), "bfloat16")) for name in ("x", "y", "g")}
    x = b.cast(halves["x"] @ halves["g"], "bfloat16")
    wide = {"x": b.cast(x, "float32"), "y": b.cast(halves["y"], "float32")}
    slope = b.emit("sigmoid", wide["x"]) - wide[other]
    found = survey(read(b.finish({"gradient": (x @ halves["g"]) * slope})), 16)
    assert any(value.op == "sub" for value in found.transient) == recomputed
