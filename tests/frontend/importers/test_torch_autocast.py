"""What a module computes with autocast off is imported in full precision."""

import contextlib

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def off():
    return torch.autocast("cpu", enabled=False)


def off_if_on():
    return off() if torch.is_autocast_enabled("cpu") else contextlib.nullcontext()


def off_for_cuda_if_on():
    return torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled() else contextlib.nullcontext()


def nested(*blocks):
    @contextlib.contextmanager
    def block():
        with contextlib.ExitStack() as stack:
            for each in blocks:
                stack.enter_context(each())
            yield

    return block


def precise_products(g):
    return [node in g._precise for node in g._nodes if node._op == "matmul"]


@pytest.mark.parametrize(
    "block",
    [
        off,
        off_if_on,
        off_for_cuda_if_on,
        nested(off, off),
        nested(lambda: torch.autocast("cpu", torch.bfloat16), off),
        nested(torch.no_grad, off_if_on),
        nested(off, torch.no_grad),
    ],
)
def test_only_the_products_of_the_block_are_in_full_precision(block):
    def function(x):
        before = x @ x.T
        with block():
            inside = (before @ x).cos()
        return inside @ x.T, inside

    assert precise_products(gk.from_torch(Calls(function), torch.ones(2, 3), named_sizes={})) == [
        False,
        True,
        False,
    ]
    assert not torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def test_a_late_position_in_bf16(any_device):
    def function(positions):
        with off():
            return (positions[:, None] @ torch.ones(1)[None]).cos()

    x = torch.tensor([257.0, 3.0])
    session = gk.build_inference_session(
        gk.from_torch(Calls(function), x), device=any_device, precision="bf16"
    )
    np.testing.assert_allclose(session.run({"x": x})[0][:, 0], np.cos([257, 3]), atol=1e-6)


def test_scores_past_the_range_of_fp16(any_device):
    def function(w):
        with off():
            return torch.softmax(w @ w.T, -1)

    w = torch.full((2, 4), 150.0)
    session = gk.build_inference_session(
        gk.from_torch(Calls(function), w), device=any_device, precision="fp16"
    )
    np.testing.assert_array_equal(session.run({"x": w})[0], np.full((2, 2), 0.5))


def test_no_grad_around_a_block_still_stops_the_gradient(any_device):
    def function(x):
        with torch.no_grad(), off():
            fixed = x @ x
        return (fixed * x).sum()

    x = torch.arange(4.0).reshape(2, 2)
    g = gk.from_torch(Calls(function), x, named_sizes={})
    g.set_outputs([g.grad(g.outputs[0], g.inputs["x"])])
    np.testing.assert_array_equal(gk.build_inference_session(g, device=any_device).run({"x": x})[0], x @ x)


@pytest.mark.parametrize("half", [lambda: torch.float16, lambda: torch.get_autocast_dtype("cpu")])
def test_a_module_that_casts_under_autocast_is_still_read(half):
    def function(x):
        x = x.to(half()) if torch.is_autocast_enabled("cpu") else x
        return x @ x.T

    assert precise_products(gk.from_torch(Calls(function), torch.ones(2, 3), named_sizes={})) == [False]


def test_the_upcast_attention_of_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 11, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, reorder_and_upcast_attn=True, use_cache=False)
    config._attn_implementation = "eager"
    g = gk.from_torch(transformers.GPT2Model(config), torch.ones(2, 3, dtype=torch.long), named_sizes={})
    assert set(precise_products(g)) == {False, True}
