"""The tuner's check that two whole steps find the same gradients."""

import functools

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.runtime import bind
from gradkiln.ir.types import TensorType
from gradkiln.tools.sample_inputs import random_inputs, set_missing_parameters
from gradkiln.tools.tune.bench import Wrong
from gradkiln.tools.tune.step_memory import StepMemory, describe_memory
from gradkiln.train.build.compiler import compile_ir
from gradkiln.train.build.sessions import build_engine
from gradkiln.train.build.variants import DEFAULT, apply_variant


def network(passed=1.0, momentum=0.1, scale=1.0):
    """The loss depends on neither `passed` nor `momentum`.

    The gradients of "b" and "shift" are zero but for rounding. That of "w" is zero while "v" is.
    """
    g = gk.Graph()
    w = g.parameter("w", [40, 7])
    w = w * passed + g.stop_gradient(w) * (1 - passed)
    running = (g.parameter(f"running_{each}", [7], trainable=False) for each in ("mean", "var"))
    h = g.batch_norm(g.input("x", [33, 40]) @ w + g.parameter("b", [7]), None, None, *running, momentum)
    v = g.parameter("v", [7, 5], init=np.zeros((7, 5)))
    logits = g.dropout(g.tanh(h), 0.2) @ v + g.parameter("shift", [1])
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [33], dtype="int32")) * scale])
    return g


class Steps:
    def __init__(self, graph, **keywords):
        self.keywords, self.memory = keywords, None
        self.plan, self.default = self.step(graph)

    def step(self, graph, variant=DEFAULT):
        engine, random = build_engine(graph, self.keywords, training=True), np.random.default_rng(0)
        inputs, schema = random_inputs(engine, "step", {}, {}, random), engine.state.schema
        with gk.Session(engine) as session:
            set_missing_parameters(session, random)
            session.set_learning_rate(0)
            entry = engine.entry("step", (0,), {name: TensorType(x.shape) for name, x in inputs.items()})
            self.memory = self.memory or StepMemory(engine.device, describe_memory(engine, entry, inputs))
            context = engine.compiler.describe(entry, schema)[1]
            apply_variant(variant, context)
            plan = compile_ir(functools.partial(engine.compiler.lower, entry, schema), context, "step")
        return plan, engine.device.record(bind(engine.device, plan, self.memory.slots_for(plan)))

    def check(self, graph, variant=DEFAULT):
        plan, run = self.step(graph, variant)
        self.memory.check_outputs(self.plan, self.default)
        self.memory.check_outputs(plan, run)
        self.memory.check_changes(self.plan, self.default, run)


@pytest.mark.parametrize(
    ("optimizer", "precision", "passed"),
    [
        (gk.Optimizer.sgd(0.1, weight_decay=0.5), "fp32", 0.99),
        (gk.Optimizer.adamw(1e-3), "bf16", 0.5),
        (gk.Optimizer.rmsprop(0.1, centered=True, momentum=0.9), "fp32", 0.99),
        (gk.Optimizer.adagrad(0.1).with_accumulation(4), "fp32", -1.0),
    ],
)
def test_a_wrong_gradient_behind_a_right_loss_is_found(any_device, optimizer, precision, passed):
    steps = Steps(network(), device=any_device, optimizer=optimizer, precision=precision, ema_decay=0.99)
    steps.check(network(), "no rewrite")
    with pytest.raises(Wrong, match=r"change to parameter:w$"):
        steps.check(network(passed))
    steps.memory.check_outputs(steps.plan, steps.default)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (gk.Optimizer.adamw(1e-3), gk.Optimizer.adamw(1e-3).without_decay("w")),
        (gk.Optimizer.sgd(0.1, 0.9, nesterov=True), gk.Optimizer.sgd(0.1, 0.9)),
    ],
)
def test_a_term_that_is_missing_from_the_update_is_found(any_device, right, wrong):
    steps = Steps(network(scale=0.01), device=any_device, optimizer=right)
    steps.keywords["optimizer"] = wrong
    with pytest.raises(Wrong, match="change to parameter:"):
        steps.check(network(scale=0.01))


def test_it_is_found_where_the_first_loss_scale_overflows(any_device):
    steps = Steps(network(scale=1e5), device=any_device, precision="fp16")
    steps.check(network(scale=1e5), "no rewrite")
    with pytest.raises(Wrong, match=r"change to parameter:w$"):
        steps.check(network(0.5, scale=1e5))


def test_wrong_running_statistics_are_found(any_device):
    with pytest.raises(Wrong, match="change to parameter:running_"):
        Steps(network(), device=any_device).check(network(momentum=0.101))


@pytest.mark.parametrize("scale", [0.0, float("inf")])
def test_a_step_that_shows_no_gradient_does_not_pass(any_device, scale):
    steps = Steps(network(scale=scale), device=any_device)
    with pytest.raises(Wrong, match="cannot be checked"):
        steps.memory.check_changes(steps.plan, steps.default, steps.default)
