"""The share of the bare step rate that `fit` keeps, with loss and accuracy metrics, a schedule and logs."""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gradkiln as gk
from gradkiln.cli.workloads import WORKLOADS
from gradkiln.train.session import engine_of


class Case(NamedTuple):
    precision: str
    classes: int
    batches: int  # in an epoch: MNIST's 60,000 images, and a text of a million characters


CASES = {"mnist": Case("fp32", 10, 1875), "chargpt": Case("bf16", 65, 60)}
ROUNDS = 5
LINE = "{workload} on {device}, {precision}: bare {bare_us:.1f} us, fit {fit_us:.1f} us, {kept:.1%} kept"


def random_data(graph: gk.Graph, classes: int, batches: int) -> dict[str, np.ndarray]:
    random, data = np.random.default_rng(0), {}
    for name, tensor in graph.inputs.items():
        shape: Any = (tensor.shape[0] * batches, *tensor.shape[1:])
        is_ids = tensor.dtype == "int32"
        data[name] = (
            random.integers(0, classes, shape, "int32") if is_ids else random.random(shape, "float32")
        )
    return data


def bare_seconds(session: gk.Session, seconds: float) -> float:
    """Of one step on inputs that stay: the median of several rounds, after some to warm up."""

    def timed(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            session.step()
        session.wait()
        return (time.perf_counter() - start) / steps

    timed(1)
    steps = 1
    while (each := timed(steps)) * steps < seconds / (2 * ROUNDS):
        steps *= 2
    steps = math.ceil(seconds / ROUNDS / each)
    return statistics.median(timed(steps) for _ in range(ROUNDS))


class Contest:
    """One workload's two contestants, whose plans are kept in `folder`."""

    def __init__(self, name: str, arguments: argparse.Namespace, folder: Path) -> None:
        self.name, self.folder, self.seconds = name, folder / name, arguments.seconds
        self.batches = arguments.batches or CASES[name].batches
        self.keywords: Any = {
            "device": arguments.device,
            "precision": arguments.precision or CASES[name].precision,
        }

    def session(self) -> gk.Session:
        workload = WORKLOADS[self.name]
        graph, path = workload.graph(), self.folder / "bare.plans"
        session = gk.build_session_cached(graph, path, optimizer=workload.optimizer, **self.keywords)
        for key, array in random_data(graph, CASES[self.name].classes, 1).items():
            session.set_input(key, array)
        return session

    def fit(self, epochs: int, artifacts: Path | None) -> list[Any]:
        workload = WORKLOADS[self.name]
        graph, schedule = workload.graph(scores=True), gk.schedules.cosine(epochs * self.batches)
        data = random_data(graph, CASES[self.name].classes, self.batches)
        builder = gk.LearnerBuilder(artifacts).num_epochs(epochs)
        builder.metric_train_numeric(gk.LossMetric()).metric_train_numeric(gk.AccuracyMetric())
        learner = builder.build(
            graph, workload.optimizer, schedule, cache=self.folder / "fit.plans", **self.keywords
        )
        with learner.session():
            learner.fit(gk.DataLoader(data, batch_size=len(data["labels"]) // self.batches))
        return learner.history()

    def compile(self, bare: bool) -> None:
        if bare:
            self.session().close()
        else:
            self.fit(1, None)

    def measure(self) -> dict[str, Any]:
        with self.session() as session:
            bare = bare_seconds(session, self.seconds)
            device = engine_of(session).device.spec.name
        # The first epoch warms up. The last two are left out too, since reports catch up as the queue drains.
        history = self.fit(3 + math.ceil(self.seconds / (bare * self.batches)), self.folder / "artifacts")
        steady = history[1:-2]
        fit = sum(epoch.seconds for epoch in steady) / (len(steady) * self.batches)
        return {
            "workload": self.name,
            "device": device,
            "precision": self.keywords["precision"],
            "bare_us": bare * 1e6,
            "fit_us": fit * 1e6,
            "kept": bare / fit,
            "steps_timed": len(steady) * self.batches,
            "last_epoch": history[-1].train,
        }


def compile_side_by_side(contests: list[Contest]) -> None:
    """Compiling takes longer than timing. What fails here is compiled again when it is measured."""
    with ProcessPoolExecutor(2 * len(contests), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(contest.compile, bare) for contest in contests for bare in (True, False)]
    for job in jobs:
        if error := job.exception():
            print(f"could not compile ahead: {error!r}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=CASES, help="may repeat (default: all)")
    parser.add_argument("--device", help="auto, cuda, vulkan, metal or cpu")
    parser.add_argument("--precision", help="default: fp32 for mnist and bf16 for chargpt")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each rate for (default: 1)")
    parser.add_argument("--batches", type=int, help="in an epoch (default: 1875 for mnist, 60 for chargpt)")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object for each workload, a line each"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = dict.fromkeys(arguments.workload or CASES)
        contests = [Contest(name, arguments, Path(folder)) for name in names]
        compile_side_by_side(contests)
        for contest in contests:
            row = contest.measure()
            print(json.dumps(row) if arguments.json else LINE.format(**row), flush=True)


if __name__ == "__main__":
    main()
