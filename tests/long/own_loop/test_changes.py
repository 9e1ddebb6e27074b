"""What changes between the calls of a compiled step is followed."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from support.own_loop_scripts import batch, mlp, mse
from support.own_loops import assert_same_script, snapshot

F = nn.functional
SCALE = 1.0


def test_modes_freezing_and_groups(device, traces):
    def script(make_step):
        model = nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))
        model.unused, model.forward = nn.Linear(2, 2), lambda x: model[3](model[2](model[1](model[0](x))))
        optimizer = torch.optim.AdamW([*model[3].parameters(), *model.unused.parameters()], 0.02)
        step = make_step(model, optimizer, mse)
        changes = [
            lambda: model[1].eval(),
            lambda: model[3].bias.requires_grad_(False),
            lambda: (model.train(), model[3].bias.requires_grad_()),
            lambda: (model.zero_grad(), optimizer.add_param_group({"params": [model[0].weight], "lr": 0.1})),
            lambda: setattr(model[1], "running_mean", torch.ones(7)),
            lambda: None,
        ]
        for change in changes:
            yield step(*batch()), step.evaluate(*batch()), step(*batch())
            change()
        yield snapshot(model, optimizer), [each.training for each in model.modules()]

    assert_same_script(script, device, 1e-4)
    assert len(traces) == 5


def test_a_hook_on_the_optimizer_keeps_its_state(any_device):
    def script(make_step):
        model, norms = mlp(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        step = make_step(model, optimizer, mse, accumulate=2)
        yield [step(*batch()) for _ in range(3)]
        optimizer.register_step_pre_hook(lambda *_: norms.append(model[0].bias.grad.norm()))
        yield [step(*batch()) for _ in range(3)], norms, snapshot(model, optimizer)

    assert_same_script(script, any_device)


def test_values_that_must_be_fixed_are_traced_again(any_device, monkeypatch):
    class Head(nn.Linear):
        gain = 1.0

        def forward(self, x):
            return super().forward(x) * self.gain * SCALE

    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        name: str

    def script(make_step):
        model, shifts, table = Head(5, 3), np.zeros(3, "float32"), torch.ones(3, dtype=torch.float64)
        model.powers = [1.0]

        def loss(model, given, log_weight, kind="square"):
            y = model(given.x) + torch.from_numpy(shifts) + table.float() * model.powers[-1]
            return getattr(y, kind)().mean() * math.exp(log_weight)

        step, powers = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss), model.powers
        changes = [
            lambda: setattr(Head, "gain", 2.0),
            lambda: monkeypatch.setitem(globals(), "SCALE", 0.5),
            lambda: shifts.fill(1),
            lambda: table.data.mul_(2),
            lambda: powers.append(3.0),
            lambda: model.register_forward_hook(lambda module, x, y: y.tanh()),
        ]
        for n, change in enumerate(changes):
            yield step(Batch(batch()[0], f"batch {n}"), 0.0)
            change()
        yield [step(Batch(batch()[0], ""), *each) for each in ((0.0,), (0.5,), (1.0,), (1.0, "abs"))]
        yield snapshot(model)
        Head.gain = globals()["SCALE"] = 1.0

    assert_same_script(script, any_device)


def test_gradient_hooks_and_functions_follow_what_they_read(device, monkeypatch):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * SCALE

    def script(make_step):
        model, mask, gain = mlp(), torch.ones(7, 5), torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), gain], 0.1)
        step = make_step(model, optimizer, lambda m, x, y: F.mse_loss(Scaled.apply(m(x)) * gain, y))
        yield step(*batch())
        handle = model[0].weight.register_hook(lambda gradient: gradient * mask * SCALE)
        gain.register_hook(lambda gradient: -gradient)
        for n in range(4):
            monkeypatch.setitem(globals(), "SCALE", 2.0 + n)
            mask.data[n] = 0
            yield step(*batch())
        handle.remove()
        yield step(*batch()), snapshot(model), gain.detach()
        globals()["SCALE"] = 1.0

    assert_same_script(script, device)


def test_captured_tensors_and_other_networks_may_be_replaced(any_device, traces):
    def script(make_step):
        model, teachers = mlp(), {"now": mlp()}
        settings = transformers.PretrainedConfig(weight=1.0)

        def loss(model, x):
            return F.mse_loss(model(x), teachers["now"](x).detach()) * settings.weight

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        for n in range(5):
            yield step(batch()[0])
            settings.weight, settings.unread = 1 / (n + 2), n
            teachers["now"][0].bias.data.add_(0.5)
            if n == 2:
                teachers["now"] = copy.deepcopy(model)
        yield snapshot(model)

    assert_same_script(script, any_device)
    assert len(traces) == 3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precisions_see_writes(precision, device):
    def script(make_step):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        step = make_step(model, optimizer, mse)
        for _ in range(4):
            yield step(*batch())
            model[2].weight.data.mul_(-1.5)
        yield snapshot(model)

    assert_same_script(script, device, 3e-2, precision=precision)


def test_a_number_that_must_be_fixed_leaves_the_others_free(any_device, traces):
    def script(make_step):
        model = mlp()

        def loss(model, x, weight, fill):
            return (model(x) * torch.full((3,), fill)).square().mean() * weight

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        yield [step(batch()[0], 1 / (n + 1), 1.0 + n % 2) for n in range(8)]

    assert_same_script(script, any_device)
    assert len(traces) == 3
