"""What the runtime on the loader does beyond the promises of every Device."""

import dataclasses
import gc
import os
import weakref

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends import compile_launches
from gradkiln.backends.runtime import Call, Region
from gradkiln.backends.shaders.submissions import SUBMISSION_US
from gradkiln.backends.vulkan import glslang
from gradkiln.backends.vulkan.runtime import api, device, heaps, pipelines, queue
from gradkiln.backends.vulkan.runtime.commands import Commands
from gradkiln.backends.vulkan.shader import Shader, decode_shader, encode_shader
from gradkiln.ir.device import MatrixShape
from gradkiln.ir.plan import Dispatch, KernelCode
from gradkiln.ir.support.errors import DeviceError

from support.kernels import case, compare, execute
from support.mutations import COUNT, of_bytes
from support.shaders import run_python

HEAD = """#version 460
layout(local_size_x = 1) in;
layout(binding = 0) buffer Source { uint source[]; };
layout(binding = 1) buffer Target { uint target[]; };
"""
CODE = KernelCode("by_hand", 0, 1, 1, (0, 1))


def binary(statement, **facts):
    return encode_shader(Shader(glslang.compile_glsl(f"{HEAD}void main() {{ {statement} }}"), 2, 0, **facts))


def call(gpu, statement, source, target, share=0):
    """Each operand is a Memory and an offset. It claims that `share` of a submission."""
    (function,) = gpu.load([binary(statement)], [CODE])
    work = Dispatch(0, (0, 1), (1,), nbytes=4, flops=int(share * SUBMISSION_US * gpu.spec.flops_per_us))
    return Call(function, CODE, (Region(*source, 4, False), Region(*target, 4, True)), work)


def appending(gpu, shares):
    """Calls whose order shows in the result, their memory, and what one run leaves there."""
    memory, calls, wanted = gpu.allocate(4), [], 0
    for n, share in enumerate(shares):
        calls.append(
            call(gpu, f"target[0] = source[0] * 3u + {1 + n % 2}u;", (memory, 0), (memory, 0), share)
        )
        wanted = (wanted * 3 + 1 + n % 2) % 2**32
    return calls, memory, wanted


def test_barriers_lie_only_between_calls_that_depend_on_each_other(spirv, monkeypatch):
    memory, barriers, barrier = spirv.allocate(2048), [], Commands.await_kernels
    monkeypatch.setattr(Commands, "await_kernels", lambda commands: barriers.append(barrier(commands)))
    chains = [(0, 1), (1, 2), (3, 4), (4, 5), (6, 7), (5, 1)]
    calls = [
        call(spirv, "target[0] = source[0] + 1u;", (memory, 256 * a), (memory, 256 * b)) for a, b in chains
    ]
    spirv.record(calls)()
    assert spirv.read(memory).view("uint32")[::64].tolist() == [0, 3, 2, 0, 1, 2, 0, 1]
    assert len(barriers) == 2


@pytest.mark.parametrize("timed", [False, True])
def test_a_long_step_is_cut_into_jobs_and_a_longer_dispatch_goes_alone(spirv, monkeypatch, timed):
    calls, memory, wanted = appending(spirv, [0.3] * 7 + [5, 0.1, 0.1])
    run, jobs, vk = (spirv.record_timed if timed else spirv.record)(calls), [], spirv._connection.vk
    spirv.wait()
    submit = vk.QueueSubmit
    monkeypatch.setattr(vk, "QueueSubmit", lambda *given: jobs.append(given[1]) or submit(*given))
    stamps = run()
    assert jobs[0] == 5 and spirv.read(memory).view("uint32") == wanted
    assert not timed or (np.diff(stamps().reshape(-1)) >= 0).all()


def test_a_module_is_cut_though_its_plan_states_no_work(spirv, monkeypatch):
    product = case("product", lambda b, x, y: x @ y, (64, 64), (64, 64))
    binaries, (code,) = compile_launches([product.launch], spirv.spec)
    regions = [Region(spirv.allocate(2**14), 0, 2**14, n == 2) for n in range(3)]
    calls = [Call(*spirv.load(binaries, [code]), code, tuple(regions[n] for n in code.arguments))] * 3
    assert len(spirv.record(calls).args[0].pieces) == 1
    monkeypatch.setattr(
        spirv, "spec", dataclasses.replace(spirv.spec, flops_per_us=2 * 64**3 / SUBMISSION_US)
    )
    assert len(spirv.record(calls).args[0].pieces) == 3


