"""Launches to object code for the CPU."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Launch
from ...ir.plan import KernelCode
from ...ir.support.cache_folder import KERNEL, CacheFolder, Stored
from ...ir.support.threads import Workers
from ..kernel_cache import Choices, Compiled, symbol
from ..templates import template_for
from ..tir.index import Index, at_least, below
from . import objects
from .binary import POOL_RUN, POOL_SERVE, pack
from .host import INSTRUCTION_SETS, thread_count
from .kernels.frame import Frame, task_count, task_parameters
from .kernels.lanes import LaneWriter
from .kernels.routines import call, function
from .kernels.vector_access import Buffer

# Each object file has a fixed cost of about one kernel, and is compiled on a thread of its own.
KERNELS_PER_OBJECT = 8

_first_use = threading.Lock()


class Written(NamedTuple):
    name: str
    function: Any
    tasks: int
    work: float
    called: set[str]


def write_kernel(name: str, kernel: Kernel, spec: DeviceSpec, settings: Any = None) -> Written:
    frame = Frame(kernel, spec)
    (settings or template_for(kernel, spec).default(kernel, spec)).emit(kernel, frame)
    return Written(name, function(name, frame.parameters, frame.w), frame.tasks, frame.work, frame.w.called)


def _write_launch(
    name: str, launch: Launch, parts: Sequence[Written], alone: bool, spec: DeviceSpec
) -> Written:
    """Hands each task to its kernel; or, `alone`, does them all as one task."""
    w = LaneWriter(INSTRUCTION_SETS[spec.arch])
    table, number, scratch = parameters = task_parameters()
    count, tasks = _operand_count(launch), sum(part.tasks for part in parts)
    operands, task = Buffer(w, w.view(table, count, "int64"), count, "int64"), Index.variable(number, tasks)
    first = 0
    for kernel, part in zip(launch, parts, strict=True):
        if alone:
            with w.loop(part.tasks) as each:
                call(w, part.name, operands.address(first), each, scratch)
        else:
            with w.when(at_least(task, 0) | below(task, part.tasks)):
                call(w, part.name, operands.address(first), task, scratch)
        first, task = first + len(kernel.operands), task - part.tasks
    work = sum(part.work for part in parts)
    return Written(name, function(name, parameters, w), 1 if alone else tasks, work, w.called)


def _shared_objects(
    chosen: Mapping[Kernel, Any], spec: DeviceSpec, compilers: Workers
) -> tuple[dict[Kernel, Written], list[Future[bytes]]]:
    """The kernels, and the object files that hold them and the routines that they call."""
    isa, distinct = INSTRUCTION_SETS[spec.arch], list(chosen)
    pending = []
    routines: set[str] = set()
    kernels: dict[Kernel, Written] = {}
    for start in range(0, len(distinct), KERNELS_PER_OBJECT):
        batch = distinct[start : start + KERNELS_PER_OBJECT]
        for kernel in batch:
            kernels[kernel] = write_kernel(f"{kernel.name}_{len(kernels)}", kernel, spec, chosen[kernel])
            for name in sorted(kernels[kernel].called - routines):
                routines.add(name)
                pending.append(compilers.submit(objects.routine, name, isa))
        pending.append(compilers.submit(objects.from_tir, [kernels[k].function for k in batch], isa))
    return kernels, pending


def _cached_objects(
    chosen: Mapping[Kernel, Any], spec: DeviceSpec, compilers: Workers, cache: CacheFolder
) -> tuple[dict[Kernel, Written], list[Future[bytes]]]:
    """As `_shared_objects`, with a file for each, so that a plan holds no code of another model's."""
    isa, kernels = INSTRUCTION_SETS[spec.arch], {}
    pending: dict[object, Future[bytes]] = {}

    def made(key: object, facts: Any, stored: Stored | None, compile: Callable[[], bytes]) -> bytes:
        if stored is None:
            cache.write(KERNEL, key, stored := Stored(facts, [compile()]))
        return stored.blobs[0]

    for kernel, settings in chosen.items():
        key = kernel.digest, repr(settings)
        if stored := cache.read(KERNEL, key):
            tasks, work, called = stored.facts
            written = Written(symbol(kernel), None, tasks, work, set(called))
        else:
            written = write_kernel(symbol(kernel), kernel, spec, settings)
        kernels[kernel], called = written, sorted(written.called)
        for name in (name for name in called if name not in pending):
            routine = functools.partial(objects.routine, name, isa)
            pending[name] = compilers.submit(made, name, None, cache.read(KERNEL, name), routine)
        compile = functools.partial(objects.from_tir, [written.function], isa)
        pending[key] = compilers.submit(made, key, [written.tasks, written.work, called], stored, compile)
    return kernels, list(pending.values())


def compile_launches(
    launches: Sequence[Launch], spec: DeviceSpec, choices: Choices = None, cache: CacheFolder | None = None
) -> Compiled:
    if not launches:
        return [], []
    isa = INSTRUCTION_SETS[spec.arch]
    chosen: dict[Kernel, Any] = dict.fromkeys(kernel for launch in launches for kernel in launch)
    for launch, settings in zip(launches, choices or (), strict=False):
        chosen.update(zip(launch, settings or (), strict=False))
    # First, and alone, because TVM's setting up of LLVM is not safe to race.
    with _first_use:
        pool = objects.thread_pool(isa)
    with Workers(thread_count()) as compilers:
        kernels, pending = (
            _cached_objects(chosen, spec, compilers, cache)
            if cache
            else _shared_objects(chosen, spec, compilers)
        )
        entries: dict[Launch, Written] = {}
        drivers: list[Any] = []
        for launch in dict.fromkeys(launches):
            parts = [kernels[kernel] for kernel in launch]
            alone = task_count(sum(part.work for part in parts), spec) == 1
            entries[launch] = parts[0]
            if len(parts) > 1 or (alone and parts[0].tasks > 1):
                entries[launch] = _write_launch(f"launch_{len(drivers)}", launch, parts, alone, spec)
                drivers.append(entries[launch].function)
        if drivers:
            pending.append(compilers.submit(objects.from_tir, drivers, isa))
        directory = objects.directory([POOL_RUN, POOL_SERVE, *(e.name for e in entries.values())], isa)
        binary = pack([pool, directory, *(each.result() for each in pending)])
    if cache:
        cache.trim()
    return [binary], [
        KernelCode(entries[launch].name, 0, entries[launch].tasks, 1, tuple(range(_operand_count(launch))))
        for launch in launches
    ]


compile_cached = compile_launches


def program_source(launch: Launch, spec: DeviceSpec, choices: Sequence[Any]) -> str:
    functions = [
        write_kernel(f"{kernel.name}_{n}", kernel, spec, each).function
        for n, (kernel, each) in enumerate(zip(launch, choices, strict=True))
    ]
    return objects.llvm_module(functions, INSTRUCTION_SETS[spec.arch]).inspect_source("ll")


def _operand_count(launch: Launch) -> int:
    return sum(len(kernel.operands) for kernel in launch)
