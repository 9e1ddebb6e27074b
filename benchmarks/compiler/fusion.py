"""What rewriting and fusion each buy: one f32 training step under SGD with momentum, built in five ways."""

import argparse
import json
import os
from typing import Any
from unittest import mock

import numpy as np

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.passes import pipeline

from benchmarks.common.agreement import TOLERANCE
from benchmarks.common.timing import in_turns, repeated, steps_in_a_round
from benchmarks.compiler.tvm_fusion import fuse_ops
from benchmarks.training.networks import NETWORKS, Arrays, random_batch

TVM = "TVM's FuseOps"
# The passes that each way switches off.
WAYS = {
    "all passes": "",
    "no rewriting": "rewrite",
    TVM: "fuse,join",
    "no fusion": "fuse,join",
    "neither": "rewrite,fuse,join",
}


def parameters(session: gk.Session) -> np.ndarray:
    return np.concatenate([session.read_param(name).ravel() for name in session.param_names()])


def first_step(way: str, graph: gk.Graph, batch: Arrays, device: str) -> tuple[gk.Session, np.ndarray]:
    """The Session, and what one large step did to its parameters."""
    passes = [
        each._replace(instead=fuse_ops) if (each.name, way) == ("fuse", TVM) else each
        for each in pipeline.PASSES
    ]
    switched_off = mock.patch.dict(os.environ, GRADKILN_DISABLE_PASSES=WAYS[way])
    with switched_off, mock.patch.object(pipeline, "PASSES", passes):
        session = gk.build_session(graph, device=device, optimizer=gk.Optimizer.sgd(1.0, momentum=0.9))
        before = parameters(session)
        session.step(batch)
    after = parameters(session)
    # The timed steps then do the same work on numbers that stay finite.
    session.set_learning_rate(0.0)
    return session, after - before


def measure(name: str, device: str, size: int | None) -> dict[str, Any]:
    network = NETWORKS[name]
    graph = network.graph(size or network.batch)
    batch = random_batch(network, graph, size or network.batch)
    built = {way: first_step(way, graph, batch, device) for way in WAYS}
    plain = built["neither"][1]
    for way, (_, change) in built.items():
        distance = np.linalg.norm(change - plain) / np.linalg.norm(plain)
        if not distance <= TOLERANCE:
            raise SystemExit(f"{name} with {way} lies {distance} from the step with neither pass")
    runners = {way: repeated(session.step, session.wait) for way, (session, _) in built.items()}
    seconds = 0.5 if open_device(device).spec.backend == "cpu" else 0.05
    times = in_turns({way: (run, steps_in_a_round(run, seconds)) for way, run in runners.items()})
    return {"network": name} | {
        way: {
            "step_us": round(times[way], 1),
            "dispatches": len(session.plan().dispatches),
            "scratch_mib": session.memory_summary().scratch >> 20,
        }
        for way, (session, _) in built.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", nargs="+", choices=NETWORKS, default=["convnet", "gpt"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, help="instead of each network's own")
    args = parser.parse_args()
    for name in args.network:
        print(json.dumps(measure(name, args.device, args.batch)), flush=True)


if __name__ == "__main__":
    main()
