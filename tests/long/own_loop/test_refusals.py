"""What a compiled step refuses, and the faults that its device finds."""

import dataclasses

import pytest
import torch
from torch import nn

import gradkiln as gk
from gradkiln.backends.devices import open_device

from support.own_loop_scripts import batch, mlp, mse
from support.own_loops import assert_alike, snapshot


def test_an_optimizer_that_runs_as_itself_makes_no_update_for_a_fault(device):
    model = nn.Embedding(4, 5)
    step = gk.compile(
        model, torch.optim.NAdam(model.parameters()), lambda m, ids: m(ids).sum(), device=device
    )
    step(torch.tensor([1, 2]))
    before = snapshot(model)
    with pytest.raises(gk.InputError, match="out of range"):
        step(torch.tensor([1, 4]))
    assert_alike(snapshot(model), before, 0)


def test_what_cannot_be_kept_is_refused(any_device):
    model, (x, y), outside = mlp(), batch(), torch.zeros(())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    computed, before = model(x), snapshot(model)
    losses = {
        "changes its argument 'x' in place": lambda m, x, y: mse(m, x.mul_(2), y),
        "changes a tensor that is no buffer": lambda m, x, y: mse(m, x, y) + outside.add_(1),
        "computed outside the step": lambda m, x, y: mse(m, x, y) + computed.sum(),
        "not a Normal": lambda m, x, y: (mse(m, x, y), torch.distributions.Normal(x, 1)),
        "must be a tensor": lambda m, x, y: {"loss": mse(m, x, y)},
    }
    for words, loss in losses.items():
        with pytest.raises(gk.InputError, match=words):
            gk.compile(model, optimizer, loss, device=any_device)(x, y)
    calls = {"computed outside the step": (x, computed), "NumPy array": (x.numpy(), y)}
    for words, given in calls.items():
        with pytest.raises(gk.InputError, match=words):
            gk.compile(model, optimizer, mse, device=any_device)(*given)
    builds = {
        "belong to neither": lambda: gk.compile(model, torch.optim.SGD(mlp().parameters()), mse)(x, y),
        "computes the loss again": lambda: gk.compile(model, torch.optim.LBFGS(model.parameters())),
        "must be a function": lambda: gk.compile(model, optimizer, nn.MSELoss()),
        "needs a torch.optim.Optimizer": lambda: gk.compile(model, gk.Optimizer.sgd(1)),
        "takes no ema_decay": lambda: gk.compile(model, optimizer, ema_decay=0.9),
        "did you mean 'precision'": lambda: gk.compile(model, optimizer, precison="bf16"),
        "before the first step": lambda: gk.compile(model, optimizer).session,
    }
    for words, build in builds.items():
        with pytest.raises(gk.InputError, match=words):
            build()
    assert_alike(snapshot(model), before, 0)
    assert outside == 0


def test_a_fault_on_a_gpu_comes_to_light_unasked(need):
    model = nn.Embedding(4, 5)
    optimizer = torch.optim.Adam(model.parameters())
    step = gk.compile(model, optimizer, lambda model, ids: model(ids).sum(), device=need("vulkan"))
    with pytest.raises(gk.InputError, match="out of range"):
        for n in range(19):
            step(torch.tensor([1, 9 if n == 2 else 2]))
    assert optimizer.state[model.weight]["step"] == 2


def test_a_device_that_works_behind_pytorch_gives_nan_until_its_fault_is_raised(need, monkeypatch):
    model, device = nn.Embedding(4, 5), open_device(need("cpu"))
    optimizer = torch.optim.Adam(model.parameters())
    step = gk.compile(model, optimizer, lambda model, ids: model(ids).sum(), device="cpu")
    step(torch.tensor([1, 2]))
    monkeypatch.setattr(device, "spec", dataclasses.replace(device.spec, backend="cuda"))
    assert step(torch.tensor([1, 2])).isfinite()
    before = snapshot(model, optimizer)
    assert step(torch.tensor([1, 4])).isnan() and step(torch.tensor([1, 2])).isnan()
    with pytest.raises(gk.InputError, match="out of range"):
        step.sync()
    assert_alike(snapshot(model, optimizer), before, 0)
