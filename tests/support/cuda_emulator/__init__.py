"""A stand-in for an NVIDIA card, which compiles the CUDA C of the kernels for the host and runs it there.

It checks their indices, barriers and waits. It knows nothing of speed, of NVRTC, of the driver, or of the PTX
inside the functions that it replaces.
"""

import contextlib
import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from gradkiln.backends import devices
from gradkiln.backends.cpu.runtime.device import CpuDevice
from gradkiln.backends.cpu.runtime.pool import aligned_zeros
from gradkiln.backends.cuda import nvrtc
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.runtime import Device, Memory, moved
from gradkiln.ir.support.errors import DeviceError

HERE = Path(__file__).parent
PROBLEM = None if sys.platform == "linux" and shutil.which("c++") else "it needs Linux and a C++ compiler"

_folder = tempfile.TemporaryDirectory(prefix="gradkiln-emulator-")
_serials = itertools.count()
# The machine's state is global, and several threads compile at once.
_lock = threading.RLock()


def _compiled(sources, *options):
    path = Path(_folder.name, f"{next(_serials)}.so")
    flags = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}", *options]
    done = subprocess.run(["c++", *flags, *sources, "-o", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return str(path)


@functools.cache
def _machine():
    path = _compiled(
        [HERE / "machine.cc", HERE / "instructions.cc"], "-O2", "-flto", "-fno-semantic-interposition"
    )
    library = ctypes.CDLL(path)
    library.launch.restype = ctypes.c_char_p
    return library


def for_the_host(source):
    """The kernels, their helpers that are plain C, and for each kernel a function that takes a list."""
    helpers, *kernels = source.split('extern "C" __global__')
    kept = re.findall(r"^__device__ __forceinline__ float coarse_.*?^}", helpers, re.DOTALL | re.MULTILINE)
    parts = ['#include "instructions.h"', *kept]
    for kernel in kernels:
        name, parameters = re.search(r"\) (\w+)\((.*)\) \{", kernel).groups()
        arrays = itertools.count()
        kernel = re.sub(r"(ptx_\w+?)__(\w+)\(", lambda m: f"{m[1]}<{m[2].replace('__', ', ')}>(", kernel)
        kernel = re.sub(
            r"__shared__ alignas\(\d+\) (\w+) (\w+)\[(\d+)\]",
            lambda m, arrays=arrays: (
                f"auto {m[2]} = ({m[1]}*)static_shared({next(arrays)}, sizeof({m[1]}[{m[3]}]))"
            ),
            kernel,
        )
        types = (each.rpartition(" ")[0] for each in parameters.split(", "))
        given = (
            f"aligned<{type}>(all[{n}])" if "*" in type else f"*({type}*)all[{n}]"
            for n, type in enumerate(types)
        )
        parts += [
            f"static {kernel}",
            f'extern "C" void run_{name}(void** all) {{ {name}({", ".join(given)}); }}',
        ]
    return "\n".join(parts)


def compile_cubin(source, arch):
    """What stands for the cubin is the path of a library."""
    with _lock:
        machine = _machine()._name
    path = Path(_folder.name, f"{next(_serials)}.cc")
    path.write_text(for_the_host(source))
    return _compiled([path, machine], "-O0", "-w").encode()


def _tensor_map(map, address):
    def padded(numbers):
        return [*numbers, 1, 1, 1, 1][:5]

    fields = address + map.offset, *padded(map.shape), *padded((2, *map.strides)), *padded(map.box)
    return np.array(fields, "int64")


class EmulatedCard(Device):
    """Its memory is the host's, so it can borrow that of a tensor on the CPU."""

    borrowed_alignment = 16
    borrow = CpuDevice.borrow

    def __init__(self, arch):
        self.spec = spec_for(arch, f"an emulated {arch}")

    def allocate(self, nbytes):
        return Memory(aligned_zeros(nbytes), nbytes)

    def free_bytes(self):
        return 2**31

    def write(self, memory, data, offset=0):
        memory.handle[offset : offset + data.nbytes] = np.ascontiguousarray(data).reshape(-1).view("uint8")

    def copy(self, target, source):
        self.write(target, source.handle)

    def read_later(self, memory):
        snapshot = memory.handle.copy()
        return lambda: snapshot

    def load(self, binaries, kernels):
        return [ctypes.CDLL(binaries[code.binary].decode())[f"run_{code.name}"] for code in kernels]

    def record(self, calls):
        return lambda: [self._launch(*call[:3]) for call in calls]

    def record_moving(self, calls, ports):
        def run(addresses):
            there = [self.borrow(at, port.nbytes, None) for port, at in zip(ports, addresses, strict=True)]
            self.record(moved(calls, dict(zip(ports, there, strict=True))))()

        return run

    def record_timed(self, calls):
        raise DeviceError("an emulated card has no clock")

    def wait(self):
        """Work is done as it is queued."""

    def _launch(self, function, code, regions):
        addresses = [region.memory.handle.ctypes.data + region.offset for region in regions]
        maps = {each.parameter: _tensor_map(each, addresses[each.parameter]) for each in code.tensor_maps}
        addresses = [maps[n].ctypes.data if n in maps else address for n, address in enumerate(addresses)]
        arguments = (ctypes.c_void_p * (len(addresses) + 1))(*addresses)
        shared = code.dynamic_shared_bytes, max(self.spec.dynamic_shared_bytes, self.spec.shared_bytes)
        with _lock:
            problem = _machine().launch(function, arguments, code.blocks, code.threads, *shared)
        if problem:
            raise DeviceError(f"{code.name} failed: {problem.decode()}")


_card = functools.cache(EmulatedCard)


@contextlib.contextmanager
def emulated(arch):
    """Inside, the device "cuda" is the stand-in."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(devices._opened, ("cuda", 0), _card(arch))
        patch.setattr(nvrtc, "compile_cubin", compile_cubin)
        yield
