"""Kernel templates, code generation and a runtime for each kind of device."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.device import DeviceSpec
from ..ir.kernel import Kernel, Launch
from ..ir.ops import Kind
from ..ir.plan import KernelCode
from ..ir.support.cache_folder import CacheFolder
from .settings import as_text
from .table import back_end_of
from .vulkan.glslang import INSTALL_ADVICE

log = logging.getLogger("gradkiln")


def compile_launches(
    launches: Sequence[Launch],
    spec: DeviceSpec,
    chosen: Mapping[str, str] | None = None,
    tensor_cores: Counter[str] | None = None,
    cache: CacheFolder | None = None,
) -> tuple[list[bytes], list[KernelCode]]:
    """Binaries, and the code of each launch. It needs no device.

    `chosen` has the text of some kernels' settings, by their `key`. The others get their defaults.
    On CUDA and Vulkan, `tensor_cores` counts each distinct contraction and attention under its instruction,
    or under the reason why it has none. Only what is not in the `cache` is compiled.
    """
    settings, codegen = _settings_from(launches, spec, chosen), back_end_of(spec).codegen()
    if cache:
        code = codegen.compile_cached(launches, spec, settings, cache)
    else:
        code = codegen.compile_launches(launches, spec, settings)
    if tensor_cores is not None and back_end_of(spec).has_tensor_cores:
        tensor_cores.update(_tensor_core_use(launches, spec, settings))
    return code


def launch_source(launch: Launch, spec: DeviceSpec, chosen: Mapping[str, str] | None = None) -> str:
    """What the device's compiler is given. `chosen` is as for `compile_launches`."""
    (settings,) = _settings_from([launch], spec, chosen)
    return back_end_of(spec).codegen().program_source(launch, spec, settings)


def settings_space(kernel: Kernel, spec: DeviceSpec) -> dict[str, Any]:
    """By their text: the default, and then the others in the template's order."""
    from .templates import template_for

    template = template_for(kernel, spec)
    offered = template.default(kernel, spec), *template.ranked(kernel, spec)
    return {as_text(dataclasses.asdict(each)): each for each in offered}


def _settings_from(
    launches: Sequence[Launch], spec: DeviceSpec, chosen: Mapping[str, str] | None
) -> list[list[Any]]:
    """For each kernel of each launch, its chosen settings or None."""
    distinct = dict.fromkeys(kernel for launch in launches for kernel in launch)
    settings = {k: _settings(k, spec, chosen[k.key]) for k in distinct if chosen and k.key in chosen}
    return [[settings.get(kernel) for kernel in launch] for launch in launches]


def _tensor_core_use(
    launches: Sequence[Launch], spec: DeviceSpec, settings: Sequence[Sequence[Any]]
) -> Counter[str]:
    from .gpu.launch import settings_for

    used = dict.fromkeys(
        (kernel, getattr(each, "instruction", "") or _why_none(kernel, spec))
        for launch, own in zip(launches, settings, strict=True)
        for kernel, each in zip(launch, settings_for(launch, spec, own), strict=True)
        if kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION)
    )
    return Counter(f"{kernel.name} ({instruction})" for kernel, instruction in used)


def _why_none(kernel: Kernel, spec: DeviceSpec) -> str:
    dtype = kernel.nodes[kernel.nodes[kernel.anchors[0]].args[0]].type.dtype
    if spec.runs_shaders and not spec.spirv:
        return f"none through wgpu; {INSTALL_ADVICE} can reach them"
    if spec.matrices and not spec.matrix_for(dtype):
        return f"this card has them only for {' and '.join(shape.dtype for shape in spec.matrices)}"
    if spec.tensor_cores:
        return "no template for its type or size"
    return f"none on {spec.name if spec.spirv else spec.arch}"


def _settings(kernel: Kernel, spec: DeviceSpec, text: str) -> Any:
    """The text only picks among what the template offers, so no record can make it write unsafe code."""
    found = settings_space(kernel, spec).get(text)
    if found is None:
        log.warning(
            "skipping a tuning record: %s %s cannot run with %.200s", kernel.name, kernel.domain, text
        )
    return found
