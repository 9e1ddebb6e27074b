"""A compiled step among PyTorch's dtypes, layouts, generator, autograd and garbage collector."""

import gc
import weakref

import pytest
import torch
from torch import nn

import gradkiln as gk

from support.own_loop_scripts import batch, mlp, mse
from support.own_loops import EagerStep, assert_alike, assert_same_script, snapshot

F = nn.functional


def test_weights_of_bfloat16_train(device):
    def in_float32(model, x, y):
        """A build's precision decides how operators round, and not the weights' dtype."""
        weights = {name: each.float() for name, each in model.named_parameters()}
        return F.mse_loss(torch.func.functional_call(model, weights, x.float()), y.float()).bfloat16()

    def script(make_step):
        model = mlp().bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.5)
        step = make_step(model, optimizer, in_float32 if make_step is EagerStep else mse)
        yield [step(*(x.bfloat16() for x in batch())) for _ in range(4)], snapshot(model, optimizer)

    assert_same_script(script, device, 3e-2)


def test_state_of_other_types_and_layouts(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 5).t())
            self.frozen = nn.Parameter(torch.randn(3).bfloat16(), requires_grad=False)
            self.register_buffer("calls", torch.tensor(0))
            self.register_buffer("order", torch.tensor([2, 0, 1]), persistent=False)
            self.register_buffer("mask", torch.tensor([True, False, True]))

        def forward(self, x):
            self.calls += 1
            return (x @ self.weight)[:, self.order] * self.mask / self.calls + self.frozen

    def script(make_step):
        model = Counting()
        optimizer = torch.optim.RMSprop([model.weight], 0.01)
        step = make_step(model, optimizer, lambda m, x, y, keep: (mse(m, x / 255, y * keep), ~keep, x, None))
        for _ in range(4):
            yield step(torch.randint(255, (6, 5), dtype=torch.uint8), batch()[1], torch.rand(6, 1) < 0.7)
            model.order.data.copy_(model.order.roll(1))
            model.mask.data.logical_not_()
            model.frozen.data.mul_(2)
        yield snapshot(model, optimizer)

    assert_same_script(script, device)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam])
def test_an_update_that_fp16_skips_is_not_counted(kind, any_device):
    model = mlp()
    optimizer = kind(model.parameters())
    step = gk.compile(model, optimizer, mse, device=any_device, precision="fp16")
    for size in (1, 1e6, 1):
        x, y = batch()
        step(x, y * size)
    assert [state["step"] for state in optimizer.state.values()] == [2] * 4
    assert all(x.isfinite().all() for x in model.parameters())


def test_pytorchs_generator_decides_dropout(device):
    model, (x, y) = nn.Sequential(nn.Linear(5, 3), nn.Dropout(0.5)), batch(40)
    step = gk.compile(model, torch.optim.SGD(model.parameters(), 0), mse, device=device)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append([step(x, y).item(), step(x, y).item()])
    assert losses[0] == losses[2] and len({*losses[0], *losses[1]}) == 4
    with torch.inference_mode():
        assert_alike(step.evaluate(x, y), mse(model[0], x, y))
    assert_alike(step.evaluate(x, y), mse(model[0], x, y))


def test_autograd_hears_of_the_update(device):
    model, (x, y) = mlp(), batch()
    step, earlier = (
        gk.compile(model, torch.optim.SGD(model.parameters(), 0.1), mse, device=device),
        mse(model, x, y),
    )
    step(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_a_step_keeps_nothing_alive(device):
    model = mlp()
    step = gk.compile(model, torch.optim.Adam(model.parameters()), mse, device=device)
    given = batch()
    step(*given)
    assert step.session.plan().dispatches
    alive = [weakref.ref(x) for x in (model[0].weight, step.session, given[0])]
    del given
    gc.collect()
    assert alive[2]() is None
    del model, step
    gc.collect()
    assert [each() for each in alive] == [None] * 3
