"""No dispatch binds any memory twice, which Metal forbids."""

import itertools

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.plan import KernelCode

from support.kernels import Half, case, check


@pytest.fixture
def gpu(wgpu, monkeypatch):
    """It fails a test that binds a byte twice."""
    opened = wgpu
    bind = opened._pipelines._bind

    def checked(places):
        for (a, a_start, a_size), (b, b_start, b_size) in itertools.combinations(places, 2):
            assert a is not b or a_start + a_size <= b_start or b_start + b_size <= a_start
        return bind(places)

    monkeypatch.setattr(opened._pipelines, "_bind", checked)
    return opened


def test_operands_seen_in_several_ways_and_overwritten(gpu):
    def both_ways(b, x):
        return x + b.emit("transpose", x, axes=(1, 0))

    def halved(b, x):
        return b.emit("cast", b.emit("cast", x, dtype="float32") * 0.5, dtype="float16")

    halves = Half("float16", (1001,))
    in_place = case("in place", lambda b, x: x * x, (1028,), overwrites={0: 0})
    check(
        "vulkan",
        [case("both", both_ways, (36, 36)), case("halves", halved, halves, overwrites={0: 0}), in_place],
    )


MIXED = b"""
@group(0) @binding(0) var<storage, read_write> quads : array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> order : array<i32>;
@group(0) @binding(2) var<storage, read_write> singles : array<f32>;
@compute @workgroup_size(1) fn mixed() {
  quads[order[1i]] = quads[order[0i]] * singles[order[order[1i]]];
  singles[0i] = quads[1i][2] + 0.5;
}"""


def test_one_kernel_serves_calls_that_alias_and_calls_that_do_not(gpu):
    code = KernelCode("mixed", 0, 1, 1, (0, 1, 2))
    (function,) = gpu.load([MIXED], [code])
    arrays = [np.arange(1, 9, dtype="float32") * n for n in (1, 1, 10)] + [np.int32([0, 1])]
    one, other, apart, order = (Region(gpu.allocate(each.nbytes), 0, each.nbytes, True) for each in arrays)
    for region, array in zip((one, other, apart, order), arrays, strict=True):
        gpu.write(region.memory, array)
    gpu.record([Call(function, code, (one, order, one)), Call(function, code, (other, order, apart))])()
    assert gpu.read(one.memory).view("float32").tolist() == [6.5, 2, 3, 4, 2, 4, 6, 8]
    assert gpu.read(other.memory).view("float32").tolist() == [1, 2, 3, 4, 20, 40, 60, 80]
    assert gpu.read(apart.memory).view("float32")[0] == 60.5


def test_a_training_step_binds_nothing_twice_and_compiles_each_kernel_once(gpu, monkeypatch):
    compiled, compile = [], gpu._pipelines._compile
    monkeypatch.setattr(
        gpu._pipelines, "_compile", lambda key, *rest: compiled.append(key.source) or compile(key, *rest)
    )
    g, random = gk.Graph(), np.random.default_rng(0)
    g.set_outputs([g.mse_loss(g.input("x", [13, 21]) @ g.parameter("w", [21, 7]), g.input("y", [13, 7]))])
    x, y, w = (random.standard_normal(shape) for shape in [(13, 21), (13, 7), (21, 7)])
    with gk.build_session(g, device="vulkan", optimizer=gk.Optimizer.sgd(0.1)) as session:
        session.set_parameter("w", w)
        session.step({"x": x, "y": y})
        np.testing.assert_allclose(session.read_param("w"), w - 0.2 * x.T @ (x @ w - y) / y.size, 1e-5, 1e-6)
        assert any(len(set(each.operands)) < len(each.operands) for each in session.plan().dispatches)
    assert len(compiled) == len(set(compiled)) > 0
