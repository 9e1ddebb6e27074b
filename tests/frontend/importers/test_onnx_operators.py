"""What the standard's own node tests leave out: gradients, named sizes, compiled runs and bad nodes."""

import re

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.state import slots

from support.operators import assert_close, run_slots

onnx = pytest.importorskip("onnx")

from long import onnx_node_tests as sweep
from support.onnx_models import assert_as_defined, model_of, normal, saved_and_loaded


@pytest.fixture
def load(tmp_path):
    return lambda model: saved_and_loaded(model, tmp_path)


def one_call(call, shape="2, 3, 5, 4", opset=26, **weights):
    weights = {name: np.asarray(x) for name, x in weights.items()}
    return model_of(f"(float[{shape}] x) => (float[] y) {{ {call} }}", opset, **weights)


CALLS = [
    ("y = Max(x, a, b)", {"a": normal(4), "b": normal(5, 1)}),
    ("y = Mod<fmod=1>(x, a)", {"a": normal(4)}),
    ("y, at = TopK<axis=2, largest=0>(x, k)", {"k": [2]}),
    ("y = CumProd<reverse=1, exclusive=1>(x, axis)", {"axis": -2}),
    ("at = ArgMin<axis=2>(x) y = GatherElements<axis=2>(x, at)", {}),
    (
        'at = ArgMax<axis=1>(x) z = ReduceSum(x, one) y = ScatterElements<axis=1, reduction="mul">(x, at, z)',
        {"one": [1]},
    ),
    ("y = Flatten<axis=-1>(x)", {}),
    ("y = GlobalLpPool<p=3>(x)", {}),
    ("y = LpNormalization<axis=1>(x)", {}),
    ("y = Conv<pads=[1, 0, 0, 2], group=3>(x, w, b)", {"w": normal(6, 1, 2, 3), "b": normal(6)}),
    (
        """top, at = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        shape = Shape(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(top, at, shape)""",
        {},
    ),
    (
        "c = Reshape(x, flat) y = Col2Im<pads=[1, 0, 1, 1], strides=[2, 1]>(c, image, block)",
        {"flat": [0, 6, 10], "image": [4, 5], "block": [3, 2]},
    ),
]


@pytest.mark.parametrize(
    ("call", "weights"), CALLS, ids=[re.findall(r"y[, at]* = (\w+)", c)[0] for c, _ in CALLS]
)
def test_values_and_gradients_under_a_named_batch(load, call, weights):
    model = one_call(f"x = Add(given, shift) {call}", "batch, 3, 5, 4", shift=normal(3, 5, 4), **weights)
    model.graph.input[0].name = "given"
    g, x = load(model), normal(2, 3, 5, 4)
    assert_as_defined(g, model, given=x)
    mix, direction = normal(*sweep.run(g, {"given": x}, None)[0].shape), normal(3, 5, 4)
    g.set_outputs([g.sum(g.outputs["y"] * g.input("mix", g.outputs["y"].shape))])
    found = run_slots(g, {"given": x, "mix": mix}, wrt=["shift"])[slots.gradient("shift")]
    up, down = (
        run_slots(g, {"given": x + np.float64(step) * direction, "mix": mix})[slots.output(0)]
        for step in (1e-4, -1e-4)
    )
    assert np.sum(found * direction) == pytest.approx((up - down) / 2e-4, rel=1e-2, abs=1e-2)


def test_a_softmax_before_operator_set_13_spans_the_later_axes(load):
    x = normal(2, 3, 5, 4)
    (y,) = sweep.run(load(one_call("y = Softmax<axis=2>(x)", opset=11)), {"x": x}, None)
    assert_close(y, np.exp(x) / np.exp(x).sum((2, 3), keepdims=True), 1e-6, "softmax")


def test_the_largest_int64_serves_as_a_bound(load):
    call = "less = Sub(far, one) stop = Unsqueeze(less, zero) y = Slice(x, zero, stop, last)"
    model = one_call(call, far=2**63 - 1, one=1, zero=[0], last=[-1])
    assert_as_defined(load(model), model, x=normal(2, 3, 5, 4))


def test_a_slice_is_shorter_where_a_named_size_is(load):
    call = "head = Slice(x, zero, four, one) y = Slice(head, back, far, one)"
    model = one_call(call, "2, width", zero=[0], one=[1], four=[4], back=[-3], far=[2**63 - 1])
    g = load(model)
    for width in 1, 3, 4, 7:
        assert_as_defined(g, model, x=normal(2, width))
    call = "head = Slice(x, zero, four, one) y = Add(head, row)"
    model = one_call(call, "2, width", zero=[0], one=[1], four=[4], row=normal(4))
    g = load(model)
    assert_as_defined(g, model, x=normal(2, 6))
    with pytest.raises(gk.ShapeError, match="width=3"):
        sweep.run(g, {"x": normal(2, 3)}, None)


