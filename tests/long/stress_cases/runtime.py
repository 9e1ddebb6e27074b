"""A device's runtime, with no Session over it, and the objects that Vulkan's holds in its driver."""

import collections
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln.backends.devices import open_device
from gradkiln.backends.runtime import Device
from gradkiln.backends.vulkan.runtime import api

from .measuring import Result, stays_flat
from .sessions import losses


def _shuffle_memory(device: Device, seed: int, count: int) -> None:
    """Allocates, writes, copies, reads and drops at random, beside a copy of each buffer in NumPy."""
    random, held, reads = np.random.default_rng(seed), list[tuple[Any, np.ndarray]](), []
    for _ in range(count):
        words = int(2 ** random.uniform(0, 23 if random.random() < 0.05 else 16))
        held.append((device.allocate(4 * words), np.zeros(words, "uint32")))
        memory, twin = held[random.integers(len(held))]
        first, last = sorted(random.choice(len(twin) + 1, 2, replace=False))
        twin[first:last] = random.integers(2**32, size=last - first, dtype="uint32")
        device.write(memory, twin[first:last].copy(), 4 * int(first))
        target, its_twin = held[random.integers(len(held))]
        if target is not memory and len(its_twin) >= len(twin):
            device.copy(target, memory)
            its_twin[: len(twin)] = twin
        if len(held) > 12:
            memory, twin = held.pop(random.integers(len(held)))
            reads.append((device.read_later(memory), twin))
        while len(reads) > random.integers(6):
            fetch, twin = reads.pop(0)
            assert np.array_equal(fetch().view("uint32"), twin), "a buffer holds other words"


def transfers(device: str, folder: Path) -> Result:
    """Each round is the same work, so that blocks which the runtime keeps for reuse are there early."""
    opened = open_device(device)
    sys.setswitchinterval(1e-4)

    def four_threads(_: int) -> None:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(_shuffle_memory, [opened] * 4, range(4), [100] * 4))
        opened.wait()

    return stays_flat("4 threads use 16,000 buffers of up to 32 MiB", 40, four_threads)


def vulkan_objects(device: str, folder: Path) -> Result:
    """A driver's objects may be too small to show in the process's memory, but their number is limited."""
    if not device.startswith("vulkan"):
        return True, "only for Vulkan"
    os.environ |= {"GRADKILN_VULKAN_ROUTE": "spirv", "GRADKILN_CACHE": str(folder)}
    opened: Any = open_device(device)
    vk, alive = opened._connection.vk, collections.Counter[str]()

    def counted(kind: str, change: int, call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: (alive.update({kind: change}), call(*arguments))[1]

    changes = {"Create": 1, "Allocate": 1, "Destroy": -1, "Free": -1}
    for name in api._PARAMETERS.keys() - {"CreateInstance"}:
        # Sets and command buffers go with their pools.
        for verb in (x for x in changes if name.startswith(x) and not name.endswith(("Sets", "Buffers"))):
            kind = name.removeprefix(verb).replace("ComputePipelines", "Pipeline")
            setattr(vk, name, counted(kind, changes[verb], getattr(vk, name)))

    def after(sessions: int) -> collections.Counter[str]:
        for number in range(sessions):
            losses(device, width=31 + number % 3)
        opened.wait()
        opened.free_bytes()
        return +alive

    before, later = after(60), after(240)
    shown = ", ".join(f"{kind} {before[kind]} to {later[kind]}" for kind in sorted(before | later))
    return bool(later) and later <= before, f"over 240 Sessions, the driver's objects go: {shown}"


CHECKS = transfers, vulkan_objects
