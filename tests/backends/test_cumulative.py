"""Cumulative sums: the templates under any settings, and whole builds at a length of a million."""

import math
import random

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import settings_space
from gradkiln.backends.devices import open_device

from support.kernels import Half, case, check_forced

EVERY_BACK_END = pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"])
SHAPES = [
    *(((rows, length), 1) for rows, length in [(3, 1), (300, 3), (70, 8), (5, 37), (9, 256), (2, 4500)]),
    ((2053,), 0),
    ((1100, 3), 0),
    ((2, 45, 20), 1),
    ((6, 301), 0),
]


def cumsum(b, x, axis, reverse=False, exclusive=False):
    return b.emit("cumsum", x, axis=axis, reverse=reverse, exclusive=exclusive)


def cases(chance):
    for n, (shape, axis) in enumerate(SHAPES):
        attrs = axis, n % 2 == 0, chance.random() < 0.5

        def fused(b, x, y, attrs=attrs):
            # The prologue is not zero where its loads are skipped.
            terms = b.emit("cos", x) + y
            return cumsum(b, terms, *attrs) * 0.5 + x, terms

        yield case(f"fused {shape} {attrs}", fused, shape, shape[-1:])
        attrs = axis, n % 2 == 1, chance.random() < 0.5
        whole = np.arange(math.prod(shape), dtype="int32").reshape(shape) * 7919 % 100_003 - 40_000
        yield case(f"integers {shape}", lambda b, x, attrs=attrs: cumsum(b, x, *attrs), whole)
    wild = np.ones((3, 50), "float32")
    wild[:, 20], wild[1, 30] = (np.inf, np.inf, np.nan), -np.inf
    yield case("only later sums are spoilt", lambda b, x: cumsum(b, x, 1, exclusive=True), wild)
    yield case("in place", lambda b, x, y: cumsum(b, x, 1) + y, (4, 600), (4, 600), overwrites={0: 1})
    yield case(
        "of halves",
        lambda b, x: cumsum(b, b.emit("cast", x, dtype="float32"), 1, True),
        Half("bfloat16", (3, 72)),
    )


@EVERY_BACK_END
def test_any_settings_match_the_reference(need_or_emulate, backend):
    spec, chance, pairs = open_device(need_or_emulate(backend)).spec, random.Random(0), []
    for n, each in enumerate(cases(chance)):
        offered = list(settings_space(each.launch[0], spec).values())
        pairs.append((each, chance.choice(offered) if n % 2 else offered[0]))
    check_forced(backend, pairs)


@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((1_000_000, 3), 0), ((1_000_000, 3), 1)])
def test_a_million_is_accurate_and_gives_the_same_bits(device, shape, axis):
    g = gk.Graph()
    x, weights = g.input("x", shape), g.input("weights", shape)
    sums = g.cumsum(x * x, axis)
    g.set_outputs([sums, g.grad(g.sum(sums * weights), x)])
    x, weights = np.random.default_rng(0).random((2, *shape), "float32")
    session = gk.build_inference_session(g, device=device)
    first, again = (session.run({"x": x, "weights": weights}) for _ in range(2))
    following = np.flip(np.flip(weights, axis).cumsum(axis, "float64"), axis)
    wanted = np.square(x, dtype="float64").cumsum(axis), 2 * x * following
    for ours, repeated, exact in zip(first, again, wanted, strict=True):
        np.testing.assert_allclose(ours, exact, 2e-6)
        np.testing.assert_array_equal(ours, repeated)
