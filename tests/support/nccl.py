"""Two ways to run several ranks over NCCL without several cards: a stand-in for it, and a disguise."""

import contextlib
import ctypes
import itertools
import os
from unittest.mock import patch

import numpy as np

from gradkiln.backends.cuda.runtime import nccl
from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import HOST_STEP
from gradkiln.ir.support.errors import DeviceError
from gradkiln.train.distributed import engine, job

# NCCL then keeps to this machine's loopback interface.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def needed(need):
    """Skips the test where there is no card or no NCCL."""
    import pytest

    need("cuda")
    try:
        nccl.version()
    except DeviceError as error:
        pytest.skip(str(error))
    return "cuda"


def disguise_as_machines():
    """NCCL refuses two ranks on one card, unless it takes them for two machines."""
    rank = job.current().rank
    os.environ.update(LOOPBACK, NCCL_HOSTID=f"machine-{rank}")
    nccl.card_of = lambda device: f"card of {rank}"


def _floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


class StandIn:
    """NCCL's functions over MPI and the host's memory. They insist on what its documentation demands.

    A stream is 0, or the number of the capture that a call comes from. `streams` has each call's.
    """

    def __init__(self):
        from mpi4py import MPI

        self.world, self.streams, self.error = MPI.COMM_WORLD.Dup(), [], 0

    def ncclGetVersion(self, version):
        version[0] = 22809

    def ncclGetErrorString(self, status):
        return b"remote process exited or there was a network error"

    def ncclGetLastError(self, communicator):
        return b""

    def ncclGetUniqueId(self, unique):
        unique[0].bytes[:] = b"\0" + os.urandom(127)
        return 0

    def ncclCommInitRank(self, communicator, size, unique, rank):
        assert (rank, size) == (self.world.rank, self.world.size)
        self._same_on_all(*unique.bytes)
        return 0

    def ncclCommGetAsyncError(self, communicator, status):
        status[0] = self.error
        return 0

    def ncclGroupStart(self):
        return 0

    ncclGroupEnd = ncclGroupStart

    def _same_on_all(self, *numbers):
        every = np.empty((self.world.size, len(numbers)), "i8")
        self.world.Allgather(np.array(numbers, "i8"), every)
        assert (every == numbers).all(), every

    def _run(self, method, sent, received, dtype, stream):
        assert dtype == 7
        self._same_on_all(len(method), sent.size, stream)
        self.streams.append(stream)
        assert method == "Allreduce" or not np.shares_memory(sent, received)
        getattr(self.world, method)(sent.copy(), received)
        return 0

    def ncclAllReduce(self, source, target, count, dtype, operator, communicator, stream):
        return self._run("Allreduce", _floats(source, count), _floats(target, count), dtype, stream)

    def ncclReduceScatter(self, source, target, count, dtype, operator, communicator, stream):
        sent = _floats(source, count * self.world.size)
        return self._run("Reduce_scatter_block", sent, _floats(target, count), dtype, stream)

    def ncclAllGather(self, source, target, count, dtype, communicator, stream):
        received = _floats(target, count * self.world.size)
        return self._run("Allgather", _floats(source, count), received, dtype, stream)


class _Context(contextlib.nullcontext):
    stream = 0


@contextlib.contextmanager
def cpu_as_card():
    """Inside, each rank's CPU passes for a CUDA card of its own, and a StandIn for NCCL."""
    device, library, captures = open_device("cpu"), StandIn(), itertools.count(1)
    record_kernels = device.record

    def record(calls):
        stream = any(call.code is HOST_STEP for call in calls) and next(captures)
        parts = [
            (lambda step=call.function: step.queue(stream))
            if call.code is HOST_STEP
            else record_kernels([call])
            for call in calls
        ]
        return lambda: [(part(), device.wait()) for part in parts]

    with (
        patch.object(engine, "name_of", lambda _: "cuda:0"),
        patch.multiple(device, record=record, _context=_Context(), create=True),
        patch.multiple(
            nccl,
            _library=lambda: library,
            _address=lambda region: region.memory.handle.ctypes.data + region.offset,
            card_of=lambda _: f"card of {job.current().rank}",
        ),
    ):
        yield library
