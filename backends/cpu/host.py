"""What this machine's processor is, and how much of it this process may use."""

import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__

from ...ir.device import DeviceSpec
from ...ir.support.cgroups import memory_limit
from ...ir.support.errors import DeviceError
from ...ir.support.threads import core_count

MAX_THREADS = 1024


class InstructionSet(NamedTuple):
    """`cpu` is LLVM's name for it. A vector register holds `lanes` floats."""

    machine: str
    cpu: str
    lanes: int
    registers: int
    needs: tuple[str, ...] = ()


_V3 = ("AVX2", "FMA3", "F16C")

# Best first.
INSTRUCTION_SETS = {
    "x86-64-v4": InstructionSet("x86_64", "x86-64-v4", 16, 32, (*_V3, "AVX512_SKX")),
    "x86-64-v3": InstructionSet("x86_64", "x86-64-v3", 8, 16, _V3),
    "x86-64": InstructionSet("x86_64", "x86-64", 4, 16),
    "aarch64": InstructionSet("aarch64", "generic", 4, 32),
}


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    machine = platform.machine().replace("arm64", "aarch64")
    return [
        name
        for name, each in INSTRUCTION_SETS.items()
        if each.machine == machine and all(__cpu_features__.get(feature) for feature in each.needs)
    ]


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _field(path: str, name: str) -> str:
    pairs = (line.partition(":") for line in _read(path).splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), "")


def thread_count() -> int:
    asked = os.environ.get("GRADKILN_THREADS", "").strip()
    if asked:
        if not (asked.isdecimal() and 1 <= int(asked) <= MAX_THREADS):
            raise DeviceError(f"GRADKILN_THREADS must be a number from 1 to {MAX_THREADS}, but is {asked!r}")
        return int(asked)
    return min(core_count(), MAX_THREADS)


def memory_bytes() -> int:
    """All the memory that this process could ever hold."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, memory_limit() or installed)


def available_bytes() -> int:
    available = _field("/proc/meminfo", "MemAvailable")
    free = min(int(available.split()[0]) * 1024, memory_bytes()) if available else memory_bytes() // 2
    return min(free, _address_space_left())


def _address_space_left() -> int:
    """Under `ulimit -v`."""
    import resource

    limit, mapped = resource.getrlimit(resource.RLIMIT_AS)[0], _field("/proc/self/status", "VmSize") or "0"
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(0, limit - int(mapped.split()[0]) * 1024)


def describe(arch: str | None = None) -> DeviceSpec:
    """This machine's processor, or one like it with another instruction set."""
    if os.name != "posix" or not instruction_sets():
        raise DeviceError(
            f"the CPU back end needs Linux or macOS on x86-64 or aarch64, not {platform.platform()}"
        )
    arch, threads = arch or instruction_sets()[0], thread_count()
    return DeviceSpec(
        backend="cpu",
        name=_field("/proc/cpuinfo", "model name") or platform.machine(),
        arch=arch,
        cores=threads,
        launch_us=1.0,
        bytes_per_us=20e3 * min(threads, 8),
        flops_per_us=8e3 * INSTRUCTION_SETS[arch].lanes * threads,
        alignment=64,
    )
