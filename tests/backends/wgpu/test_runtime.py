import gc
import os
import signal
import sys
import weakref

import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.plan import KernelCode
from gradkiln.ir.support.errors import DeviceError

from support.kernels import case, compare, execute
from support.shaders import run_python

ROTATE = b"""
@group(0) @binding(0) var<storage, read_write> source: array<i32>;
@group(0) @binding(1) var<storage, read_write> result: array<i32>;
@compute @workgroup_size(64) fn rotate(@builtin(global_invocation_id) id: vec3<u32>) {
    result[id.x] = source[(id.x + 1000u) % 4096u] + 1;
}"""

COUNT = b"""
@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@compute @workgroup_size(1) fn count() {
    var state = 0u;
    var trips = 0u;
    for (var i = 0u; i < data[0]; i++) { state = state * state + i; trips += 1u + u32(state == data[2]); }
    data[1] = trips;
}"""


@pytest.fixture
def gpu(wgpu):
    return wgpu


def rotation(gpu):
    """Memory in two halves, and a replay that goes from the first to the second and back."""
    code = KernelCode("rotate", 0, 64, 64, (0, 1))
    (function,) = gpu.load([ROTATE], [code])
    memory = gpu.allocate(32768)
    there = Call(function, code, (Region(memory, 0, 16384, False), Region(memory, 16384, 16384, True)))
    back = Call(function, code, (Region(memory, 16384, 16384, False), Region(memory, 0, 16384, True)))
    return memory, gpu.record([there, back])


def test_dispatches_that_share_an_allocation_see_each_others_writes(gpu):
    memory, replay = rotation(gpu)
    start = np.arange(4096, dtype="int32")
    gpu.write(memory, start)
    for _ in range(300):
        replay()
    np.testing.assert_array_equal(gpu.read(memory).view("int32")[:4096], np.roll(start, -600_000) + 600)


def test_writes_copies_and_snapshots_keep_their_place_in_the_queue(gpu):
    memory, replay = rotation(gpu)
    kept, snapshots = gpu.allocate(memory.nbytes), []
    for n in range(40):
        gpu.write(memory, np.full(4096, 100 * n, "int32"))
        replay()
        gpu.copy(kept, memory)
        replay()
        snapshots.append((gpu.read_later(kept), gpu.read_later(memory)))
        replay()
    for n, (copied, later) in reversed(list(enumerate(snapshots))):
        assert (copied().view("int32")[0], later().view("int32")[0]) == (100 * n + 2, 100 * n + 4)


@pytest.mark.parametrize("words", [4096, 2**19])
def test_writes_and_snapshots_do_not_overtake_submissions_that_are_still_being_checked(gpu, words):
    (memory, replay), spare = rotation(gpu), gpu.allocate(4 * words)
    snapshots = []
    for n in range(12):
        gpu.write(memory, np.full(4096, 1000 * n, "int32"))
        gpu.write(spare, np.full(words, n, "int32"))
        snapshots.append([gpu.read_later(spare)])
        # Exactly as many commands as are gathered, for some n, so that the next write finds none.
        for _ in range(250 + n):
            replay()
        snapshots[-1] += [gpu.read_later(memory)] * (n % 2)
    for n, (written, *counted) in enumerate(snapshots):
        assert (written().view("int32") == n).all()
        assert all(each().view("int32")[0] == 1002 * n + 500 for each in counted)


def test_a_large_write_arrives_whole_at_its_offset(gpu):
    data = np.arange(2**22 + 5, dtype="int32")
    memory = gpu.allocate(data.nbytes + 12)
    gpu.write(memory, data, 8)
    np.testing.assert_array_equal(gpu.read(memory).view("int32"), np.pad(data, (2, 1)))


def test_a_long_submission_that_is_refused_is_reported_by_a_later_call(gpu):
    memory, replay = rotation(gpu)
    with pytest.raises(DeviceError, match="refused to run"), gpu._lock:
        gpu._gathered += replay.args[0] * 40
        gpu.copy(gpu.allocate(4), memory)
        gpu.wait()
    replay()
    assert gpu.read(memory).view("int32")[0] == 2


def test_a_replay_outlives_its_memory_and_new_memory_is_zero(gpu):
    gc.collect()
    before = gpu.free_bytes()
    memory, replay = rotation(gpu)
    assert gpu.free_bytes() < before or before == 0
    del memory
    replay()
    del replay
    gpu.wait()
    assert gpu.free_bytes() == before
    assert not gpu.read(gpu.allocate(32768)).any()


def test_a_driver_that_cuts_loops_short_is_known(gpu):
    code = KernelCode("count", 0, 1, 1, (0,))
    memory = gpu.allocate(12)
    wanted = gpu.spec.max_iterations - 1 if gpu.spec.max_iterations else 200_000
    gpu.write(memory, np.array([wanted, 0, 0xDEADBEEF], "uint32"))
    gpu.record([Call(gpu.load([COUNT], [code])[0], code, (Region(memory, 0, 12, True),))])()
    assert gpu.read(memory).view("uint32")[1] == wanted