def test_an_interrupt_while_transfers_are_encoded_loses_none(spirv, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    calls, memory, _ = appending(spirv, [0])
    replay = spirv.record(calls)
    spirv.write(memory, np.uint32([5]))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(queue, "_encode", interrupted)
        replay()
    replay()
    assert spirv.read(memory).view("uint32") == 16


def test_a_reduction_for_small_subgroups_runs_in_larger_ones(spirv):
    if spirv.spec.subgroup_size < 4:
        pytest.skip(f"{spirv.spec.name} has no subgroups to count on")
    rows = case("rows", lambda b, x: [b.emit(op, x, axes=(1,)) for op in ("sum", "max")], (5, 1031))
    binaries, codes = compile_launches([rows.launch], dataclasses.replace(spirv.spec, subgroup_size=2))
    assert decode_shader(binaries[0]).subgroup_size == 2
    compare(rows, execute("vulkan", rows, *spirv.load(binaries, codes), *codes))


def test_a_kernel_cannot_reach_past_its_buffer(spirv):
    before, small, after = (spirv.allocate(256) for _ in range(3))
    wild = "for (int i = -256; i < 256; i++) target[uint(i) + source[0]] = 7u;"
    spirv.record([call(spirv, wild, (before, 0), (small, 0))])()
    assert spirv.read(small)[0] == 7 and not spirv.read(before).any() and not spirv.read(after).any()


def test_refusals_leave_the_device_usable(spirv):
    (good,), memory, _ = appending(spirv, [0])
    outside, crooked = Region(memory, 0, 8, True), Region(spirv.allocate(512), 4, 4, True)
    other_card = binary("", matrices=(MatrixShape("float16", 4, 4, 4),), subgroup_size=4)
    for action, words in [
        (lambda: spirv.allocate(spirv.spec.max_buffer_bytes + 4), "past the limit"),
        (lambda: spirv.load([b"not a shader"], [CODE]), "not SPIR-V"),
        (lambda: spirv.load([binary("")[:-4]], [CODE]), "damaged"),
        (lambda: spirv.load([other_card], [CODE]), "float16 4x4x4 in subgroups of 4"),
        (lambda: spirv.load([binary("", subgroup_size=256)], [CODE]), "subgroups of 256 threads or more"),
        (lambda: spirv.write(memory, np.zeros(2, "int32")), "cannot write 8 bytes"),
        (lambda: spirv.write(memory, np.zeros(1, "int32"), -4), "cannot write 4 bytes at -4"),
        (lambda: spirv.copy(memory, spirv.allocate(8)), "cannot copy 8 bytes"),
        (lambda: spirv.record([good._replace(regions=good.regions[:1])]), "takes 2 buffers, not 1"),
        (lambda: spirv.record([good._replace(regions=(outside, outside))]), "8 bytes at 0 in a buffer of 4"),
        (lambda: spirv.record([good._replace(regions=(crooked, crooked))]), "start at multiples"),
    ]:
        with pytest.raises(DeviceError, match=words):
            action()
    spirv.record([good])()
    assert spirv.read(memory).view("uint32") == 1


def test_a_write_of_many_pieces_arrives_whole_at_its_offset(spirv, monkeypatch):
    monkeypatch.setattr(device, "PIECE_BYTES", 2**15)
    data = np.arange(2**18 + 5, dtype="int32")
    memory = spirv.allocate(data.nbytes + 12)
    spirv.write(memory, data, 8)
    assert spirv._inbound.in_use <= (device.MOST_PIECES + 2) * 2**15
    np.testing.assert_array_equal(spirv.read(memory).view("int32"), np.pad(data, (2, 1)))


def test_buffers_never_overlap_and_their_blocks_go_back_to_the_driver(spirv, monkeypatch):
    monkeypatch.setattr(heaps, "BLOCK_BYTES", 2**14)
    heap, rng, held = heaps.Heap(spirv._connection, mappable=True), np.random.default_rng(0), {}
    for n in rng.integers(40, size=600):
        assert n not in held or (held[n].mapped == n).all()
        held[n] = heap.buffer(int(rng.integers(1, 10_000)))
        held[n].mapped[:] = n
        spirv._connection.collect()
    held.clear()
    spirv._connection.collect()
    assert heap.in_use == 0 and len(heap._blocks) <= 4


def test_steps_leave_nothing_behind(spirv, monkeypatch):
    calls, memory, _ = appending(spirv, [0])
    replay, made, allocate = spirv.record(calls), [], spirv._queue._pool._allocate
    monkeypatch.setattr(spirv._queue._pool, "_allocate", lambda: made.append(1) or allocate())
    gc.collect()
    spirv.wait()
    before = spirv._outbound.in_use, spirv._own.in_use
    for n in range(1000):
        spirv.write(memory, np.uint32([n]))
        replay()
        last = spirv.read_later(memory)
    assert last().view("uint32") == 2998
    del calls, memory, replay, last
    spirv.wait()
    assert len(made) <= queue.MOST_UNDER_WAY + 2
    assert spirv._outbound.in_use == before[0] and spirv._own.in_use < before[1]


def test_what_the_driver_compiled_is_kept_on_disk(spirv, user_cache, monkeypatch):
    """Lavapipe puts nothing in its cache, so here its header alone counts as something."""
    monkeypatch.setattr(pipelines, "_CACHE_HEADER_BYTES", 0)
    given, create, code = [], spirv._connection.create, binary("target[0] = 12345u;")

    def noting(kind, info, *owner):
        given.extend([info.initialDataSize] if kind == "PipelineCache" else [])
        return create(kind, info, *owner)

    monkeypatch.setattr(spirv._connection, "create", noting)
    for _ in range(2):
        pipelines.Pipelines(spirv._connection).load([code], [CODE])
    assert given[0] == 0 < given[1] and len(list(user_cache.iterdir())) == 1
    good = (path := next(user_cache.iterdir())).read_bytes()
    for data in set(of_bytes(good, COUNT // 6)) - {good}:
        path.write_bytes(data)
        pipelines.Pipelines(spirv._connection).load([code], [CODE])
        assert given[-1] == 0
    pipelines.Pipelines(spirv._connection).load([code], [CODE])
    assert given[-1] > 0


def test_only_the_latest_pipelines_outlive_their_users(spirv, monkeypatch):
    monkeypatch.setattr(pipelines, "_KEPT", 2)
    loader = pipelines.Pipelines(spirv._connection)
    loaded = [weakref.ref(loader.load([binary(f"target[0] = {n}u;")], [CODE])[0]) for n in range(3)]
    gc.collect()
    assert [each() is not None for each in loaded] == [False, True, True]


def test_a_driver_out_of_memory_says_how_much_is_needed(spirv, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match=r"67,108,864 bytes needed.* free"):
        patch.setattr(spirv._connection.vk, "AllocateMemory", lambda *_: api.OUT_OF_MEMORY[1])
        spirv.allocate(2**26)
    assert not spirv.read(spirv.allocate(4)).any()


def test_an_adapter_that_lacks_something_says_what(spirv, monkeypatch):
    adapter = spirv._connection.adapter
    with monkeypatch.context() as patch:
        patch.setattr(adapter.vk, "GetPhysicalDeviceFeatures2", lambda *_: 0)
        assert "lacks 16-bit storage" in type(adapter)(adapter.vk, adapter.handle).problem
    monkeypatch.setattr(api, "VERSION_1_3", 2**31)
    assert "lacks Vulkan 1.3" in type(adapter)(adapter.vk, adapter.handle).problem
    monkeypatch.setattr(adapter, "timestamp_bits", 0)
    with pytest.raises(DeviceError, match="no timestamp queries"):
        spirv.record_timed(appending(spirv, [0])[0])


FAILURES = """
import os, sys
from gradkiln.backends.devices import open_device
from gradkiln.backends.vulkan.runtime import api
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
    os._exit(0)
os.wait()
snapshot = gpu.read_later(memory)
gpu.wait()
gpu._connection.vk.QueueSubmit = lambda *_: api.DEVICE_LOST
for action in (lambda: gpu.read(memory), snapshot, gpu.wait, lambda: gpu.allocate(4)):
    attempt(action)
print({"tvm", "wgpu", "slangpy"} & set(sys.modules))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_a_lost_device_are_errors(spirv):
    done = run_python(FAILURES)
    assert done.returncode == 0, done.stderr
    forked, *lost, imported = done.stdout.splitlines()
    assert "forked" in forked and imported == "set()"
    assert len(lost) == 4 and all("was lost" in line for line in lost)


def test_a_module_runs_by_its_own_route_and_needs_no_compiler(route, monkeypatch, tmp_path):
    g, x = gk.Graph(), np.linspace(-1, 1, 35, dtype="float32").reshape(5, 7)
    g.set_outputs([g.tanh(g.input("x", [5, 7]))])
    with gk.build_inference_session(g, device="vulkan") as session:
        gk.export(session, tmp_path / "tanh.gkm")
    monkeypatch.setenv(glslang.VARIABLE, "wgpu" if route.spec.spirv else "spirv")
    monkeypatch.setattr(glslang, "_compiler", None)
    module = gk.load(tmp_path / "tanh.gkm")
    assert module._device is route
    np.testing.assert_allclose(module.run({"x": x})[0], np.tanh(x.astype("float64")), atol=1e-6)


RACE = """
from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Call, Region
from gradkiln.backends.vulkan.runtime.commands import Commands
from gradkiln.backends.vulkan.shader import Shader, encode_shader
from gradkiln.backends.vulkan.glslang import compile_glsl
from gradkiln.ir.plan import KernelCode

gpu, code = open_device("vulkan"), KernelCode("race", 0, 1, 1, (0, 1))
(function,) = gpu.load([encode_shader(Shader(compile_glsl(%r), 2, 0))], [code])
Commands.await_kernels = lambda _: None
a, b, c = (Region(gpu.allocate(4), 0, 4, True) for _ in range(3))
gpu.record([Call(function, code, (a, b)), Call(function, code, (b, c))])()
gpu.wait()
"""


@pytest.mark.skipif("VK_LAYER_VALIDATE_SYNC" not in os.environ, reason="runs under the validation layer")
def test_the_validation_layer_would_see_a_missing_barrier(spirv):
    done = run_python(RACE % f"{HEAD}void main() {{ target[0] = source[0]; }}")
    assert "Validation Error: [ SYNC-HAZARD-READ-AFTER-WRITE" in done.stdout
