"""List the usable devices with their limits, and say how to get the others."""

import argparse
import dataclasses

from ..backends.devices import survey
from ..backends.runtime import DeviceInfo
from ..backends.table import BACK_ENDS
from ..backends.vulkan.glslang import INSTALL_ADVICE
from ..backends.vulkan.shader import describe_matrices
from ..ir.device import DeviceSpec
from . import text

EXAMPLES = """\
gradkiln devices
gradkiln devices --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    found = [info for backend in BACK_ENDS for info in survey(backend)]
    automatic = next((info.name for info in found if info.spec and not info.software), None)
    if arguments.json:
        text.print_json(auto=automatic, devices=list(map(_as_json, found)))
        return
    width = max(len(info.name) for info in found) + 2
    for info in found:
        if info.spec is None:
            print(f"{info.name:{width}}not usable: {info.problem}")
            continue
        note = "; auto never picks it" if info.software else "; auto picks it" * (info.name == automatic)
        print(f"{info.name:{width}}{info.spec.name} ({info.spec.arch}{note})")
        for line in _limits(info.spec):
            print(" " * width + line)


def _as_json(info: DeviceInfo) -> dict[str, object]:
    spec = dataclasses.asdict(info.spec) if info.spec else None
    return {
        "name": info.name,
        "usable": bool(spec),
        "software": info.software,
        "problem": info.problem or None,
        "spec": spec,
    }


def _limits(spec: DeviceSpec) -> list[str]:
    if not spec.has_blocks:
        return [f"threads: {spec.cores}"]
    lines = [
        f"largest buffer: {text.size(spec.max_buffer_bytes)}, buffers per kernel: {spec.max_operands}",
        f"shared memory: {text.size(spec.shared_bytes)}, blocks per grid axis: {spec.max_grid:,}",
    ]
    if spec.spirv:
        lines.append(f"SPIR-V; matrix units: {describe_matrices(spec.matrices, spec.subgroup_size)}")
    elif spec.backend == "vulkan":
        lines.append(f"WGSL through wgpu; matrix units: out of its reach ({INSTALL_ADVICE})")
    if spec.max_iterations:
        lines.append(f"loop iterations per thread: {spec.max_iterations:,} (longer kernels are refused)")
    return lines
