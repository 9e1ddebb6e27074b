"""A launch's code as text: what its device's compiler is given."""

from collections.abc import Mapping

from ..ir.device import DeviceSpec
from ..ir.kernel import Launch
from . import compile_launches, settings_from

LANGUAGES = {"cuda": "CUDA C", "vulkan": "WGSL", "metal": "WGSL", "cpu": "LLVM IR"}


def launch_source(launch: Launch, spec: DeviceSpec, chosen: Mapping[str, str] | None = None) -> str:
    """`chosen` is as for `compile_launches`."""
    if LANGUAGES[spec.backend] == "WGSL":
        return compile_launches([launch], spec, chosen)[0][0].decode()
    (settings,) = settings_from([launch], spec, chosen)
    if spec.backend == "cuda":
        from .cuda.codegen import program_source

        return program_source(launch, spec, settings)
    from .cpu import codegen, host, objects

    functions = [
        codegen.write_kernel(f"{kernel.name}_{n}", kernel, spec, each).function
        for n, (kernel, each) in enumerate(zip(launch, settings, strict=True))
    ]
    return objects.llvm_module(functions, host.INSTRUCTION_SETS[spec.arch]).inspect_source("ll")
