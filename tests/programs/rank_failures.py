"""A sharded fit that is cut short. As a script: `programs/rank_failures.py FOLDER CACHE EVENT RANK STEP`.

A further argument, `cpu` or `cuda:0`, has NCCL carry the gradients there. The event then happens just after
the ranks have met for the step, so that the others are waiting inside NCCL.
"""

import contextlib
import itertools
import os
import re
import signal
import sys
import time
from pathlib import Path

import gradkiln as gk
from gradkiln.train.distributed import job, turns

from programs.killed_fit import At
from programs.rank_runs import BATCH, Labelled, model, samples
from support import nccl

SAMPLES, EPOCHS = 41 * BATCH, 4


def fit(folder, cache, batch, callbacks=(), devices=("cpu",)):
    builder = gk.LearnerBuilder(folder).with_file_checkpointer(every=5).num_epochs(EPOCHS).devices(devices)
    for callback in callbacks:
        builder.callback(callback)
    optimizer = gk.Optimizer.sgd(0.05, momentum=0.9)
    learner = builder.metric_train_numeric(Labelled()).summary().build(model(), optimizer, cache=cache)
    learner.grad_sharded()
    learner.fit(gk.DataLoader(samples(SAMPLES, ignored=0), batch_size=batch))
    return learner


def _fail():
    raise ValueError("a fault in a callback")


def _await_signal():
    """The test signals the launcher, which passes it on."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    print("waiting", flush=True)
    os.read(reader, 1)


EVENTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    # Twice, as when a scheduler signals every process and the launcher passes on its own copy.
    "terminate": lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)],
    "raise": _fail,
    "exit": sys.exit,
    "await": _await_signal,
    "network": lambda: time.sleep(600),
}


def _happen(event):
    """MPICH leaves its shared memory behind when a job fails, so the rank first unlinks its own."""
    maps = Path("/proc/self/maps")
    if event in ("kill", "raise", "exit", "network") and maps.exists():
        for name in re.findall(r"/dev/shm/mpich_shm_\w+", maps.read_text()):
            Path(name).unlink(missing_ok=True)
    EVENTS[event]()


def _inside_nccl(folder, cache, event, step, device):
    steps, is_repeated = itertools.count(1), turns.Turns.is_repeated

    def after_meeting(*arguments):
        if next(steps) == step:
            if event == "network":
                library.error = 6
            _happen(event)
        return is_repeated(*arguments)

    turns.Turns.is_repeated = after_meeting
    with nccl.cpu_as_card() if device == "cpu" else contextlib.nullcontext() as library:
        if not library:
            nccl.disguise_as_machines()
        with contextlib.suppress(ValueError):
            fit(folder, cache, BATCH, devices=[device] * 2)


if __name__ == "__main__":
    folder, cache, event, rank, step, *device = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    here = job.current().rank == int(rank)
    if here and step == "0":
        _happen(event)
    if device:
        _inside_nccl(folder, cache, event, int(step) * here, *device)
    else:
        fit(folder, cache, BATCH, [At(int(step), lambda: _happen(event))] if here else [], ["cpu", "cpu"])
