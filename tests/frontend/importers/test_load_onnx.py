import json
import re
import subprocess
import sys

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.cli import main
from gradkiln.frontend.analysis import parameter_info
from gradkiln.ir.state import slots

from support.mutations import of_bytes, refusals
from support.operators import assert_close, run_slots

onnx = pytest.importorskip("onnx")

from long import onnx_node_tests as sweep
from support.onnx_models import RNG, assert_as_defined, model_of, normal, saved_and_loaded


@pytest.fixture
def load(tmp_path):
    return lambda model: saved_and_loaded(model, tmp_path)


def classifier():
    text = "(float[batch, 6] x) => (float[batch, 3] scores) { scores = Gemm<transB=1>(x, w, b) }"
    return model_of(text, w=normal(3, 6), b=normal(3))


def test_gradients_at_corners_and_zeros_are_pytorchs(load):
    text = """(float[1] x) => (float[3] swish, float[3] sigmoid, float[1] norm) {
        swish = HardSwish(a)
        sigmoid = HardSigmoid<alpha=0.16666667>(b)
        norm = ReduceL2(c)
    }"""
    corners = np.float32([-3, 0, 3])
    g = load(model_of(text, a=corners, b=corners, c=corners * 0))
    g.set_outputs([sum(g.sum(x) for x in g.outputs.values())])
    written = run_slots(g, {"x": [0.0]}, wrt=list("abc"))
    found = [written[slots.gradient(name)] for name in "abc"]
    assert_close(found, [[0, 0.5, 1], [0, 1 / 6, 0], [0, 0, 0]], 1e-6, "gradients")


def test_damaged_bytes_give_only_our_errors(tmp_path):
    text = """(float[batch, 1, 4, 4] x) => (float[batch, 2] scores) {
        features = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, filters)
        rows = Reshape(features, shape)
        products = Gemm<transB=1>(rows, w)
        scores = Softmax<axis=1>(products)
    }"""
    model = model_of(text, filters=normal(1, 1, 3, 3), shape=np.array([-1, 4]), w=normal(2, 4))

    def read(data):
        (tmp_path / "model.onnx").write_bytes(data)
        gk.load_onnx(tmp_path / "model.onnx")

    read(model.SerializeToString())
    assert refusals(read, of_bytes(model.SerializeToString()))


def test_a_sample_of_the_standards_own_tests(tmp_path):
    cases = sweep.node_tests()
    # These are easy to get wrong.
    faults = (
        "layer_normalization_2d|isinf|maxpool_2d_same|convtranspose_output|dropout_default|split_.*uneven"
    )
    faulty = [case for case in cases if re.match(f"test_({faults})(?!.*(expanded|float16))", case.name)]
    outcomes = {case.name: sweep.outcome(case, tmp_path) for case in [*cases[::13], *faulty]}
    assert not {name: why for name, (result, why) in outcomes.items() if result == "wrong"}
    assert len(faulty) > 15 and all(outcomes[case.name][0] != "refused" for case in faulty)
    counted = [outcomes[case.name][0] for case in cases[::13] if sweep.has_equivalent(case)]
    assert sum(result.startswith("passed") for result in counted) > 0.85 * len(counted)


def test_shapes_computed_from_named_sizes(load):
    model = model_of(
        """(float[batch, seq, 6] x) => (float[] rows, float[] tail, float[] ramp) {
            shape = Shape(x)
            length = Gather(shape, one)
            count = ReduceProd<keepdims=1>(shape)
            half = Div(count, two)
            wanted = Concat<axis=0>(half, rest)
            rows = Reshape(x, wanted)
            tail = Slice(x, last, far, middle)
            steps = Range(zero, length, one)
            places = Gather(table, steps)
            free = Equal(shape, rest)
            spread = Where(free, one, shape)
            ramp = Expand(places, spread)
        }""",
        **{name: np.array(value) for name, value in {"zero": 0, "one": 1, "two": 2}.items()},
        **{
            name: np.array([n]) for name, n in {"rest": -1, "last": -1, "far": 2**63 - 1, "middle": 1}.items()
        },
        table=normal(9, 6),
    )
    g = load(model)
    assert g.inputs["x"].shape == ("batch", "seq", 6) and list(g.parameters) == ["table"]
    for shape in (1, 1, 6), (3, 7, 6):
        assert_as_defined(g, model, x=normal(*shape))


