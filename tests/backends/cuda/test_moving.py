"""Which addresses a moving recording gives the driver, which is made up here."""

import ctypes
import random
from types import SimpleNamespace

import pytest

cu = pytest.importorskip("cuda.bindings.driver", reason="needs the cuda extra")

from gradkiln.backends.cuda.runtime.device import CudaDevice
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.runtime import Call, Memory, Region
from gradkiln.ir.plan import KernelCode

OPERANDS = 2


class Driver:
    """`launched` has the pointers of each kernel of each launch, and `order` the records and waits."""

    def __init__(self, patch):
        self.graphs, self.launched, self.order, self.moves = [], [], [], 0
        idle = "CtxPushCurrent CtxPopCurrent GraphDestroy GraphExecDestroy StreamSynchronize"
        answers = {
            **dict.fromkeys([*idle.split(), "DeviceGet", "DevicePrimaryCtxRetain"], lambda *_: 0),
            **dict.fromkeys(["DeviceGetAttribute", "EventCreate"], lambda *_: 0),
            **dict.fromkeys(["GraphAddDependencies", "GraphAddDependencies_v2"], lambda *_: 0),
            "StreamCreate": lambda _: 77,
            "GraphCreate": lambda _: self.graphs.append([]) or self.graphs[-1],
            "GraphAddKernelNode": lambda graph, _, __, node: graph.append(pointers(node)) or len(graph) - 1,
            "GraphInstantiate": lambda graph, _: graph,
            "GraphExecKernelNodeSetParams": self.move,
            "GraphLaunch": lambda graph, _: self.launched.append(list(graph)),
            "EventRecord": lambda _, stream: self.order.append(("record", stream)),
            "StreamWaitEvent": lambda stream, *_: self.order.append(("wait", stream)),
        }
        for name, answer in answers.items():
            patch.setattr(cu, f"cu{name}", lambda *a, f=answer: (cu.CUresult.CUDA_SUCCESS, f(*a)), False)

    def move(self, graph, number, node):
        graph[number], self.moves = pointers(node), self.moves + 1


def pointers(node):
    table = (ctypes.c_uint64 * OPERANDS).from_address(node.kernelParams)
    return [ctypes.c_uint64.from_address(at).value for at in table]


def test_each_run_works_at_its_own_addresses_and_a_cycle_of_them_needs_no_moves(monkeypatch):
    driver, ports = Driver(monkeypatch), [Memory(0, 4096) for _ in range(3)]
    places = [[(0, 0), (1, 0)], *([(1, 16 * n), (1, 16 * n + 16)] for n in range(9)), [(1, 160), (2, 0)]]
    function, code = SimpleNamespace(handle=cu.CUfunction(1)), KernelCode("k", 0, 1, 32, (0, 1))
    calls = [
        Call(function, code, tuple(Region(ports[port], at, 16, bool(n)) for n, (port, at) in enumerate(each)))
        for each in places
    ]
    run, rng = CudaDevice(0, spec_for("sm_80")).record_moving(calls, ports), random.Random(0)
    cycle = [[4096, 8192, 12288], [4096, 16384, 12288]] * 3
    for addresses in cycle:
        run(addresses)
    assert (len(driver.graphs), driver.moves) == (2, 0)
    others = [[4096 * rng.randrange(1, 9) for _ in ports] for _ in range(50)]
    for addresses in others:
        run(addresses)
    assert len(driver.graphs) == 4
    assert driver.launched == [
        [[addresses[port] + at for port, at in each] for each in places] for addresses in cycle + others
    ]
    del run


def test_streams_wait_for_each_other_by_events(monkeypatch):
    driver = Driver(monkeypatch)
    device = CudaDevice(0, spec_for("sm_80"))
    device.follow(5)
    device.lead(0)
    assert driver.order == [("record", 5), ("wait", 77), ("record", 77), ("wait", cu.CU_STREAM_LEGACY)]
