"""Modules in bfloat16 and float16, the casts that a module makes, and its constants in float64."""

import copy

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir.state import slots

from support.operators import run_slots

torch = pytest.importorskip("torch")
HALVES = [torch.bfloat16, torch.float16]


class Calls(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, x in buffers.items():
            self.register_buffer(name, x)

    def forward(self, x):
        return self.function(x, *self.buffers())


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 5)

    def forward(self, ids):
        x = self.table(ids)
        wide = x.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return self.head(normed).softmax(-1, dtype=torch.float32).to(x.dtype).square().sum()


def result(module, x):
    return run_slots(gk.from_torch(module, x, named_sizes={}), {"x": x.numpy()})[slots.output(0)]


@pytest.mark.parametrize("half", HALVES)
def test_a_half_module_has_float32_weights_and_does_not_round(half):
    torch.manual_seed(0)
    module, ids = Normed().to(half), torch.randint(11, [3, 4])
    g, exact = gk.from_torch(module, ids, named_sizes={}), copy.deepcopy(module).double()
    written = run_slots(g, {"ids": ids.numpy()}, wrt=list(g.parameters))
    exact(ids).backward()
    for name, weight in exact.named_parameters():
        np.testing.assert_allclose(written[slots.gradient(name)], weight.grad, 1e-4, 1e-6)
    assert module.head.weight.dtype is half


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, half: x.to(half).float(),
        lambda x, half: (x.to(half) * 3).float() + 1e-4,
        lambda x, half: (x * 1000).long().to(half),
        lambda x, half: x * 0 + torch.tensor(576**0.25, dtype=half),
        lambda x, half: torch.zeros(7, dtype=half).copy_(x),
    ],
)
def test_casts_round(half, function):
    x = torch.linspace(-3.3, 4.1, 7)
    found = result(Calls(lambda x: function(x, half)), x)
    np.testing.assert_allclose(found, function(x, half).float(), 1e-6)


@pytest.mark.parametrize("half", HALVES)
def test_the_gradient_of_a_cast_is_rounded_too(half):
    module, x = (
        Calls(lambda x, w: (w.to(half).float() * x).sum(), w=torch.ones(7)),
        torch.linspace(-3.3, 4.1, 7),
    )
    g = gk.from_torch(module, x, named_sizes={})
    found = run_slots(g, {"x": x.numpy()}, wrt=["w"])[slots.gradient("w")]
    np.testing.assert_array_equal(
        found, torch.autograd.grad(module.function(x, module.w.requires_grad_()), module.w)[0]
    )


def test_constants_are_folded_in_float64():
    def waves(x, rates):
        angles = torch.arange(10**6, 10**6 + 1500, dtype=torch.float64)[:, None] * rates.cumprod(0)
        return x + angles.sin().float() + (torch.arange(1500).double() * 1.1)[:, None].cos().to(x.dtype)

    module, x = Calls(waves, rates=torch.tensor([1.1, 0.7], dtype=torch.float64)), torch.ones(2)
    np.testing.assert_allclose(result(module, x), module(x), atol=1e-6)


def test_a_table_in_float64_is_looked_up():
    module = Calls(lambda x, table: table.sqrt()[x].float(), table=torch.linspace(0, 1, 9).double())
    steps = torch.tensor([7, 1, 4])
    np.testing.assert_allclose(result(module, steps), module(steps), 1e-7)


@pytest.mark.parametrize(
    "function", [lambda x, t: (x.double() + t).float(), lambda x, t: (t[x.long()] - 1).float()]
)
def test_other_work_in_float64_is_refused(function):
    with pytest.raises(gk.GraphError, match="float64 is not supported but for constants"):
        result(Calls(function, t=torch.ones(2).double()), torch.ones(2))
