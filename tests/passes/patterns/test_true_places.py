"""Attention in plans for bounds, with NaN beyond the true sizes, beside the unfused form at exact sizes."""

import functools
import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.ir import reference
from gradkiln.passes.context import PassContext
from gradkiln.passes.patterns import patterns

from support.plans import SERIAL
from support.ragged_runs import poisoned, program_of, state_of, traced

BOUNDS = {"batch": 3, "keys": 19, "seq": 17}
LOWEST = float(np.finfo("float32").min)
HEADS, WIDTH = 2, 4


class Case:
    def __init__(self, seed):
        self.rng, self.g = np.random.default_rng(seed), gk.Graph()
        self.fill = self.pick(LOWEST, -1e9, -math.inf)
        batch, queries = self.pick("batch", 2), self.pick("seq", "seq", 16)
        keys = self.pick(queries, queries, "keys", 18)
        batch = "batch" if queries == 16 else batch
        q, k, v = (self.operand([batch, HEADS, length, WIDTH]) for length in (queries, keys, keys))
        self.shape = (*q.shape[:3], k.shape[2])
        y = self.operator(q, k, v) if seed % 4 == 0 else self.spelt_out(q, k, v)
        y = self.g.sin(y * self.g.parameter("last", [WIDTH], init=self.rng.normal(size=WIDTH)))
        self.g.set_outputs([self.g.sum(y), y])

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def input(self, shape):
        return self.g.input(f"x{len(self.g.inputs)}", shape)

    def operand(self, shape):
        x, g = self.input(shape), self.g
        if self.rng.random() < 0.7:
            x = x * g.parameter(f"w{len(g.inputs)}", [1], init=self.rng.normal(size=1))
        return g.sin(x)

    def mask(self):
        g, (batch, _, queries, keys) = self.g, self.shape
        ahead = g._iota(keys) - g._iota(queries, 1)
        return self.pick(
            lambda: ahead <= self.pick(0, 0, -1, 2),
            lambda: ahead > self.pick(0, -3),
            lambda: self.input([batch, 1, 1, keys]) > self.pick(-1.0, 1.0),
            lambda: self.input([queries, keys]) > 0.0,
        )()

    def bias(self):
        return self.operand([self.pick(size, 1) for size in self.shape])

    def operator(self, q, k, v):
        bias = self.g.where(self.mask(), 0.0, self.fill)
        bias = bias + self.bias() if self.rng.random() < 0.5 else bias
        return self.g.attention(q, k, v, bias=bias, causal=self.rng.random() < 0.3)

    def spelt_out(self, q, k, v):
        g, merges = self.g, self.rng.random() < 0.3
        if merges:
            q, k, v = (g.reshape(x, [-1, *x.shape[2:]]) for x in (q, k, v))
        scores = g.reshape(g.matmul_bt(q, k), self.shape)
        for _ in range(self.rng.integers(3)):
            scores = self.pick(
                lambda x: g.where(self.mask(), x, self.fill),
                lambda x: x + g.where(self.mask(), 0.0, self.fill),
                lambda x: x + self.bias(),
                lambda x: x * 0.5,
            )(scores)
        return g.softmax(g.reshape(scores, [-1, *self.shape[2:]]) if merges else scores) @ v


@pytest.mark.parametrize("seed", range(40))
def test_random_attention_under_bounds_gives_what_is_written(seed):
    case, context = Case(seed), PassContext(SERIAL)
    g = case.g
    names = {str(size) for x in g.inputs.values() for size in x.shape}
    bounds = {name: bound for name, bound in BOUNDS.items() if name in names}
    with poisoned("sin"):
        program = program_of(g, bounds, bounds, functools.partial(patterns, context=context))
    assert any(x.op == "attention" for x in program.values) or context.record.missed
    for _ in range(3):
        sizes = {name: int(case.rng.integers(1, bound + 1)) for name, bound in bounds.items()}
        shapes = {name: [sizes.get(str(size), size) for size in x.shape] for name, x in g.inputs.items()}
        feed = {name: case.rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
        state, exact = state_of(g, feed, 0), program_of(g, sizes)
        with np.errstate(all="ignore"):
            got, arrays = traced(program)(sizes, feed, state), reference.trace(exact, state)
        wanted = {slot: arrays[x] for slot, x in exact.results.items()}
        # The gradients of a NaN are not defined.
        compared = [slot for slot in wanted if "output" in slot or not np.isnan(wanted["output:0"])]
        for slot in compared:
            want = np.ravel(wanted[slot])
            np.testing.assert_allclose(np.ravel(got[slot])[: want.size], want, atol=2e-5, err_msg=slot)


def test_spelt_out_attention_is_fused_under_bounds_and_draws_as_an_exact_plan_does(device):
    g = gk.Graph()
    x = g.input("x", ["batch", HEADS, "seq", WIDTH])
    q, length = gk.nn.Linear(g, "q", WIDTH, WIDTH)(x), x.shape[2]
    scores = g.where(g._iota(length) <= g._iota(length, 1), g.matmul_bt(q, x), LOWEST)
    g.set_outputs([g.mean(g.sin(g.dropout(g.softmax(scores), 0.3) @ q))])
    feed, found = {"x": np.random.default_rng(0).normal(size=(3, HEADS, 21, WIDTH))}, []
    for bounds in "auto", "exact":
        session, report = gk.build_session_with_report(g, device=device, bounds=bounds)
        session.backward(feed)
        found.append([session.read_loss(), *session.read_param_grad("q.weight").ravel()])
        session.step(feed)
        assert report.rules_fired["attention"] == 1 and not report.missed
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-6)
