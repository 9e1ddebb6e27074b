"""Times the training step of whole networks beside PyTorch's, then checks it against PyTorch.

The peer is PyTorch's best where there is a GPU, and PyTorch eager on the CPU.
"""

import argparse
import functools
import gc
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import gradkiln as gk
from gradkiln.backends.devices import open_device

from benchmarks.common import tuned, twins
from benchmarks.common.agreement import STEPS, TOLERANCE
from benchmarks.common.peers import graphed
from benchmarks.common.timing import Runner, in_turns, mebibytes_released, repeated, steps_in_a_round

LARGE_RATE, MOMENTUM = 0.01, 0.9

Arrays = dict[str, np.ndarray]


class Network(NamedTuple):
    """`graph(batch)` has the loss as its first output. Integer inputs lie below `classes`."""

    graph: Callable[[int], gk.Graph]
    twin: Callable[..., torch.Tensor]
    batch: int
    classes: int
    adam: bool = True


def _convnet(batch: int) -> gk.Graph:
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    from convnet import make_graph

    return make_graph(16)


def _resnet(config: gk.models.ResNetConfig, batch: int) -> gk.Graph:
    g = gk.Graph()
    logits = gk.models.ResNet(g, config)(g.input("x", [batch, 3, 224, 224]))
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [batch], dtype="int32"))])
    return g


def _unet(batch: int) -> gk.Graph:
    g, shape = gk.Graph(), [batch, 1, 28, 28]
    predicted = gk.models.UNet(g)(g.input("x", shape), g.input("steps", [batch]))
    g.set_outputs([g.mse_loss(predicted, g.input("labels", shape))])
    return g


def _gpt(batch: int) -> gk.Graph:
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, 128], dtype="int32") for name in ("x", "labels"))
    logits = gk.models.Gpt2(g, gk.models.Gpt2Config(65, context=128, layers=4, width=128, heads=4))(ids)
    g.set_outputs([g.cross_entropy_loss(logits, labels)])
    return g


NETWORKS = {
    "convnet": Network(_convnet, twins.convnet, 50, 10),
    "gpt": Network(_gpt, functools.partial(twins.gpt, head_size=32), 16, 65),
    "unet": Network(_unet, functools.partial(twins.unet, groups=gk.models.SMALL_UNET.groups), 64, 0),
    "resnet18": Network(functools.partial(_resnet, gk.models.RESNET18), twins.resnet, 64, 1000, adam=False),
    "resnet50": Network(functools.partial(_resnet, gk.models.RESNET50), twins.resnet, 64, 1000, adam=False),
}


def random_batch(network: Network, graph: gk.Graph, size: int) -> Arrays:
    rng, batch = np.random.default_rng(0), {}
    for name, tensor in graph.inputs.items():
        shape, is_real = (size, *tensor.shape[1:]), tensor.dtype == "float32"
        batch[name] = (
            rng.standard_normal(shape, "float32") if is_real else rng.integers(0, network.classes, shape)
        )
    return batch


class Peer:
    """`narrow` runs it under bf16 autocast."""

    def __init__(
        self, network: Network, weights: Arrays, batch: Arrays, where: str, dtype: torch.dtype, narrow: bool
    ) -> None:
        def placed(array: np.ndarray) -> torch.Tensor:
            x = torch.tensor(array, device=where, dtype=dtype if array.dtype.kind == "f" else None)
            return x.to(memory_format=torch.channels_last) if x.ndim == 4 and where == "cuda" else x

        self.network, self.where, self.narrow = network, where, narrow
        self.weights = {name: placed(x).requires_grad_("running" not in name) for name, x in weights.items()}
        self.trained = {name: x for name, x in self.weights.items() if x.requires_grad}
        self.inputs = {name: placed(x) for name, x in batch.items()}
        self.labels = self.inputs.pop("labels")

    def loss(self) -> torch.Tensor:
        with torch.autocast(self.where, torch.bfloat16, enabled=self.narrow, cache_enabled=False):
            y = self.network.twin(self.weights, **self.inputs)
            if self.labels.is_floating_point():
                return functional.mse_loss(y, self.labels)
            return functional.cross_entropy(y.flatten(0, -2), self.labels.flatten())

    def train(self) -> tuple[Arrays, Arrays]:
        """The first gradients, and each weight's change over a few large steps of SGD with momentum."""
        start, gradients = {name: x.detach().clone() for name, x in self.trained.items()}, Arrays()
        optimizer = torch.optim.SGD(self.trained.values(), LARGE_RATE, momentum=MOMENTUM)
        for _ in range(STEPS):
            optimizer.zero_grad()
            self.loss().backward()
            gradients = gradients or {name: x.grad.cpu().numpy().copy() for name, x in self.trained.items()}
            optimizer.step()
        return gradients, {name: (x.detach() - start[name]).cpu().numpy() for name, x in self.trained.items()}

    def runner(self, compiled: bool) -> Runner:
        on_gpu, trained = self.where == "cuda", self.trained.values()
        if self.network.adam:
            optimizer: Any = torch.optim.Adam(trained, 1e-4, fused=True, capturable=on_gpu)
        else:
            optimizer = torch.optim.SGD(trained, 1e-3, momentum=MOMENTUM, fused=True)
        torch.compiler.reset()
        loss = torch.compile(self.loss) if on_gpu and compiled else self.loss

        def step() -> None:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

        return graphed(step) if on_gpu else repeated(step, lambda: None)


