"""Checks gradkiln against PyTorch, then times it beside its peers."""

import argparse
import functools
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.backends.gpu.block import SingleOperands

from benchmarks.common import agreement, peers
from benchmarks.common.timing import Runner, in_turns, microseconds, repeated
from benchmarks.common.workloads import WORKLOADS

Row = dict[str, Any]

# The sizes of the examples' data sets.
BATCHES_PER_EPOCH = {"diffusion": 100, "mnist": 1875}
TRAIN_SECONDS = 0.6
MATMUL_SIZE = 2048


def _steps_per_round(device: str) -> int:
    return 300 if device == "cpu" else 2000


@functools.cache
def peer_runners(name: str, where: str) -> dict[str, tuple[Runner, int]]:
    workload, steps = WORKLOADS[name], _steps_per_round(where)
    runners = {"pytorch_eager": (peers.torch_eager(workload, where), 300)}
    if where == "cuda":
        runners["pytorch_best"] = peers.torch_best(workload), steps
    if importlib.util.find_spec("jax"):
        import jax

        with jax.default_device(jax.devices(where)[0]):
            scan = peers.jax_scan(workload)

        def on_its_device(count: int) -> None:
            with jax.default_device(jax.devices(where)[0]):
                scan(count)

        runners["jax_scan"] = on_its_device, steps
    return runners


def steps(device: str) -> Iterator[Row]:
    if device == "cpu":
        torch.set_num_threads(open_device(device).spec.cores)
    for name, workload in WORKLOADS.items():
        session = gk.build_session(workload.graph(), device=device)
        checked = agreement.compare(workload, session)
        if not checked.holds:
            raise SystemExit(f"{name} on {device} does not agree with PyTorch: {checked}")
        session.set_learning_rate(peers.RATE)
        loader = gk.DataLoader(*workload.data(BATCHES_PER_EPOCH[name]), batch_size=workload.batch)
        trainer = gk.Trainer(session, gk.TrainConfig(log_interval=0), [gk.LossHistory()])

        def train(count: int, trainer: gk.Trainer = trainer, loader: gk.DataLoader = loader) -> None:
            trainer.train(loader, count // len(loader))

        bare = repeated(session.step, session.wait)
        # A call of `train` also uploads the data, so it should last a while.
        epochs = math.ceil(TRAIN_SECONDS * 1e6 / microseconds(bare, _steps_per_round(device)) / len(loader))
        ours = {"step": (bare, epochs * len(loader)), "trainer": (train, epochs * len(loader))}
        where = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        times = in_turns(ours | peer_runners(name, where))
        step_us, trainer_us = times.pop("step"), times.pop("trainer")
        row = {"workload": name, "dispatches": len(session.plan().dispatches), "step_us": step_us}
        row |= {"trainer_share": step_us / trainer_us, "distance": max(checked.gradient, checked.change)}
        for peer, peer_us in times.items():
            row |= {f"{peer}_{where}_us": peer_us, f"{peer}_ratio": peer_us / step_us}
        yield row


def startup(device: str) -> Iterator[Row]:
    def start(name: str, cache: str, kind: str) -> Row:
        began = time.time()
        command = [sys.executable, "-m", f"{__package__}.startup", name, device, cache, kind]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return found | {"total_s": found["finished_at"] - began}

    with tempfile.TemporaryDirectory() as folder:
        cache = os.path.join(folder, "plans")
        cold = start("diffusion", cache, "cold")["build_s"]
        warm = statistics.median(start("diffusion", cache, "warm")["total_s"] for _ in range(5))
    yield {"workload": "diffusion", "cold_build_s": cold, "warm_start_s": warm}


def matmul(device: str) -> Iterator[Row]:
    """A step that is one large product, kept as an output, beside a loss too small to matter."""
    a, b = np.random.default_rng(0).standard_normal((2, MATMUL_SIZE, MATMUL_SIZE), "float32")
    g = gk.Graph()
    product = g.parameter("a", a.shape, init=a, trainable=False) @ g.parameter(
        "b", b.shape, init=b, trainable=False
    )
    g.set_outputs([g.sum_all(g.parameter("w", [1], init=0.0)), product])
    where = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    left, right = torch.from_numpy(a).to(where), torch.from_numpy(b).to(where)

    def theirs(count: int) -> None:
        for _ in range(count):
            result = left @ right
        result[0, 0].item()

    expected, count = (left @ right).cpu().numpy(), 2 if where == "cpu" else 50

    def ours() -> float:
        session = gk.build_session(g, device=device)
        session.step()
        distance = np.linalg.norm(session.read_output(1) - expected) / np.linalg.norm(expected)
        if not distance <= agreement.TOLERANCE:
            raise SystemExit(f"the matmul on {device} is {distance} from PyTorch's")
        return microseconds(repeated(session.step, session.wait), count)

    times = {"tflops": ours(), f"pytorch_{where}_tflops": microseconds(theirs, count)}
    if device.startswith("vulkan"):
        with mock.patch.dict(os.environ, GRADKILN_VULKAN_ROUTE="wgpu"):
            times["through_wgpu_tflops"] = ours()
        with mock.patch("gradkiln.backends.gpu.launch.QuadOperands", SingleOperands):
            times["with_scalar_loads_tflops"] = ours()
    yield {"size": MATMUL_SIZE} | {key: 2 * MATMUL_SIZE**3 / us / 1e6 for key, us in times.items()}


SECTIONS = {section.__name__: section for section in (startup, steps, matmul)}


def show(title: str, rows: list[Row]) -> None:
    table = Table(title=title, show_header=False)
    for key in rows[0]:
        table.add_row(
            key, *(f"{row[key]:.4g}" if isinstance(row[key], float) else str(row[key]) for row in rows)
        )
    Console(markup=False).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Check gradkiln against PyTorch, then time it beside its peers."
    )
    parser.add_argument("--device", nargs="+", default=["auto"], help="one or more devices (default: auto)")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    results = []
    for section in args.only:
        for asked in args.device:
            spec = open_device(asked).spec
            rows = list(SECTIONS[section](spec.backend if asked == "auto" else asked))
            show(f"{section}: {spec.name} ({spec.backend})", rows)
            results += [
                {"section": section, "backend": spec.backend, "device": spec.name} | row for row in rows
            ]
            if args.json:
                args.json.write_text(
                    json.dumps({"torch": torch.__version__, "results": results}, indent=2) + "\n"
                )


if __name__ == "__main__":
    main()
