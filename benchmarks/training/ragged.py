"""Times epochs whose batches are each padded to their own longest text, beside eager PyTorch.

cold    two epochs in a new process with an empty cache; the first includes the import of the model
warm    another process on the same cache: its first step, after the import
eager   PyTorch with fused AdamW, under bf16 autocast on CUDA
exact   at some of the lengths, a step of the bounded plan over one of a plan for just that length
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import gradkiln as gk
from gradkiln.backends.devices import open_device
from gradkiln.train.session import engine_of

from benchmarks.common.imported_models import SUITES, Batch, Model, Objective
from benchmarks.common.side_by_side import Fields, Job, share_the_cores, side_by_side
from benchmarks.common.timing import in_turns, repeated, steps_in_a_round

_MODELS = {"cuda": SUITES["cuda"]["bert-base"], "cpu": SUITES["cpu"]["minilm"]}
_RATE = 1e-4
_DEADLINE = 3600


class Epoch(NamedTuple):
    model: Model
    device: str
    lengths: list[int]
    bounds: list[int] | None

    def make(self) -> tuple[Objective, list[Batch]]:
        module, _ = self.model.make()
        config = module.model.config
        return module, [dataclasses.replace(self.model, length=n).batch_for(config) for n in self.lengths]

    def imported(self, module: Objective, example: Batch) -> gk.Graph:
        return gk.from_torch(module, example, named_sizes={"x": {1: "seq"}, "mask": {1: "seq"}})

    def session(self, graph: gk.Graph, exact: bool = False) -> gk.Session:
        return gk.build_session(
            graph,
            device=self.device,
            precision="bf16" if self.device == "cuda" else "fp32",
            optimizer=gk.Optimizer.adamw(_RATE),
            tuning=False,
            bounds="exact" if exact else {"seq": self.bounds or "auto"},
        )


def _seconds(step: Callable[[Batch], Any], batches: list[Batch], wait: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for batch in batches:
        step(batch)
    wait()
    return time.perf_counter() - start


def _ours(epoch: Epoch, cache: str, epochs: int) -> Iterator[Fields]:
    os.environ["GRADKILN_CACHE"] = cache
    (module, batches), start = epoch.make(), time.perf_counter()
    graph = epoch.imported(module, batches[0])
    imported = time.perf_counter()
    session = epoch.session(graph)
    _seconds(session.step, batches[:1], session.wait)
    found = {"import_s": imported - start, "first_step_s": time.perf_counter() - imported}
    _seconds(session.step, batches[1:], session.wait)
    found["first_epoch_s"] = time.perf_counter() - start
    engine = engine_of(session)
    if epochs > 1:
        found["second_epoch_s"] = _seconds(session.step, batches, session.wait)
        found["plans"] = len(engine.replays())
    mib = session.memory_summary().total >> 20
    yield found | {"compiled_none": engine.compiler.cache.served_all, "mib": mib}


def _eager(epoch: Epoch) -> Iterator[Fields]:
    (module, batches), on_card = epoch.make(), epoch.device == "cuda"
    optimizer = torch.optim.AdamW(module.to(epoch.device).parameters(), _RATE, fused=True)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        with torch.autocast(epoch.device, torch.bfloat16, enabled=on_card):
            loss = module(**{name: x.to(epoch.device) for name, x in batch.items()})
        loss.backward()
        optimizer.step()

    wait = torch.cuda.synchronize if on_card else lambda: None
    for name in "first_epoch_s", "second_epoch_s":
        yield {name: _seconds(step, batches, wait)}


def _beside_exact(epoch: Epoch, cache: str, length: int) -> Iterator[Fields]:
    """The two plans draw the same dropout, so their losses must agree."""
    os.environ["GRADKILN_CACHE"] = cache
    module, (example, batch) = epoch._replace(lengths=[epoch.lengths[0], length]).make()
    graph = epoch.imported(module, example)
    sessions = {"bounded": epoch.session(graph), "exact": epoch.session(graph, exact=True)}
    for session in sessions.values():
        session.set_learning_rate(0.0)
        session.step(batch)
    yield {"loss_distance": abs(sessions["bounded"].read_loss() / sessions["exact"].read_loss() - 1)}
    runs = {name: repeated(session.step, session.wait) for name, session in sessions.items()}
    times = in_turns({name: (run, steps_in_a_round(run, 0.05)) for name, run in runs.items()})
    yield {"bounded_ms": times["bounded"] / 1e3, "ratio": times["bounded"] / times["exact"]}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=_MODELS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, default=150)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--exact", type=int, default=10, help="how many lengths to build exact plans for")
    parser.add_argument("--bounds", type=int, nargs="+", help="in place of the default ones")
    return parser.parse_args()


def main() -> None:
    args, found = _arguments(), dict[str, Fields]()
    lengths = np.random.default_rng(0).lognormal(4.9, 0.6, args.batches).clip(16, 512).astype(int).tolist()
    model = dataclasses.replace(_MODELS[args.device], batch=args.batch_size)
    epoch = Epoch(model, args.device, lengths, args.bounds)
    print(f"{open_device(args.device).spec.name}: {len(set(lengths))} lengths in {args.batches} batches")
    share_the_cores(args.device)
    with tempfile.TemporaryDirectory() as cache:
        exact = {f"at {n}": partial(_beside_exact, epoch, cache, n) for n in lengths[: args.exact]}
        # Our builds are timed, so they have the machine to themselves.
        rounds: list[dict[str, Job]] = [
            {"cold": partial(_ours, epoch, cache, 2)},
            {"warm": partial(_ours, epoch, cache, 1)},
            {"eager": partial(_eager, epoch), **exact},
        ]
        for jobs in rounds:
            for name, fields in side_by_side(jobs, _DEADLINE):
                found[name] = fields
                shown = (f"{key} {x:.3g}" if type(x) is float else f"{key} {x}" for key, x in fields.items())
                print(f"  {name:<8}" + ", ".join(shown), flush=True)
    if any("error" in fields for fields in found.values()):
        raise SystemExit(1)
    print(f"second epoch: {found['eager']['second_epoch_s'] / found['cold']['second_epoch_s']:.2f}x eager")
    if exact:
        print(
            f"over an exact plan: {statistics.mean(found[name]['ratio'] for name in exact):.2f}x on average"
        )


if __name__ == "__main__":
    main()
