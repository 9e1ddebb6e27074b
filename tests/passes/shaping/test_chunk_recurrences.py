"""Recurrences whose states are only summed, against a plain loop in float64."""

import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan
from gradkiln.tools.tune import samples

torch = pytest.importorskip("torch")


class Plain:
    """The few operators of a Graph that the cases use."""

    exp = staticmethod(torch.exp)

    @staticmethod
    def sum(x, axes=None):
        return x.sum(axes)

    @staticmethod
    def grad(y, x):
        return torch.autograd.grad(y, x, create_graph=True)[0]

    @staticmethod
    def linear_recurrence(a, b, axis, reverse=False):
        a, b = (x.unbind(axis) for x in torch.broadcast_tensors(a, b))
        states, h = {}, 0
        for t in range(len(b))[:: -1 if reverse else 1]:
            h = states[t] = a[t] * h + b[t]
        return torch.stack([states[t] for t in range(len(b))], axis)


def selective(g, step, rates, u, write, look, reverse=False):
    states = g.linear_recurrence(g.exp(-step * step * g.exp(rates)), step * u * write, 1, reverse)
    return g.sum(states * look, 3) * g.sum(u, 3)


def selective_shapes(batch, length, inner, state):
    channels, states = (batch, length, inner, 1), (batch, length, 1, state)
    return [channels, (inner, state), channels, states, states]


def chained(g, a, keys, values):
    """Time first, two recurrences in a row, and sums over several axes."""
    states = g.linear_recurrence(g.exp(-a * a), keys * values, 0)
    back = g.linear_recurrence(g.exp(-a * a) * 0.5, states, 0, True)
    return g.sum(back * states, (1, 2))


CASES = {
    "odd": (selective, selective_shapes(2, 37, 27, 5)),
    "wide, backwards": (lambda *xs: selective(*xs, reverse=True), selective_shapes(1, 19, 500, 4)),
    "one chunk": (selective, selective_shapes(3, 16, 32, 8)),
    "chained": (chained, [(35, 1, 1), (35, 9, 1), (35, 1, 21)]),
}


def with_gradients(g, function, xs):
    y = function(g, *xs)
    loss = g.sum(y * y)
    return [y, *(g.grad(loss, x) for x in xs)]


def prepared(function, shapes):
    g, random = gk.Graph(), np.random.default_rng(0)
    g.set_outputs(with_gradients(g, function, [g.input(str(n), shape) for n, shape in enumerate(shapes)]))
    arrays = {str(n): random.uniform(-1, 1, shape).astype("float32") for n, shape in enumerate(shapes)}
    xs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays.values()]
    return g, arrays, [x.detach().numpy() for x in with_gradients(Plain, function, xs)]


def fused(g):
    module = lower(g, sizes={}, training=False, outputs=range(len(g.outputs)))
    return run_passes(module, PassContext(spec_for("sm_90")))


def largest(module):
    return max(value.type.size for value in read(module).values)


@pytest.mark.parametrize("name", CASES)
def test_no_state_is_stored_and_the_meaning_stays(name):
    function, shapes = CASES[name]
    g, arrays, wanted = prepared(function, shapes)
    module = fused(g)
    assert 2 * largest(module) < math.prod(np.broadcast_shapes(*shapes))
    found = reference.run(module, {f"input:{name}": x for name, x in arrays.items()})
    for n, exact in enumerate(wanted):
        np.testing.assert_allclose(found[f"output:{n}"], exact, 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("backend", "name"),
    [("cpu", "wide, backwards"), ("cpu", "chained"), ("vulkan", "chained"), ("cuda", "wide, backwards")],
)
def test_values_and_gradients(need_or_emulate, backend, name):
    g, arrays, wanted = prepared(*CASES[name])
    session = gk.build_inference_session(g, device=need_or_emulate(backend))
    for found, again, exact in zip(session.run(arrays), session.run(arrays), wanted, strict=True):
        np.testing.assert_allclose(found, exact, 1e-5, 1e-5 * abs(exact).max())
        np.testing.assert_array_equal(found, again)


def test_a_factor_of_zero_starts_afresh_after_a_nan():
    g = gk.Graph()
    a, u, write = g.input("a", [50, 1, 1]), g.input("u", [50, 16, 1]), g.input("write", [50, 1, 4])
    g.set_outputs([g.sum(g.linear_recurrence(a, u * write, 0), 2)])
    assert largest(fused(g)) == 50 * 16
    arrays = {name: np.ones(x.shape, "float32") for name, x in (("a", a), ("u", u), ("write", write))}
    arrays["u"][3], arrays["a"][21] = np.nan, 0
    (found,) = gk.build_inference_session(g, device="cpu").run(arrays)
    np.testing.assert_array_equal(found[:, 5], [4, 8, 12, *[np.nan] * 18, *range(4, 120, 4)])


def test_states_that_are_read_in_another_way_are_stored():
    g = gk.Graph()
    states = g.linear_recurrence(g.input("a", [50, 16, 1]), g.input("b", [50, 1, 4]), 0)
    g.set_outputs([g.sum(states, 2), states[7]])
    assert largest(fused(g)) == 50 * 16 * 4


@pytest.mark.parametrize("summed", [True, False])
def test_the_tuner_compares_states_that_do_not_explode(summed):
    """One huge element would overflow, or excuse any error in the others."""
    g = gk.Graph()
    step, rates = g.input("step", [2048, 16, 1]), g.input("rates", [16, 4])
    states = g.linear_recurrence(g.exp(step * rates), step * g.input("write", [2048, 1, 4]), 0)
    g.set_outputs([g.sum(states, 2) if summed else states])
    kernels = [each for launch in draft_plan(fused(g), PassContext(spec_for("sm_90")))[1] for each in launch]
    assert any(node.op == "sweep" for kernel in kernels for node in kernel.nodes) == summed
    for kernel in kernels:
        for raw in samples.reference(kernel):
            sizes = abs(np.frombuffer(raw, "float32")).astype("float64")
            assert np.sqrt(np.mean(sizes**2)) <= 10 * np.median(sizes)
