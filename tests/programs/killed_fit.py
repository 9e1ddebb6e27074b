"""A small classifier for the Learner's tests. Run as a script, it is the fit that they kill."""

import os
import signal
import sys

import numpy as np

import gradkiln as gk

FEATURES, CLASSES, BATCH = 6, 3, 8


def classifier(batch=BATCH, dropout=0.0, width=7, layers=1):
    g = gk.Graph()
    h = g.input("x", [batch, FEATURES])
    for layer in range(layers):
        with g.scope(f"layer{layer}"):
            h = g.tanh(gk.nn.Linear(g, f"hidden{layer}", h.shape[1], width)(h))
    logits = gk.nn.Linear(g, "head", width, CLASSES)(g.dropout(h, dropout) if dropout else h)
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [batch], dtype="int32")), logits])
    return g


def blobs(count, seed=0):
    """Sorted by label."""
    labels = np.arange(count) * CLASSES // count
    x = np.random.default_rng(seed).normal(size=(count, FEATURES)) + 2 * np.eye(CLASSES, FEATURES)[labels]
    return {"x": x.astype("f4"), "labels": labels.astype("i4")}


class At(gk.MetricCallback):
    """Acts when the step of this number in the process is reported."""

    def __init__(self, step, action):
        self.left, self.action = step, action

    def on_step(self, metrics):
        self.left -= 1
        if self.left == 0:
            self.action()


def resumable(folder, cache, device, callbacks=(), epochs=4, graph=None, lr=0.02, **keywords):
    """Dropout, a schedule, accumulation, an average, validation and early stopping, all at once."""
    builder = gk.LearnerBuilder(folder).with_file_checkpointer(keep=2, every=100).num_epochs(epochs)
    builder.metric_train_numeric(gk.AccuracyMetric()).validation_split(0.1).early_stopping(patience=9)
    for callback in callbacks:
        builder.callback(callback)
    optimizer = gk.Optimizer.adamw(lr).with_accumulation(3)
    schedule = gk.schedules.cosine(600, warmup=20)
    graph = graph or classifier(dropout=0.3)
    return builder.build(graph, optimizer, schedule, device=device, cache=cache, ema_decay=0.9, **keywords)


def long_loader(seed=5):
    return gk.DataLoader(blobs(3565), batch_size=BATCH, seed=seed)


def _signal_at_call(function, count, number):
    """Sends the signal just before that call of `os.function` on a checkpoint."""
    original, calls = getattr(os, function), []

    def counted(path, *arguments, **keywords):
        if "safetensors" in str(path):
            calls.append(path)
            if len(calls) == count:
                os.kill(os.getpid(), number)
        return original(path, *arguments, **keywords)

    setattr(os, function, counted)


if __name__ == "__main__":
    folder, cache, device, name, where, count = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    number, callbacks = getattr(signal, name), []
    if where == "step":
        callbacks.append(At(int(count), lambda: os.kill(os.getpid(), number)))
    else:
        _signal_at_call(where, int(count), number)
    resumable(folder, cache, device, callbacks).fit(long_loader())
