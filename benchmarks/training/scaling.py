"""How much faster a small GPT trains on several ranks than on one, each with one thread and the same batch.

Run it with plain `python`. It starts a job for each contestant, and the jobs take their rounds in turn.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator

import numpy as np

import gradkiln as gk
from gradkiln.train.session import engine_of

from benchmarks.common.timing import Runner, in_turns

BATCH, CONTEXT, LAYERS, WIDTH, HEADS, VOCABULARY = 16, 64, 3, 128, 4, 65
CHECKED_STEPS = 3


def gpt() -> gk.Graph:
    g = gk.Graph()
    ids, labels = (g.input(name, ["batch", CONTEXT], dtype="int32") for name in ("x", "labels"))
    model = gk.models.Gpt2(g, gk.models.Gpt2Config(VOCABULARY, CONTEXT, LAYERS, WIDTH, HEADS))
    g.set_outputs([g.cross_entropy_loss(model(ids), labels)])
    return g


def serve(device: str, ranks: int, batch: int, steps: int, sharded: bool) -> None:
    """Trains an epoch of `steps` steps for each line that it reads, and answers with their losses."""
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (steps * batch * ranks, CONTEXT + 1))
    loader = gk.DataLoader(tokens[:, :-1], tokens[:, 1:], batch_size=batch)
    learner = gk.Learner(gpt(), gk.Optimizer.adamw(1e-3), device=device)
    if sharded:
        learner.grad_sharded()
    history, together = gk.LossHistory(), engine_of(learner.session()).state.ranks
    trainer = gk.Trainer(learner.session(), gk.TrainConfig(log_interval=0), [history])
    while together.meet("between rounds", together.leads and len(sys.stdin.readline()))[0]:
        trainer.train(loader, 1)
        if together.leads:
            print(json.dumps(history.losses[-steps:]), flush=True)


class Job:
    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process

    def epoch(self) -> list[float]:
        assert self._process.stdout
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit("a job has failed"))

    @property
    def runner(self) -> Runner:
        return lambda _: self.epoch()


@contextlib.contextmanager
def job(device: str, ranks: int, batch: int, steps: int, sharded: bool = False) -> Iterator[Job]:
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    launcher = [mpiexec or sys.exit("pip install mpi4py mpich"), "-n", str(ranks)] if ranks > 1 else []
    command = [
        *launcher,
        sys.executable,
        "-m",
        f"{__package__}.scaling",
        "--serve",
        json.dumps([device, ranks, batch, steps, sharded]),
    ]
    pipe, environment = subprocess.PIPE, os.environ | {"GRADKILN_THREADS": "1"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield Job(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="in a round")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*json.loads(args.serve))

    whole, several = BATCH * args.ranks, f"{args.ranks} ranks"
    contestants = {
        "1 rank": (1, BATCH, False),
        "1 rank, combined batch": (1, whole, False),
        several: (args.ranks, BATCH, False),
        f"{several}, sharded": (args.ranks, BATCH, True),
    }
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(job(args.device, ranks, batch, args.steps, sharded))
            for name, (ranks, batch, sharded) in contestants.items()
        }
        _, expected, *others = (each.epoch()[:CHECKED_STEPS] for each in jobs.values())
        for losses in others:
            np.testing.assert_allclose(
                losses, expected, rtol=1e-4, err_msg="the ranks disagree with one process"
            )
        times = in_turns({name: (each.runner, args.steps) for name, each in jobs.items()})
    rates = {name: ranks * batch / times[name] * 1e6 for name, (ranks, batch, _) in contestants.items()}
    best_alone = max(rate for name, rate in rates.items() if contestants[name][0] == 1)
    rows = {
        name: {"step_us": times[name], "samples_per_second": rate, "speedup": rate / best_alone}
        for name, rate in rates.items()
    }
    if args.json:
        return print(json.dumps({"device": args.device, **rows}))
    for name, (step_us, rate, speedup) in ((name, row.values()) for name, row in rows.items()):
        print(f"{name:<24}{step_us / 1000:8.2f} ms a step{rate:9.1f} samples/s{speedup:7.2f}x")


if __name__ == "__main__":
    main()