def test_reducing_over_no_axes_still_applies_the_rest(load):
    text = "(float[3] x) => (float[3] y) { y = ReduceSumSquare<noop_with_empty_axes=1>(x) }"
    assert sweep.run(load(model_of(text)), {"x": np.float32([1, -2, 3])}, None)[0].tolist() == [1, 4, 9]


@pytest.mark.parametrize(
    ("opset", "call", "expected"),
    [
        (11, "Squeeze<axes=[0]>(x)", [[-3, 4, -5], [-6, 8, 12]]),
        (6, "PRelu(x, slopes)", [[[-6, 4, -10], [-18, 8, 12]]]),
        (18, "LpPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)", [[[5, 5], [10, 12]]]),
    ],
)
def test_what_the_standards_own_tests_miss(load, opset, call, expected):
    g = load(
        model_of(f"(float[1, 2, 3] x) => (float[] y) {{ y = {call} }}", opset, slopes=np.float32([2, 3]))
    )
    (y,) = sweep.run(g, {"x": np.float32([[[-3, 4, -5], [-6, 8, 12]]])}, None)
    assert_close(y, np.float32(expected), 1e-6, call)


def test_the_lowest_integer(load):
    text = """(int32[6] a, int32[6] b) => (int32[] q, int32[] r, int64[] at) {
        q = Div(a, b)
        r = Mod(a, b)
        at = ArgMin(a)
    }"""
    lowest = -(2**31)
    a, b = np.array([-7, lowest, lowest, lowest, 5, lowest]), np.array([2, 7, -2, lowest, lowest, 1])
    q, r, at = sweep.run(load(model_of(text)), {"a": a, "b": b}, None)
    assert (q.tolist(), r.tolist(), at.tolist()) == (np.trunc(a / b).tolist(), (a % b).tolist(), [1])


def test_log_softmax_keeps_its_precision_and_its_gradient(load, any_device):
    text = "(float[2] mix) => (float[2] y) { y = LogSoftmax(w) }"
    g = load(model_of(text, w=np.float32([0, -18])))
    g.set_outputs([g.sum_all(g.outputs["y"] * g.inputs["mix"]), g.outputs["y"]])
    with gk.build_session(g, device=any_device) as session:
        session.set_input("mix", [0, 1])
        session.backward()
        np.testing.assert_allclose(session.read_output(1), [-np.exp(-18), -18], rtol=1e-5)
        np.testing.assert_allclose(session.read_param_grad("w"), [-1, 1], rtol=1e-5)


def test_a_split_into_a_sequence(load):
    text = """(float[batch, 7] x) => (float[] y) {
        parts = SplitToSequence<axis=-1>(x, three)
        y = SequenceAt(parts, last)
    }"""
    model = model_of(text, three=np.array(3), last=np.array(-1))
    assert_as_defined(load(model), model, x=normal(2, 7))


def test_batch_norm_and_dropout_follow_the_mode(load):
    text = """(float[batch, 3, 50] x) => (float[] y, float[] dropped) {
        y = BatchNormalization<momentum=0.75>(x, scale, shift, shift, spread)
        dropped = Dropout(x, ratio)
    }"""
    scale, shift, spread, x = normal(3), normal(3), normal(3) ** 2, normal(5, 3, 50)
    g = load(model_of(text, scale=scale, shift=shift, spread=spread, ratio=np.float32(0.25)))
    assert parameter_info.trainable(g) == ["scale", "shift"]
    y, dropped = sweep.run(g, {"x": x}, None)
    assert_close(y.mT, (x.mT - shift) / np.sqrt(spread + 1e-5) * scale + shift, 1e-5, "evaluation")
    np.testing.assert_array_equal(dropped, x)
    written = run_slots(g, {"x": x})
    assert_close(written[slots.output(0)].mean((0, 2)), shift, 1e-5, "training")
    moved = 0.75 * spread + 0.25 * x.var((0, 2), ddof=1)
    assert_close(written[slots.parameter("spread")], moved, 1e-5, "running variance")
    assert slots.parameter("shift") not in written
    assert 0.18 < np.mean(written[slots.output(1)] == 0) < 0.32


