"""The tuner's check that two whole steps find the same gradients."""

import functools

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.runtime import bind
from gradkiln.ir.types import TensorType
from gradkiln.train.build import build_engine
from gradkiln.train.compiler import compile_module
from gradkiln.train.samples import random_inputs, set_missing_parameters
from gradkiln.train.tuning.bench import Wrong
from gradkiln.train.tuning.step_memory import StepMemory, describe_memory
from gradkiln.train.tuning.variants import DEFAULT, apply_variant


def network(passed=1.0, momentum=0.1):
    """The loss depends on neither argument. The gradients of "b" and "shift" are zero but for rounding."""
    g = gk.Graph()
    w = g.parameter("w", [40, 7])
    w = w * passed + g.stop_gradient(w) * (1 - passed)
    running = (g.parameter(f"running_{each}", [7], trainable=False) for each in ("mean", "var"))
    h = g.batch_norm(g.input("x", [33, 40]) @ w + g.parameter("b", [7]), None, None, *running, momentum)
    logits = g.dropout(g.tanh(h), 0.2) @ g.parameter("v", [7, 5]) + g.parameter("shift", [1])
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [33], dtype="int32"))])
    return g


class Steps:
    def __init__(self, **keywords):
        self.keywords, self.memory = keywords, None
        self.plan, self.default = self.step(network())

    def step(self, graph, variant=DEFAULT):
        engine, random = build_engine(graph, self.keywords, training=True), np.random.default_rng(0)
        inputs, layout = random_inputs(engine, "step", {}, {}, random), engine.state.layout
        with gk.Session(engine) as session:
            set_missing_parameters(session, random)
            session.set_learning_rate(0)
            self.memory = self.memory or StepMemory(engine.device, describe_memory(engine, inputs))
            entry = engine.entry("step", (0,), {name: TensorType(x.shape) for name, x in inputs.items()})
            context = engine.compiler.describe(entry, layout)[1]
            apply_variant(variant, context)
            plan = compile_module(functools.partial(engine.compiler.lower, entry, layout), context, "step")
        slots = {each.slot: self.memory.slot(each.slot, each.type) for each in plan.buffers if each.slot}
        return plan, engine.device.record(bind(engine.device, plan, slots))

    def check(self, graph, variant=DEFAULT):
        plan, run = self.step(graph, variant)
        self.memory.check_outputs(self.plan, self.default)
        self.memory.check_outputs(plan, run)
        self.memory.check_changes(self.plan, self.default, run)


@pytest.mark.parametrize(
    ("optimizer", "precision", "shown_by"),
    [
        (gk.Optimizer.sgd(0.1, weight_decay=0.5), "fp32", "parameter:w"),
        (gk.Optimizer.adamw(1e-3), "bf16", "state:first_moment:w"),
        (gk.Optimizer.rmsprop(0.1, centered=True, momentum=0.9), "fp32", "state:first_moment:w"),
        (gk.Optimizer.adagrad(0.1).with_accumulation(4), "fp16", "state:accumulated:w"),
    ],
)
def test_a_wrong_gradient_behind_a_right_loss_is_found(any_device, optimizer, precision, shown_by):
    steps = Steps(device=any_device, optimizer=optimizer, precision=precision)
    steps.check(network(), "no rewrite")
    with pytest.raises(Wrong, match=f"change to {shown_by}$"):
        steps.check(network(passed=0.99 if precision == "fp32" else 0.5))
    steps.memory.check_outputs(steps.plan, steps.default)


def test_wrong_running_statistics_are_found(any_device):
    with pytest.raises(Wrong, match="change to parameter:running_"):
        Steps(device=any_device).check(network(momentum=0.101))
