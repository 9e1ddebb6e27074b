"""NVRTC, NVIDIA's run-time compiler."""

from typing import Any

from ...ir.errors import CompileError, DeviceError


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"NVRTC cannot be loaded ({error}); install gradkiln's `cuda` extra") from error
    return nvrtc


def compile_cubin(source: str, arch: str) -> bytes:
    """With IEEE division, square roots and denormals: no fast math."""
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture={arch}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            version = ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
            known = ", ".join(f"sm_{level}" for level in nvrtc.nvrtcGetSupportedArchs()[1])
            raise DeviceError(f"NVRTC {version} cannot compile for {arch}; it knows {known}")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(f"NVRTC failed ({status.name}):\n{log.decode(errors='replace')[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
