"""A deep program's kernels are chosen on a few of its layers."""

from unittest import mock

import numpy as np
import pytest

from gradkiln.frontend import nn
from gradkiln.frontend.graph import Graph
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.fuse import fuse, stamping
from gradkiln.passes.work import work

from support.egraphs import CPU, GPU, NARROW, assert_same_values, context, kernels, training_module


@pytest.fixture(autouse=True)
def small_programs_too(monkeypatch):
    monkeypatch.setattr(stamping, "LEAST_LEFT_OUT", 1)


def fused(module, spec=GPU):
    """With the size of the last e-graph, which is the whole program's where nothing was stamped."""
    passes = context(spec)
    result = fuse(module, passes)
    verify(result, Stage.FUSED, "fuse")
    return result, passes.record.egraphs["fuse"]


def solved_whole(module, spec=GPU):
    with mock.patch.object(stamping, "LEAST_SHARE", 2):
        return fused(module, spec)


def residual_network(hidden_sizes, optimizer="sgd"):
    g = Graph()
    x = g.input("x", [7, 5])
    for n, hidden in enumerate(hidden_sizes):
        x = x + nn.Mlp(g, f"mlp{n}", [5, hidden, 5], "relu")(nn.RmsNorm(g, f"norm{n}", 5)(x))
    g.set_outputs([g.mean(x * x)])
    return training_module(g, optimizer)


def random_stack(seed, layers=16):
    """One random layer, repeated. It reads the two before it, its own weights, and what all of them share."""
    g = Graph()
    shared = g.tanh(g.parameter("shared", [5]))
    states = [g.input("x", [3, 5]), g.input("y", [3, 5])]
    for layer in range(layers):
        rng, pool = np.random.default_rng(seed), states[-2:]
        for n in range(7):
            x, y = pool[-1], pool[rng.integers(len(pool))]
            kind = 0 if n == 3 else rng.integers(8)
            if kind == 0:
                pool.append(x @ g.parameter(f"w{layer}.{n}", [5, 5]))
            elif kind == 1:
                pool.append(x * g.parameter(f"w{layer}.{n}", [5]) + y)
            elif kind == 2:
                pool.append(x * shared - y * (1 + layer / 7))
            elif kind == 3:
                pool.append(g.softmax(x) + y)
            elif kind == 4:
                pool.append(x - g.max(y * x, 1, True))
            elif kind == 5:
                pool.append(g.concat([x[:, :2], y[:, 2:]], 1))
            else:
                pool.append(g.tanh(x) * y if kind == 6 else x + g.mean(y, 0, True))
        states.append(g.tanh(pool[-1]))
    g.set_outputs([g.mean(states[-1] * states[-2])])
    return training_module(g, "sgd" if seed % 2 else None)


@pytest.mark.parametrize("last", [9, 11], ids=["alike", "another last layer"])
def test_a_deep_program_gets_kernels_as_good_as_solving_all_of_it_gives(last):
    module = residual_network([*[9] * 19, last])
    (stamped, size), (whole, whole_size) = fused(module), solved_whole(module)
    assert size < 0.6 * whole_size
    for measure in (lambda kernel: 1, lambda kernel: work(kernel).nbytes):
        assert sum(map(measure, kernels(stamped))) <= 1.03 * sum(map(measure, kernels(whole)))
    assert_same_values(module, stamped, tolerance=1e-12)


def test_more_layers_make_the_egraph_no_larger():
    assert fused(residual_network([9] * 16, None))[1] == fused(residual_network([9] * 25, None))[1]


def test_a_layer_that_differs_in_the_middle_keeps_its_own_kernels():
    module = residual_network([*[9] * 18, 11, *[9] * 3], None)
    assert_same_values(module, fused(module)[0], tolerance=1e-12)


@pytest.mark.parametrize("seed", [0, 5, 6, 8])
def test_random_layers_keep_their_values(seed):
    module, spec = random_stack(seed), (GPU, CPU, NARROW)[seed % 3]
    assert_same_values(module, fused(module, spec)[0], tolerance=1e-10)


def test_a_wrong_guess_at_the_layers_is_found_out_and_the_whole_is_solved(monkeypatch):
    module, find = residual_network([9] * 16, None), stamping.find_layers

    def crossed(wiring, seed):
        layers = find(wiring, seed)
        for role, layer in [place for place in layers.values if place[1] == 0]:
            a, b = (role, layer), (role, layer + 1)
            if role % 2 and b in layers.values:
                layers.values[a], layers.values[b] = layers.values[b], layers.values[a]
        return layers

    short_size = fused(module)[1]
    monkeypatch.setattr(stamping, "find_layers", crossed)
    result, size = fused(module)
    assert size > short_size
    assert_same_values(module, result, tolerance=1e-12)
