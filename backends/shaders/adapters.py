"""What is known of an adapter beyond what its driver reports."""

import functools
import os
import re
from typing import NamedTuple

from ...ir.device import BLOCK_THREADS, DeviceSpec
from ...ir.support.cgroups import memory_limit
from ...ir.support.errors import DeviceError, OutOfMemory

_ASSUMED_HOST_BYTES = 8 * 2**30


# Each buffer of a dispatch costs host time and a barrier, so more would not pay where they are allowed.
MOST_OPERANDS = 64


class Rates(NamedTuple):
    cores: int
    launch_us: float
    bytes_per_us: float
    flops_per_us: float


# No API tells an adapter's speed, so each kind gets typical figures. The order is that of preference.
KINDS = {
    "discrete": Rates(100, 4.0, 1e6, 1.5e7),
    "integrated": Rates(16, 4.0, 8e4, 1.5e6),
    "virtual": Rates(16, 4.0, 8e4, 1.5e6),
    "software": Rates(4, 30.0, 4e3, 5e3),
}


def iteration_limit(name: str, driver: str) -> int:
    """Older lavapipes leave every loop once a thread has run 65,535 iterations in all, and say nothing."""
    if "llvmpipe" not in name.lower():
        return 0
    version = re.search(r"Mesa (\d+)\.", driver)
    return 0 if version and int(version[1]) >= 26 else 65535


def threads_problem(name: str, threads: int) -> str:
    if threads < BLOCK_THREADS:
        return f"{name} runs {threads} threads in a block and {BLOCK_THREADS} are needed: try a newer driver"
    return ""


@functools.cache
def host_bytes() -> int:
    try:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_HOST_BYTES
    return min(installed, memory_limit() or installed)


def check_allocation(spec: DeviceSpec, nbytes: int, in_use: int) -> None:
    if nbytes > spec.max_buffer_bytes:
        raise DeviceError(
            f"a buffer of {nbytes:,} bytes is past the limit of {spec.name}, "
            f"{spec.max_buffer_bytes:,} bytes in one buffer"
        )
    # The system would grant host memory that it lacks, and kill the process when it is touched.
    if spec.arch == "software" and in_use + nbytes > host_bytes():
        raise OutOfMemory(
            f"{spec.name} is out of memory: {nbytes:,} bytes needed, "
            f"{host_bytes() - in_use:,} free, with {in_use:,} in use"
        )
