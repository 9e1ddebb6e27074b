"""A tagger on batches of several lengths. Run as a script, it is a fit that kills itself at a step."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import gradkiln as gk

from programs.killed_fit import At

WORDS, WIDTH = 11, 8


def tagger():
    g = gk.Graph()
    ids = g.input("ids", ["batch", "seq"], "int32")
    x = g.dropout(gk.nn.Embedding(g, "words", WORDS, WIDTH)(ids), 0.2)
    x = g.softmax(x, 1) + x - g.mean(x, (0, 1)) + x[:, -1:]
    logits = gk.nn.Linear(g, "head", WIDTH, WORDS)(x)
    labels = g.input("labels", ["batch", "seq"], "int32")
    g.set_outputs([g.cross_entropy_loss(logits, labels), logits])
    return g


def batch_of(rows, length, seed=0):
    ids = np.random.default_rng((rows, length, seed)).integers(WORDS, size=(rows, length))
    return {"ids": ids, "labels": np.where(ids == 3, -100, (ids + 1) % WORDS)}


def ragged_loader():
    def batcher(items):
        return batch_of(len(items), 5 + sum(items) % 4, items[0])

    return gk.DataLoader.from_dataset(range(22), batcher, batch_size=4)


def fitted(folder, device, bounds, *callbacks, loader=ragged_loader):
    builder = gk.LearnerBuilder(folder).with_file_checkpointer(every=2).num_epochs(4)
    for metric in gk.LossMetric(), gk.AccuracyMetric(), gk.PerplexityMetric(), gk.F1Metric():
        builder.metric_train_numeric(metric).metric_valid_numeric(metric)
    for callback in callbacks:
        builder.callback(callback)
    keywords = {"device": device, "bounds": bounds, "cache": folder.parent / "plans"}
    learner = builder.build(tagger(), gk.Optimizer.sgd(0.5), **keywords)
    learner.fit(loader(), loader())
    return learner


if __name__ == "__main__":
    folder, device, step = sys.argv[1:]
    fitted(Path(folder), device, "auto", At(int(step), lambda: os.kill(os.getpid(), signal.SIGKILL)))
