"""The CPU's thread pool and loader."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.cpu import host
from gradkiln.backends.devices import open_device, survey
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.support.errors import DeviceError

from support.kernels import case, load, part

SIZE = 200_003

# Counts in place, with no compiler at hand: a task that is lost or run twice shows in the totals.
COUNTER = f"""
import os, signal, sys, time
import numpy as np
from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.plan import KernelCode

device = open_device("cpu")
code = KernelCode(sys.argv[2], 0, int(sys.argv[3]), 1, (0, 1))
(function,) = device.load([open(sys.argv[1], "rb").read()], [code])
memory = device.allocate({4 * SIZE})
replay = device.record([Call(function, code, (Region(memory, 0, memory.nbytes, True),) * 2)] * 10)

def count(times):
    for _ in range(times // 10):
        replay()
    return np.unique(device.read(memory).view("float32")).tolist()
"""


def increment():
    return case("increment", lambda b, x: x + 1.0, (SIZE,))


@pytest.fixture
def counter(need, tmp_path):
    spec = dataclasses.replace(open_device(need("cpu")).spec, cores=5)
    (binary,), (code,) = compile_launches([increment().launch], spec)
    assert code.blocks > 5
    (tmp_path / "code").write_bytes(binary)

    def run(script, threads):
        command = [sys.executable, "-c", COUNTER + script, tmp_path / "code", code.name, str(code.blocks)]
        environment = {**os.environ, "GRADKILN_THREADS": str(threads), "PATH": ""}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


@pytest.mark.parametrize("threads", [1, 3, 33])
def test_every_task_runs_once_with_any_number_of_threads(counter, threads):
    script = "print(count(2000)); time.sleep(0.1); print(count(1000), 'tvm' in sys.modules)"
    assert counter(script, threads) == ["[2000.0]", "[3000.0]", "False"]


def test_a_forked_child_gets_a_pool_of_its_own(counter):
    script = """
count(100)
if not os.fork():
    signal.alarm(60)
    device.load([open(sys.argv[1], "rb").read()], [code])
    print(count(50), flush=True)
    os._exit(0)
print(os.wait()[1], count(200))
"""
    assert counter(script, 3) == ["[150.0]", "0", "[300.0]"]


def test_the_process_keeps_its_subnormal_numbers_and_its_cores(counter):
    script = """
cores = getattr(os, "sched_getaffinity", int)
before = cores(0)
count(10)
print(np.float32(1e-30) * np.float32(1e-10) > 0, cores(0) == before)
"""
    assert counter(script, 2) == ["True", "True"]


def test_python_threads_share_the_device(need):
    device = open_device(need("cpu"))
    ((function, code),) = load("cpu", [increment()]).values()

    def count(times):
        memory = device.allocate(4 * SIZE)
        replay = device.record([Call(function, code, (Region(memory, 0, 4 * SIZE, True),) * 2)])
        for _ in range(times):
            replay()
        return np.unique(device.read(memory).view("float32")).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, [200, 201, 202, 203])) == [[200], [201], [202], [203]]


def test_tiny_launches_are_one_task_and_large_ones_are_several():
    spec = dataclasses.replace(host.describe(), cores=8)
    tiny = tuple(part(lambda b, x: x + 1.0, (n,)).kernel for n in (3, 10, 128))
    _, codes = compile_launches([tiny, increment().launch], spec)
    assert codes[0].blocks == 1
    assert codes[1].blocks >= 8


@pytest.mark.parametrize("asked", ["0", "-2", "many", "1.5", "100000"])
def test_a_bad_thread_count_is_named(need, monkeypatch, asked):
    need("cpu")
    monkeypatch.setenv("GRADKILN_THREADS", asked)
    (info,) = survey("cpu")
    assert info.spec is None
    assert "GRADKILN_THREADS" in info.problem and asked in info.problem


def test_a_missing_loader_is_reported(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (info,) = survey("cpu")
    assert info.spec is None
    assert "pip install apache-tvm-ffi-orcjit" in info.problem


def test_damaged_code_is_refused(need):
    device = open_device(need("cpu"))
    (binary,), codes = compile_launches([increment().launch], device.spec)
    for damaged in (b"", b"not code at all", binary[:100]):
        with pytest.raises(DeviceError, match="could not be loaded"):
            device.load([damaged], codes)
    assert len(device.load([binary], codes)) == 1


def test_a_write_past_the_end_is_refused(need):
    device = open_device(need("cpu"))
    with pytest.raises(DeviceError, match="do not fit"):
        device.write(device.allocate(16), np.zeros(3, "float32"), 8)
