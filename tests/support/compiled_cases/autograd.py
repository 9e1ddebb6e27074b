"""The ways in which gradients come back, are stopped or are changed."""

import functools

import torch
from torch import nn

from .checking import case, gradients, leaf


@case
def several_passes_and_absent_gradients(compile):
    def function(x, a, b, c):
        h = (x @ a).exp()
        return h.sum(), (h * b).log(), x.argmax(1), c.round()

    a, b, c, run = leaf(3, 5), torch.zeros(5, requires_grad=True), leaf(2), compile(function)
    first, second, third = (run(torch.randn(4, 3), a, b, c) for _ in range(3))
    grad = functools.partial(torch.autograd.grad, inputs=(a, b, c), allow_unused=True, retain_graph=True)
    return first, grad(third[0]), grad(first[0] * 2 + second[0]), grad(first[0] + first[3].sgn().sum())


@case
def gradients_accumulate(compile):
    model = nn.Linear(3, 5)
    run, kept = compile(model), []
    for step in range(4):
        run(torch.randn(4, 3)).square().sum().backward()
        if step % 2:
            kept += gradients(model)
            model.zero_grad()
    return kept


class _Straight(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1, 1) * context.saved_tensors[0]


@case
def own_and_stopped_gradients(compile):
    def function(x, w):
        with torch.no_grad():
            scale = x.exp()
        return _Straight.apply(x * w) * scale * x.detach() * w.data * torch.tensor(x).mul_(3)

    x, w = leaf(7), leaf(7)
    y = compile(function)(x, w)
    y.sum().backward()
    return y, x.grad, w.grad


@case
def products_that_share_an_operand(compile):
    x, a, b = torch.randn(32, 32), leaf(32, 32), leaf(32, 32)
    y, z = compile(lambda x, a, b: (x.T @ a, x @ b))(x, a, b)
    (y * z).sum().backward()
    return y, z, a.grad, b.grad


@case
def backward_inside_a_compiled_function(compile):
    model = nn.Linear(3, 2)

    def step(x):
        model(x).square().sum().backward()

    compile(step)(torch.randn(4, 3))
    return gradients(model)


@case
def hooks_and_branches(compile):
    def function(x):
        y = x.sin()
        y.register_hook(lambda gradient: gradient * 2)
        return torch.cond(x.sum() > 0, lambda y: y.exp(), lambda y: y.cos(), (y,)).sum()

    x, run = leaf(3), compile(function)
    return [torch.autograd.grad(run(x * sign), x) for sign in (1, -1)]


@case
def grad_modes_that_the_graph_sets(compile):
    def switched_on(x):
        constant = x * 2
        with torch.enable_grad():
            return constant, x.sin() * constant

    def left_off(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, x.sin()

    x = leaf(3)
    with torch.no_grad():
        seen = [compile(switched_on)(x), torch.is_grad_enabled()]
    with torch.enable_grad():
        seen += [compile(left_off)(x), torch.is_grad_enabled()]
    return seen, torch.autograd.grad(seen[0][1].sum(), x)


@case
def saved_tensors_come_back_in_another_layout(compile):
    def turned(x):
        return x.mT.contiguous().mT if x.ndim == 2 else x

    x, w, run = leaf(4, 3), leaf(3, 5), compile(lambda x, w: (x @ w).tanh())
    with torch.autograd.graph.saved_tensors_hooks(turned, lambda x: x):
        hooked = run(x, w)
    assigned = run(x, w)
    w.data = turned(w.data)
    return [torch.autograd.grad(y.square().sum(), (x, w)) for y in (hooked, assigned)]


@case
def inference_mode_inside(compile):
    def function(x):
        with torch.inference_mode():
            fixed = x.exp()
        return x * fixed.clone()

    x = leaf(3)
    return torch.autograd.grad(compile(function)(x).sum(), x)
