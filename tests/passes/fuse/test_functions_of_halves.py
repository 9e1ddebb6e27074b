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


@pytest.mark.parametrize(
    ("rows", "multiplied", "remade"), [(1024, False, True), (8, False, False), (1024, True, False)]
)
def test_a_large_activation_is_made_again_by_each_reader_that_keeps_its_order(rows, multiplied, remade):
    b = Builder()
    x = b.cast(b.slot("x", TensorType((rows, 1024), "bfloat16")), "float32")
    y = b.emit("sigmoid", x)
    results = {"gated": b.cast(y * b.emit("sum", y, axes=(0,)), "bfloat16")}
    if multiplied:
        results["product"] = b.reshape(y, (1024, rows)) @ b.slot("w", TensorType((rows, 8)))
    found = survey(read(b.finish(results)), 16)
    assert any(value.op == "sigmoid" for value in found.transient) == remade