def test_refusals_leave_the_device_usable(gpu):
    memory, replay = rotation(gpu)
    with pytest.raises(DeviceError, match="past the limit"):
        gpu.allocate(gpu.spec.max_buffer_bytes + 4)
    with pytest.raises(DeviceError, match="refused to compile"):
        gpu.load([b"not a shader"], [KernelCode("k", 0, 1, 1, (0,))])
    with pytest.raises(DeviceError, match="refused to write"):
        gpu.write(memory, np.zeros(4, "int32"), memory.nbytes)
    with pytest.raises(DeviceError, match="refused to run"):
        gpu.copy(gpu.allocate(4), memory)
    replay()
    assert gpu.read(memory).view("int32")[0] == 2


FAILURES = """
import os, sys
from gradkiln.backends.devices import open_device
from gradkiln.backends.wgpu.runtime.native import lib
from gradkiln.ir.support.errors import DeviceError

def attempt(action):
    try:
        action()
    except DeviceError as error:
        print(error, flush=True)

gpu = open_device("vulkan")
memory = gpu.allocate(16)
if not os.fork():
    attempt(lambda: gpu.read(memory))
    del memory
    os._exit(0)
os.wait()
held = []
attempt(lambda: [held.append(gpu.allocate(gpu.spec.max_buffer_bytes)) for _ in range(100_000)])
held.clear()
print(gpu.read(memory).sum())
snapshot = gpu.read_later(memory)
lib.wgpuDeviceDestroy(gpu._connection.device)
for action in (gpu.record([]), snapshot, gpu.wait, lambda: gpu.allocate(4)):
    attempt(action)
print("tvm" in sys.modules)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_full_memory_and_a_lost_device_are_errors_and_not_aborts(gpu):
    source = FAILURES
    if gpu.spec.arch == "software":
        source = "import gradkiln.backends.shaders.adapters as a; a.host_bytes = lambda: 2**29" + source
    elif gpu.spec.arch != "discrete":
        pytest.skip("filling this adapter would fill the machine")
    done = run_python(source)
    assert done.returncode == 0, done.stderr
    forked, full, total, *lost, imported = done.stdout.splitlines()
    assert "forked" in forked
    assert "out of memory" in full
    assert gpu.spec.arch != "software" or ("bytes needed" in full and "free" in full)
    assert (total, imported) == ("0", "False")
    assert len(lost) >= 3
    assert all("was lost" in line for line in lost)


PANIC = """
import os, sys
from gradkiln.backends.devices import open_device
from gradkiln.backends.wgpu.runtime import submitter
from gradkiln.ir.support.errors import DeviceError

gpu = open_device("vulkan")
memory = gpu.allocate(16)
gpu.read(memory)
submit = submitter.lib.wgpuQueueSubmitForIndex

class Failing:
    def __getattr__(self, name, lib=submitter.lib):
        return getattr(lib, name)

    def wgpuQueueSubmitForIndex(self, *arguments):
        submit(*arguments)
        return submit(*arguments)

submitter.lib = Failing()
for action in (lambda: gpu.read(memory), gpu.wait):
    try:
        action()
    except DeviceError as error:
        print(error, flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_failure_inside_a_submission_is_an_error_and_other_aborts_still_abort(gpu):
    """Submitting twice makes wgpu panic in the same place as a device that the driver reports lost."""
    done = run_python(PANIC)
    assert "panicked" in done.stderr
    assert done.returncode == 0
    assert done.stdout.count("was lost") == 2
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    assert run_python(f"{no_core}{PANIC}os.abort()").returncode == -signal.SIGABRT


def test_only_the_latest_pipelines_outlive_their_users(gpu):
    code = KernelCode("rotate", 0, 64, 64, (0, 1))
    loaded = [weakref.ref(gpu.load([ROTATE + b" " * n], [code])[0]) for n in range(1, 66)]
    gc.collect()
    assert [each() is not None for each in loaded] == [False] + [True] * 64
    assert gpu.load([ROTATE + b"  "], [code])[0] is loaded[1]()


def test_wgpus_own_checks_can_be_switched_on(gpu, monkeypatch):
    product = case("product", lambda b, x, y: x @ y, (17, 33), (33, 15))
    binaries, codes = compile_launches([product.launch], gpu.spec)
    (unchecked,) = gpu.load(binaries, codes)
    assert gpu.load(binaries, codes) == [unchecked]
    monkeypatch.setenv("GRADKILN_VULKAN_CHECKS", "1")
    (checked,) = gpu.load(binaries, codes)
    assert checked is not unchecked
    compare(product, execute("vulkan", product, checked, codes[0]))
