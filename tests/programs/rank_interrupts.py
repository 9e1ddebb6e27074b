"""A fit on two ranks that Ctrl-C stops again and again. Under mpiexec: `programs/rank_interrupts.py FOLDER`.

Each rank writes where it stopped, and the weights that it ended with, with and without the interruptions.
"""

import functools
import json
import signal
import sys
from pathlib import Path

import gradkiln as gk
from gradkiln.train.distributed import job

from programs.rank_runs import BATCH, model, samples

STEPS, EPOCHS = 5, 3
DATA = samples(2 * STEPS * BATCH, ignored=0)
# The ranks that get it, and at which call of what.
PRESSES = [([1], "step", 2), ([0, 1], "step", 1), ([1], "validation", 1), ([0], "epoch", 1)]


class CtrlC(gk.MetricCallback):
    """Pressed twice, as by someone who is impatient."""

    def __init__(self, ranks, moment, count):
        self._moment, self._left = moment, count if job.current().rank in ranks else -1
        self._training = False

    def _reach(self, moment):
        if moment == self._moment:
            self._left -= 1
            for _ in range(2 * (self._left == 0)):
                signal.raise_signal(signal.SIGINT)

    def on_step(self, metrics):
        self._training = True
        self._reach("step")

    def on_epoch(self, stats):
        self._reach("epoch")

    def validation_batch(self, rows):
        if self._training:
            self._reach("validation")
        return {name: array[rows] for name, array in DATA.items()}


def fit(root, name, keys):
    builder = gk.LearnerBuilder(root / name).with_file_checkpointer().num_epochs(EPOCHS).callback(keys)
    learner = builder.devices(["cpu"]).build(model(), gk.Optimizer.sgd(0.05, 0.9), cache=root / "plans")
    valid = gk.DataLoader.from_dataset(range(4 * BATCH), keys.validation_batch, batch_size=BATCH)
    try:
        learner.fit(gk.DataLoader(DATA, batch_size=BATCH), valid)
    except KeyboardInterrupt:
        return max((root / name / "checkpoints").glob("step-*")).name
    weights = {name: array.tolist() for name, array in learner.model().items()}
    return weights, [record.valid for record in learner.history()]


if __name__ == "__main__":
    root, never = Path(sys.argv[1]), functools.partial(CtrlC, [], "", 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = {"stops": [fit(root, "cut", CtrlC(*press)) for press in PRESSES]}
    found |= {name: fit(root, name, never()) for name in ("cut", "whole")}
    (root / f"{job.current().rank}.json").write_text(json.dumps(found))
