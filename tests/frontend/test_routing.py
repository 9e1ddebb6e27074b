"""Mixtures of experts generate and pack, unless their routing lets one token affect another."""

import pytest

import gradkiln as gk
from gradkiln.deploy.generate.base import last_text

from support.generation import tiny, uncached
from support.operators import assert_close

PROMPT = [2, 0, 5, 1, 1, 3, 4]


def test_a_mixture_of_experts_generates(any_device):
    def logits(g, x):
        heads = g.rope(x + gk.nn.MixtureOfExperts(g, "first", 6, 5, 3)(x)[0])[:, None]
        x = g.attention(heads, heads, heads, causal=True)[:, 0]
        return gk.nn.MixtureOfExperts(g, "second", 6, 5, 4, top_k=1)(x)[0]

    g = tiny(logits)
    with gk.Generator(g, capacity=12, batch=2, device=any_device) as generator:
        prompts = [PROMPT, PROMPT[::-1]]
        for row, text in enumerate(generator.generate(prompts, 4)):
            expected = uncached(g, prompts[row], text)[-1]
            assert_close(last_text(generator).scores()[row], expected, 2e-5, "logits")


def routed(g, x, fault=None, name="w"):
    tokens = g.reshape(x, (-1, 6))
    keys, order = g.sort(g.argmax(tokens[:, :3], -1))
    experts = g.constant([0, 1, 2], "int32")
    starts = g.searchsorted(keys, experts)
    sizes = g.searchsorted(keys, experts, right=True) - starts
    rows = g.embedding(order, tokens)
    y = g.grouped_matmul(rows, g.parameter(name, [3, 6, 6], 0.1), sizes[::-1] if fault == "groups" else sizes)
    if fault == "capacity":
        y = g.where((g._iota(*keys.shape) - g._emit("take", starts, keys, axis=0) < 8)[:, None], y, 0.0)
    if fault == "mean":
        y = y - g.mean(y, 0, keepdims=True)
    if fault == "load":
        y = y / g.cast(g._emit("take", sizes, keys, axis=0), "float32")[:, None]
    y = y if fault == "sorted" else g.embedding(order if fault == "order" else g.argsort(order), y)
    return g.reshape(y, x.shape)


def pack(g):
    gk.nn.packed(g, g.outputs["logits"], g.input("positions", ["batch", "seq"], "int32"))


@pytest.mark.parametrize("use", [gk.Generator, pack])
@pytest.mark.parametrize("fault", ["groups", "capacity", "mean", "load", "sorted", "order"])
def test_a_routing_in_which_tokens_meet_is_refused(use, fault):
    use(tiny(lambda g, x: routed(g, routed(g, x, name="v"))))
    with pytest.raises(gk.GraphError, match="its sort may mix positions"):
        use(tiny(lambda g, x: routed(g, routed(g, x, fault, "v"))))