def distances(got: Arrays, exact: Arrays, gradients: Arrays) -> np.ndarray:
    """For each parameter, but those whose gradients are zero in exact arithmetic."""
    norms = {name: np.linalg.norm(x) for name, x in gradients.items()}
    kept = (name for name in exact if norms[name] > 1e-9 * max(norms.values()))
    return np.array([np.linalg.norm(got[name] - exact[name]) / np.linalg.norm(exact[name]) for name in kept])


def rounded_again(weights: Arrays) -> Iterator[Arrays]:
    """A few copies, each weight moved by at most one unit in its last place."""
    rng = np.random.default_rng(0)
    for _ in range(4):
        yield {name: x * (1 + 2**-24 * rng.uniform(-1, 1, x.shape)) for name, x in weights.items()}


def prepared(
    name: str, args: argparse.Namespace, optimizer: gk.Optimizer, tuning: bool = True
) -> tuple[gk.Session, Callable[..., Peer], Callable[..., dict[str, Any]]]:
    """A Session with its batch in place, what makes a Peer of the same batch, and what tunes the step."""
    network, spec = NETWORKS[name], open_device(args.device).spec
    where = "cuda" if spec.backend != "cpu" and torch.cuda.is_available() else "cpu"
    if spec.backend == "cpu":
        torch.set_num_threads(spec.cores)
    graph = network.graph(args.batch or network.batch)
    keywords = {"device": args.device, "precision": args.precision, "optimizer": optimizer}
    session = gk.build_session(graph, tuning=tuning, **keywords)
    batch = random_batch(network, graph, args.batch or network.batch)
    for each, array in batch.items():
        session.set_input(each, array)
    peer = functools.partial(Peer, network, batch=batch, where=where)
    return session, peer, functools.partial(tuned.after_tuning, graph, keywords, batch)


def weights_of(session: gk.Session) -> Arrays:
    return {name: session.read_param(name) for name in session.param_names()}


def check(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The worst gradient's and the worst change's distance from PyTorch in float64, over the one allowed."""
    torch.backends.cudnn.benchmark, narrow = False, args.precision == "bf16"
    session, peer, _ = prepared(name, args, gk.Optimizer.sgd(LARGE_RATE, momentum=MOMENTUM))
    with session:
        weights = weights_of(session)
        exact = peer(weights, dtype=torch.float64, narrow=False).train()
        session.backward()
        gradients = {each: session.read_param_grad(each) for each in exact[0]}
        for _ in range(STEPS):
            session.step()
        changes = {each: session.read_param(each) - weights[each] for each in exact[0]}

    def apart(run: tuple[Arrays, Arrays]) -> np.ndarray:
        return np.array([distances(got, wanted, exact[0]) for got, wanted in zip(run, exact, strict=True)])

    ours, theirs = (
        apart((gradients, changes)),
        apart(peer(weights, dtype=torch.float32, narrow=narrow).train()),
    )
    if ours.max() > TOLERANCE and not narrow:
        # Among millions of ReLUs some are nearly tied, and one that flips moves all gradients before it.
        nudged = [
            apart(peer(each, dtype=torch.float32, narrow=False).train()) for each in rounded_again(weights)
        ]
        theirs = np.max([theirs, *nudged], axis=(0, 2))[:, None]
    gradient, change = (ours / np.maximum(TOLERANCE, 2 * theirs)).max(1).tolist()
    row = {"gradient_error_over_allowed": gradient, "change_error_over_allowed": change}
    if not (gradient <= 1 and change <= 1):
        raise SystemExit(f"{name} does not agree with PyTorch: {row}")
    yield row


def steps(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    torch.backends.cudnn.benchmark, adam = True, NETWORKS[name].adam
    optimizer = gk.Optimizer.adam(1e-4) if adam else gk.Optimizer.sgd(1e-3, momentum=MOMENTUM)
    session, make, after_tuning = prepared(name, args, optimizer, tuning=not args.tune)
    with session:
        row: dict[str, Any] = {"predicted_mib": session.memory_summary().total >> 20}
        peer = make(weights_of(session), dtype=torch.float32, narrow=args.precision == "bf16")
        if peer.where == "cuda":
            # cuDNN's search for its fastest kernels takes memory that a step does not need.
            peer.loss().backward()
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        step, peer_step = repeated(session.step, session.wait), peer.runner(not args.eager)
        if peer.where == "cuda":
            row["pytorch_mib"] = torch.cuda.max_memory_allocated() >> 20
        count = steps_in_a_round(step, 0.1 if peer.where == "cuda" else 0.5)
        row |= in_turns({"step_us": (step, count), "pytorch_us": (peer_step, count)})
        if peer.where == "cuda":
            row["mib"] = mebibytes_released(session.close, lambda: torch.cuda.mem_get_info()[0])
    yield row | {"ratio": row["pytorch_us"] / row["step_us"]}
    if args.tune:
        yield after_tuning(args.tune, peer_step, count)


SECTIONS = {section.__name__: section for section in (steps, check)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--batch", type=int, help="instead of each network's own")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--eager", action="store_true", help="leave torch.compile out of the peer's CUDA graph"
    )
    tuned.add_option(parser)
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    for name, section in itertools.product(args.network, args.only):
        row = {
            "network": name,
            "batch": args.batch or NETWORKS[name].batch,
            "device": open_device(args.device).spec.name,
        }
        for figures in SECTIONS[section](name, args):
            print(json.dumps(row | figures), flush=True)


if __name__ == "__main__":
    main()
