"""Small ONNX models written as text, and comparisons with the standard's reference."""

import numpy as np
import onnx
from onnx import reference

import gradkiln as gk

from long import onnx_node_tests as sweep
from support.operators import assert_close

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def model_of(text, opset=21, producer="", functions="", **weights):
    imports = f'"": {opset}, "mine": 1'
    header = f'<ir_version: 10, opset_import: [{imports}], producer_name: "{producer}">'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def saved_and_loaded(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return gk.load_onnx(folder / "model.onnx")


def assert_as_defined(g, model, **inputs):
    expected = reference.ReferenceEvaluator(model).run(None, inputs)
    for number, pair in enumerate(zip(sweep.run(g, inputs, None), expected, strict=True)):
        assert_close(*pair, 1e-5, f"output {number}")
