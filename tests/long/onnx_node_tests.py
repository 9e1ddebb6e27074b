"""Runs the ONNX package's own node tests through `gk.load_onnx`, and counts what passes.

python -m tests.long.onnx_node_tests                 # on the NumPy reference
python -m tests.long.onnx_node_tests --device cpu    # compiled; --jobs 16 uses more cores
"""

import argparse
import ast
import collections
import copy
import functools
import itertools
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import gradkiln as gk
from gradkiln.frontend.analysis import graph_info, parameter_info, size_info
from gradkiln.frontend.importers import load_onnx
from gradkiln.frontend.importers.onnx.file import nodes_within
from gradkiln.frontend.lowering import lower
from gradkiln.frontend.sizes import resolve
from gradkiln.ir import reference
from gradkiln.ir.state import slots
from gradkiln.passes.training.autodiff import autodiff

# The common operators. The list is fixed, so that figures of different versions can be compared.
EQUIVALENTS = """
    Abs Add ArgMax Attention AveragePool BatchNormalization Cast CastLike Clip Concat Constant ConstantOfShape
    Conv ConvTranspose Cos Div Dropout Equal Erf Exp Expand Flatten Gather Gelu Gemm GlobalAveragePool Greater
    GroupNormalization Identity InstanceNormalization LayerNormalization LeakyRelu Less Log LogSoftmax MatMul
    Max MaxPool Min Mul Neg Pad Pow RMSNormalization RandomNormal RandomUniform Reciprocal ReduceMax
    ReduceMean ReduceMin ReduceSum Relu Reshape Resize RotaryEmbedding ScatterND Shape Sigmoid Sin Size Slice
    Softmax SoftmaxCrossEntropyLoss Softplus Split Sqrt Squeeze Sub Sum SwiGLU Swish Tanh Tile Transpose
    Unsqueeze Upsample Where
""".split()  # noqa: SIM905
USUAL_ATOL = 1e-7
HALF_STEPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
DTYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)


@functools.cache
def node_tests() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def has_equivalent(case: Any) -> bool:
    graph = case.model.graph
    typed = all(each.type.tensor_type.elem_type in DTYPES for each in (*graph.input, *graph.output))
    return typed and all(node.op_type in EQUIVALENTS and not node.domain for node in nodes_within(graph))


def as_array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def widened(value: Any) -> np.ndarray:
    array = as_array(value)
    return array.astype("float32") if array.dtype.name in HALF_STEPS else array


def load(model: Any, given: dict[str, Any], folder: str | Path) -> tuple[gk.Graph, list[str]]:
    """The tests feed even shapes and axes at run time. Those that a Graph must know become initializers."""
    model, path = copy.deepcopy(model), Path(folder) / "case.onnx"
    fixed: list[str] = []
    while True:
        onnx.save(model, path)
        try:
            return load_onnx(path), fixed
        except gk.GraphError as error:
            wanted = re.search(r"before the graph runs, but it depends on ('[^']*')", str(error))
            name = ast.literal_eval(wanted[1]) if wanted else ""
            if name not in given or name in fixed:
                raise
        fixed.append(name)
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(given[name]), name))


