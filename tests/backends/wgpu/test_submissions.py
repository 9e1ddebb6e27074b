"""Submissions are cut by their estimated time, so that no system's watchdog ends one."""

import dataclasses

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.runtime import Call, Region
from gradkiln.backends.shaders.submissions import SUBMISSION_US
from gradkiln.backends.wgpu import codegen
from gradkiln.backends.wgpu.runtime import device, durations
from gradkiln.ir.device import DeviceSpec
from gradkiln.ir.plan import Dispatch, KernelCode
from gradkiln.passes.work import work

from support.kernels import case

CARD = DeviceSpec("vulkan", "an adapter", "discrete", 100, 4, 1e6, 1.5e7, max_grid=65535)
APPEND = b"""
@group(0) @binding(0) var<storage, read_write> state: array<u32>;
@compute @workgroup_size(1) fn append() { state[0] = state[0] * 3u + %du; }"""


@pytest.fixture
def gpu(wgpu):
    wgpu.wait()
    return wgpu


@pytest.fixture
def submitted(gpu, monkeypatch):
    """The number of dispatches, or of timed runs, in each submission that has any."""
    counts, submit = [], gpu._submitter.submit

    def counting(encoder, commands, wrote):
        count = sum(not isinstance(each, device.Copy) for each in commands)
        counts.extend([count] if count else [])
        submit(encoder, commands, wrote)

    monkeypatch.setattr(gpu._submitter, "submit", counting)
    monkeypatch.setattr(device, "GATHER_SECONDS", np.inf)
    return counts


def chain(gpu, shares):
    """Calls that claim these shares of a submission, their memory, and what one run of them leaves there."""
    memory, code = gpu.allocate(4), KernelCode("append", 0, 1, 1, (0,))
    functions = [gpu.load([APPEND % digit], [code])[0] for digit in (1, 2)]
    calls, wanted = [], 0
    for n, share in enumerate(shares):
        flops = int(share * SUBMISSION_US * gpu.spec.flops_per_us)
        dispatch = Dispatch(0, (0,), (0,), "append", nbytes=4, flops=flops)
        calls.append(Call(functions[n % 2], code, (Region(memory, 0, 4, True),), dispatch))
        wanted = (wanted * 3 + 1 + n % 2) % 2**32
    return calls, memory, wanted


def test_a_long_step_is_cut_and_a_longer_dispatch_goes_alone(gpu, submitted):
    calls, memory, wanted = chain(gpu, [0.3] * 7 + [5, 0.1, 0.1])
    gpu.record(calls)()
    assert submitted == [3, 3, 1, 1, 2]
    assert gpu.read(memory).view("uint32") == wanted


def test_short_steps_are_gathered_only_while_they_fit(gpu, submitted):
    calls, memory, wanted = chain(gpu, [0.15] * 14)
    replay = gpu.record(calls[:2])
    for _ in range(7):
        replay()
    assert gpu.read(memory).view("uint32") == wanted
    assert submitted == [6, 6, 2]


@pytest.mark.parametrize("features", [2, 1])
def test_a_timed_step_is_cut_too(gpu, submitted, monkeypatch, features):
    monkeypatch.setattr(gpu._connection, "features", gpu._connection.features[:features])
    monkeypatch.setattr("gradkiln.backends.wgpu.runtime.timestamps._DISPATCHES_PER_SET", 16)
    calls, memory, wanted = chain(gpu, [0.15] * 21)
    stamps = gpu.record_timed(calls)()()
    assert len(submitted) == 4 and gpu.read(memory).view("uint32") == wanted
    assert stamps.shape == (21, 2) and (stamps > 0).all() and (np.diff(stamps[:, 1]) >= 0).all()


def test_an_interrupt_between_submissions_loses_no_part_of_the_step(gpu, submitted, monkeypatch):
    calls, memory, wanted = chain(gpu, [0.4] * 6)
    encode = gpu._submitter.encode

    def interrupted(commands):
        if submitted:
            raise KeyboardInterrupt
        return encode(commands)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu._submitter, "encode", interrupted)
        gpu.record(calls)()
    assert gpu.read(memory).view("uint32") == wanted
    assert submitted == [2, 2, 2]


def test_a_module_is_cut_though_its_plan_states_no_work(gpu, submitted, monkeypatch, tmp_path):
    g, random = gk.Graph(), np.random.default_rng(0)
    x, w = random.standard_normal((2, 64, 64)) / 8
    h, weight = g.input("x", [64, 64]), g.parameter("w", [64, 64])
    g.set_outputs([h @ weight @ weight @ weight])
    with gk.build_inference_session(g, device="vulkan") as session:
        session.set_parameter("w", w)
        gk.export(session, tmp_path / "chain.gkm")
    slow = 2 * 64**3 / SUBMISSION_US
    monkeypatch.setattr(gpu, "spec", dataclasses.replace(gpu.spec, flops_per_us=slow))
    module = gk.load(tmp_path / "chain.gkm", device="vulkan")
    gpu.wait()
    submitted.clear()
    np.testing.assert_allclose(module.run({"x": x})[0], x @ w @ w @ w, atol=1e-5)
    assert submitted == [1, 1, 1]


def empty(*shape):
    return np.broadcast_to(np.float32(0), shape)


def product(b, x, y):
    return b.emit("matmul", x, y)


def test_counting_the_code_comes_near_the_work_of_its_kernels():
    def attend(b, q):
        return b.emit("attention", q, q, q, scale=0.125, causal=True, window=0)

    attention = case("attention", attend, empty(2, 2, 2048, 64)).launch
    matmul = case("matmul", product, empty(2048, 4096), empty(4096, 1024)).launch
    narrow = case("narrow", product, empty(32, 4096), empty(4096, 32)).launch
    wide = case("wide", lambda b, x: x + 1.0, empty(2**21)).launch
    launches = [matmul, narrow + wide, wide + narrow, attention]
    for launch, source, code in zip(launches, *codegen.compile_launches(launches, CARD), strict=True):
        counted = 2 * code.threads * durations.count_statements(source, code.blocks)
        assert 1 <= counted / sum(work(kernel).flops for kernel in launch) < 8, launch[0].name
