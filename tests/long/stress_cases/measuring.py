"""What a process holds, and whether that grows."""

import ctypes
import gc
import multiprocessing
import os
import re
import resource
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradkiln.backends.runtime import Memory

# What the allocators may drift by.
SLACK_BYTES = 4e6

Result = tuple[bool, str]


class Usage(NamedTuple):
    host: int
    device: int
    files: int
    threads: int
    card: int


def _on_card() -> int:
    """The bytes that NVIDIA's driver counts for this process: graphs, code and its own pools too."""
    tool = shutil.which("nvidia-smi")
    report = subprocess.run([tool, "-q", "-d", "PIDS"], capture_output=True, text=True).stdout if tool else ""
    found = re.findall(rf"Process ID\s*: {os.getpid()}\n.*?Used GPU Memory\s*: (\S+)", report, re.DOTALL)
    return sum(int(mebibytes) << 20 for mebibytes in found if mebibytes.isdecimal())


def usage() -> Usage:
    """Device memory is counted before the collector runs, because closing a Session must be enough."""
    device = sum(each.nbytes for each in gc.get_objects() if type(each) is Memory)
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    files, threads = (len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task"))
    return Usage(host, device, files, threads, _on_card())


def stays_flat(what: str, rounds: int, work: Callable[[int], Any]) -> Result:
    """Compares the end with the state after a quarter of the rounds."""
    for number in range(rounds):
        if number == rounds // 4:
            before = usage()
        work(number)
    after = usage()
    flat = after.host <= before.host + SLACK_BYTES and all(np.less_equal(after[1:], before[1:]))
    return flat, (
        f"{what}: host {before.host / 1e6:.1f} to {after.host / 1e6:.1f} MB, "
        f"device {before.device:,} to {after.device:,} bytes, "
        f"files {before.files} to {after.files}, threads {before.threads} to {after.threads}"
        + f", on the card {before.card >> 20} to {after.card >> 20} MiB"
        * bool(after.card)
    )


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
