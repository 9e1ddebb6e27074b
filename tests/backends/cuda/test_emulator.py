"""The emulator must fail a kernel that has lost a barrier or a wait, or tests on it would say little."""

import re

import numpy as np
import pytest

from gradkiln.backends.cuda import nvrtc
from gradkiln.backends.cuda.kernels.contraction import TensorContraction
from gradkiln.backends.cuda.kernels.persistent import PersistentMatmul
from gradkiln.backends.devices import open_device
from gradkiln.backends.gpu.launch import DeviceFunction
from gradkiln.backends.runtime import Call, Region
from gradkiln.ir.support.errors import DeviceError

from support import cuda_emulator as emulator
from support.kernels import Half, case, check, check_forced, load

MMA, WGMMA = (TensorContraction((128, 32), 2, wgmma) for wgmma in (False, True))
PERSISTENT = PersistentMatmul((64, 64), 2, 1, 2, False)


@pytest.fixture(autouse=True)
def on_the_emulator(emulate):
    emulate("sm_90")


def multiply(settings):
    each = case("product", lambda b, x, w: x @ w, Half("bfloat16", (136, 192)), Half("bfloat16", (192, 32)))
    check_forced("cuda", [(each, settings)])


@pytest.mark.parametrize(
    ("settings", "call", "instead", "error"),
    [
        (MMA, r"__syncthreads\(\);", "", AssertionError),
        (MMA, r"ptx_await_copies__0\(\);", "ptx_await_copies__1();", AssertionError),
        (MMA, r"= ptx_shared_start\(\);", "= ptx_shared_start() + 1024;", DeviceError),
        (WGMMA, r"ptx_await_products__0\(\);", "", AssertionError),
        (PERSISTENT, r"ptx_arrive\(.*\);", "", DeviceError),
    ],
    ids=["barrier", "copies", "bounds", "products", "arrival"],
)
def test_a_planted_fault_shows(monkeypatch, settings, call, instead, error):
    def planted(source, arch):
        faulty, count = re.subn(call, instead, source)
        if not count:
            raise LookupError(call)
        return emulator.compile_cubin(faulty, arch)

    multiply(settings)
    with monkeypatch.context() as patch, pytest.raises(error, match=r"output 0 of product|matmul_0 failed"):
        patch.setattr(nvrtc, "compile_cubin", planted)
        multiply(settings)


def test_it_has_only_its_architecture_s_shared_memory(emulate, monkeypatch):
    deep = TensorContraction((128, 32), 5, False)
    multiply(deep)
    emulate("sm_86")
    with pytest.raises(DeviceError, match="22,528 bytes more shared memory"):
        multiply(deep)
    monkeypatch.setattr(DeviceFunction, "shared_limit", lambda _, spec: spec.shared_bytes)
    with pytest.raises(DeviceError, match="too much shared memory"):
        multiply(deep)


def test_vectors_must_be_aligned():
    device, each = open_device("cuda"), case("negated", lambda b, x: -x, (2**20,))
    function, code = load("cuda", [each])[each]
    with pytest.raises(DeviceError, match="not aligned"):
        device.record([Call(function, code, (Region(device.allocate(2**22 + 4), 4, 2**22, True),) * 2)])()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_it_rounds_to_halves_as_numpy_does(dtype):
    halves = np.arange(2**15, dtype="uint16").view("float16")[:0x7C00].astype("float32")
    x = np.concatenate(
        [halves, (halves[1:] + halves[:-1]) / -2, np.float32([65519, 65520, 1e30, 1e-9, np.inf])]
    )
    check("cuda", [case("rounding", lambda b, x: b.emit("cast", x, dtype=dtype), x, rtol=0, atol=0)])
