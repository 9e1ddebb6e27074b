import dataclasses

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.ops import OPS
from gradkiln.train.engine import state

from support.train import regression


def classifier():
    g = gk.Graph()
    rows = g.embedding(g.input("ids", ["batch"], dtype="int32"), g.parameter("table", [11, 7]))
    hidden = g.tanh(g.dropout(rows, 0.25))
    # Softmax ignores a shift of all its logits, so this gradient is zero but for rounding.
    logits = g.relu(hidden) @ g.parameter("w", [7, 3]) + g.parameter("shift", [1])
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", ["batch"], dtype="int32"))])
    return g


def test_a_right_step_passes(device):
    report = gk.check(classifier(), device=device, sizes={"batch": 9})
    assert report and report.ok, report
    assert {"output 0", "the gradient of 'table'", "the update of 'w'"} <= set(report.errors)
    assert 0 < max(report.errors.values()) < 1e-4 and "agrees" in str(report)


def test_the_first_wrong_value_is_named_with_its_line(any_device, monkeypatch, caplog):
    skewed = dataclasses.replace(OPS["tanh"], reference=lambda x: 1.01 * np.tanh(x))
    monkeypatch.setitem(OPS, "tanh", skewed)
    report = gk.check(classifier(), device=any_device)
    assert not report and "first value that differs comes from tanh" in report.problem
    assert "hidden = g.tanh(" in str(report) and str(report) in caplog.text


def test_the_first_nan_is_named_with_its_line(any_device):
    g = gk.Graph()
    x = g.input("x", [3])
    masked = g.where(g.greater(x, 0), g.sqrt(x), 0)
    g.set_outputs([g.exp(g.log(x + 1)) + masked])
    assert gk.check(g, any_device, inputs={"x": [4, -0.5, 1]})
    report = gk.check(g, any_device, inputs={"x": [4, -2, 1]})
    assert "first NaN comes from log, at [1]" in report.problem and "g.log(x + 1)" in str(report)
    assert "in input 'x', at [2]" in gk.check(g, any_device, inputs={"x": [4, 2, np.nan]}).problem


def test_a_comparison_that_rounding_decides_is_no_fault(any_device):
    g = gk.Graph()
    x, y = g.input("x", [3]), g.input("y", [3])
    g.set_outputs([g.where(g.greater(x + y, x), x, 5 * x)])
    assert gk.check(g, any_device, inputs={"x": [1, 2, 3], "y": [1e-9, 1, -1]})


def test_unknown_names_are_refused(any_device):
    for keywords in ({"inputs": {"y": 0}}, {"parameters": {"y": 0}}, {"sizes": {"y": 1}}):
        with pytest.raises(gk.InputError, match="unknown"):
            gk.check(regression(), any_device, **keywords)


def test_a_wrong_update_is_found_though_the_gradients_are_right(any_device, monkeypatch):
    settings = state.settings_of
    monkeypatch.setattr(state, "settings_of", lambda *args: 0.99 * settings(*args))
    report = gk.check(regression(), any_device)
    assert "the update of 'fc.w' differs from the reference by 0.01" in report.problem
    assert report.errors["the gradient of 'fc.w'"] < 1e-5
