"""The back ends, best first. Their parts are imported on demand, since running a plan needs no compiler."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from ..ir.device import DeviceSpec
from .cuda.versions import cuda_compilers
from .vulkan.glslang import prefers_spirv


class BackEnd(NamedTuple):
    """codegen    has `compile_launches`, `compile_cached` and `program_source`
    runtime    has `survey` and `open_device`
    compilers  the distributions that make its code, beyond TVM, and the module that each installs
    """

    language: str
    codegen: Callable[[], ModuleType]
    runtime: Callable[[], ModuleType]
    compilers: Callable[[], dict[str, str]] = dict
    has_tensor_cores: bool = False


def _cuda_codegen() -> ModuleType:
    from .cuda import codegen

    return codegen


def _cuda_runtime() -> ModuleType:
    from .cuda.runtime import discovery

    return discovery


def _vulkan_codegen() -> ModuleType:
    from .vulkan import codegen

    return codegen


def _vulkan_runtime() -> ModuleType:
    from .vulkan.runtime import discovery

    return discovery


def _wgpu_codegen() -> ModuleType:
    from .wgpu import codegen

    return codegen


def _wgpu_runtime() -> ModuleType:
    from .wgpu.runtime import discovery

    return discovery


def _cpu_codegen() -> ModuleType:
    from .cpu import codegen

    return codegen


def _cpu_runtime() -> ModuleType:
    from .cpu.runtime import device

    return device


BACK_ENDS = {
    "cuda": BackEnd("CUDA C", _cuda_codegen, _cuda_runtime, cuda_compilers, has_tensor_cores=True),
    "vulkan": BackEnd("WGSL", _wgpu_codegen, _wgpu_runtime, has_tensor_cores=True),
    "metal": BackEnd("WGSL", _wgpu_codegen, _wgpu_runtime),
    "cpu": BackEnd("LLVM IR", _cpu_codegen, _cpu_runtime),
}

# Vulkan's other route, which needs no wgpu.
SPIRV = BackEnd(
    "GLSL", _vulkan_codegen, _vulkan_runtime, lambda: {"slangpy": "slangpy"}, has_tensor_cores=True
)


def back_end_named(name: str, spirv: bool | None = None) -> BackEnd:
    """`spirv` picks Vulkan's route. By default that is the one for which code can best be made here."""
    direct = name == "vulkan" and (prefers_spirv() if spirv is None else spirv)
    return SPIRV if direct else BACK_ENDS[name]


def back_end_of(spec: DeviceSpec) -> BackEnd:
    return back_end_named(spec.backend, spec.spirv)
