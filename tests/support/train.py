"""A small linear model with its training worked out by hand, for the tests of Session and Trainer."""

import numpy as np

import gradkiln as gk
from gradkiln.backends.devices import open_device

BATCH, IN, OUT = 4, 5, 3


def regression(batch=BATCH, init=True, x="x", labels="labels"):
    """Outputs: loss and pred."""
    g, start = gk.Graph(), start_values()
    w = g.parameter("fc.w", [IN, OUT], init=start["fc.w"] if init else None)
    b = g.parameter("out.b", [OUT], init=start["out.b"] if init else None)
    pred = g.input(x, [batch, IN]) @ w + b
    g.set_outputs({"loss": g.mse_loss(pred, g.input(labels, [batch, OUT])), "pred": pred})
    return g


def start_values():
    random = np.random.default_rng(1)
    return {"fc.w": random.normal(size=(IN, OUT)).astype("f4"), "out.b": random.normal(size=OUT).astype("f4")}


def samples(count=BATCH, seed=2):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(size=(count, IN)).astype("f4"),
        "labels": random.normal(size=(count, OUT)).astype("f4"),
    }


class Twin:
    """The same model in float64."""

    def __init__(self):
        self.values = {name: value.astype("f8") for name, value in start_values().items()}

    def predict(self, x):
        return x @ self.values["fc.w"] + self.values["out.b"]

    def gradients(self, batch):
        error = self.predict(batch["x"]) - batch["labels"]
        slope = 2 * error / error.size
        return np.mean(error**2), {"fc.w": batch["x"].T @ slope, "out.b": slope.sum(0)}

    def step(self, batch, lr=0.01, scale=None):
        loss, gradients = self.gradients(batch)
        for name, gradient in gradients.items():
            self.values[name] -= lr * (scale or {}).get(name, 1) * gradient
        return loss

    def epoch(self, data, batch, epoch, lr=0.01, seed=0, keep_last=False):
        order = np.arange(len(data["x"]))
        np.random.default_rng([seed, epoch]).shuffle(order)
        stop = len(order) if keep_last else len(order) - len(order) % batch
        picks = (order[start : start + batch] for start in range(0, stop, batch))
        return [self.step({name: array[rows] for name, array in data.items()}, lr) for rows in picks]

    def assert_matches(self, session):
        for name, value in self.values.items():
            close(session.read_param(name), value)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def parameters(session):
    return {name: session.read_param(name) for name in session.param_names()}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name])


def risen(bound, device):
    """What an automatic bound of a small input becomes on that device."""
    return bound if open_device(device).spec.is_processor else 128
