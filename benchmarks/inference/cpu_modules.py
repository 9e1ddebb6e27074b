"""Times CPU inference through a loaded module beside ONNX Runtime, with the same number of threads."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.frontend.analysis import parameter_info

from benchmarks.common.timing import ROUNDS, in_turns, repeated, steps_in_a_round
from benchmarks.common.workloads import WORKLOADS, Mlp, layer_names

TOLERANCE = 1e-4
ROUND_SECONDS = 0.5
FIRST_ANSWER = """
import sys, time, numpy, gradkiln
gradkiln.load(sys.argv[1]).run({"x": numpy.load(sys.argv[2])})
print(time.time())
"""


class Network(NamedTuple):
    """One network twice: as a Graph, and as ONNX nodes from "x" to "y" over the same weights."""

    graph: gk.Graph
    nodes: list[Any]
    weights: dict[str, np.ndarray]
    sample: tuple[int, ...]
    batches: tuple[int, ...]


class Nodes(list[Any]):
    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.append(helper.make_node(op, inputs, [f"value{len(self)}"], **attributes))
        return self[-1].output[0]


def mlp(workload: Mlp) -> Network:
    g, nodes, weights = gk.Graph(), Nodes(), workload.weights()
    ours, theirs = g.input("x", ["batch", workload.sizes[0]]), "x"
    for layer in range(len(workload.sizes) - 1):
        w, b = (g.parameter(name, weights[name].shape, init=weights[name]) for name in layer_names(layer))
        ours = (g.relu(ours) if layer else ours) @ w + b
        theirs = nodes.add("Gemm", nodes.add("Relu", theirs) if layer else theirs, *layer_names(layer))
    g.set_outputs([ours])
    return Network(g, nodes, weights, workload.sizes[:1], (1, workload.batch))


def resnet18() -> Network:
    g, nodes, random = gk.Graph(), Nodes(), np.random.default_rng(0)
    g.set_outputs([gk.models.ResNet(g, gk.models.RESNET18, "r")(g.input("x", ["batch", 3, 224, 224]))])
    weights: dict[str, Any] = {name: parameter_info.initial_value(g, name, 0) for name in g.parameters}
    for name in [name for name, array in weights.items() if array.ndim == 1]:
        weights[name] = weights[name] + random.uniform(-0.2, 0.2, weights[name].shape).astype("float32")

    def conv_norm(x: str, conv: str, norm: str, stride: int) -> str:
        pads = [weights[f"{conv}.weight"].shape[2] // 2] * 4
        x = nodes.add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=pads)
        parts = "weight", "bias", "running_mean", "running_var"
        return nodes.add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = nodes.add("Relu", conv_norm("x", "r.conv1", "r.bn1", 2))
    x = nodes.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, block in np.ndindex(4, 2):
        name, stride = f"r.layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = nodes.add("Relu", conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1)
        x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x
        x = nodes.add("Relu", nodes.add("Add", x, y))
    nodes.add("Gemm", nodes.add("Flatten", nodes.add("GlobalAveragePool", x)), "r.fc.weight", "r.fc.bias")
    return Network(g, nodes, weights, (3, 224, 224), (1, 8))


def peer_of(network: Network, threads: int) -> onnxruntime.InferenceSession:
    """With all of its graph optimisations, which is its default."""
    graph = helper.make_graph(
        network.nodes,
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *network.sample])],
        [helper.make_tensor_value_info(network.nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in network.weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def first_answer_seconds(module: Path, x: np.ndarray) -> float:
    """From starting a process to its first result. As in any install, Python may keep its bytecode."""
    np.save(module.with_name("x.npy"), x)
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(module.with_name("bytecode"))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    times = []
    for _ in range(ROUNDS + 1):
        command, start = [sys.executable, "-c", FIRST_ANSWER, module, module.with_name("x.npy")], time.time()
        done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)  # type: ignore[arg-type]
        times.append(float(done.stdout) - start)
    return statistics.median(times[1:])


def compare(module: Any, peer: Any, inputs: dict[str, np.ndarray]) -> str:
    (ours,), (theirs,) = module.run(inputs), peer.run(None, inputs)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if ours.shape != theirs.shape or not error <= TOLERANCE:
        raise SystemExit(f"the outputs differ from ONNX Runtime's by {error:.1e} of their norm")
    calls = {"ours": lambda: module.run(inputs), "theirs": lambda: peer.run(None, inputs)}
    runners = {name: repeated(call, lambda: None) for name, call in calls.items()}
    us = in_turns({name: (run, steps_in_a_round(run, ROUND_SECONDS)) for name, run in runners.items()})
    return (
        f"{us['ours']:,.1f} us, ONNX Runtime {us['theirs']:,.1f} us, "
        f"ratio {us['theirs'] / us['ours']:.2f} (outputs agree within {error:.0e})"
    )


def measure(network: Network, path: Path, threads: int) -> Iterator[str]:
    with gk.build_inference_session(network.graph, device="cpu") as session:
        for name, array in network.weights.items():
            session.set_parameter(name, array)
        gk.export(session, path, sizes={"batch": network.batches})
    x = np.random.default_rng(1).random((max(network.batches), *network.sample), "float32")
    with gk.load(path) as module:
        peer = peer_of(network, threads)
        for batch in network.batches:
            yield f"batch {batch}: {compare(module, peer, {'x': x[:batch]})}"
    weights = sum(array.nbytes for array in network.weights.values())
    yield f"file: {weights:,} bytes of weights and {path.stat().st_size - weights:,} more"
    yield f"a new process's first answer: {first_answer_seconds(path, x[:1]):.2f} s"


def main() -> None:
    names = [*WORKLOADS, "resnet18"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    chosen, spec = parser.parse_args().networks, open_device("cpu").spec
    print(f"{spec.name}, {spec.arch}, threads: {spec.cores}; ONNX Runtime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            network = mlp(WORKLOADS[name]) if name in WORKLOADS else resnet18()
            for line in measure(network, Path(folder, f"{name}.gkm"), spec.cores):
                print(f"{name}, {line}", flush=True)


if __name__ == "__main__":
    main()