def as_given(held: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """What a Session makes of an output's slot, where an int64 is a pair of words."""
    if 0 in shape:
        return np.zeros(shape, dtype)
    if dtype == "int64":
        return np.ascontiguousarray(held, "int32").view("int64").reshape(shape)
    return held.astype("float32") if held.dtype.kind == "f" else held


def run(g: gk.Graph, inputs: dict[str, np.ndarray], device: str | None) -> list[np.ndarray]:
    if device:
        with gk.build_inference_session(g, device=device) as session:
            return session.run(inputs)
    sizes = size_info.match_sizes(g, {name: array.shape for name, array in inputs.items()})
    outputs = range(len(g.outputs))
    module = autodiff(lower(g, sizes=sizes, training=False, outputs=outputs))
    state: dict[str, Any] = {slots.SEED: 0, slots.DRAWS: 0, slots.FAULT: 0}
    state |= {slots.parameter(name): parameter_info.initial_value(g, name, 0) for name in g.parameters}
    written = reference.run(module, state | {slots.input(name): array for name, array in inputs.items()})
    tensors = enumerate(graph_info.output_tensors(g))
    return [as_given(written[slots.output(index)], resolve(x.shape, sizes), x.dtype) for index, x in tensors]


def draws_at_random(case: Any, given: dict[str, Any]) -> bool:
    """Then the expected values are those of NumPy's generator, which nothing else can match."""
    operators = [node.op_type for node in nodes_within(case.model.graph)]
    if operators == ["Dropout"]:
        return bool(given.get("t")) and float(given["r"]) > 0
    return any(op.startswith("Random") or op == "Bernoulli" for op in operators)


def outcome(case: Any, folder: str | Path, device: str | None = None) -> tuple[str, str]:
    """One of "passed", "passed with settings fixed", "rounded", "random", "refused" and "wrong"; and why."""
    ((inputs, expected),) = case.data_sets
    given = {declared.name: value for declared, value in zip(case.model.graph.input, inputs, strict=False)}
    try:
        g, fixed = load(case.model, given, folder)
        results = run(g, {name: widened(given[name]) for name in g.inputs}, device)
    except (gk.GraphError, gk.InputError) as error:
        return "refused", " ".join(str(error).split())
    if draws_at_random(case, given):
        return "random", ""
    for result, stored in zip(results, map(as_array, expected), strict=True):
        wanted = widened(stored)
        kind = "f" if wanted.dtype.kind == "f" else "b" if wanted.dtype == bool else "i"
        if result.shape != wanted.shape or result.dtype.kind != kind:
            return "wrong", f"{result.dtype}{result.shape} for {wanted.dtype}{wanted.shape}"
        rtol, atol = (case.rtol, case.atol) if kind == "f" else (0, 0)
        if not np.allclose(result, wanted, rtol, atol, equal_nan=True):
            step = HALF_STEPS.get(stored.dtype.name, 0) * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            if np.allclose(result, wanted, rtol, 4 * step, equal_nan=True):
                return "rounded", f"computed in float32, and within four steps of the test's {stored.dtype}"
            if np.allclose(result, wanted, rtol, USUAL_ATOL, equal_nan=True):
                return "rounded", f"within the usual atol of {USUAL_ATOL}, but not within this test's {atol}"
            return (
                "wrong",
                f"{result.ravel()[:6]} for {wanted.ravel()[:6]}",
            )
    return "passed with settings fixed" if fixed else "passed", ""


def outcome_by_name(name: str, device: str | None) -> tuple[bool, str, str]:
    case = next(case for case in node_tests() if case.name == name)
    with tempfile.TemporaryDirectory() as folder:
        return has_equivalent(case), *outcome(case, folder, device)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="compile for this device (default: the NumPy reference)")
    parser.add_argument("--only", default="", metavar="REGEX", help="the tests whose names match")
    parser.add_argument("--verbose", action="store_true", help="show every refusal")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the tests")
    arguments = parser.parse_args()
    names = [case.name for case in node_tests() if re.search(arguments.only, case.name)]
    counts: dict[bool, collections.Counter[str]] = {True: collections.Counter(), False: collections.Counter()}
    with ProcessPoolExecutor(arguments.jobs) as pool:
        outcomes = pool.map(outcome_by_name, names, itertools.repeat(arguments.device), chunksize=4)
        for name, (counted, result, reason) in zip(names, outcomes, strict=True):
            counts[counted][result] += 1
            if result == "wrong" or (reason and (arguments.verbose or counted)):
                print(f"{result}: {name}: {reason}", flush=True)
    print(f"onnx {onnx.__version__}, on {arguments.device or 'the NumPy reference'}")
    groups = {
        "with an equivalent": counts[True],
        "others": counts[False],
        "all": counts[True] + counts[False],
    }
    for title, count in groups.items():
        passed = count["passed"] + count["passed with settings fixed"]
        print(
            f"{title}: {passed} of {count.total()} pass ({passed / max(count.total(), 1):.1%}): {dict(count)}"
        )
    return 1 if counts[True]["wrong"] + counts[False]["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
