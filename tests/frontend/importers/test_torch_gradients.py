"""What acts in PyTorch's backward pass: `autograd.Function`, hooks, `autograd.grad` and checkpoints."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import gradkiln as gk
from gradkiln.ir.state import slots

from support.importers import Lambda, assert_evaluates_alike, assert_trains_alike, evaluated, randomised
from support.operators import assert_close, run_slots

X = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


def between_layers(function):
    return randomised(Lambda(lambda m, x: m.b(function(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2)))


class Straight(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].abs() > 0.5] = 0
        return gradient


class Reversal(Function):
    @staticmethod
    def forward(x, strength=0.5):
        return x.view_as(x)

    @staticmethod
    def setup_context(context, inputs, output):
        context.strength = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Several(Function):
    @staticmethod
    def forward(context, x, row):
        grown, sign = x.exp(), x.sign()
        context.save_for_backward(grown)
        context.mark_non_differentiable(sign)
        return grown, x + row, sign, x * 2

    @staticmethod
    def backward(context, first, second, sign, unused):
        return first * context.saved_tensors[0] * 3 + unused, (first * second).clamp(-0.1, 0.1)


class Recomputed(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, gradient)


def several(h):
    a, b, c, _ = Several.apply(h, h.mean(0))
    return a * b + c


def hooked(h):
    earlier = h.sin()
    h.register_hook(lambda g: g.clamp(-0.2, 0.2) * earlier.detach())
    h.register_hook(lambda g: g + 1)
    h.register_hook(lambda g: g * 100).remove()
    return earlier + h * h


def hooked_then_changed(h):
    h.register_hook(lambda g: -g)
    return h.relu_()


class Spending(Function):
    @staticmethod
    def forward(context, x):
        y = x.exp()
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0].mul_(gradient)


@pytest.mark.parametrize(
    "function",
    [
        Straight.apply,
        Reversal.apply,
        Recomputed.apply,
        several,
        hooked,
        hooked_then_changed,
        Spending.apply,
        lambda h: (
            checkpoint(torch.sin, h, use_reentrant=True) * checkpoint(torch.cos, h, use_reentrant=False)
        ),
    ],
)
def test_gradients_are_pytorchs(function):
    module = between_layers(function)
    g = gk.from_torch(module, X)
    assert g.inputs["inputs.0"].shape[0] == "batch"
    assert_evaluates_alike(g, module, [X])
    assert_trains_alike(g, module, [X])


def test_a_hook_on_a_weight_sees_all_its_uses_together():
    module = randomised(Lambda(lambda m, x: (m.a(m.a(x)) ** 2).sum(), a=nn.Linear(3, 3)))
    mask = torch.eye(3)
    module.a.weight.register_hook(lambda g: g.clamp(-1, 1) * mask)
    g = gk.from_torch(module, X, named_sizes={})
    module(X).backward()
    found = run_slots(g, {"inputs.0": X}, wrt=["a.weight"])[slots.gradient("a.weight")]
    assert_close(found, module.a.weight.grad.numpy(), 1e-5, "gradient")


def residual(m, x):
    x = x.clone().requires_grad_()
    u = m.b(m.a(x).tanh())
    (slope,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return curve + u[:, :1] * slope


def penalty(m, x):
    h = m.a(x)
    y = m.b(Several.apply(h, h.mean(0))[0])
    (along,) = torch.autograd.grad(y, h, y.sin(), create_graph=True)
    (fixed,) = torch.autograd.grad(y.sum(), m.a.weight, retain_graph=True)
    return along.norm(dim=1) * fixed.sum()


def on_fixed_points(m, x):
    points = torch.linspace(0, 1, 15, dtype=x.dtype).reshape(5, 3).requires_grad_()
    return torch.autograd.grad(m.a(points).tanh().sum(), points, create_graph=True)[0] * x


@pytest.mark.parametrize("forward", [residual, penalty, on_fixed_points])
def test_gradients_taken_in_forward(forward):
    module = randomised(Lambda(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2)))
    g = gk.from_torch(module, X, named_sizes={})
    np.testing.assert_allclose(evaluated(g, [X])[0], module(X).detach(), rtol=1e-4, atol=1e-6)
    assert_trains_alike(g, module, [X])


def with_backward(backward):
    parts = {"forward": staticmethod(lambda context, x: x * 2), "backward": staticmethod(backward)}
    return type("Own", (Function,), parts).apply


def checking(context, gradient):
    assert gradient.isfinite().all()
    return gradient


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            with_backward(lambda context, g: g[:, :2]),
            r"Own.backward returns \[5, 2\] for a tensor of \[5, 4\]",
        ),
        (with_backward(lambda context, g: (g, g)), "Own.backward returns 2 gradients for 1 arguments"),
        (with_backward(checking), "a check that depends on the gradient"),
        (lambda h: h.sum().backward(), r"calls backward\(\) itself"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(gk.GraphError, match=message):
        gk.from_torch(between_layers(function), X, named_sizes={})
    assert "__getattribute__" not in vars(type(Function))
