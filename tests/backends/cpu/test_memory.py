"""Running out of memory, on a machine that is made to look small."""

import re
import resource
import sys
from pathlib import Path

import pytest

import gradkiln as gk
from gradkiln.backends.cpu import host
from gradkiln.backends.cpu.runtime.device import CpuDevice


@pytest.fixture
def cpu(need):
    need("cpu")
    return CpuDevice()


def test_buffers_that_fit_one_by_one_but_not_together_are_refused(cpu, monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 10_000)
    held = [cpu.allocate(4000), cpu.allocate(4000)]
    with pytest.raises(gk.DeviceError, match="4,000 bytes needed, 2,000 free, with 8,000 in use"):
        cpu.allocate(4000)
    # Now only the collector can free them.
    held.append(held)
    del held
    assert cpu.allocate(10_000).nbytes == 10_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a limit on address space")
def test_a_limit_on_address_space_shows_in_the_free_bytes(cpu):
    memory, limits = cpu.allocate(2**30), resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28, limits[1]))
    try:
        for too_much in (lambda: cpu.allocate(2**30), lambda: cpu.read(memory)):
            with pytest.raises(gk.DeviceError, match="1,073,741,824 bytes needed") as caught:
                too_much()
            assert 0 < int(re.search(r"([\d,]+) free", str(caught.value))[1].replace(",", "")) < 2**29
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