def test_weights_that_pytorch_tied_or_merged(load):
    table, zeros = normal(7, 4), np.zeros(4, "float32")
    text = """(int64[batch] ids) => (float[batch, 7] y) {
        second = Identity(first)
        rows = Gather(table, ids)
        h = Sum(rows, first, second)
        scores = MatMul(h, val_3)
        masked = Add(scores, mask)
        y = Mul(masked, val_4)
    }"""
    mask = np.float32([0] * 6 + [-1e9])
    model = model_of(
        text, 21, "pytorch", table=table, first=zeros, val_3=table.T, mask=mask, val_4=np.float32(2)
    )
    g = load(model)
    assert parameter_info.trainable(g) == list(g.parameters) == ["table", "first", "second"]
    assert_as_defined(g, model, ids=np.array([6, 0, -2]))


def test_functions_and_branches_on_shapes(load):
    function = """<domain: "mine", opset_import: ["": 21]>
        Slope<by>(a) => (b) { b = LeakyRelu<alpha: float = @by>(a) }"""
    text = """(float[batch, 3] x) => (float[] y) {
        width = Shape<start=1>(x)
        wide = Greater(width, two)
        y = If(wide) <then_branch = a() => (float[] p) { p = mine.Slope<by=0.5>(x) },
                      else_branch = b() => (float[] q) { q = Det(x) }>
    }"""
    g = load(model_of(text, functions=function, two=np.array([2])))
    assert sweep.run(g, {"x": np.float32([[-2, 0, 3]])}, None)[0].tolist() == [[-1, 0, 3]]


def test_all_that_is_unsupported_is_listed(load):
    text = """(float[2, 2] x, int64[1] shape, double[2] wide) =>
        (float[] d, float[] e, float[] f, float[] g) {
        a = Det(x)
        b = Det(a)
        c = Unique(b)
        d = mine.Relu(c)
        e = Reshape(x, shape)
        f = Relu<leak=0.5>(x)
        unused = NonZero(x)
        g = Cast<to=1>(wide)
    }"""
    with pytest.raises(gk.GraphError) as caught:
        load(model_of(text))
    assert str(caught.value).splitlines() == [
        "model.onnx cannot be imported:",
        "  input: the dtype float64 is not supported: convert it to float32 (at 'wide')",
        "  Det: Graph has no equivalent (2 times, at 'a')",
        "  Unique: Graph has no equivalent (at 'c')",
        "  mine.Relu: Graph has no equivalent (at 'd')",
        "  Reshape: needs its shape to be known before the graph runs, but it depends on 'shape' (at 'e')",
        "  Relu: the attribute leak=0.5 is not supported (at 'f')",
    ]


def test_a_function_that_calls_itself_is_refused(load):
    function = """<domain: "mine", opset_import: ["": 21, "mine": 1]>
        Again(a) => (b) { c = mine.Again(a) b = mine.Again(a) }"""
    with pytest.raises(gk.GraphError, match=r"mine\.Again: it calls itself"):
        load(model_of("(float[2] x) => (float[2] y) { y = mine.Again(x) }", functions=function))


def test_names_survive_and_it_fine_tunes(load, any_device):
    model, names = classifier(), ['in "put".0', "重み/w:0", "onnx::b'\\"]
    model.graph.node[0].input[:] = names
    for part, name in zip([model.graph.input[0], *model.graph.initializer], names, strict=True):
        part.name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n + 行"
    g, x = load(model), normal(16, 6)
    assert [*g.inputs, *g.parameters] == names and list(g.outputs) == ["scores"]
    labels = g.input("labels", ["n + 行"], "int32")
    g.set_outputs([g.cross_entropy_loss(g.outputs["scores"], labels)])
    w, b = (onnx.numpy_helper.to_array(each) for each in model.graph.initializer)
    with gk.build_session(g, device=any_device, optimizer=gk.Optimizer.sgd(0.5)) as session:
        session.step({names[0]: x, "labels": np.zeros(16, int)})
        powers = np.exp(x @ w.T + b)
        error = powers / powers.sum(1, keepdims=True) - [1, 0, 0]
        assert_close(session.read_param(names[1]), w - 0.5 * error.T @ x / 16, 1e-5, "weights")


