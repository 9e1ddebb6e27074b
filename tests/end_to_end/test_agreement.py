"""The reference networks train as they do in PyTorch, and the check that says so can fail."""

import numpy as np
import pytest

import gradkiln as gk

pytest.importorskip("torch")

from benchmarks.common import agreement
from benchmarks.common.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_agrees_with_pytorch_while_the_loss_falls(device, name):
    session = gk.build_session(WORKLOADS[name].graph(), device=device)
    checked = agreement.compare(WORKLOADS[name], session)
    assert checked.holds, checked
    assert checked.losses[-1] < 0.97 * checked.losses[0]
    assert len(session.plan().dispatches) <= 16


def test_the_check_fails_when_an_update_is_skipped(any_device):
    session = gk.build_session(WORKLOADS["mnist"].graph(), device=any_device)
    session.set_lr_multiplier("b0", 0.0)
    checked = agreement.compare(WORKLOADS["mnist"], session)
    assert checked.gradient <= agreement.TOLERANCE
    assert not checked.holds


class NumpyMnist:
    """Enough of a Session for the check, with the choice of reading a weight after its update."""

    def __init__(self, reads_updated_weight):
        self.late, self.weights, self.inputs = reads_updated_weight, WORKLOADS["mnist"].weights(), {}
        self.set_input, self.read_param = self.inputs.__setitem__, self.weights.__getitem__

    def set_learning_rate(self, rate):
        self.rate = rate

    def backward(self, rate=0.0):
        x, w = self.inputs["x"], self.weights
        hidden = np.maximum(x @ w["w0"] + w["b0"], 0)
        odds = np.exp(hidden @ w["w1"] + w["b1"])
        error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[self.inputs["labels"]]) / len(x)
        w1 = w["w1"] - rate * hidden.T @ error if self.late else w["w1"]
        back = error @ w1.T * (hidden > 0)
        self.gradients = {"w1": hidden.T @ error, "b1": error.sum(0), "w0": x.T @ back, "b0": back.sum(0)}

    def step(self, inputs):
        self.inputs.update(inputs)
        self.backward(self.rate)
        self.weights.update({name: self.weights[name] - self.rate * g for name, g in self.gradients.items()})

    def read_param_grad(self, name):
        return self.gradients[name]

    def read_loss(self):
        return 0.0


def test_the_check_fails_when_a_weight_is_read_after_its_update():
    assert agreement.compare(WORKLOADS["mnist"], NumpyMnist(reads_updated_weight=False)).holds
    assert not agreement.compare(WORKLOADS["mnist"], NumpyMnist(reads_updated_weight=True)).holds
