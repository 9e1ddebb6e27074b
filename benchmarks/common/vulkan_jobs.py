"""For each workload of `training/vulkan.py`: our timed step, PyTorch's best on CUDA, and the check.

A check does all its work while the others build, and so needs no turn.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.cli.workloads import WORKLOADS
from gradkiln.train.build.sessions import build_engine

from benchmarks.common import agreement, imported_jobs, loop_jobs, peers
from benchmarks.common.imported_models import SUITES
from benchmarks.common.side_by_side import Fields
from benchmarks.common.timing import Runner, microseconds, repeated, steps_in_a_round
from benchmarks.common.workloads import WORKLOADS as MLPS
from benchmarks.kernels import single_kernels
from benchmarks.training import language_models, networks

DEVICE = "vulkan"
MATMUL_SIZE = 4096

_ROUND_SECONDS = 0.08
# An NVIDIA card that Vulkan leaves idle runs at a fifth of its speed, until it has worked for some 0.2 s.
_WARM_SECONDS = 0.4
_IN_BF16 = argparse.Namespace(device=DEVICE, precision="bf16", batch=None)

NamedJob = Callable[[str], Iterator[Fields]]


def _timed(build: Callable[[str], Runner], name: str) -> Iterator[Fields]:
    start = time.perf_counter()
    run = build(name)
    run(1)
    yield {"build_s": time.perf_counter() - start}
    until = time.perf_counter() + _WARM_SECONDS
    while time.perf_counter() < until:
        run(steps_in_a_round(run, _ROUND_SECONDS))
    yield {"ms": microseconds(run, steps_in_a_round(run, _ROUND_SECONDS)) / 1e3}


def _stepping(graph: gk.Graph, batch: dict[str, Any], name: str, precision: str = "bf16") -> Runner:
    optimizer = WORKLOADS[name].optimizer
    session = gk.build_session(graph, device=DEVICE, precision=precision, optimizer=optimizer, tuning=False)
    session.step(batch)
    return repeated(session.step, session.wait)


def _unbuilt(graph: gk.Graph) -> gk.Session:
    """For its first weights."""
    return gk.Session(build_engine(graph, {"device": "cpu"}, training=True))


def _language_model(name: str) -> Runner:
    graph, batch = language_models.prepared(name)
    return _stepping(graph, batch, name)


def _language_peer(name: str) -> Runner:
    graph, batch = language_models.prepared(name)
    with _unbuilt(graph) as session:
        peer = language_models.Peer(language_models.read(session, session.read_param), batch, "cuda")
    return peer.runner(narrow=True)


def _graph_and_batch(name: str) -> tuple[gk.Graph, dict[str, Any]]:
    network = networks.NETWORKS[name]
    graph = network.graph(network.batch)
    return graph, networks.random_batch(network, graph, network.batch)


def _network(name: str) -> Runner:
    return _stepping(*_graph_and_batch(name), name)


def _network_peer(name: str) -> Runner:
    torch.backends.cudnn.benchmark, (graph, batch) = True, _graph_and_batch(name)
    with _unbuilt(graph) as session:
        weights = networks.weights_of(session)
    return networks.Peer(networks.NETWORKS[name], weights, batch, "cuda", torch.float32, True).runner(True)


def _script_check(check: Callable[..., Iterator[Fields]], name: str) -> Iterator[Fields]:
    """Those scripts exit where the two disagree."""
    torch.backends.cudnn.allow_tf32 = False
    try:
        row = next(check(name, _IN_BF16)) | {"agrees": True}
    except SystemExit as disagreement:
        row = {"agrees": False, "why": str(disagreement)}
    yield row


def _mlp(name: str) -> Runner:
    batch = dict(zip(("x", "labels"), MLPS[name].data(1), strict=True))
    return _stepping(MLPS[name].graph(), batch, name, "fp32")


def _mlp_peer(name: str) -> Runner:
    return peers.torch_best(MLPS[name])


def _mlp_check(name: str) -> Iterator[Fields]:
    with gk.build_session(MLPS[name].graph(), device=DEVICE, tuning=False) as session:
        found = agreement.compare(MLPS[name], session)
    yield {
        "agrees": found.holds,
        "gradient_error_over_allowed": found.gradient / agreement.TOLERANCE,
        "change_error_over_allowed": found.change / agreement.TOLERANCE,
    }


def _compiled(name: str) -> Iterator[Fields]:
    setting = loop_jobs.Setting(SUITES["cuda"][name], DEVICE, "bf16", loop_jobs.adamw)
    return loop_jobs.timed(loop_jobs.one_plan, setting)


def _imported_peer(name: str) -> Iterator[Fields]:
    return imported_jobs.pytorch_best(SUITES["cuda"][name])


def _imported_check(name: str) -> Iterator[Fields]:
    built, checked = imported_jobs.check(SUITES["cuda"][name], DEVICE)
    yield built | checked


def _product() -> tuple[single_kernels.Case, list[torch.Tensor]]:
    torch.manual_seed(0)
    shape = MATMUL_SIZE, MATMUL_SIZE
    return single_kernels.Case("matmul", (shape,) * 3, (("form", "NN"),)), [
        *torch.randn(2, *shape).bfloat16()
    ]


def _matmul(_: str) -> Runner:
    return single_kernels.ours(*_product(), open_device(DEVICE), "bfloat16")[0]


def _matmul_peer(_: str) -> Runner:
    return repeated(single_kernels.theirs(*_product(), "cuda", "bfloat16"), torch.cuda.synchronize)


def _matmul_check(_: str) -> Iterator[Fields]:
    case, arrays = _product()
    results = single_kernels.ours(case, arrays, open_device(DEVICE), "bfloat16")[1]
    error = single_kernels.error_over_allowed(case, arrays, results, peers.home(DEVICE), "bfloat16")
    yield {"agrees": error <= 1, "result_error_over_allowed": error}


class Contest(NamedTuple):
    ours: NamedJob
    pytorch: NamedJob
    check: NamedJob


def _of_runners(ours: Callable[[str], Runner], pytorch: Callable[[str], Runner], check: NamedJob) -> Contest:
    return Contest(partial(_timed, ours), partial(_timed, pytorch), check)


_LANGUAGE = _of_runners(_language_model, _language_peer, partial(_script_check, language_models.check))
CONTESTS = {
    "smollm2-short": _LANGUAGE,
    "chargpt": _LANGUAGE,
    "resnet18": _of_runners(_network, _network_peer, partial(_script_check, networks.check)),
    "bert-base": Contest(_compiled, _imported_peer, _imported_check),
    "diffusion": _of_runners(_mlp, _mlp_peer, _mlp_check),
    "matmul": _of_runners(_matmul, _matmul_peer, _matmul_check),
}


def run(name: str, side: str) -> Iterator[Fields]:
    results = getattr(CONTESTS[name], side)(name)
    first = next(results)
    yield first | ({"card": open_device(DEVICE).spec.name} if side == "ours" else {})
    for fields in results:
        yield fields | ({"tflops": 2 * MATMUL_SIZE**3 / fields["ms"] / 1e9} if name == "matmul" else {})
