"""The CPU as a Device. Everything has happened by the time that the call asking for it returns."""

import ctypes
import functools
import gc
import importlib.util
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ....ir.plan import KernelCode
from ....ir.support.errors import DeviceError, OutOfMemory
from ....ir.support.imports import import_ffi
from ...runtime import Call, Device, DeviceInfo, Memory, MovingRun, Stamps
from .. import host
from ..binary import POOL_RUN, POOL_SERVE, unpack
from .pool import Pool, aligned_zeros

_NO_LOADER = "its loader is missing or broken: pip install apache-tvm-ffi-orcjit"


class Function(NamedTuple):
    """The code at `address` stays loaded as long as `module` lives."""

    address: int
    module: Any


class CpuDevice(Device):
    host_clock = True
    borrowed_alignment = 4

    def __init__(self) -> None:
        self.spec = host.describe()
        try:
            import_ffi()
            import tvm_ffi_orcjit
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"the CPU cannot be used: {_NO_LOADER} ({error})") from error
        self._linker = tvm_ffi_orcjit.default_session()
        self._pool_code: tuple[int, int] | None = None
        self._pool: Pool | None = None
        self._allocated = 0
        self._lock = threading.RLock()
        os.register_at_fork(
            before=lambda: self._lock.acquire(),
            after_in_parent=lambda: self._lock.release(),
            after_in_child=self._forget_threads,
        )

    def _forget_threads(self) -> None:
        self._pool, self._lock = None, threading.RLock()

    def allocate(self, nbytes: int) -> Memory:
        # The system would promise more than it has, and kill the process on first use.
        total = host.memory_bytes()
        if self._allocated + nbytes > total:
            gc.collect()
        with self._lock:
            if self._allocated + nbytes > total:
                raise self._out_of_memory(nbytes)
            try:
                memory = Memory(aligned_zeros(nbytes), nbytes)
            except MemoryError:
                raise self._out_of_memory(nbytes) from None
            self._allocated += nbytes
        weakref.finalize(memory, self._forget, nbytes)
        return memory

    def borrow(self, address: int, nbytes: int, owner: object) -> Memory:
        layout = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
        return Memory(np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner)), nbytes, owner)

    def _forget(self, nbytes: int) -> None:
        self._allocated -= nbytes

    def _out_of_memory(self, nbytes: int) -> OutOfMemory:
        return OutOfMemory(
            f"the CPU is out of memory: {nbytes:,} bytes needed, {self.free_bytes():,} free, "
            f"with {self._allocated:,} in use"
        )

    def free_bytes(self) -> int:
        return max(0, min(host.available_bytes(), host.memory_bytes() - self._allocated))

    def write(self, memory: Memory, data: np.ndarray, offset: int = 0) -> None:
        if not 0 <= offset <= memory.nbytes - data.nbytes:
            raise DeviceError(f"{data.nbytes} bytes at offset {offset} do not fit in {memory.nbytes}")
        with self._lock:
            memory.handle[offset : offset + data.nbytes] = data.reshape(-1).view("uint8")

    def copy(self, target: Memory, source: Memory) -> None:
        self.write(target, source.handle)

    def read_later(self, memory: Memory) -> Callable[[], np.ndarray]:
        with self._lock:
            try:
                snapshot = memory.handle.copy()
            except MemoryError:
                raise self._out_of_memory(memory.nbytes) from None
        return lambda: snapshot

    def load(self, binaries: Sequence[bytes], kernels: Sequence[KernelCode]) -> list[Any]:
        with self._lock:
            try:
                modules = [self._link(binary) for binary in binaries]
                return [Function(modules[k.binary][k.name](), modules[k.binary]) for k in kernels]
            except (AttributeError, RuntimeError, ValueError) as error:
                raise DeviceError(f"the CPU's code could not be loaded: {error}") from error

    def _link(self, binary: bytes) -> Any:
        # Naming no C++ compiler that exists saves the loader from running one; kernels need only libc.
        module = self._linker.load_module(unpack(binary), cxx=os.devnull)
        if self._pool_code is None:
            self._pool_code = module[POOL_RUN](), module[POOL_SERVE]()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))  # the workers never leave its code
        return module

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        return Recording(self, calls) if calls else lambda: None

    def record_moving(self, calls: Sequence[Call], ports: Sequence[Memory]) -> MovingRun:
        if not calls:
            return lambda addresses: None
        recording, current = Recording(self, calls), [0] * len(ports)
        movers = list(map(recording.mover, ports))

        def run(addresses: list[int]) -> None:
            with self._lock:
                if addresses != current:
                    for number, address in enumerate(addresses):
                        if address != current[number]:
                            # Unknown, should this be interrupted.
                            current[number] = 0
                            movers[number](address)
                            current[number] = address
                recording()

        return run

    def record_timed(self, calls: Sequence[Call]) -> Callable[[], Stamps]:
        return Recording(self, calls).timed

    def _run(self, table: int, stamps: int | None = None) -> None:
        with self._lock:
            if self._pool is None:
                assert self._pool_code is not None
                self._pool = Pool(self.spec.cores, *self._pool_code)
            self._pool.run(table, stamps)

    def wait(self) -> None:
        with self._lock:
            pass


class Recording:
    """Calls as a table that the pool walks without coming back to Python."""

    def __init__(self, device: CpuDevice, calls: Sequence[Call]) -> None:
        self._device, self._calls = device, tuple(calls)
        self._operands = [
            np.array([region.memory.handle.ctypes.data + region.offset for region in call.regions], "int64")
            for call in calls
        ]
        rows = [
            (call.function.address, operands.ctypes.data, call.code.blocks)
            for call, operands in zip(calls, self._operands, strict=True)
        ]
        self._table = np.array([*rows, (0, 0, 0)], "int64")
        self._address = self._table.ctypes.data

    def __call__(self) -> None:
        self._device._run(self._address)

    def mover(self, memory: Memory) -> Callable[[int], None]:
        """A function that makes later runs use the bytes at some address in place of `memory`."""
        uses = self._uses[memory]

        def move(address: int) -> None:
            for operands, n, offset in uses:
                operands[n] = address + offset

        return move

    @functools.cached_property
    def _uses(self) -> dict[Memory, list[tuple[Any, int, int]]]:
        uses = defaultdict(list)
        for call, operands in zip(self._calls, self._operands, strict=True):
            for n, region in enumerate(call.regions):
                uses[region.memory].append((operands.data, n, region.offset))
        return uses

    def timed(self) -> Stamps:
        """Each call ends where the next starts."""
        timespecs = np.empty((len(self._table), 2), "int64")
        self._device._run(self._address, timespecs.ctypes.data)

        def stamps() -> np.ndarray:
            times = timespecs[:, 0] * 10**9 + timespecs[:, 1]
            return np.stack([times[:-1], times[1:]], axis=1)

        return stamps


def survey(backend: str) -> list[DeviceInfo]:
    if importlib.util.find_spec("tvm_ffi_orcjit") is None:
        return [DeviceInfo("cpu", problem=_NO_LOADER)]
    try:
        return [DeviceInfo("cpu", host.describe())]
    except DeviceError as error:
        return [DeviceInfo("cpu", problem=str(error))]


def open_device(backend: str, index: int) -> Device:
    return CpuDevice()