def test_a_centre_crop_under_named_sizes(load):
    call = """size = Shape<start=1>(x) spare = Sub(size, four) start = Div(spare, two) stop = Add(start, four)
        y = Slice(x, start, stop, one)"""
    model = one_call(call, "2, width", four=[4], two=[2], one=[1])
    g = load(model)
    for width in 4, 7, 10:
        assert_as_defined(g, model, x=normal(2, width))
    with pytest.raises(gk.ShapeError, match="width=3"):
        sweep.run(g, {"x": normal(2, 3)}, None)
    model = one_call("y = CenterCropPad(x, wanted)", "height, width", wanted=[4, 5])
    g = load(model)
    for shape in (1, 8), (7, 2), (4, 6):
        assert_as_defined(g, model, x=normal(*shape))


def test_a_branch_on_a_value_passes_no_nan_from_the_other_side(load):
    text = """(bool c) => (float[] y) {
        y = If(c) <then_branch = a() => (float[] p) { p = Sqrt(w) },
                   else_branch = b() => (float[] q) { q = Mul(w, w) }>
    }"""
    g = load(model_of(text, w=np.float32([-2, 4])))
    g.set_outputs([g.sum(g.outputs["y"][1]) + g.sum(g.where(g.inputs["c"], 0.0, g.outputs["y"][0]))])
    written = run_slots(g, {"c": np.array(False)}, wrt=["w"])
    assert written[slots.output(0)] == 20 and written[slots.gradient("w")].tolist() == [-4, 8]
    written = run_slots(g, {"c": np.array(True)}, wrt=["w"])
    assert written[slots.output(0)] == 2 and written[slots.gradient("w")][1] == 0.25


def test_tensors_with_no_elements(load, any_device, tmp_path):
    text = """(float[batch, 3] x) => (float[] y, float[] none) {
        rest = Slice(x, three, far, one)
        none = Exp(rest)
        y = Concat<axis=1>(x, none)
    }"""
    g = load(model_of(text, three=np.array([3]), far=np.array([2**63 - 1]), one=np.array([1])))
    x = normal(2, 3)
    with pytest.raises(gk.ShapeError, match="sum needs a tensor with elements"):
        g.sum(g.outputs["none"])
    with gk.build_inference_session(g, device=any_device) as session:
        y, none = session.run({"x": x})
        assert y.tolist() == x.tolist() and (none.shape, none.dtype) == ((2, 0), "float32")
        with pytest.raises(gk.InputError, match="the output 'none' has no elements"):
            gk.export(session, tmp_path / "m.gkm")


def test_half_weights_train_as_float32_and_casts_round(load):
    text = """(float[2] x) => (float16[2] y) {
        half = Cast<to=10>(x)
        y = Mul(half, w)
    }"""
    g = load(model_of(text, w=np.float16([1, 0.1])))
    (y,) = sweep.run(g, {"x": np.float32([1.0001, 2])}, None)
    assert list(g.parameters) == ["w"] and y.tolist() == [1, 2 * float(np.float16(0.1))]


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ("y = Add(x)", "Add: its input B is missing"),
        ("y = Relu(x, x)", "Relu: it has 2 inputs, but takes 1"),
        ("y = MaxPool(x)", "MaxPool: the attribute kernel_shape is missing"),
        ("y = Softmax<axis=1.5>(x)", "Softmax: the attribute axis must be of type INT"),
        ("y = Softmax<axis=4>(x)", "Softmax: there is no axis 4 among 4"),
        ("y = MaxPool<kernel_shape=[2]>(x)", "MaxPool: needs a positive window, stride and dilation for"),
        ('y = Gelu<approximate="fast">(x)', "Gelu: the attribute approximate='fast' is not supported"),
        ("y = Squeeze(x, two)", "Squeeze: needs the axes [2] to have one element, but got [2, 3, 5, 4]"),
        ("y = Pad(x, two)", "Pad: needs two pads for each of 4 axes, but got [2]"),
        ("y = Split<axis=1>(x, two)", "Split: needs lengths that add up to 3"),
        ("y = Reshape(two, two)", "Reshape: its operands and attributes do not fit each other: [2], [2]"),
    ],
)
def test_a_bad_node_is_refused_by_name(load, call, problem):
    with pytest.raises(gk.GraphError, match=re.escape(problem) + r".*\(at 'y'\)"):
        load(one_call(call, two=[2]))