def test_damaged_files(tmp_path):
    whole, path = classifier().SerializeToString(), tmp_path / "m.onnx"
    for contents in [
        *(whole[:n] for n in range(len(whole) - 12)),
        b"<html>",
        b"PK\3\4" + whole,
        RNG.bytes(999),
    ]:
        path.write_bytes(contents)
        with pytest.raises(gk.DataError, match="is not an ONNX model, or is cut short"):
            gk.load_onnx(path)
    with pytest.raises(gk.DataError, match="there is no file"):
        gk.load_onnx(tmp_path / "missing.onnx")
    short = classifier()
    short.graph.initializer[0].dims[0] = 2**40
    path.write_bytes(short.SerializeToString())
    with pytest.raises(gk.DataError, match=r"the tensor 'w' of m\.onnx cannot be read"):
        gk.load_onnx(path)


def test_external_data_stays_in_the_models_folder(tmp_path):
    folder, model, x = tmp_path / "model", classifier(), normal(2, 6)
    (folder / "inner").mkdir(parents=True)
    stored = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(stored, folder / "m.onnx", save_as_external_data=True, location="inner/data", size_threshold=0)
    assert_as_defined(gk.load_onnx(folder / "m.onnx"), model, x=x)
    (tmp_path / "outside").write_bytes((folder / "inner/data").read_bytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    (folder / "short").write_bytes(b"1234")
    problems = dict.fromkeys(
        ["../outside", str(tmp_path / "outside"), "link", "up/outside"], "outside the model's"
    )
    for location, problem in (
        problems | {"gone": "no file", "inner": "no file", "short": "too short"}
    ).items():
        stored.graph.initializer[0].external_data[0].value = location
        (folder / "m.onnx").write_bytes(stored.SerializeToString())
        with pytest.raises(gk.DataError, match=problem):
            gk.load_onnx(folder / "m.onnx")


def test_profile_takes_the_forward_pass(tmp_path, capsys, any_device):
    onnx.save(classifier(), path := str(tmp_path / "m.onnx"))
    assert main(["profile", path, "--seconds", "0.01", "--device", any_device, "--size", "batch=4"]) == 0
    assert capsys.readouterr().out.startswith("Inference")


def test_train_adds_a_loss_and_no_second_softmax(tmp_path, capsys, monkeypatch, any_device):
    monkeypatch.chdir(tmp_path)
    w, x, labels = normal(6, 3), normal(8, 6), RNG.integers(0, 3, 8)
    text = "(float[batch, 6] x) => (float[batch, 3] chances) { h = MatMul(x, w) chances = Softmax(h) }"
    onnx.save(model_of(text, 11, w=w), "m.onnx")
    np.savez("data.npz", x=x, kinds=labels)
    (tmp_path / "c.toml").write_text("epochs = 1\nbatch_size = 8\nvalidation_split = false")
    command = "train m.onnx --data data.npz --config c.toml --label-input kinds --json --device"
    assert main([*command.split(), any_device]) == 0
    expected = np.mean(np.log(np.exp(x @ w).sum(1)) - (x @ w)[range(8), labels])
    assert json.loads(capsys.readouterr().out)["epochs"][0]["train"]["loss"] == pytest.approx(expected, 1e-5)


def test_a_missing_extra_gets_its_install_command():
    code = """
import sys
sys.modules.update(onnx=None, torch=None)
import gradkiln as gk
for call in lambda: gk.load_onnx("m.onnx"), lambda: gk.from_torch(None, None):
    try:
        call()
    except gk.GradkilnError as error:
        print(error)
assert "tvm" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "pip install onnx" in printed and "pip install torch" in printed
