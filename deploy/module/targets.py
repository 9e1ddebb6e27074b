"""What a module is built for, and which devices can run it."""

import os
import platform
import re
from collections.abc import Iterator

from ...backends.cpu import host
from ...backends.cuda.runtime.discovery import spec_for
from ...backends.devices import open_device
from ...backends.runtime import Device
from ...backends.shaders.grid import fold
from ...backends.vulkan.shader import decode_shader, is_shader
from ...ir.device import DeviceSpec
from ...ir.support.errors import DeviceError, InputError
from .contents import Contents, Target

_OLDEST_CUDA = 75


def target_spec(name: str | None) -> DeviceSpec:
    """Of a device that is present, or of `cuda:sm_89` or `cpu:x86-64-v3`, which need not be."""
    if name is None:
        return open_device().spec
    text = str(name).strip().lower()
    backend, _, arch = text.partition(":")
    if backend == "cpu" and arch in host.INSTRUCTION_SETS:
        return host.describe(arch)
    if backend == "cuda" and re.fullmatch("sm_[1-9][0-9]{1,2}", arch):
        if int(arch[3:]) < _OLDEST_CUDA:
            raise DeviceError(f"gradkiln needs sm_{_OLDEST_CUDA} or later, not {arch}")
        return spec_for(arch)
    if re.fullmatch("auto|cpu|(cuda|vulkan|metal)(:[0-9]+)?", text):
        return open_device(text).spec
    raise InputError(
        f"unknown target {name!r}: name a device that is present (cpu, cuda, vulkan:1), a CUDA architecture "
        f"(cuda:sm_89) or an instruction set ({', '.join(f'cpu:{each}' for each in host.INSTRUCTION_SETS)})"
    )


def target_of(spec: DeviceSpec) -> Target:
    system = platform.system() if spec.backend == "cpu" else ""
    return Target(spec.backend, spec.arch, system, spec.shared_bytes, spec.max_grid, spec.max_iterations)


def device_for(contents: Contents, name: str | None, source: str) -> Device:
    """By default the first device of the module's back end, or the one that GRADKILN_DEVICE names."""
    target = contents.target
    asked = str(os.environ.get("GRADKILN_DEVICE", "") if name is None else name).strip().lower()
    if asked.partition(":")[0] != target.backend:
        if name is not None and asked != "auto":
            raise DeviceError(f"{source} is for {target}, not {name}: export it again with that target")
        asked = target.backend
    try:
        device = open_device(asked, spirv=any(_shaders(contents)))
    except DeviceError as error:
        raise DeviceError(f"{source} is for {target}, but {error}") from None
    if problem := mismatch(contents, device.spec):
        raise DeviceError(f"{source} is for {target}, but {problem}: export it again for this device")
    return device


def _shaders(contents: Contents) -> Iterator[bytes]:
    """Its SPIR-V. A module for Vulkan has either that or WGSL."""
    return (binary for plan in contents.plans for binary in plan.binaries if is_shader(binary))


def mismatch(contents: Contents, spec: DeviceSpec) -> str:
    """Why a device of the module's back end cannot run it, or nothing."""
    target = contents.target
    if spec.backend == "cuda":
        return "" if spec.arch == target.arch else f"{spec.name} is {spec.arch}"
    if spec.backend != "cpu":
        return _past_limits(contents, spec)
    if target.system != platform.system():
        return f"it was built on {target.system} and this is {platform.system()}"
    runnable = host.instruction_sets()
    return "" if target.arch in runnable else f"this processor runs only {', '.join(runnable)}"


def _past_limits(contents: Contents, spec: DeviceSpec) -> str:
    """A shader runs on any adapter whose limits it keeps, and that has its matrices if it uses any."""
    target, plans = contents.target, contents.plans
    kernels = [code for plan in plans for code in plan.kernels]
    buffers = [buffer for plan in plans for buffer in plan.buffers]
    sizes = [*(buffer.type.nbytes for buffer in buffers), *(size for plan in plans for size in plan.arenas)]
    demands = [
        (max(sizes, default=0), spec.max_buffer_bytes, "bytes in one buffer"),
        (max((len(code.arguments) for code in kernels), default=0), spec.max_operands, "buffers a kernel"),
        (target.shared_bytes, spec.shared_bytes, "bytes of shared memory"),
    ]
    for needed, limit, what in demands:
        if needed > limit:
            return f"it counts on {needed:,} {what} and {spec.name} allows {limit:,}"
    if spec.max_iterations and not 0 < target.max_iterations <= spec.max_iterations:
        return f"{spec.name} ends loops after {spec.max_iterations:,} iterations"
    if any(fold(code.blocks, target.max_grid) != fold(code.blocks, spec.max_grid) for code in kernels):
        return f"{spec.name} has grids of another size"
    if any(buffer.offset % spec.alignment for buffer in buffers):
        return f"{spec.name} needs buffers aligned to {spec.alignment} bytes"
    return next(filter(None, (decode_shader(binary).lack(spec) for binary in _shaders(contents))), "")
