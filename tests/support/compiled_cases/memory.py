"""Tensors that are changed in place, that share memory, or that lie in it oddly."""

import torch
from torch import nn

from .checking import case, gradients, leaf


@case
def graph_breaks_and_changed_inputs(compile):
    def function(x, w, count):
        h = x @ w
        part = h[:, 1:]
        torch._dynamo.graph_break()
        part.mul_(part.sigmoid())
        count += 1
        row = x[0]
        torch._dynamo.graph_break()
        return (h * count).sum(), row

    x, w, count = torch.randn(4, 3), leaf(3, 5), torch.tensor(2)
    loss, row = compile(function)(x, w, count)
    loss.backward()
    row.zero_()
    return loss, x, w.grad, count


@case
def state_that_the_gradient_reads(compile):
    def function(x, state):
        before = state.clone()
        with torch.no_grad():
            state.mul_(0.5).add_(x.sin().mean(0))
        return (x * before * state.clone()).sum()

    x, state, run = leaf(4, 3), torch.randn(6)[::2], compile(function)
    (run(x, state) + 2 * run(x, state)).backward()
    return x.grad, state


@case
def layouts_and_dtypes(compile):
    def function(turned, gappy, spread, odd, mask, small, ids, empty):
        y = torch.where(mask, turned * gappy, spread) + odd + small + empty.sum()
        return y, y > 0, ids * 2**33, small + 250, odd * 2, empty + 1, y.T.cos()

    a, b, c, d = leaf(5, 3), leaf(3, 11), leaf(5), leaf(6, dtype=torch.bfloat16)
    others = torch.rand(3, 5) > 0.5, torch.arange(5, 10, dtype=torch.uint8), torch.tensor([1, -(2**20)])
    outputs = compile(function)(a.T, b[:, 1::2], c.expand(3, 5), d[1:], *others, torch.empty(0, 2))
    outputs[-1].backward(torch.randn(3, 5).T)
    return outputs, [x.stride() for x in outputs], a.grad, b.grad, c.grad, d.grad


@case
def outputs_share_memory(compile):
    def function(x):
        y = x.sin()
        return y[1:], y[:-1], y.detach()

    x = leaf(5)
    late, early, plain = compile(function)(x)
    late.mul_(3)
    (early * plain[1:].clone()).sum().backward()
    return late, early, plain, x.grad


@case
def update_with_no_gradient(compile):
    @torch.no_grad()
    def update(w, g, mean):
        mean.lerp_(g, 0.1)
        w.sub_(mean, alpha=0.5)

    w, mean, run = nn.Parameter(torch.randn(3, 5)), torch.zeros(3, 5), compile(update)
    for _ in range(2):
        run(w, torch.randn(3, 5), mean)
    return w, mean, w._version > 0, torch.is_grad_enabled()


@case
def only_views(compile):
    x = leaf(3, 5)
    y = compile(lambda x: x.T[1:])(x)
    y.square().sum().backward()
    return y, x.grad, y.data_ptr() - x.data_ptr()


@case
def optimizer_step(compile):
    model = nn.Linear(3, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    step = compile(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 3)).square().sum().backward()
        step()
    return dict(model.state_dict())


@case
def spectral_norm_called_twice(compile):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))
    run = compile(model)
    (run(torch.randn(2, 3)).sum() + run(torch.randn(2, 3)).square().sum()).backward()
    return gradients(model), dict(model.state_dict())


@case
def buffers_change_before_the_backward_pass(compile):
    def function(x, ids, half):
        return (x - norm.running_mean + ids + half).sin()

    norm, x, ids, half = nn.BatchNorm1d(3), leaf(5, 3), torch.arange(3), torch.randn(5, 3).bfloat16()
    y = compile(function)(x, ids, half)
    norm(x + 5)
    ids.data.add_(1)
    half.zero_()
    return torch.autograd.grad(y.sum(), x)
