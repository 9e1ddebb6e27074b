"""Timed runs: the results of untimed ones, and stamps that agree with order, work and the host clock."""

import functools
import time

import numpy as np
import pytest

from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.support.errors import DeviceError

from support.kernels import case, load

SMALL, LARGE = 1031, 1031 * 4096


@functools.cache
def loaded(device, _opened):
    cases = [case(f"add{size}", lambda b, x: x + 1.0, np.zeros(size, "float32")) for size in (SMALL, LARGE)]
    return dict(zip((SMALL, LARGE), load(device, cases).values(), strict=True))


def increment(device, memory, size=SMALL):
    function, code = loaded(device, open_device(device))[size]
    regions = Region(memory, 0, 4 * size, False), Region(memory, 0, 4 * size, True)
    return Call(function, code, tuple(regions[n] for n in code.arguments))


def check_chain(device, length):
    d = open_device(device)
    memory = d.allocate(4 * SMALL)
    calls = [increment(device, memory)] * length
    timed, untimed = d.record_timed(calls), d.record(calls[:1])
    before = time.perf_counter_ns()
    untimed()
    queued = [timed() for _ in range(3)]
    untimed()
    stamps = np.concatenate([read() for read in queued])
    after = time.perf_counter_ns()
    assert set(d.read(memory).view("float32").tolist()) == {3 * length + 2}
    assert (stamps.dtype, stamps.shape) == ("int64", (3 * length, 2))
    assert (np.diff(stamps.reshape(-1)) >= 0).all()
    assert 0 < stamps[-1, 1] - stamps[0, 0] <= after - before
    if d.host_clock:
        assert before <= stamps[0, 0] and stamps[-1, 1] <= after


@pytest.mark.parametrize("length", [5, 2050])
def test_dependent_calls_are_stamped_in_order_and_do_their_work(device, length):
    check_chain(device, length)


def test_each_call_gets_its_own_time(device):
    d = open_device(device)
    memory = d.allocate(4 * LARGE)
    timed = d.record_timed([increment(device, memory, size) for size in (SMALL, LARGE, SMALL)])
    quickest = np.min([np.diff(timed()())[:, 0] for _ in range(8)], axis=0)
    assert quickest.argmax() == 1


def test_the_clock_counts_nanoseconds(device):
    d = open_device(device)
    timed = d.record_timed([increment(device, d.allocate(4 * SMALL))])
    before = time.perf_counter_ns()
    first = timed()()
    time.sleep(0.05)
    second = timed()()
    assert 0.049e9 <= second[0, 0] - first[0, 1] <= 1.01 * (time.perf_counter_ns() - before)


def test_independent_calls_overlap_where_the_device_has_branches(device):
    d = open_device(device)
    chains = [increment(device, d.allocate(4 * SMALL)) for _ in range(4)]
    timed = d.record_timed(chains * 50)
    runs = [timed()() for _ in range(5)]
    by_start = [stamps[np.lexsort(stamps.T[::-1])] for stamps in runs]
    assert any((each[1:, 0] < each[:-1, 1]).any() for each in by_start) == d.spec.branches


def test_wgpu_without_stamps_inside_passes_or_without_any(wgpu, monkeypatch):
    d = wgpu
    monkeypatch.setattr(d._connection, "features", d._connection.features[:1])
    check_chain("vulkan", 5)
    monkeypatch.setattr(d._connection, "features", [])
    with pytest.raises(DeviceError, match="no timestamp queries"):
        d.record_timed([increment("vulkan", d.allocate(4 * SMALL))])
